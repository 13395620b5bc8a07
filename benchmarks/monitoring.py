"""What the monitor costs in time and memory: `python -m benchmarks.monitoring`.

Two runs of the same length differ by more than the monitor costs. So one run of
10,000 updates is timed, and with it the part spent inside the monitor's hooks.
"""

import sys
import tempfile
import time
from typing import Any

import numpy as np

from adam_hp_tf import AdamHP, ConvergenceMonitor
from benchmarks import fitting, scaling, timing

UPDATES, BATCH = 10_000, 32
MODELS = {"tiny": (32, 2), "small": (256, 4), "large": (1024, 6)}  # width and depth


class TimedMonitor(ConvergenceMonitor):
    seconds = 0.0

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for hook in ("epoch_begin", "train_batch_begin", "train_batch_end", "train_end"):
            setattr(self, f"on_{hook}", self.timed(getattr(self, f"on_{hook}")))

    def timed(self, hook: Any) -> Any:
        def call(*arguments: Any, **options: Any) -> None:
            self.seconds += timing.seconds(lambda: hook(*arguments, **options))

        return call


def train(name: str, updates: int, **options: Any) -> tuple[float, TimedMonitor, int]:
    width, depth = MODELS[name]
    model = fitting.mlp(depth, width)
    model.compile(AdamHP(max(updates, 11)), "mse")
    x = np.random.default_rng(0).normal(size=(500 * BATCH, width)).astype("float32")
    with tempfile.TemporaryDirectory() as folder:
        monitor = TimedMonitor(folder, (x, x), batch_size=BATCH, **options)
        steps, start = min(updates, 500), time.perf_counter()
        model.fit(x, x, BATCH, updates // steps, 0, [monitor], steps_per_epoch=steps)
    return time.perf_counter() - start, monitor, model.count_params()


def peak_with(name: str, probe_batches: int) -> float:
    train(name, 6, probe_batches=probe_batches, every=3)
    return scaling.peak_megabytes()


def main() -> None:
    rows = []
    for name in sys.argv[1:] or MODELS:
        seconds, monitor, parameters = train(name, UPDATES)
        steps = [step for step, _ in monitor.history["gradient/norm"]]
        points = f"{sum(step <= 300 for step in steps)}, {len(steps)}"
        peaks = ", ".join(f"{scaling.apart(peak_with, name, k):.0f}" for k in (4, 128))
        share = f"{monitor.seconds:.2f} ({monitor.seconds / seconds:.1%})"
        rows.append([name, f"{parameters:,}", f"{seconds:.1f}", share, points, peaks])
    titles = ["MLP", "parameters", "seconds", "in the monitor", "points by 300, in all"]
    timing.print_header("The monitor", [*titles, "peak MB at 4, 128 `probe_batches`"])
    for row in rows:
        timing.print_row(row)


if __name__ == "__main__":
    main()
