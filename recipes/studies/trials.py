"""Runs a sweep. Each trial is a run with a folder of its own, so a sweep resumes as runs do."""

import contextlib
import dataclasses
import io
import math
import shlex
from pathlib import Path
from typing import Any

import keras
from matplotlib.figure import Figure
from tensorboard.plugins.hparams import api as hparams

from adam_hp_tf.monitor.show.events import EventLog

from ..config import BASELINES, Config
from ..run import report, training
from ..run.devices import Devices, connect
from ..run.folder import how_to_resume, read_json, write_json
from ..run.supervisor import Diverged

# The middle of each grid. Neighbours are a factor of √10 apart.
CENTRES = {"c0": 0.03, "learning_rate": 3e-3}
type Trial = dict[str, Any]


def sweep(config: Config, optimizers: list[str], count: int) -> None:
    devices, data = connect(config), training.load_data(config)
    folder = Path(str(config.output_dir))
    training.claim_folder("adam-hp-sweep", config, data, devices)
    planned = plan(optimizers, count, config.steps)
    bar = keras.utils.Progbar(len(planned), verbose=int(devices.is_chief), unit_name="trial")
    trials: list[Trial] = []
    for trial in planned:
        bar.update(len(trials))
        trials.append(run(config, trial, data, devices))
    bar.update(len(trials))
    if not devices.is_chief:
        return
    summary = {
        name: summarize([t for t in trials if t["optimizer"] == name]) for name in optimizers
    }
    write_json(folder / "result.json", {"summary": summary, "trials": trials})
    draw(trials, folder / "report.png")
    print_summary(summary)
    print(shlex.join(["tensorboard", "--logdir", str(folder)]))


def knob(optimizer: str) -> str:
    return "learning_rate" if optimizer in BASELINES else "c0"


def plan(optimizers: list[str], count: int, steps: int) -> list[Trial]:
    factors = [10 ** ((i - count // 2) / 2) for i in range(count)]
    return [
        {"optimizer": name, "steps": length, knob(name): float(f"{CENTRES[knob(name)] * f:.2g}")}
        for name in optimizers
        for length in (steps // 10, steps)
        for f in factors
    ]


def run(base: Config, trial: Trial, data: Any, devices: Devices) -> Trial:
    """The trial with its `val_loss`, which is None if it diverged."""
    name, value = trial["optimizer"], trial[knob(trial["optimizer"])]
    folder = Path(str(base.output_dir), f"{name}-{trial['steps']}-{value:g}")
    if (folder / "trial.json").exists():
        return read_json(folder / "trial.json")
    flags = trial if name in BASELINES else trial | {"optimizer": "adam_hp", "variant": name}
    config = dataclasses.replace(
        base.with_flags(flags), output_dir=str(folder), monitor_every=0, eval_every=trial["steps"]
    )
    keras.backend.clear_session()
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            loss = training.fit(config, data, devices)[1]["val_loss"]
    except Diverged:
        loss = None
    except SystemExit:
        print(f"\nSaved. {how_to_resume(base.output_dir)}")
        raise
    if devices.is_chief:
        events = EventLog(folder)
        events.write_summary(0, hparams.hparams_pb(trial))
        events.write(trial["steps"], {} if loss is None else {"val_loss": loss})
        events.close()
        write_json(folder / "trial.json", trial | {"val_loss": loss})
    return trial | {"val_loss": loss}


def summarize(trials: list[Trial]) -> dict[str, Any]:
    """One optimizer's best values, and what the short run's best costs at full length."""
    name, full = knob(trials[0]["optimizer"]), max(t["steps"] for t in trials)
    short, long = (
        {
            t[name]: math.inf if t["val_loss"] is None else t["val_loss"]
            for t in trials
            if (t["steps"] == full) == is_full
        }
        for is_full in (False, True)
    )
    best_short, best = min(short, key=short.__getitem__), min(long, key=long.__getitem__)
    found = {
        "best_short": best_short,
        "best_full": best,
        "best_loss": long[best],
        "transferred_loss": long[best_short],
        "excess": long[best_short] / long[best] - 1,
    }
    return {key: value if math.isfinite(value) else None for key, value in found.items()}


def print_summary(summary: dict[str, dict[str, Any]]) -> None:
    titles = ["best at T/10", "best at T", "best loss", "loss at T/10's", "excess"]
    print(f"{'':16}", *(f"{title:>14}" for title in titles))
    for name, row in summary.items():
        cells = zip(row.values(), ["g", "g", ".4f", ".4f", ".1%"], strict=True)
        print(f"{name:16}", *(f"{'diverged' if x is None else format(x, f):>14}" for x, f in cells))


def draw(trials: list[Trial], path: Path) -> None:
    """A panel for each length. Keras's learning rates are drawn as c0 = rate·√T."""
    lengths = sorted({trial["steps"] for trial in trials})
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    for axes, steps in zip(figure.subplots(1, 2), lengths, strict=True):
        for name in dict.fromkeys(trial["optimizer"] for trial in trials):
            own = [t for t in trials if (t["optimizer"], t["steps"]) == (name, steps)]
            c0s = [t.get("c0") or t["learning_rate"] * steps**0.5 for t in own]
            axes.plot(c0s, [t["val_loss"] for t in own], "o-", label=name)
        axes.set(title=f"T = {steps:,}", xscale="log", xlabel="c0, or learning rate × √T")
        axes.set(ylabel="validation loss")
    report.save(figure, path)
