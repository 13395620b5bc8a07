"""From validation curves to figures against `"adam"`. A workload's figure is its seeds' median."""

import math

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from benchmarks import timing
from benchmarks.training.workloads import HELD_OUT, WORKLOADS

OURS, ADAM, TUNED_ADAM = "AdamHP()", '"adam"', "Adam, best of five rates"
type Curves = dict[str, list[list[float]]]  # by optimizer, seed and validation


def against_adam(curves: Curves) -> dict[str, tuple[float, float]]:
    """The share of Adam's updates that reaches its best loss, and the ratio of the best losses."""
    losses = {name: np.nan_to_num(curve, nan=math.inf) for name, curve in curves.items()}
    best, took = losses[ADAM].min(axis=1), losses[ADAM].argmin(axis=1) + 1
    scores = {}
    for name, loss in losses.items():
        reached = loss <= best[:, None]
        takes = np.where(reached.any(axis=1), reached.argmax(axis=1) + 1, math.inf)
        scores[name] = float(np.median(takes / took)), float(np.median(loss.min(axis=1) / best))
    rates = [scores.pop(name) for name in curves if name == ADAM or name.startswith("Adam(")]
    return scores | {TUNED_ADAM: min(rates, key=lambda score: score[1])}


def share(x: float) -> str:
    return f"{x:.2f}" if math.isfinite(x) else "never"


def print_tables(results: dict[str, Curves]) -> None:
    scores = {name: against_adam(curves) for name, curves in results.items()}
    rivals = list(next(iter(scores.values())))
    timing.print_header("Updates to Adam's best loss / best loss", ["workload", *rivals])
    for name, row in scores.items():
        timing.print_row([name, *(f"{share(u)} / {loss:.2f}" for u, loss in row.values())])
    for title, group in [("All workloads", scores), ("Held out", scores.keys() & HELD_OUT)]:
        if group:
            timing.print_header(title, ["", "updates, median", "loss, median", "loss, worst"])
            for rival in rivals:
                updates, loss = np.transpose([scores[name][rival] for name in group])
                figures = np.median(updates), np.median(loss), loss.max()
                timing.print_row([rival, *map(share, figures)])


def draw(results: dict[str, Curves]) -> Figure:
    """The median over seeds, as a multiple of its least under Adam, and up to 2.5 times that."""
    columns = min(len(results), 7)
    rows = math.ceil(len(results) / columns)
    figure = Figure(figsize=(2.3 * columns, 2.1 * rows + 0.4), layout="constrained")
    for place, (name, curves) in enumerate(results.items(), 1):
        axes, workload = figure.add_subplot(rows, columns, place), WORKLOADS[name]
        updates = np.linspace(0, workload.updates, workload.validations + 1)[1:]
        theirs, ours = (np.median(curves[rival], axis=0) for rival in (ADAM, OURS))
        axes.plot(updates, theirs / theirs.min(), color="grey", label=ADAM)
        axes.plot(updates, ours / theirs.min(), color="tab:blue", label=OURS)
        axes.set_ylim(
            top=min(2.5, axes.get_ylim()[1]), bottom=0.95 * min(1, ours.min() / theirs.min())
        )
        axes.set_title(name + " *" * (name in HELD_OUT), fontsize=10)
        axes.set_xticks([0, workload.updates])
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=2)
    figure.suptitle("Validation loss over Adam's best, by update (* held out)", x=0.01, ha="left")
    return figure
