"""Sums up b, the adaptive-momentum ratio and the step, as AdamHP gives them for each variable."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from adam_hp_tf import rule
from adam_hp_tf._backend import Tensor, backend, ops
from adam_hp_tf.monitor.measure.layers import layer_of, sum_by_layer
from adam_hp_tf.optimizer import AdamHP

HISTOGRAM_SAMPLE = 8192  # evenly spaced coordinates stand for a larger variable


class Snapshot(NamedTuple):
    """What the ratio needs from before an update."""

    step: int
    step_size_and_b: list[tuple[float, Tensor]]  # for each variable


@dataclasses.dataclass
class Reading:
    scalars: dict[str, float]
    histograms: dict[str, tuple[np.ndarray, np.ndarray]]  # values, and how many each stands for
    epsilon: float
    layer_b: dict[str, float]
    moving_layers: set[str]


def snapshot(optimizer: AdamHP, step: int) -> Snapshot | None:
    """After update `step`. None before the first, since b_0 = 0."""
    if step == 0:
        return None
    return Snapshot(step, [(moved.at.step_size, moved.b) for moved in optimizer.last_update()])


def read(optimizer: AdamHP, step: int, before: Snapshot | None, model_name: str) -> Reading:
    # The ratio is undefined after a step size of zero, or if loaded state waited for `build`.
    earlier = before.step_size_and_b if before and all(x for x, _ in before.step_size_and_b) else []
    layers, sizes, rows = [], [], []
    for k, (variable, at, b, move) in enumerate(optimizer.last_update()):
        ratio = b * 0
        if before and earlier:  # the ratios of several updates telescope: this is their mean
            ratio = rule.momentum_ratio(at.step_size, b, *earlier[k]) ** (1 / (step - before.step))
        if size := math.prod(variable.shape):
            layers.append(layer_of(variable, model_name))
            sizes.append(size)
            rows.append([_summarize(x) for x in (b, ratio, abs(move))])
    b_rows, ratio_rows, length_rows = zip(*rows, strict=True)

    longest = np.array([most for _, _, most, _ in length_rows])
    moving = {layer for layer, x in zip(layers, longest, strict=True) if x > 0}
    scalars = {"update/step_size": at.step_size, "update/max": float(longest.max())}
    histograms, layer_sizes = {}, sum_by_layer(layers, sizes)
    quantities = {"b": b_rows} | ({"momentum_ratio": ratio_rows} if earlier or not before else {})
    for name, summaries in quantities.items():
        least, total, most, samples = zip(*summaries, strict=True)
        scalars[f"{name}/min"], scalars[f"{name}/max"] = float(np.min(least)), float(np.max(most))
        scalars[f"{name}/mean"] = float(np.sum(total) / sum(sizes))
        for layer, x in sum_by_layer(layers, total).items():
            scalars[f"layers/{layer}/{name}"] = x / layer_sizes[layer]
        counts = list(map(len, samples))
        shares = np.repeat(np.divide(sizes, counts), counts)
        histograms[f"{name}/histogram"] = np.concatenate(samples), shares
    layer_b = {layer: scalars[f"layers/{layer}/b"] for layer in layers}
    return Reading(scalars, histograms, at.epsilon, layer_b, moving)


def _summarize(x: Tensor) -> list[Any]:
    """The least, the sum, the most and a sample. A tensor is reduced on its device."""
    on_host = isinstance(x, np.ndarray | np.generic)
    found = _reduced(x, np) if on_host else map(ops.convert_to_numpy, _reduced_on_device(x))
    return [np.float64(y) for y in found]


def _reduced(x: Tensor, library: Any = ops) -> list[Tensor]:
    flat = library.reshape(x, (-1,))
    # An odd stride does not fall in step with the columns of a usual matrix.
    sample = flat[:: math.ceil(flat.shape[0] / HISTOGRAM_SAMPLE) | 1]
    return [library.min(x), library.sum(x), library.max(x), sample]


_reduced_on_device = backend.seldom_called(_reduced)
