"""The ImageNet ResNets of timm and torchvision, from pixels in [0, 255] to logits."""

import itertools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import layers

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
FROZEN = "conv1", "bn1", "layer1"  # edges and textures suit any photos, and cost most to train


def timm_resnet(
    shape: tuple[int, ...], classes: int, kernels: Mapping[str, tuple[int, ...]], synchronized: bool
) -> keras.Model:
    """`kernels` has the shape of each convolution, which says how deep and wide the network is."""

    def convolve(x: Any, name: str, norm: str, stride: int = 1) -> Any:
        size, *_, channels = kernels[name]
        options = {"use_bias": False, "name": name, "trainable": not name.startswith(FROZEN)}
        if stride > 1:  # "same" would pad one side only
            x = layers.ZeroPadding2D(size // 2)(x)
        x = layers.Conv2D(channels, size, stride, "same" if stride == 1 else "valid", **options)(x)
        return layers.BatchNormalization(
            momentum=0.9,
            epsilon=1e-5,
            synchronized=synchronized,
            name=norm,
            trainable=options["trainable"],
        )(x)

    def block(x: Any, name: str, stride: int) -> Any:
        count, y = 3 if f"{name}_conv3" in kernels else 2, x
        for i in range(1, count + 1):
            y = convolve(y, f"{name}_conv{i}", f"{name}_bn{i}", stride if i == count - 1 else 1)
            y = layers.ReLU()(y) if i < count else y
        if f"{name}_downsample_0" in kernels:
            x = x[:, ::stride, ::stride]  # not the kernel's stride, for the reason in resnet.py
            x = convolve(x, f"{name}_downsample_0", f"{name}_downsample_1")
        return layers.ReLU()(x + y)

    pixels = keras.Input(shape, name="pixels")
    x = layers.Rescaling((1 / 255 / DEVIATION).tolist(), (-MEAN / DEVIATION).tolist())(pixels)
    x = layers.ZeroPadding2D()(layers.ReLU()(convolve(x, "conv1", "bn1", 2)))
    x = layers.MaxPooling2D(3, 2)(x)
    for stage in range(1, 5):
        names = (f"layer{stage}_{i}" for i in itertools.count())
        for i, name in enumerate(itertools.takewhile(lambda x: f"{x}_conv1" in kernels, names)):
            x = block(x, name, 2 if stage > 1 and i == 0 else 1)
    features = layers.GlobalAveragePooling2D()(x)
    return keras.Model(
        pixels, layers.Dense(classes, dtype="float32", name="logits")(features), name="resnet"
    )
