"""The maths of Hong and Lin's Algorithms 1 and 2, as pure functions.

    m = β₁·m + (1−β₁)·g        v = β₂·v + (1−β₂)·g²
    b = √v + ε_s               x = x − η_s·m / b

Tensors are float32 or float64, and `s` counts updates from 1.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from adam_hp_tf._backend import Tensor, dtype_of, ops

WARMUP = 0.05  # of the horizon, under the cosine schedule


class Variant(NamedTuple):
    """Which of Adam's two bias corrections apply, and the c0 that suits the result."""

    corrects_m: bool
    corrects_v: bool
    default_c0: float


VARIANTS = {
    "vanilla": Variant(True, True, default_c0=0.1),  # Algorithm 1
    "noise_adaptive": Variant(True, False, default_c0=0.03),  # Algorithm 2
    "v_corrected": Variant(False, True, default_c0=0.1),  # Remark 16
    "uncorrected": Variant(False, False, default_c0=0.03),  # Remark 16
}


@dataclasses.dataclass(frozen=True)
class Constants:
    """What stays fixed through a run."""

    variant: str
    beta_1: float
    one_minus_beta_2: float  # β₂ itself rounds to 1 in float32 from T = 1e8
    epsilon_0: float
    cosine_horizon: int | None = None

    @property
    def beta_2(self) -> float:
        return 1 - self.one_minus_beta_2

    @property
    def needs_carry(self) -> bool:
        """Whether an update of v is so small that float32 would round it away."""
        return self.one_minus_beta_2 < 1e-6

    def scaled(self, constant: float) -> float:
        """Equation (5): η from c0, and ε from ε₀."""
        return constant * math.sqrt(self.one_minus_beta_2)


class Coefficients(NamedTuple):
    """The scalars of update s."""

    step_size: Tensor  # η_s
    epsilon: Tensor  # ε_s
    least_root_v_over_m: Tensor


def limits(x: Tensor) -> np.finfo:
    """The range of the tensor's dtype."""
    return np.finfo(dtype_of(x))


def one_minus_power(one_minus_beta: float, s: Tensor) -> Tensor:
    """1 − βˢ, without ever forming β."""
    if one_minus_beta == 1:
        return ops.sign(s)
    return -ops.expm1(s * math.log1p(-one_minus_beta))


def coefficients(constants: Constants, eta: Tensor, s: Tensor) -> Coefficients:
    """η_s and ε_s. Both arguments have the dtype of the moments."""
    variant, beta_1 = VARIANTS[constants.variant], constants.beta_1
    m_weight = one_minus_power(1 - beta_1, s)
    v_weight = one_minus_power(constants.one_minus_beta_2, s)
    v_correction = ops.sqrt(v_weight) if variant.corrects_v else ops.ones_like(s)
    m_correction = m_weight if variant.corrects_m else ops.ones_like(s)
    # Cauchy–Schwarz on the sums that m and v are; Lemma 8 is a looser form of it.
    gap = 1 - beta_1**2 / constants.beta_2
    least_v_over_m_sq = (
        constants.one_minus_beta_2 * gap / (1 - beta_1) ** 2 / one_minus_power(gap, s)
    )
    return Coefficients(
        step_size=eta * v_correction / m_correction,
        # The smallest normal number keeps b positive even if ε underflows.
        epsilon=v_correction * constants.scaled(constants.epsilon_0) + float(limits(s).tiny),
        least_root_v_over_m=ops.sqrt(least_v_over_m_sq),
    )


def coefficients_by_dtype(
    constants: Constants, eta: Tensor, s: Tensor, dtypes: list[str]
) -> dict[str, Coefficients]:
    return {d: coefficients(constants, ops.cast(eta, d), ops.cast(s, d)) for d in sorted({*dtypes})}


def clamp(g: Tensor, limit: float) -> Tensor:
    """Holds finite values within ±limit. Infinity and NaN both give NaN, so that they show."""
    return ops.clip(g, -limit, limit) + (g - g)


def next_moments(
    constants: Constants, g: Tensor, m: Tensor, v: Tensor, carry: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The new (m, v), or (m, v, carry) where `carry` holds what rounding took from v."""
    g = clamp(g, 0.999 * math.sqrt(limits(g).max))
    m = m * constants.beta_1 + g * (1 - constants.beta_1)
    change = (g * g - v) * constants.one_minus_beta_2
    if carry is None:
        return m, v + change
    change = change + carry
    new_v = v + change
    return m, new_v, change - (new_v - v)


def denominator(at: Coefficients, m: Tensor, v: Tensor) -> Tensor:
    """b_s, equation (3).

    The maximum changes nothing in exact arithmetic. It keeps the step within the
    paper's bound where g² has underflowed and g has not.
    """
    return ops.maximum(ops.sqrt(v), ops.abs(m) * at.least_root_v_over_m) + at.epsilon


def step(at: Coefficients, m: Tensor, v: Tensor) -> Tensor:
    """x_s − x_{s+1}."""
    return at.step_size * (m / denominator(at, m, v))


def momentum_ratio(
    step_size: Tensor, b: Tensor, earlier_step_size: Tensor, earlier_b: Tensor
) -> Tensor:
    """r_s of equation (4), or the product of several if the two are not adjacent."""
    return (step_size / earlier_step_size) * (earlier_b / b)


def scheduled(constants: Constants, eta: Tensor, s: Tensor) -> Tensor:
    """η at update s, an integer. The cosine rises to `eta`, and falls to a hundredth of it."""
    if not (horizon := constants.cosine_horizon):
        return eta
    warmup, floor, dtype = WARMUP * horizon, 0.01, dtype_of(eta)
    left = ops.cast(ops.where(s < horizon, horizon - s, 0), dtype) / (horizon - warmup)
    # sin²(θ/2) is (1 − cos θ)/2 without the cancellation near the horizon.
    falling = floor + (1 - floor) * ops.sin(left * (math.pi / 2)) ** 2
    rising = ops.cast(s, dtype) / warmup
    return eta * ops.where(rising < 1, rising, falling)
