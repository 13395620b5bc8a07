"""Times rivals in turns, so that a machine's drift falls on all alike."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterable

type Times = dict[str, list[float]]


def seconds(function: Callable[[], object], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def interleaved(
    rivals: dict[str, Callable[[], object]],
    rounds: int = 15,
    period: int = 1,
    measure: Callable[..., float] = seconds,
) -> Times:
    """Seconds a call in each round, compilation left out.

    A turn lasts 40 ms or more, and its calls are a multiple of `period`.
    """
    for function in rivals.values():
        measure(function, period)
    calls = {n: period * math.ceil(0.04 / period / measure(f, period)) for n, f in rivals.items()}
    times: Times = {name: [] for name in rivals}
    for _ in range(rounds):
        # A library's threads spin for a while after its turn, at the next one's cost.
        for name in random.sample(list(rivals), len(rivals)):
            time.sleep(0.03)
            if calls[name] > 1:
                rivals[name]()
            times[name].append(measure(rivals[name], calls[name]))
    return times


def speedups(times: Times, ours: str, theirs: str) -> list[float]:
    return [b / a for a, b in zip(times[ours], times[theirs], strict=True)]


def with_spread(ratios: list[float]) -> str:
    """The median, and the quartiles in brackets."""
    low, middle, high = statistics.quantiles(ratios, n=4)
    return f"{middle:.2f} ({low:.2f}–{high:.2f})"


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(title: str, cells: list[str]) -> None:
    print(f"\n### {title}\n")
    print_row(cells)
    print_row(["---"] * len(cells))
