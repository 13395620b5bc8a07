"""The trainer that both recipes share."""

import dataclasses
import functools
import importlib
import platform
import shlex
from pathlib import Path
from typing import Any

import keras

import adam_hp_tf
from adam_hp_tf import rule

from . import models, report
from .config import Config, RecipeError
from .data import batches, images, text
from .devices import Devices, connect
from .folder import RunFolder, replacing, write_json
from .supervisor import Supervisor

# These may change on a resume. The data is compared by its checksum, not by where it lies.
HARMLESS = "preset output_dir data_dir data_path tpu checkpoint_every eval_every monitor_every"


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
    folder, settings = RunFolder(Path(str(config.output_dir))), settings_of(config, data)
    folder.check(settings)
    keras.utils.set_random_seed(config.seed)
    keras.config.set_dtype_policy(config.precision)
    with devices.scope():
        model = compiled_model(config, data, devices)
        progress = folder.restore(model)
        if devices.is_chief:
            write_json(folder.settings, settings)
            folder.rewind_events(progress["event_sizes"])
            print(
                f"{model.count_params():,} parameters, {config.steps:,} updates "
                f"({progress['step']:,} done), in {folder.path}"
            )
        size, callbacks = config.batch_size, []
        if devices.is_chief and config.monitor_every != 0:
            probed = batches.probing(data, config.seed, size)
            callbacks.append(
                adam_hp_tf.ConvergenceMonitor(
                    folder.monitor_events, probed, every=config.monitor_every
                )
            )
        if progress["step"] < config.steps:
            supervisor = Supervisor(
                config, folder, devices, batches.validation(data, size), progress
            )
            remaining = batches.training(data, config.seed, size, progress["step"], config.steps)
            with supervisor.watching():
                model.fit(remaining, shuffle=False, verbose=0, callbacks=[*callbacks, supervisor])
    packages = ("keras", keras.backend.backend(), "numpy")
    return model, {
        "steps": config.steps,
        "beta_2": getattr(model.optimizer, "inner_optimizer", model.optimizer).beta_2,
        "parameters": model.count_params(),
        **{name: progress[name] for name in ("val_loss", "val_accuracy", "seconds")},
        "labels": data.labels,
        "config": dataclasses.asdict(config),
        "versions": {"python": platform.python_version(), "adam-hp-tf": adam_hp_tf.__version__}
        | {name: importlib.import_module(name).__version__ for name in packages},
    }


def settings_of(config: Config, data: batches.Data) -> dict[str, Any]:
    """All that decides a run's result."""
    fields = dataclasses.asdict(config)
    return {
        f"--{name}": value for name, value in fields.items() if name not in HARMLESS.split()
    } | {
        "the checksum of the data (--data_path or --dataset)": data.checksum,
        "KERAS_BACKEND": keras.backend.backend(),
    }


def build_model(config: Config, data: Any, replicas: int = 1) -> keras.Model:
    if config.recipe == "transformer":
        return models.transformer(data.labels, config.depth, config.width, config.dropout)
    classes = len(data.labels)
    synchronized = replicas > 1 and keras.backend.backend() == "tensorflow"  # JAX always is
    return models.resnet(
        data.shape, classes, config.depth, config.width, config.pool_stem, synchronized
    )


def compiled_model(config: Config, data: batches.Data, devices: Devices) -> keras.Model:
    model, optimizer = build_model(config, data, devices.replicas), build_optimizer(config)
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma", "taps"])
    model.compile(
        optimizer,
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        # Unlike the loss, a weighted metric leaves the padding out of its mean.
        weighted_metrics=[
            keras.metrics.SparseCategoricalCrossentropy("crossentropy", from_logits=True),
            keras.metrics.SparseCategoricalAccuracy("accuracy"),
        ],
    )
    model.optimizer.build(model.trainable_variables)
    return model


def build_optimizer(config: Config) -> keras.optimizers.Optimizer:
    if config.optimizer == "adam_hp":
        names = ("c0", "variant", "schedule", "learning_rate", "weight_decay")
        try:
            return adam_hp_tf.AdamHP(config.steps, **{n: getattr(config, n) for n in names})
        except ValueError as error:
            reason = str(error).partition(". Received")[0].replace("`horizon`", "`steps`")
            raise RecipeError(f"--{reason.replace('`', '')}.") from None
    rate = 1e-3 if config.learning_rate is None else config.learning_rate
    if config.schedule == "cosine":
        warmup = round(rule.WARMUP * config.steps)
        rate = keras.optimizers.schedules.CosineDecay(
            0.0, config.steps - warmup, alpha=0.01, warmup_target=rate, warmup_steps=warmup
        )
    baseline = {"adam": keras.optimizers.Adam, "adamw": keras.optimizers.AdamW}[config.optimizer]
    if config.weight_decay is not None:
        baseline = functools.partial(baseline, weight_decay=config.weight_decay)
    return baseline(rate)
