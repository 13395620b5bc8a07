"""The first update, and growth in time and memory: `python -m benchmarks.scaling`.

Each case runs on TensorFlow in a process of its own, whose peak memory is then the case's.
"""

import multiprocessing
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import timing, updates


def mixed(tensors: int, scale: int = 1) -> list[tuple[int, ...]]:
    """A kernel and three vectors at a time, as in a convolution with a bias and a norm."""
    widths = [64 + 8 * (i % 16) for i in range(tensors // 4)]
    return [shape for w in widths for shape in [(500 * scale, w), (w,), (w,), (w,)]]


CASES = {
    "4 tensors, 32,000": mixed(4),
    "400 tensors, 6M": mixed(400),
    "4,000 tensors, 62M": mixed(4000),
    "400 tensors, 61M": mixed(400, 10),
    "3 tensors, 50M": [(4096, 4096)] * 3,
}
RIVALS = {
    "AdamHP": (updates.ours, "graph"),
    "Keras Adam": (updates.theirs, "graph"),
    "Keras Adam, XLA": (updates.theirs, "xla"),
}


def peak_megabytes() -> float:
    """On Linux. Unlike `getrusage`, this does not count the parent's peak."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def measure(case: str, rival: str) -> list[str]:
    make, mode = RIVALS[rival]
    update = updates.on_tensorflow(make, CASES[case], mode)
    first, later = timing.seconds(update), timing.seconds(update, 20)
    return [f"{first:.1f}", f"{1000 * later:.1f}", f"{peak_megabytes():.0f}"]


def main() -> None:
    timing.print_header(
        "Scaling", ["model", "optimizer", "first update, s", "later, ms", "peak MB"]
    )
    for case in CASES:
        for rival in RIVALS:
            if "4,000" not in case or "XLA" not in rival:  # that would compile for minutes
                timing.print_row([case, rival, *apart(measure, case, rival)])


if __name__ == "__main__":
    main()
