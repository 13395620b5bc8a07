"""A finished run, as the commands that use its model open it."""

import sys
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import keras

from .. import models  # noqa: F401  (registers the layers)
from ..config import RecipeError
from . import remote
from .folder import BEST, CHECKPOINT, LAST, RESULT, read_json


class Run(NamedTuple):
    model: keras.Model
    labels: Any  # in the order of the logits
    config: dict[str, Any]


def open_run(location: str, flag: str = "--run", recipe: str = "", last: bool = False) -> Run:
    """With its best model. A run from version 0.1.0 has only its last."""
    with remote.local(location, only=(RESULT, BEST, LAST)) as folder:
        result = _result(folder, f"{flag}={location}", recipe)
        uses_best = (folder / BEST).exists() and not (last and (folder / LAST).exists())
        is_earlier = result.get("best_step", result.get("steps")) != result.get("steps")
        if uses_best and is_earlier and flag == "--run":
            print(
                f"Using {BEST}, from update {result['best_step']:,} of {result['steps']:,}.",
                file=sys.stderr,
            )
        path = folder / (BEST if uses_best else LAST)
        try:
            model = keras.saving.load_model(path, compile=False)
        except ValueError, KeyError, OSError, zipfile.BadZipFile:
            problem = "is damaged" if path.exists() else "is missing"
            raise RecipeError(f"{remote.shown(path)} {problem}.") from None
    return Run(model, result["labels"], result["config"])


def config_of(location: str, flag: str, recipe: str) -> dict[str, Any]:
    """Without loading the model, after which a backend's devices can no longer be set up."""
    with remote.local(location, only=(RESULT,)) as folder:
        return _result(folder, f"{flag}={location}", recipe)["config"]


def _result(folder: Path, source: str, recipe: str) -> dict[str, Any]:
    if not (folder / RESULT).is_file():
        problem = "is not a run's folder" if folder.exists() else "does not exist"
        if (folder / CHECKPOINT).exists():
            problem = "has not finished. Run its command again to resume it"
        raise RecipeError(f"{source} {problem}.")
    result = read_json(folder / RESULT)
    if not (isinstance(result, dict) and {"labels", "config"} <= result.keys()):
        raise RecipeError(f"{source} holds no model from one of the recipes.")
    if recipe and (theirs := result["config"]["recipe"]) != recipe:
        raise RecipeError(f"{source} is a {theirs}'s run, and this needs a {recipe}'s.")
    return result
