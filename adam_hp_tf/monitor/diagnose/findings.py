"""Turns the monitor's numbers into findings: what was seen, where, and what to try."""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from adam_hp_tf.monitor.measure.adaptivity import Reading
from adam_hp_tf.optimizer import AdamHP

GROWTH = 20  # times the first gradient; healthy runs stay far below it
SPIKE = 4  # times a layer's b, beyond the growth that the passing of updates explains
NOISE = 10  # variance over ‖∇f‖²
STREAK = 3  # looks in a row, so that one odd batch is no finding
SETTLED = 5  # layers that start at zero hold back the gradient for a few updates

type Found = Iterator[tuple[str, str]]  # kinds and messages


class Finding(NamedTuple):
    kind: str
    step: int
    message: str

    @property
    def is_warning(self) -> bool:
        return self.kind != "noise_dominates"


class Streaks:
    """Which layers have met a condition on `STREAK` looks in a row."""

    def __init__(self) -> None:
        self.lengths: dict[str, int] = {}

    def add(self, layers: Iterable[str]) -> list[str]:
        self.lengths = {layer: self.lengths.get(layer, 0) + 1 for layer in layers}
        return [layer for layer, length in self.lengths.items() if length >= STREAK]


def in_length(optimizer: AdamHP, updates: int) -> Found:
    """`updates` is how long the run is, or is going to be."""
    horizon = optimizer.horizon
    matters = optimizer.schedule == "cosine" or math.isclose(optimizer.beta_2, 1 - 1 / horizon)
    if matters and not horizon / 2 <= updates < 2 * horizon:
        unless = " If more calls of `fit` follow, all is well." if updates < horizon else ""
        message = (
            f"The run reaches {updates:,} updates, but the horizon is {horizon:,}, so β₂ and η "
            f"suit another length. Set `horizon` to the number of updates.{unless}"
        )
        yield "horizon_mismatch", message


def in_guarded_spike(update: int, size: float) -> Found:
    message = (
        f"The gradient of update {update:,} was {size:,.0f} times as long as any before it. The "
        "spike guard scaled it down. Look for a bad example or label in that batch."
    )
    yield "spike", message


def in_nonfinite(by_layer: dict[str, float]) -> Found:
    if layers := [layer for layer, x in by_layer.items() if not math.isfinite(x)]:
        # The gradient flows backwards, so the last layer is the nearest to the cause.
        message = (
            f"The gradient is not finite in {_named(layers[::-1])}. Look there for a logarithm, "
            "root or division at zero, check the data for NaN, or lower `c0`."
        )
        yield "gradient_not_finite", message


class GradientWatch:
    def __init__(self) -> None:
        self.first_norm = 0.0
        self.silent = Streaks()
        self.recent: collections.deque[tuple[float, float]] = collections.deque(maxlen=2 * STREAK)

    def look(self, step: int, scalars: dict[str, float], layer_sq: dict[str, float]) -> Found:
        """`layer_sq` is the mean of ‖g‖² over the batches, for each layer."""
        norm = scalars["gradient/stochastic_norm"]
        if not math.isfinite(norm):
            return
        self.first_norm = self.first_norm or norm
        if norm > GROWTH * self.first_norm:
            message = (
                f"The gradient's norm has grown from {self.first_norm:.3g} to {norm:.3g}, most of "
                f"it in {_named([max(layer_sq, key=layer_sq.__getitem__)])}. Lower `c0` or the "
                "learning rate, or add a warm-up or normalisation."
            )
            yield "gradient_growing", message
        if (
            silent := self.silent.add(k for k, x in layer_sq.items() if x == 0)
        ) and step >= SETTLED:
            message = (
                f"No gradient reaches {_named(silent)}. Look for dead ReLUs, a `stop_gradient`, or "
                "an output that the loss does not use. If that is meant, freeze the layer."
            )
            yield "no_gradient", message
        if "noise/variance" in scalars:
            self.recent.append((scalars["noise/variance"], scalars["gradient/norm_sq"]))
        if len(self.recent) == self.recent.maxlen:
            variance, norm_sq = (sum(x) / len(x) for x in zip(*self.recent, strict=True))
            if variance > NOISE * max(norm_sq, 0):
                message = (
                    f"Noise dominates the gradient of the whole model: its variance is "
                    f"{variance:.3g} and ‖∇f‖² about {max(norm_sq, 0):.3g}. That is usual with "
                    "small batches, or late in a run. A larger batch or a falling schedule may "
                    "lower the loss further."
                )
                yield "noise_dominates", message


class DenominatorWatch:
    def __init__(self) -> None:
        self.drowned = Streaks()
        self.recent: collections.deque[tuple[int, Reading]] = collections.deque(maxlen=3)

    def look(self, step: int, reading: Reading) -> Found:
        yield from in_nonfinite(reading.layer_b)
        small = (k for k, b in reading.layer_b.items() if b < 2 * reading.epsilon)
        drowned = self.drowned.add(k for k in small if k in reading.moving_layers)
        if drowned and step >= SETTLED:
            message = (
                f"ε = {reading.epsilon:.3g} makes up most of b in {_named(drowned)}, so steps "
                "there are short and do not adapt. Lower `epsilon_0`, or find why the gradient "
                "vanishes."
            )
            yield "epsilon_dominates", message
        self.recent.append((step, reading))
        if len(self.recent) == 3 and self.recent[0][0] >= SETTLED:
            yield from self._spike()

    def _spike(self) -> Found:
        """A gradient that stayed large would go on raising b. After a spike, b stands still."""
        (start, before), (end, during), (_, after) = self.recent
        jumps = {
            layer: b / before.layer_b[layer]
            for layer, b in during.layer_b.items()
            if before.layer_b[layer] > 2 * before.epsilon and after.layer_b[layer] < 1.02 * b
        }
        layer = max(jumps, key=jumps.__getitem__, default=None)
        if layer is not None and jumps[layer] > SPIKE * math.sqrt(end / start):
            message = (
                f"A spike in the gradient between updates {start + 1} and {end} raised b "
                f"{jumps[layer]:,.0f}-fold in {_named([layer])}. v remembers it, so "
                "steps there stay short for a long time. Set `global_clipnorm`, or look "
                "for a bad batch."
            )
            yield "spike", message


def _named(layers: list[str]) -> str:
    more = f" and {len(layers) - 3} more" if len(layers) > 3 else ""
    return f"layer{'s' * (len(layers) > 1)} {', '.join(map(repr, layers[:3]))}{more}"
