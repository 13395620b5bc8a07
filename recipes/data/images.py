"""Images with labels. They are decoded once into a file, and read from it batch by batch."""

import functools
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from ..config import Config, RecipeError
from . import catalogue, image_files
from .batches import Batch

DEFAULT_SIZE = 32
type Example = tuple[np.ndarray, int, bool]  # pixels, class, and whether it is for validation


class Images:
    def __init__(self, examples: Iterable[Example], labels: list[str], config: Config) -> None:
        self.labels, self.shift, self.flip = labels, config.shift, config.flip
        self.checksum, rows = 0, []
        # Beside the run, since the usual temporary folder may live in memory.
        folder = Path(config.output_dir or ".").absolute()
        nearest = next(p for p in (folder, *folder.parents) if p.is_dir())
        with tempfile.TemporaryFile(dir=nearest) as file:
            for pixels, label, is_held_out in examples:
                file.write(raw := pixels.tobytes())
                self.checksum = zlib.crc32(raw + b"%d" % label, self.checksum)
                self.shape = pixels.shape
                rows.append((label, is_held_out))
            file.flush()
            self.pixels = np.memmap(file, "uint8", "r", shape=(len(rows), *self.shape))
        self.classes, held_out = np.array(rows, "int32").T
        self.train, self.held_out = np.flatnonzero(held_out == 0), np.flatnonzero(held_out)

    @property
    def validation_size(self) -> int:
        return len(self.held_out)

    def training_batch(self, seed: tuple[int, ...], index: int, size: int) -> Batch:
        epochs, places = np.divmod(np.arange(index * size, (index + 1) * size), len(self.train))
        orders = [_order(seed, e, len(self.train))[places[epochs == e]] for e in np.unique(epochs)]
        rows = self.train[np.concatenate(orders)]
        rng = np.random.default_rng([*seed, index, 1])
        return self._augment(self.pixels[rows], rng), self.classes[rows]

    def validation_rows(self, rows: np.ndarray) -> Batch:
        chosen = self.held_out.take(rows, mode="clip")
        weights = (rows < len(self.held_out)).astype("float32")
        return np.array(self.pixels[chosen], "float32"), self.classes[chosen], weights

    def _augment(self, images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        count, height, width, _ = images.shape
        down, right = rng.integers(-self.shift, self.shift + 1, size=(2, count, 1))
        ys = np.clip(np.arange(height) + down, 0, height - 1)
        xs = np.clip(np.arange(width) + right, 0, width - 1)
        if self.flip:
            xs = np.where(rng.random((count, 1)) < 0.5, xs[:, ::-1], xs)
        moved = images[np.arange(count)[:, None, None], ys[:, :, None], xs[:, None, :]]
        return np.array(moved, "float32")


@functools.lru_cache(maxsize=2)
def _order(seed: tuple[int, ...], epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([*seed, epoch, 2]).permutation(count)


def load(config: Config) -> Images:
    source = _from_folder if config.data_path else _from_tfds if config.dataset else _digits
    return Images(*source(config), config)


def _resized(pixels: np.ndarray, size: int | None) -> np.ndarray:
    if size is None:
        return pixels
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    return np.atleast_3d(np.asarray(image.resize((size, size))))


def _digits(config: Config) -> tuple[Iterator[Example], list[str]]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.round(digits.images[..., None] * 255 / 16).astype("uint8")
    examples = (
        (_resized(image, config.image_size), label, i % 5 == 0)
        for i, (image, label) in enumerate(zip(images, digits.target, strict=True))
    )
    return examples, list("0123456789")


def _from_folder(config: Config) -> tuple[Iterator[Example], list[str]]:
    classes = image_files.find(Path(str(config.data_path)))
    examples = (
        (image_files.read(path, config.image_size or DEFAULT_SIZE), label, i % 10 == 0)
        for label, paths in enumerate(classes.values())
        for i, path in enumerate(paths)
    )
    return examples, list(classes)


def _from_tfds(config: Config) -> tuple[Iterator[Example], list[str]]:
    builder = catalogue.prepare(config)
    features = dict(builder.info.features.items())
    if "image" not in features or not hasattr(features.get("label"), "names"):
        raise RecipeError(f"--dataset={config.dataset} has no `image` with a class as its `label`.")
    shape, size = features["image"].shape, config.image_size
    if size is None and (None in shape[:2] or max(shape[:2]) > 2 * DEFAULT_SIZE):
        size = DEFAULT_SIZE
    held_out = next((x for x in ("validation", "test") if x in builder.info.splits), None)

    def examples() -> Iterator[Example]:
        for split in filter(None, ["train", held_out]):
            for i, example in enumerate(catalogue.examples(builder, split)):
                if example["label"] < 0:
                    raise RecipeError(f"--dataset={config.dataset} has no labels in `{split}`.")
                is_held_out = split == held_out if held_out else i % 10 == 0
                yield _resized(example["image"], size), example["label"], is_held_out

    return examples(), features["label"].names
