"""What the commands share: flags, a quiet start, and errors in one line."""

import contextlib
import dataclasses
import importlib
import io
import logging
import math
import os
import sys
import time
import uuid
from collections.abc import Collection, Generator, Mapping
from pathlib import Path
from typing import Any

from absl import flags
from absl.flags import DEFINE_boolean, DEFINE_enum, DEFINE_float, DEFINE_integer, DEFINE_string

from .config import BASELINES, VARIANTS, Config, RecipeError

# By name: absl's function that defines the flag, and its arguments after the default.
type Flags = Mapping[str, tuple[Any, ...]]

MOST = 2**31 - 2
ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
FLAGS: dict[str, tuple[Any, ...]] = {
    "dataset": (DEFINE_string, "A TFDS dataset, in place of the preset's."),
    "data_dir": (DEFINE_string, "TFDS's folder."),
    "data_path": (DEFINE_string, "Your own data: a subfolder of images per class, or a text file."),
    "init_from": (DEFINE_string, "An earlier run, whose model and settings this one starts from."),
    "depth": (DEFINE_integer, "A ResNet's layers (6n + 2), or a Transformer's blocks.", 1, 1202),
    "width": (DEFINE_integer, "Channels in a ResNet's first stage, or a Transformer.", 1, 16384),
    "steps": (DEFINE_integer, "The number of updates: the horizon T.", 1, MOST),
    "batch_size": (DEFINE_integer, "Examples in an update, over all devices.", 1, 2**20),
    "seed": (DEFINE_integer, "Seeds the weights, the batches and dropout.", 0, MOST),
    "optimizer": (DEFINE_enum, ["adam_hp", *BASELINES], "AdamHP, or a baseline from Keras."),
    "variant": (DEFINE_enum, VARIANTS, "AdamHP's algorithm."),
    "c0": (DEFINE_float, "AdamHP's step constant: the learning rate is c0/√T.", 0),
    "learning_rate": (DEFINE_float, "The learning rate itself, in place of --c0.", 0),
    "schedule": (DEFINE_enum, ["constant", "cosine"], "How the learning rate moves."),
    "weight_decay": (DEFINE_float, "Decoupled weight decay, on kernels and embeddings.", 0),
    "precision": (DEFINE_enum, ["float32", "mixed_float16", "mixed_bfloat16"], "The dtype policy."),
    "strategy": (DEFINE_enum, ["auto", "mirrored", "multi_worker", "tpu"], "The devices to use."),
    "tpu": (DEFINE_string, "`local`, for the TPU of the machine that runs this."),
    "deterministic": (
        DEFINE_boolean,
        "The same bits in every run on a GPU too, at a cost in speed.",
    ),
    "output_dir": (
        DEFINE_string,
        "A folder or gs:// URL; by default new in runs/. Old ones resume.",
    ),
    "checkpoint_every": (DEFINE_integer, "Updates between checkpoints.", 1, MOST),
    "eval_every": (DEFINE_integer, "Updates between validations; by default a fifth.", 1, MOST),
    "monitor_every": (DEFINE_integer, "Updates between the monitor's points. 0 is off.", 0, MOST),
}
RUN_FLAGS: dict[str, tuple[Any, ...]] = {
    "run": (DEFINE_string, "The folder of a finished run or sweep."),
    "last": (DEFINE_boolean, "Takes the run's last model in place of its best."),
}


def parse(
    usage: str | None, definitions: Flags, required: Collection[str] = (), rest: str = ""
) -> dict[str, Any]:
    """The flags that were given on the command line, and under `rest` the other arguments."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack β or a class's name
    values = flags.FlagValues()
    for name, (define, *arguments) in definitions.items():
        define(name, None, *arguments, flag_values=values)
    if {"--help", "-h", "--helpfull"} & set(sys.argv):
        sys.stdout.write("\n".join([str(usage), *values.get_help().strip().splitlines()[1:], ""]))
        sys.exit(0)
    try:
        if (extra := values(sys.argv)[1:]) and not rest:
            raise RecipeError(f"Unexpected argument {extra[0]!r}. Flags look like --steps=300.")
    except flags.Error as error:
        raise RecipeError(str(error)) from None
    given = {name: values[name].value for name in definitions if values[name].present}
    for name, value in given.items():
        is_empty = value in ("", []) and name != "prompt"
        if is_empty or (isinstance(value, float) and not math.isfinite(value)):
            raise RecipeError(f"--{name} cannot be {value!r}.")
    if missing := [name for name in required if name not in given]:
        raise RecipeError(f"Give --{missing[0]}. --help says more.")
    return given | ({rest: extra} if rest else {})


def new_folder(name: str) -> str:
    """A path under runs/ that no other run has."""
    return str(Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"))


def import_quietly(module: str, wants_tpu: bool = False) -> Any:
    """Imports a module of this package, without what TensorFlow prints as it loads."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # TensorFlow takes oneDNN only on the newest processors, but it speeds up the others as well.
    os.environ.setdefault(ONEDNN, "1")
    if not wants_tpu:  # JAX would ask a cloud's metadata server, as it must on a real TPU
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    console = os.dup(2)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        importlib.import_module("tensorflow").config.list_physical_devices()
        return importlib.import_module(module, __package__)
    finally:
        os.dup2(console, 2)
        os.close(console)
        for name in ("tensorflow", "absl"):
            logging.getLogger(name).setLevel(logging.ERROR)


@contextlib.contextmanager
def errors_in_one_line() -> Generator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (RecipeError, OSError) as error:
        sys.exit(f"Error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def train(usage: str | None, presets: Mapping[str, Config], extra: Flags) -> None:
    """The `main` of a training command."""
    with errors_in_one_line():
        preset = {"preset": (DEFINE_enum, list(presets), "The settings that other flags override.")}
        given = parse(usage, {**preset, **FLAGS, **extra})
        config = configured(presets, given)
        folder = config.output_dir or new_folder(f"{config.recipe}-{config.preset}")
        training = import_quietly(".run.training", bool(config.tpu))
        training.train(dataclasses.replace(config, output_dir=folder))


def configured(presets: Mapping[str, Config], given: dict[str, Any]) -> Config:
    if "init_from" in given and "pretrained" not in given:
        starting = import_quietly(".run.starting", "tpu" in given)
        given = starting.inherited(presets["quick"].recipe, given)
    name = given.get("preset", "fine_tune" if "pretrained" in given else "quick")
    config = presets[name].with_flags(given | {"preset": name})
    if config.recipe == "resnet" and not (config.dataset or config.data_path or config.image_size):
        os.environ.setdefault(ONEDNN, "0")  # it has no quick kernel for digits of 8 pixels
    return config
