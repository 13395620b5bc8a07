"""What the commands share: flags, a quiet start, and errors in one line."""

import contextlib
import dataclasses
import importlib
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any

from absl import flags

from .config import BASELINES, VARIANTS, Config, RecipeError

type Define = Callable[..., Any]  # declares a flag, given `name` and `flag_values`


def _flag(define: Define, **options: Any) -> Define:
    return lambda name, values: define(name, default=None, flag_values=values, **options)


def text(help: str) -> Define:
    return _flag(flags.DEFINE_string, help=help)


def integer(help: str, least: int = 1, most: int = 2**31 - 2) -> Define:
    return _flag(flags.DEFINE_integer, help=help, lower_bound=least, upper_bound=most)


def real(help: str) -> Define:
    return _flag(flags.DEFINE_float, help=help, lower_bound=0)


def boolean(help: str) -> Define:
    return _flag(flags.DEFINE_boolean, help=help)


def one_of(help: str, *choices: str) -> Define:
    return _flag(flags.DEFINE_enum, help=help, enum_values=choices)


def listed(help: str) -> Define:
    return _flag(flags.DEFINE_list, help=help)


FLAGS = {
    "dataset": text("A TFDS dataset, in place of the preset's."),
    "data_dir": text("TFDS's folder."),
    "data_path": text(
        "Your own data: a folder with a subfolder of images per class, or a text file."
    ),
    "depth": integer("The layers of a ResNet (6n + 2), or the blocks of a Transformer.", most=1202),
    "width": integer("The channels of a ResNet's first stage, or of a Transformer.", most=16384),
    "steps": integer("The number of updates: the horizon T."),
    "batch_size": integer("Examples in an update, over all devices.", most=2**20),
    "seed": integer("Seeds the weights, the batches and dropout.", least=0),
    "optimizer": one_of("AdamHP, or a baseline from Keras.", "adam_hp", *BASELINES),
    "variant": one_of("AdamHP's algorithm.", *VARIANTS),
    "c0": real("AdamHP's step constant: the learning rate is c0/√T."),
    "learning_rate": real("The learning rate itself, in place of --c0."),
    "schedule": one_of("How the learning rate moves.", "constant", "cosine"),
    "weight_decay": real("Decoupled weight decay, on kernels and embeddings."),
    "precision": one_of("Keras's dtype policy.", "float32", "mixed_float16", "mixed_bfloat16"),
    "strategy": one_of("The devices to use.", "auto", "mirrored", "multi_worker", "tpu"),
    "tpu": text("The TPU's address, or `local`."),
    "output_dir": text("The run's folder, by default a new one under runs/. An old one resumes."),
    "checkpoint_every": integer("Updates between checkpoints."),
    "eval_every": integer("Updates between validations. By default there are five."),
    "monitor_every": integer("Updates between the monitor's points. 0 turns it off.", least=0),
}


def parse(usage: str | None, definitions: Mapping[str, Define]) -> dict[str, Any]:
    """The flags that were given on the command line."""
    values = flags.FlagValues()
    for name, define in definitions.items():
        define(name, values)
    if {"--help", "-h", "--helpfull"} & set(sys.argv):
        sys.stdout.write("\n".join([str(usage), *values.get_help().strip().splitlines()[1:], ""]))
        sys.exit(0)
    try:
        if extra := values(sys.argv)[1:]:
            raise RecipeError(f"Unexpected argument {extra[0]!r}. Flags look like --steps=300.")
    except flags.Error as error:
        raise RecipeError(str(error)) from None
    given = {name: values[name].value for name in definitions if values[name].present}
    for name, value in given.items():
        if value in ("", []) or (isinstance(value, float) and not math.isfinite(value)):
            raise RecipeError(f"--{name} cannot be {value!r}.")
    return given


def configure(presets: Mapping[str, Config], given: dict[str, Any]) -> Config:
    return presets[given.get("preset", "quick")].with_flags(given)


def new_folder(name: str) -> str:
    """A path under runs/ that no other run has."""
    folder = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    return f"{folder}-{os.getpid()}" if folder.exists() else str(folder)


def import_quietly(module: str) -> Any:
    """Imports a module of this package, without what TensorFlow prints as it loads."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # or JAX asks a cloud's metadata server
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
    except (RecipeError, OSError) as error:
        sys.exit(f"Error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def train(usage: str | None, presets: Mapping[str, Config], extra: Mapping[str, Define]) -> None:
    """The `main` of a training command."""
    with errors_in_one_line():
        preset = {"preset": one_of("The settings that the other flags override.", *presets)}
        config = configure(presets, parse(usage, preset | FLAGS | dict(extra)))
        folder = config.output_dir or new_folder(f"{config.recipe}-{config.preset}")
        import_quietly(".training").train(dataclasses.replace(config, output_dir=folder))
