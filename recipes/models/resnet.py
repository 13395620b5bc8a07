"""The three-stage ResNet of He et al. (2016), from pixels in [0, 255] to logits."""

from typing import Any

import keras
from keras import layers


def resnet(
    shape: tuple[int, ...],
    classes: int,
    depth: int,
    width: int,
    pool_stem: bool = False,
    synchronized: bool = False,
) -> keras.Model:
    """`synchronized` takes batch statistics over all replicas, as one device would."""

    def convolve(x: Any, channels: int, size: int, stride: int, name: str) -> Any:
        x = layers.Conv2D(channels, size, stride, "same", use_bias=False, name=name)(x)
        # Keras's momentum of 0.99 lags too far behind in a short run.
        norm = layers.BatchNormalization(
            momentum=0.9, synchronized=synchronized, name=f"{name}_norm"
        )
        return norm(x)

    pixels = keras.Input(shape, name="pixels")
    x = convolve(layers.Rescaling(2 / 255, offset=-1)(pixels), width, 3, 1, "stem")
    x = layers.ReLU()(layers.MaxPooling2D()(x) if pool_stem else x)
    for stage in range(3):
        for block in range((depth - 2) // 6):
            name, channels = f"stage{stage}_block{block}", width * 2**stage
            stride = 2 if stage > 0 and block == 0 else 1
            y = layers.ReLU()(convolve(x, channels, 3, stride, f"{name}_a"))
            y = convolve(y, channels, 3, 1, f"{name}_b")
            if stride == 2:  # oneDNN gives a narrow 1 × 1 kernel with a stride a wrong gradient
                x = convolve(x[:, ::2, ::2], channels, 1, 1, f"{name}_shortcut")
            x = layers.ReLU()(x + y)
    logits = layers.Dense(classes, dtype="float32", name="logits")(
        layers.GlobalAveragePooling2D()(x)
    )
    return keras.Model(pixels, logits, name="resnet")
