"""What one call of the optimizer works on. Variables are named by their index."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import keras

from adam_hp_tf import _clipping, rule
from adam_hp_tf._backend import ops
from adam_hp_tf._packing import Pack
from adam_hp_tf.rule import Tensor, Tensors


class State(NamedTuple):
    """Everything that a call may change: as variables, or as their values."""

    weights: Tensors
    moments: list[tuple[Tensor, ...]]  # for each pack, (m, v) or (m, v, carry)
    averages: Tensors
    accumulators: Tensors
    gradients_seen: Tensor  # for each variable, how many its accumulator holds
    micro_batches: Tensor  # since the last update
    updates: Tensor
    skipped_updates: Tensor
    last_eta: Tensor  # the scheduled η of the last update

    def needed_by(self, plan: Plan) -> State:
        """Without the idle counters, since a compiled call pays for each variable."""
        state = self if plan.skip_nonfinite else self._replace(skipped_updates=())
        if plan.accumulation_steps:
            return state
        return state._replace(gradients_seen=(), micro_batches=())


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that is fixed when a call is traced."""

    constants: rule.Constants
    cosine_horizon: int | None
    packs: tuple[Pack, ...] = dataclasses.field(hash=False)
    dtypes: tuple[str, ...]  # of each variable's arithmetic
    overwritten: frozenset[int]
    decayed: frozenset[int]
    constraints: tuple[Callable[[Tensor], Tensor] | None, ...] = dataclasses.field(hash=False)
    loss_scale: float | None
    accumulation_steps: int | None
    skip_nonfinite: bool
    clipping: _clipping.Limits
    ema_momentum: float
    ema_overwrite_frequency: int | None
    compiled_for_cpu: bool = False


def pick(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """`ops.where`, at no cost if the condition is known to hold."""
    return new if condition is True else ops.where(condition, new, old)


def dtype_of(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def cast_like(x: Tensor, model: Tensor) -> Tensor:
    return x if x.dtype == model.dtype else ops.cast(x, dtype_of(model))
