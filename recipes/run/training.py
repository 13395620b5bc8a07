"""The trainer that both recipes share."""

import dataclasses
import importlib
import platform
import shlex
from pathlib import Path
from typing import Any

import keras

from adam_hp_tf import ConvergenceMonitor, __version__
from adam_hp_tf._keras import unwrapped

from .. import models
from ..config import Config, RecipeError
from ..data import batches, images, text
from . import report
from .building import build_model, compiled_model
from .devices import Devices, connect
from .folder import RunFolder, claim, replacing, write_json
from .supervisor import Supervisor

# These may change on a resume. The data is compared by its checksum, not by where it lies.
HARMLESS = "preset output_dir data_dir data_path tpu checkpoint_every eval_every monitor_every"
CHECKSUM = "the checksum of the data (--data_path or --dataset)"


def train(config: Config) -> None:
    """Trains, and leaves the model, `report.png` and `result.json` in `config.output_dir`."""
    devices = connect(config)
    data = load_data(config)
    trained, result = fit(config, data, devices)
    if not devices.is_chief:
        return
    folder = RunFolder(Path(str(config.output_dir)))
    # A copy on one device, which loads without AdamHP or a strategy.
    model = build_model(config, data)
    model.set_weights(trained.get_weights())
    with replacing(folder.path / "model.keras") as partial:
        model.save(partial)
    report.draw_run(folder, f"{config.recipe}, {config.optimizer}, T = {config.steps:,}")
    write_json(folder.path / "result.json", result)
    if config.recipe == "transformer":
        written = models.sample(model, data.prompt, seed=config.seed)
        print("", "".join(c for c in written if c.isprintable() or c in "\n\t"), "", sep="\n")
    print(f"Validation loss {result['val_loss']:.4f}, accuracy {result['val_accuracy']:.2%}.")
    print("To see the curves, run this and open http://localhost:6006/#custom_scalars")
    print(shlex.join(["tensorboard", "--logdir", str(folder.path)]))


def load_data(config: Config) -> Any:
    return {"resnet": images, "transformer": text}[config.recipe].load(config)


def fit(config: Config, data: batches.Data, devices: Devices) -> tuple[keras.Model, dict[str, Any]]:
    """Trains from the folder's checkpoint, if it has one, to `config.steps`."""
    folder = RunFolder(Path(str(config.output_dir)))
    keras.utils.set_random_seed(config.seed)
    keras.config.set_dtype_policy(config.precision)
    with devices.scope():
        model = compiled_model(config, data, devices)
        claim_folder(f"adam-hp-{config.recipe}", config, data, devices)
        progress = folder.restore(model)
        if devices.is_chief:
            folder.rewind_events(progress["event_sizes"])
            print(
                f"{model.count_params():,} parameters, {config.steps:,} updates "
                f"({progress['step']:,} done), in {folder.path}"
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
        "labels": data.labels,
        "config": dataclasses.asdict(config),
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


def settings_of(config: Config, data: batches.Data) -> dict[str, Any]:
    """All that decides a run's result."""
    fields = dataclasses.asdict(config).items()
    flags = {f"--{name}": value for name, value in fields if name not in HARMLESS.split()}
    return flags | {CHECKSUM: data.checksum, "KERAS_BACKEND": keras.backend.backend()}
