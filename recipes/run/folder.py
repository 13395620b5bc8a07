"""A run's folder. Each file appears whole or not at all, whenever the run is killed."""

import contextlib
import json
import os
import shlex
import zipfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ..config import RecipeError

SETTINGS = "settings.json"
CHECKPOINT = "checkpoint.npz"
RESULTS = (CHECKPOINT, "model.keras", "result.json", "report.png")
EVENTS = ("training", "monitor")


@contextlib.contextmanager
def replacing(path: Path) -> Generator[Path]:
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


def claim(folder: Path, command: str, settings: dict[str, Any], is_chief: bool = True) -> None:
    """Marks a folder as the command's. `settings` are keyed by how a user sets them."""
    _refuse_overwriting(folder, command, settings)
    if is_chief:
        write_json(folder / SETTINGS, {"command": command} | settings)


def _refuse_overwriting(folder: Path, command: str, settings: dict[str, Any]) -> None:
    elsewhere = "Give another --output_dir."
    if not (folder / SETTINGS).exists():
        if taken := [name for name in (*RESULTS, *EVENTS) if (folder / name).exists()]:
            raise RecipeError(f"{folder} has a {taken[0]} that is not a run's. {elsewhere}")
        return
    saved = read_json(folder / SETTINGS)
    if not isinstance(saved, dict) or saved.get("command") != command:
        raise RecipeError(f"{folder} has a {SETTINGS} that is not from `{command}`. {elsewhere}")
    changes = [
        f"{k} was {saved[k]} and is now {v}" for k, v in settings.items() if saved.get(k, v) != v
    ]
    # Until something is saved, a run may start over with other settings.
    results = [*(folder / name for name in RESULTS), *folder.glob(f"*/{SETTINGS}")]
    if changes and any(path.exists() for path in results):
        advice = "Undo that, or give another --output_dir."
        raise RecipeError(f"{folder} cannot be resumed: {'; '.join(changes)}. {advice}")


def how_to_resume(folder: Path | str | None) -> str:
    return f"To resume, run it again with {shlex.quote(f'--output_dir={folder}')}"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / CHECKPOINT
        self.training_events, self.monitor_events = (path / name for name in EVENTS)

    def save(self, model: keras.Model, progress: dict[str, Any]) -> None:
        variables, optimizer = _state_of(model)
        own: dict[str, Any] = {}
        optimizer.save_own_variables(own)
        arrays = {f"optimizer/{key}": value for key, value in own.items()}
        arrays |= {f"model/{i}": keras.ops.convert_to_numpy(x) for i, x in enumerate(variables)}
        sizes = {name: path.stat().st_size for name, path in self._events().items()}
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
        prefix = "optimizer/"
        own = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
        optimizer.load_own_variables(own)
        return json.loads(arrays["progress"].item())

    def rewind_events(self, sizes: dict[str, int]) -> None:
        """Cuts off what was logged after the checkpoint, since it will be logged again."""
        for name, path in self._events().items():
            if name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[name]:
                os.truncate(path, sizes[name])

    def _events(self) -> dict[str, Path]:
        return {f"{f}/{p.name}": p for f in EVENTS for p in (self.path / f).glob("*tfevents*")}


def _state_of(model: keras.Model) -> tuple[list[keras.Variable], keras.optimizers.Optimizer]:
    """`variables`, unlike Keras's own files, includes the state of dropout's seeds."""
    optimizer = model.optimizer
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        scale = [optimizer.step_counter, optimizer.dynamic_scale]
        return model.variables + scale, optimizer.inner_optimizer
    return model.variables, optimizer
