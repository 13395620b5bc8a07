"""The constants for a run with no horizon: its length so far, s, takes the place of T.

They were tuned on `benchmarks.training`, and no theorem covers them.
"""

import math

from adam_hp_tf._backend import Tensor, ops

HEAD_START = 300  # updates; η = c0/√(s + HEAD_START)
WARMUP = 100  # updates
FIRST_SHARE = 0.1  # of η, with which the warm-up starts
MEMORY, POWER = 4000, 8  # 1 − β₂ is about POWER/(s + MEMORY)
FIRST_GAP = 1 - (MEMORY / (MEMORY + 1)) ** POWER
LEAST_GAP = 1e-6  # below this, v would need a third value for its rounding
USUAL_FAN_IN = 81  # a kernel with this many inputs has a gain of 1
LEAST_GAIN, MOST_GAIN, VECTOR_GAIN = 0.25, 3.0, 2.0


def pace(s: Tensor) -> Tensor:
    """η at update s, over c0."""
    warmth = ops.minimum(FIRST_SHARE + (1 - FIRST_SHARE) * s / WARMUP, ops.ones_like(s))
    return warmth / ops.sqrt(s + HEAD_START)


def memory(s: Tensor) -> tuple[Tensor, Tensor]:
    """1 − β₂ at update s, and one minus the product of every β₂ so far, which telescopes."""
    gap = -ops.expm1(-POWER * ops.log1p(1 / (s - 1 + MEMORY)))
    return ops.clip(gap, LEAST_GAP, 1), -ops.expm1(-POWER * ops.log1p(s / MEMORY))


def gain(name: str, shape: tuple[int, ...]) -> float:
    """The factor on a variable's step. The steps of a kernel's inputs add up in its output."""
    if len(shape) < 2 or "embedding" in name or "bias" in name:
        return VECTOR_GAIN
    fan_in = math.prod(shape[:-1]) or 1
    return min(MOST_GAIN, max(LEAST_GAIN, math.sqrt(USUAL_FAN_IN / fan_in)))
