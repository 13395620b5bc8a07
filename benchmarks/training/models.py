"""Models as Keras's guides write them, with its default initializers."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from benchmarks.training import data

CHARACTERS = 95  # printable ASCII


class Conv2D(layers.Conv2D):
    """The same, as one product of matrices: XLA's CPU convolution is slow on small images."""

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        size, stride = kernel.shape[0], self.strides[0]
        side = self.compute_output_shape(inputs.shape)[1]
        span = (side - 1) * stride + 1
        missing = max(span + size - 1 - inputs.shape[1], 0)
        x = ops.pad(inputs, [(0, 0), *[(missing // 2, missing - missing // 2)] * 2, (0, 0)])
        taps = [
            x[:, i : i + span : stride, j : j + span : stride] for i, j in np.ndindex(size, size)
        ]
        return ops.concatenate(taps, axis=-1) @ ops.reshape(kernel, (-1, kernel.shape[-1]))


class Conv1D(layers.Conv1D):
    """Likewise, for causal padding, which Keras has added by now."""

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        length = inputs.shape[1] - kernel.shape[0] + 1
        return sum(inputs[:, i : i + length] @ kernel[i] for i in range(kernel.shape[0]))


def mlp(*widths: int, activation: str = "relu", dropout: float = 0.0) -> keras.Model:
    """The last width is the output's. With dropout comes BatchNorm."""
    stack = [layers.Flatten()]
    for width in widths[:-1]:
        stack.append(layers.Dense(width, activation))
        if dropout:
            stack += [layers.BatchNormalization(momentum=0.9), layers.Dropout(dropout)]
    return keras.Sequential([*stack, layers.Dense(widths[-1])])


def convolutions(*widths: int, batch_norm: bool = False) -> keras.Model:
    stack = []
    for width in widths:
        norm = [layers.BatchNormalization(momentum=0.9)] if batch_norm else []
        stack += [Conv2D(width, 3, strides=2, padding="same"), *norm, layers.ReLU()]
    head = [layers.GlobalAveragePooling2D()] if batch_norm else [layers.Flatten()]
    return keras.Sequential([*stack, *head, layers.Dropout(0.25), layers.Dense(10)])


def autoencoder(*widths: int) -> keras.Model:
    return keras.Sequential([mlp(*widths, 14 * 14), layers.Reshape((14, 14, 1))])


def denoiser() -> keras.Model:
    down = [Conv2D(8, 3, strides=2, padding="same", activation="relu")]
    up = [layers.UpSampling2D(), Conv2D(1, 3, padding="same")]
    middle = Conv2D(8, 3, padding="same", activation="relu")
    return keras.Sequential([layers.GaussianNoise(0.1), *down, middle, *up])


def gru() -> keras.Model:
    stack = [layers.Embedding(CHARACTERS, 32), layers.GRU(64, return_sequences=True)]
    return keras.Sequential([*stack, layers.Dense(CHARACTERS)])


def lstm() -> keras.Model:
    return keras.Sequential([layers.LSTM(32), layers.Dense(1)])


def row_reader() -> keras.Model:
    return keras.Sequential([layers.Reshape((14, 14)), layers.GRU(48), layers.Dense(10)])


def causal_convolution() -> keras.Model:
    stack = [Conv1D(64, 3, padding="causal", activation="relu") for _ in range(2)]
    return keras.Sequential([layers.Embedding(CHARACTERS, 16), *stack, layers.Dense(CHARACTERS)])


def transformer(context: int, width: int = 48) -> keras.Model:
    tokens = keras.Input((context,), dtype="int32")
    places = ops.cumsum(ops.ones_like(tokens), axis=1) - 1
    x = layers.Embedding(CHARACTERS, width)(tokens) + layers.Embedding(context, width)(places)
    for _ in range(2):
        attended = layers.MultiHeadAttention(2, width // 2)(x, x, use_causal_mask=True)
        x = layers.LayerNormalization()(x + attended)
        x = layers.LayerNormalization()(x + layers.Dense(width)(layers.Dense(2 * width, "relu")(x)))
    return keras.Model(tokens, layers.Dense(CHARACTERS)(x))


def recommender(people: int, things: int, hidden: int = 0) -> keras.Model:
    """A dot product of two embeddings, or a hidden layer over them."""
    ids = keras.Input((2,), dtype="int32")
    pair = [layers.Embedding(size, 16)(ids[:, i]) for i, size in enumerate((people, things))]
    x = layers.Dense(hidden, "relu")(ops.concatenate(pair, -1)) if hidden else pair[0] * pair[1]
    return keras.Model(ids, layers.Dense(1)(x))


def trained_mlp() -> keras.Model:
    """Trained by `"adam"` on half of the digits, and to be fine-tuned on all of them."""
    (x, y), model = data.mnist().train, mlp(128, 64, 10)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x[:2000], y[:2000], epochs=10, verbose=0)
    return model


def pretrained_resnet18() -> keras.Model:
    """timm's, under a new head. Its BatchNorm is frozen, as Keras's guide to fine-tuning has it."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    saved = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def convolve(x: Any, name: str, norm: str, stride: int = 1) -> Any:
        kernel = saved[f"{name}.weight"].transpose(2, 3, 1, 0)
        first = Conv2D(kernel.shape[-1], len(kernel), stride, use_bias=False)
        second = layers.BatchNormalization(epsilon=1e-5, trainable=False)
        x = second(first(layers.ZeroPadding2D(len(kernel) // 2)(x)))
        first.set_weights([kernel])
        parts = "weight", "bias", "running_mean", "running_var"
        second.set_weights([saved[f"{norm}.{part}"] for part in parts])
        return x

    grey = keras.Input((28, 28, 1))
    x = ops.relu(convolve((ops.repeat(grey, 3, -1) - 0.45) / 0.225, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D()(x))
    for stage, block in np.ndindex(4, 2):
        name, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
        y = ops.relu(convolve(x, f"{name}.conv1", f"{name}.bn1", stride))
        if stride == 2:
            x = convolve(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = ops.relu(x + convolve(y, f"{name}.conv2", f"{name}.bn2"))
    return keras.Model(grey, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))
