"""Reads b, the adaptive-momentum ratio and the step out of AdamHP's state."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from adam_hp_tf import rule
from adam_hp_tf._backend import backend, ops
from adam_hp_tf._packing import Pack
from adam_hp_tf.monitor.layers import layer_of, sum_by_layer
from adam_hp_tf.optimizer import AdamHP
from adam_hp_tf.rule import Tensor

HISTOGRAM_SAMPLE = 8192  # evenly spaced coordinates stand for a larger pack
LARGEST_ON_HOST = 2**17  # elements


class Snapshot(NamedTuple):
    """What the ratio needs from before an update."""

    step: int
    step_size: float
    b: list[Tensor]  # for each pack


class Summary(NamedTuple):
    """A quantity over one pack: three values for each member, and a sample."""

    least: np.ndarray
    total: np.ndarray
    most: np.ndarray
    sample: np.ndarray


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
    packs = _packs(optimizer, step)  # none if loaded state still waits for `build`
    b = [_b(at, m, v) for _, at, m, v in packs]
    return Snapshot(step, float(packs[0][1].step_size) if packs else 0.0, b)


def read(optimizer: AdamHP, step: int, before: Snapshot | None, model_name: str) -> Reading:
    packs, rows = _packs(optimizer, step), []
    for k, (pack, at, m, v) in enumerate(packs):
        earlier = None
        if before and before.step_size:
            root = None if step == before.step + 1 else 1 / (step - before.step)
            earlier = before.b[k], before.step_size, root
        rows.append([_summarize(pack, x) for x in _quantities(at, m, v, earlier)])
    b, ratio, length = zip(*rows, strict=True)

    assert optimizer.slots is not None
    weights, at = optimizer.slots.state.weights, packs[0][1]
    layers = [layer_of(weights[i], model_name) for pack, *_ in packs for i in pack.members]
    sizes = [size for pack, *_ in packs for size in pack.sizes]
    layer_sizes = sum_by_layer(layers, np.array(sizes))
    longest = np.concatenate([summary.most for summary in length])
    moving = {layer for layer, x in zip(layers, longest, strict=True) if x > 0}
    scalars = {"update/step_size": float(at.step_size), "update/max": float(longest.max())}
    reading = Reading(scalars, {}, float(at.epsilon), {}, moving)
    quantities = {"b": b, "momentum_ratio": ratio}
    if before and not before.step_size:  # undefined, as after a warm-up from zero
        del quantities["momentum_ratio"]
    for name, summaries in quantities.items():
        least, total, most, sample = map(np.concatenate, zip(*summaries, strict=True))
        means = {k: x / layer_sizes[k] for k, x in sum_by_layer(layers, total).items()}
        scalars[f"{name}/min"], scalars[f"{name}/max"] = float(least.min()), float(most.max())
        scalars[f"{name}/mean"] = float(total.sum() / sum(sizes))
        scalars |= {f"layers/{layer}/{name}": mean for layer, mean in means.items()}
        counts = [len(summary.sample) for summary in summaries]
        shares = np.divide([sum(pack.sizes) for pack, *_ in packs], counts)
        reading.histograms[f"{name}/histogram"] = sample, np.repeat(shares, counts)
    reading.layer_b = {layer: scalars[f"layers/{layer}/b"] for layer in layers}
    return reading


def _packs(optimizer: AdamHP, step: int) -> list[tuple[Pack, rule.Coefficients, Tensor, Tensor]]:
    if (slots := optimizer.slots) is None:
        return []
    eta = ops.convert_to_numpy(slots.state.last_eta).item()
    at = {
        dtype: rule.coefficients(
            optimizer.constants, *(backend.to_dense(x, dtype) for x in (eta, step))
        )
        for dtype in set(slots.dtypes)
    }
    return [
        (pack, at[pack.dtype], backend.to_dense(m, pack.dtype), backend.to_dense(v, pack.dtype))
        for pack, (m, v, *_) in zip(slots.packs, slots.state.moments, strict=True)
    ]


_b = backend.seldom_called(rule.denominator)


@backend.seldom_called
def _quantities(at: rule.Coefficients, m: Tensor, v: Tensor, earlier: Any) -> list[Tensor]:
    b = rule.denominator(at, m, v)
    if earlier is None:
        ratio = ops.zeros_like(b)
    else:
        earlier_b, earlier_step_size, root = earlier
        ratio = rule.momentum_ratio(at.step_size, b, earlier_step_size, earlier_b)
        if root is not None:  # the ratios of several updates telescope: this is their mean
            ratio = ratio**root
    return [b, ratio, ops.abs(rule.step(at, m, b))]


@backend.seldom_called
def _reduced(x: Tensor) -> list[Tensor]:
    return [ops.min(x), ops.sum(x), ops.max(x), _sample(ops.reshape(x, (-1,)))]


def _sample(flat: Tensor) -> Tensor:
    # An odd stride does not fall in step with the columns of a usual matrix.
    return flat[:: math.ceil(flat.shape[0] / HISTOGRAM_SAMPLE) | 1]


def _summarize(pack: Pack, x: Tensor) -> Summary:
    """A large tensor is reduced on its device. Small ones are cheaper to bring over."""
    if len(pack.members) == 1 and pack.sizes[0] > LARGEST_ON_HOST:
        return Summary(*(np.float64(ops.convert_to_numpy(y)).reshape(-1) for y in _reduced(x)))
    flat, starts = ops.convert_to_numpy(x).ravel(), np.cumsum([0, *pack.sizes[:-1]])
    reduced = [f.reduceat(flat, starts) for f in (np.minimum, np.add, np.maximum)]
    return Summary(*(y.astype("float64") for y in [*reduced, _sample(flat)]))
