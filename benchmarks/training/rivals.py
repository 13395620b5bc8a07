"""The optimizers, each at its defaults, and Adam at four more learning rates."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optax.contrib
from keras import optimizers

from adam_hp_tf import AdamHP
from benchmarks.training import report
from benchmarks.training.loop import Trainer
from benchmarks.training.workloads import WORKLOADS

RIVALS: dict[str, Callable[[int], Any]] = {
    report.OURS: lambda T: AdamHP(),
    report.ADAM: lambda T: optimizers.get("adam"),
    "ScheduleFreeAdamW": lambda T: optimizers.ScheduleFreeAdamW(),
    "Muon": lambda T: optimizers.Muon(),
    "Prodigy": lambda T: optax.contrib.prodigy(),
    "AdamHP(T)": AdamHP,
    "AdamHP(T), cosine": lambda T: AdamHP(T, schedule="cosine"),
    **{f"Adam({r})": lambda T, r=r: optimizers.Adam(r) for r in (1e-4, 3e-4, 3e-3, 1e-2)},
}


def train(name: str, folder: Path) -> report.Curves:
    path, trainer = folder / f"{name}.json", None
    curves = json.loads(path.read_bytes()) if path.exists() else {}
    for rival in RIVALS:
        if rival not in curves:
            trainer, start = trainer or Trainer(WORKLOADS[name]), time.monotonic()
            curves[rival] = trainer.curves(RIVALS[rival])
            path.write_text(json.dumps(curves))
            print(f"{name}: {rival} took {time.monotonic() - start:.0f} s", flush=True)
    return {rival: curves[rival] for rival in RIVALS}
