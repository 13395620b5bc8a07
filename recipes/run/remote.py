"""A run's folder at a URL, such as gs://bucket/run. The run works in a local copy of it."""

import contextlib
import tempfile
from collections.abc import Collection, Generator
from pathlib import Path

import tensorflow as tf

from ..config import RecipeError

files = tf.io.gfile
LOCAL_ONLY = ".", "decoded"
_copies: dict[Path, Copy] = {}


class Copy:
    def __init__(self, url: str, folder: Path, only: Collection[str]) -> None:
        self.url, self.folder = url.rstrip("/"), folder
        with self._errors():
            for parent, _, names in files.walk(self.url) if files.isdir(self.url) else ():
                for source in (f"{parent.rstrip('/')}/{name}" for name in names):
                    path = folder / source.removeprefix(self.url).lstrip("/")
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.touch()
                    if not only or path.relative_to(folder).as_posix() in only:
                        files.copy(source, str(path), overwrite=True)
        self.sent = self._stamps()

    def send(self) -> None:
        """The newest last, so that a checkpoint or a result never arrives before its events."""
        stamps = self._stamps()
        with self._errors():
            for name in self.sent.keys() - stamps.keys():
                files.remove(f"{self.url}/{name}")
            for name in sorted(stamps, key=stamps.__getitem__):
                if stamps[name] != self.sent.get(name):
                    files.makedirs(f"{self.url}/{name}".rpartition("/")[0])
                    files.copy(str(self.folder / name), f"{self.url}/{name}", overwrite=True)
        self.sent = stamps

    def _stamps(self) -> dict[str, tuple[int, int]]:
        paths = (
            x for x in self.folder.rglob("*") if x.is_file() and not x.name.startswith(LOCAL_ONLY)
        )
        stats = {path.relative_to(self.folder).as_posix(): path.stat() for path in paths}
        return {name: (stat.st_mtime_ns, stat.st_size) for name, stat in stats.items()}

    @contextlib.contextmanager
    def _errors(self) -> Generator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            raise RecipeError(f"{self.url} cannot be reached: {error.message}") from None


@contextlib.contextmanager
def local(location: str, only: Collection[str] = ()) -> Generator[Path]:
    """The folder itself, or a copy that lasts as long as this context.

    With `only`, the copy's other files are empty.
    """
    if "://" not in location:
        yield Path(location)
        return
    if (scheme := location.partition("://")[0]) not in (known := files.get_registered_schemes()):
        offered = ", ".join(f"{name}://" for name in sorted(known) if name)
        raise RecipeError(f"{location}: {scheme}:// is not offered. These are: {offered}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        _copies[folder] = Copy(location, folder, only)
        try:
            yield folder
        finally:
            del _copies[folder]


def send() -> None:
    for copy in _copies.values():
        copy.send()


def shown(path: Path | str | None) -> str:
    """As the user knows it."""
    text = str(path)
    for folder, copy in _copies.items():
        text = text.replace(str(folder), copy.url)
    return text
