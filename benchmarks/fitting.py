"""Whole steps of `fit`, of which the update is only a part."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from benchmarks import timing, updates

BATCH = 32
VOCABULARY = 50_000


def mlp(depth: int, width: int) -> keras.Model:
    hidden = [layers.Dense(width, "tanh") for _ in range(depth)]
    return keras.Sequential([keras.Input((width,)), *hidden])


def convolutional() -> keras.Model:
    x = inputs = keras.Input((16, 16, 3))
    for width in (16, 16, 32, 32, 64, 64):
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(width, 3)(x)))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def text_classifier() -> keras.Model:
    inputs = keras.Input((32,), dtype="int32")
    x = layers.Embedding(VOCABULARY, 128)(inputs)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


# With the steps of one timed `fit`, which are enough to outweigh its start.
MODELS: dict[str, tuple[Callable[[], keras.Model], int]] = {
    "MLP, 2 × 32": (lambda: mlp(2, 32), 400),
    "MLP, 30 × 96": (lambda: mlp(30, 96), 100),
    "MLP, 8 × 1024": (lambda: mlp(8, 1024), 15),
    "six convolutions": (convolutional, 30),
    "text classifier": (text_classifier, 20),
}


class EpochTimer(keras.callbacks.Callback):
    """On TensorFlow, `fit` may wait nearly as long again after its steps, which would hide them."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds = time.perf_counter() - self.start


def fitting(name: str, optimizer: keras.optimizers.Optimizer) -> Callable[[], float]:
    """A call of `fit` that returns the seconds of its steps."""
    build, steps = MODELS[name]
    model, rng = build(), np.random.default_rng(0)
    model.compile(optimizer, "mse")
    x, y = (
        rng.random((BATCH * steps, *shape[1:]), "float32")
        for shape in (model.input_shape, model.output_shape)
    )
    if model.inputs[0].dtype == "int32":
        x = (x * VOCABULARY).astype("int32")

    def fit() -> float:
        model.fit(x, y, batch_size=BATCH, verbose=0, callbacks=[timer := EpochTimer()])
        return timer.seconds

    return fit


def mean_seconds(fit: Callable[[], float], calls: int) -> float:
    return statistics.mean(fit() for _ in range(calls))


def time_fit(backend: str, names: list[str]) -> None:
    titles = ["model", "ms", "Keras Adam", "control"]
    timing.print_header(f"Whole steps of `fit` on {backend}", titles)
    for name in names:
        makers = {"ours": updates.ours, "theirs": updates.theirs, "control": updates.theirs}
        rivals = {k: fitting(name, make()) for k, make in makers.items()}
        times = timing.interleaved(rivals, 31, measure=mean_seconds)
        milliseconds = 1000 * statistics.median(times["ours"]) / MODELS[name][1]
        ratios = [timing.speedups(times, k, "theirs") for k in ("ours", "control")]
        timing.print_row([name, f"{milliseconds:.2f}", *map(timing.with_spread, ratios)])
