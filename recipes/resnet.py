"""Trains a ResNet with AdamHP, with β₂ = 1 − 1/steps.

Presets:
  quick          scikit-learn's digits, no download: about 99%
  fashion_mnist  Fashion-MNIST from TFDS: about 94%
  cifar10        CIFAR-10 from TFDS with ResNet-20, for a GPU; not measured
  fine_tune      the default with --pretrained, for a few hundred photos in --data_path
"""

import functools

from absl.flags import DEFINE_boolean, DEFINE_integer, DEFINE_string

from . import cli
from .config import Config

_preset = functools.partial(Config, "resnet")

PRESETS = {
    "quick": _preset(None, depth=8, width=16, steps=600, batch_size=64, c0=0.2),
    "fashion_mnist": _preset(
        "fashion_mnist",
        depth=8,
        width=32,
        pool_stem=True,  # on a CPU, twice the width at half the size is the better buy
        steps=9400,  # 20 epochs
        batch_size=128,
        c0=0.4,
        weight_decay=0.1,
        flip=True,
    ),
    "cifar10": _preset(
        "cifar10",
        # The model, length, batch and augmentation of He et al. (2016).
        depth=20,
        width=16,
        steps=64_000,
        batch_size=128,
        shift=4,
        flip=True,
        c0=0.5,
        weight_decay=0.05,
    ),
    "fine_tune": _preset(
        None,
        pretrained="timm/resnet18.a1_in1k",
        depth=8,  # these two are unused
        width=16,
        image_size=128,
        steps=440,
        batch_size=16,
        shift=12,
        flip=True,
        c0=0.02,
        monitor_every=0,  # its looks would add much to so few updates
    ),
}
FLAGS = {
    "pretrained": (DEFINE_string, "A timm ResNet to fine-tune: its name, or a .safetensors file."),
    "image_size": (DEFINE_integer, "The side that images are resized to; 32 for yours.", 4, 1024),
    "flip": (DEFINE_boolean, "Whether to mirror training images at random."),
}


def main() -> None:
    cli.train(__doc__, PRESETS, FLAGS)


if __name__ == "__main__":
    main()
