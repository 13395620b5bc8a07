"""The trainer that both recipes share."""

import dataclasses
import importlib
import platform
import shlex
from pathlib import Path
from typing import Any

import keras
import numpy as np

from adam_hp_tf import ConvergenceMonitor, __version__
from adam_hp_tf._keras import unwrapped

from .. import models
from ..config import Config, RecipeError
from ..data import batches, images, text
from ..use import scoring, writing
from . import remote, report, starting
from .building import build_model, compiled_model
from .devices import Devices, connect
from .folder import BEST, LAST, RESULT, RunFolder, claim, read_json, replacing, write_json
from .supervisor import Supervisor

# These may change on a resume. The data is compared by its checksum, not by where it lies.
HARMLESS = "preset output_dir data_dir data_path tpu checkpoint_every eval_every monitor_every"
HARMLESS += " deterministic"
CHECKSUM = "the checksum of the data (--data_path or --dataset)"


def train(config: Config) -> None:
    """Trains, and leaves the models, `report.png` and `result.json` in `config.output_dir`."""
    with remote.local(str(config.output_dir)) as path:
        config, folder = dataclasses.replace(config, output_dir=str(path)), RunFolder(path)
        devices, data = connect(config), load_data(config)
        if devices.is_chief:
            print(data.description)
        if folder.is_finished:
            claim_folder(f"adam-hp-{config.recipe}", config, data, devices)
            print("This run has finished already, and is left as it is.")
        else:
            finish(config, data, devices, folder)
        if devices.is_chief:
            print_result(read_json(path / RESULT), path)


def finish(config: Config, data: Any, devices: Devices, folder: RunFolder) -> None:
    trained, result = fit(config, data, devices, folder)
    if not devices.is_chief:
        return
    save_model(config, data, trained.get_weights(), folder.path / LAST)
    best = save_model(
        config, data, folder.best_weights or trained.get_weights(), folder.path / BEST
    )
    if test := getattr(data, "test", None):
        scores = scoring.on_images(best, data.labels, test, "The test split")
        result |= {f"test_{name}": scores[name] for name in ("loss", "accuracy")}
    report.draw_run(folder, f"{config.recipe}, {config.optimizer}, T = {config.steps:,}")
    write_json(folder.path / RESULT, result)
    images.discard_decoded(folder.path)
    remote.send()
    if config.recipe == "transformer":
        print(
            "", writing.printable(models.sample(best, data.prompt, seed=config.seed)), "", sep="\n"
        )


def save_model(config: Config, data: Any, weights: list[np.ndarray], path: Path) -> keras.Model:
    """A copy on one device, which loads without AdamHP or a strategy."""
    (model := build_model(config, data, starting.start_of(config))).set_weights(weights)
    with replacing(path) as partial:
        model.save(partial)
    return model


def print_result(result: dict[str, Any], folder: Path) -> None:
    print(f"Validation loss {result['val_loss']:.4f}, accuracy {result['val_accuracy']:.2%}.")
    if (best := result.get("best_step", result["steps"])) != result["steps"]:
        print(
            f"It was lower at update {best:,}: {result['best_val_loss']:.4f}. That model is "
            f"{BEST}, which the other commands use. The last is {LAST}."
        )
    if "test_loss" in result:
        print(f"Test loss {result['test_loss']:.4f}, accuracy {result['test_accuracy']:.2%}.")
    print("To see the curves, run this and open http://localhost:6006/#custom_scalars")
    print(shlex.join(["tensorboard", "--logdir", remote.shown(folder)]))


def load_data(config: Config) -> Any:
    if config.recipe == "transformer":
        return text.load(config)
    start = starting.start_of(config)
    if start and config.data_path and not config.image_size:
        config = dataclasses.replace(config, image_size=start.image_size)
    return images.load(config, in_colour=bool(start and start.is_timm))


def fit(
    config: Config, data: batches.Data, devices: Devices, folder: RunFolder | None = None
) -> tuple[keras.Model, dict[str, Any]]:
    """Trains from the folder's checkpoint, if it has one, to `config.steps`."""
    folder, start = folder or RunFolder(Path(str(config.output_dir))), starting.start_of(config)
    keras.utils.set_random_seed(config.seed)
    keras.config.set_dtype_policy(config.precision)
    with devices.scope():
        model = compiled_model(config, data, start, devices)
        claim_folder(f"adam-hp-{config.recipe}", config, data, devices)
        progress = folder.restore(model)
        if start and not progress["step"]:
            starting.assign(model, start, data, config)
        if devices.is_chief:
            folder.rewind_events(progress["event_sizes"])
            print(
                f"{model.count_params():,} parameters, {config.steps:,} updates "
                f"({progress['step']:,} done), in {remote.shown(folder.path)}"
            )
        if progress["step"] < config.steps:
            validation = batches.validation(data, config.batch_size)
            go_on(model, data, Supervisor(config, folder, devices, validation, progress))
    return model, result_of(model, config, data, progress)


def go_on(model: keras.Model, data: batches.Data, supervisor: Supervisor) -> None:
    config, callbacks = supervisor.config, [supervisor]
    size, done = config.batch_size, supervisor.progress["step"]
    if supervisor.devices.is_chief and config.monitor_every != 0:
        events, probed = supervisor.folder.monitor_events, batches.probing(data, config.seed, size)
        # First, so that a checkpoint counts the events of its own update.
        callbacks.insert(0, ConvergenceMonitor(events, probed, every=config.monitor_every))
    remaining = batches.training(data, config.seed, size, done, config.steps)
    with supervisor.watching():
        model.fit(remaining, shuffle=False, verbose=0, callbacks=callbacks)


def result_of(
    model: keras.Model, config: Config, data: batches.Data, progress: dict[str, Any]
) -> dict[str, Any]:
    packages = ("keras", keras.backend.backend(), "numpy")
    return {
        "steps": config.steps,
        "beta_2": unwrapped(model.optimizer).beta_2,
        "parameters": model.count_params(),
        **{name: progress[name] for name in ("val_loss", "val_accuracy", "seconds")},
        "best_step": progress.get("best_step", config.steps),
        "best_val_loss": progress.get("best_val_loss", progress["val_loss"]),
        "labels": data.labels,
        "config": dataclasses.asdict(config) | {"output_dir": remote.shown(config.output_dir)},
        "versions": {"python": platform.python_version(), "adam-hp-tf": __version__}
        | {name: importlib.import_module(name).__version__ for name in packages},
    }


def claim_folder(command: str, config: Config, data: batches.Data, devices: Devices) -> None:
    try:
        claim(Path(str(config.output_dir)), command, settings_of(config, data), devices.is_chief)
    except RecipeError as error:
        is_help_text = config.recipe == "transformer" and not (config.data_path or config.dataset)
        if is_help_text and CHECKSUM in str(error):
            raise RecipeError(f"{error} {text.FROM_ANOTHER_PYTHON}") from None
        raise
    if isinstance(data, images.Images) and devices.is_chief and not (data.folder / RESULT).exists():
        data.keep_for_a_resume()


def settings_of(config: Config, data: batches.Data) -> dict[str, Any]:
    """All that decides a run's result."""
    fields = dataclasses.asdict(config).items()
    flags = {f"--{name}": value for name, value in fields if name not in HARMLESS.split()}
    return flags | {CHECKSUM: data.checksum, "KERAS_BACKEND": keras.backend.backend()}
