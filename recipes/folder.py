"""A run's folder. Each file appears whole or not at all, whenever the run is killed."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from .config import RecipeError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path` in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    yield partial
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise RecipeError(f"{path} is damaged: {error}") from None


def refuse_changes(path: Path, settings: dict[str, Any]) -> None:
    """Raises if `settings`, keyed by how a user sets them, differ from those saved at `path`."""
    saved = read_json(path)
    changes = [
        f"{k} was {saved[k]} and is now {v}" for k, v in settings.items() if saved.get(k, v) != v
    ]
    if changes:
        raise RecipeError(
            f"{path.parent} cannot be resumed: {'; '.join(changes)}. "
            "Undo that, or give another --output_dir."
        )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / "settings.json"
        self.checkpoint = path / "checkpoint.npz"
        self.training_events, self.monitor_events = path / "training", path / "monitor"

    def check(self, settings: dict[str, Any]) -> None:
        """Refuses a folder in which this run would overwrite something else."""
        if self.checkpoint.exists():
            refuse_changes(self.settings, settings)
        elif not self.settings.exists():
            ours = ["training", "monitor", "model.keras", "result.json", "report.png"]
            if taken := [name for name in ours if (self.path / name).exists()]:
                raise RecipeError(f"--output_dir={self.path} has a {taken[0]} that is not a run's.")

    def save(self, model: keras.Model, progress: dict[str, Any]) -> None:
        variables, optimizer = _state_of(model)
        own: dict[str, Any] = {}
        optimizer.save_own_variables(own)
        arrays = {f"optimizer/{key}": value for key, value in own.items()}
        arrays |= {f"model/{i}": keras.ops.convert_to_numpy(x) for i, x in enumerate(variables)}
        sizes = {
            path.relative_to(self.path).as_posix(): path.stat().st_size for path in self._events()
        }
        with replacing(self.checkpoint) as partial:
            np.savez(partial, progress=json.dumps(progress | {"event_sizes": sizes}), **arrays)

    def restore(self, model: keras.Model) -> dict[str, Any]:
        """Loads the checkpoint, if there is one, and returns the progress saved with it."""
        if not self.checkpoint.exists():
            return {"step": 0, "seconds": 0.0, "event_sizes": {}}
        try:
            with np.load(self.checkpoint) as file:
                arrays = dict(file)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise RecipeError(f"{self.checkpoint} is damaged: {error}") from None
        variables, optimizer = _state_of(model)
        for i, variable in enumerate(variables):
            variable.assign(arrays[f"model/{i}"])
        own = {
            k.removeprefix("optimizer/"): v for k, v in arrays.items() if k.startswith("optimizer/")
        }
        optimizer.load_own_variables(own)
        return json.loads(arrays["progress"].item())

    def rewind_events(self, sizes: dict[str, int]) -> None:
        """Cuts off what was logged after the checkpoint, since it will be logged again."""
        for path in self._events():
            size = sizes.get(path.relative_to(self.path).as_posix())
            if size is None:
                path.unlink()
            elif path.stat().st_size > size:
                os.truncate(path, size)

    def _events(self) -> list[Path]:
        return [
            p for f in (self.training_events, self.monitor_events) for p in f.glob("*tfevents*")
        ]


def _state_of(model: keras.Model) -> tuple[list[keras.Variable], keras.optimizers.Optimizer]:
    """`variables`, unlike Keras's own files, includes the state of dropout's seeds."""
    optimizer = model.optimizer
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        scale = [optimizer.step_counter, optimizer.dynamic_scale]
        return model.variables + scale, optimizer.inner_optimizer
    return model.variables, optimizer
