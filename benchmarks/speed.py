"""Times AdamHP beside its rivals on every backend: `python -m benchmarks.speed`.

Each figure is their time over ours, so above 1 AdamHP is faster. With KERAS_BACKEND
set, only that backend runs. Arguments keep the models whose names contain one of them.
"""

import functools
import gc
import math
import os
import statistics
import subprocess
import sys
from typing import Any

# For each backend, the columns: a title, the mode, and whether to decay and clip.
COLUMNS = {
    "tensorflow": [
        ("graph", "graph", False),
        ("eager", "eager", False),
        ("XLA step", "xla", False),
        ("AdamW, clipped", "graph", True),
        ("mirrored", "mirrored", False),
    ],
    "jax": [("XLA step", "xla", False), ("AdamW, clipped", "xla", True)],
    "torch": [("eager", "eager", False)],
}


def time_updates(backend: str, names: list[str]) -> None:
    from benchmarks import shapes, timing, updates

    build = getattr(updates, f"on_{backend}")
    peers = {"Optax": updates.optax_adam, "PyTorch fused": updates.torch_fused_adam}
    titles = [title for title, _, _ in COLUMNS[backend]] + list(peers)
    timing.print_header(f"One update on {backend}", ["model", "tensors, size", "ms", *titles])
    medians: dict[str, list[float]] = {}
    for name in names:
        sizes, ratios = shapes.MODELS[name](), {}
        for column, (title, mode, decay_and_clip) in enumerate(COLUMNS[backend]):
            rivals = {
                make.__name__: build(
                    functools.partial(make, decay_and_clip), sizes, mode, "sparse" in name
                )
                for make in (updates.ours, updates.theirs)
            }
            if column == 0:
                rivals |= {peer: make(sizes) for peer, make in peers.items()}
            times = timing.interleaved(rivals, rounds=3 if mode == "eager" else 7)
            ratios[title] = timing.speedups(times, "ours", "theirs")
            if column == 0:
                milliseconds = f"{1000 * statistics.median(times['ours']):.1f}"
                ratios |= {peer: timing.speedups(times, "ours", peer) for peer in peers}
            del rivals
            gc.collect()
        size = f"{len(sizes)}, {sum(map(math.prod, sizes)) / 1e6:.1f}M"
        timing.print_row(
            [name, size, milliseconds, *(timing.with_spread(ratios[t]) for t in titles)]
        )
        medians[name] = [statistics.median(ratios[title]) for title in titles]
    for group, members in [
        ("tuned", shapes.TUNED),
        ("held out", shapes.HELD_OUT),
        ("all", medians),
    ]:
        if rows := [row for name, row in medians.items() if name in members]:
            means = [f"{statistics.geometric_mean(c):.2f}" for c in zip(*rows, strict=True)]
            timing.print_row([f"geometric mean, {group}", "", "", *means])


def time_fit(backend: str) -> None:
    import keras
    import numpy as np

    from benchmarks import timing, updates

    def fitting(make: Any, width: int, depth: int, steps: int) -> Any:
        layers = [keras.layers.Dense(width, "tanh") for _ in range(depth)]
        model = keras.Sequential([keras.Input((width,)), *layers])
        model.compile(make(), "mse")
        x = np.random.default_rng(0).normal(size=(32 * steps, width)).astype("float32")
        return lambda: model.fit(x, x, batch_size=32, verbose=0)

    timing.print_header(f"Whole steps of `fit` on {backend}", ["model", "ms", "Keras Adam"])
    for width, depth, steps in [(32, 2, 400), (96, 30, 60), (1024, 8, 20)]:
        rivals = {
            m.__name__: fitting(m, width, depth, steps) for m in (updates.ours, updates.theirs)
        }
        times = timing.interleaved(rivals, rounds=5)
        milliseconds = f"{1000 * statistics.median(times['ours']) / steps:.2f}"
        ratio = timing.with_spread(timing.speedups(times, "ours", "theirs"))
        timing.print_row([f"MLP, {depth} × {width}", milliseconds, ratio])


def main(patterns: list[str]) -> None:
    backend = os.environ.get("KERAS_BACKEND")
    if backend is None:
        for backend in COLUMNS:
            command = [sys.executable, "-m", "benchmarks.speed", *patterns]
            subprocess.run(command, env=os.environ | {"KERAS_BACKEND": backend}, check=True)
        return
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    if backend == "tensorflow":
        import tensorflow as tf

        two = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
    from benchmarks.shapes import MODELS

    time_updates(backend, [name for name in MODELS if any(p in name for p in patterns or [""])])
    time_fit(backend)


if __name__ == "__main__":
    main(sys.argv[1:])
