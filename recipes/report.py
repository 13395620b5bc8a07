"""The figures of a run and of a sweep."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from adam_hp_tf.monitor.events import read_events

from .folder import RunFolder, replacing

# A title, the scale of the vertical axis, and the tags to draw.
PANELS = [
    ("Loss", "linear", ["loss", "val_loss"]),
    ("Validation accuracy", "linear", ["val_accuracy"]),
    ("‖∇f(x_s)‖", "linear", ["gradient/norm", "gradient/stochastic_norm"]),
    ("b_s", "log", ["b/max", "b/mean", "b/min"]),
    ("Adaptive-momentum ratio", "linear", [f"momentum_ratio/{x}" for x in ("max", "mean", "min")]),
    ("Step", "log", ["update/max", "update/step_size"]),
]


def save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize="small")
    with replacing(path) as partial:
        figure.savefig(partial, dpi=100)


def draw_run(folder: RunFolder, title: str) -> None:
    curves = (
        read_events(folder.training_events).scalars | read_events(folder.monitor_events).scalars
    )
    figure = Figure(figsize=(13, 7), layout="constrained")
    figure.suptitle(title)
    for axes, (name, scale, tags) in zip(figure.subplots(2, 3).flat, PANELS, strict=True):
        for tag in filter(curves.__contains__, tags):
            axes.plot(*zip(*curves[tag], strict=True), ".-", label=tag)
        axes.set(title=name, xlabel="update", yscale=scale)
    save(figure, folder.path / "report.png")


def draw_sweep(trials: list[dict[str, Any]], path: Path) -> None:
    """A panel for each length. Keras's learning rates are drawn as c0 = rate·√T."""
    lengths = sorted({trial["steps"] for trial in trials})
    figure = Figure(figsize=(6 * len(lengths), 4.5), layout="constrained")
    for axes, steps in zip(
        figure.subplots(1, len(lengths), squeeze=False).flat, lengths, strict=True
    ):
        for name in dict.fromkeys(trial["optimizer"] for trial in trials):
            own = [t for t in trials if (t["optimizer"], t["steps"]) == (name, steps)]
            c0s = [t.get("c0") or t["learning_rate"] * steps**0.5 for t in own]
            axes.plot(c0s, [t["val_loss"] for t in own], "o-", label=name)
        axes.set(title=f"T = {steps:,}", xscale="log", xlabel="c0, or learning rate × √T")
        axes.set(ylabel="validation loss")
    save(figure, path)
