"""A user's folder of images, with a subfolder for each class."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..config import RecipeError

SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}


def find(root: Path) -> dict[str, list[Path]]:
    """The images of each class. Hidden files, and files of other kinds, are passed over."""
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise RecipeError(f"--data_path={root} {problem}.")
    folders = sorted((p for p in root.iterdir() if p.is_dir()), key=_alphabetical)
    found = {
        f.name: sorted((p for p in f.rglob("*") if _is_image(p, root)), key=_alphabetical)
        for f in folders
    }
    classes = {name: paths for name, paths in found.items() if paths}
    if len(classes) < 2:
        raise RecipeError(
            f"--data_path={root} needs two or more subfolders of images, one for each class, "
            f"and has {len(classes)}."
        )
    for name, paths in classes.items():
        if len(paths) < 2:
            raise RecipeError(f"{root / name} needs two images: to train on, and to validate on.")
    return classes


def read(path: Path, size: int) -> np.ndarray:
    """Upright RGB pixels of size × size, with white behind what is transparent."""
    try:
        with Image.open(path) as file:
            file.draft(None, (4 * size, 4 * size))  # a large JPEG decodes faster when reduced
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype("uint8"))
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RecipeError(f"{path} cannot be read as an image: {error}") from None
    return np.asarray(image.resize((size, size)))


def _is_image(path: Path, root: Path) -> bool:
    hidden = any(
        part.startswith((".", "__MACOSX", "@eaDir")) for part in path.relative_to(root).parts
    )
    return path.suffix.lower() in SUFFIXES and not hidden and not path.is_dir()


def _alphabetical(path: Path) -> tuple[str, str]:
    return path.as_posix().casefold(), path.as_posix()
