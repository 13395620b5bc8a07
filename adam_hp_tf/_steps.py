"""One call of the optimizer as a pure function, which is what XLA compiles.

Variables are named by their index. Gradients arrive dense and summed over replicas.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import keras

from adam_hp_tf import _clipping, rule
from adam_hp_tf._backend import ops
from adam_hp_tf._packing import Pack
from adam_hp_tf.rule import Tensor

Tensors = dict[int, Tensor]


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


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that is fixed when a call is traced."""

    constants: rule.Constants
    cosine_horizon: int | None
    packs: tuple[Pack, ...]
    packs_take_turns: bool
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


def run(plan: Plan, state: State, gradients: Tensors, eta: Tensor, decay: Tensor) -> State:
    """Unscales and accumulates, and updates if an update is due."""
    gradients = unscale(plan, gradients)
    if not plan.accumulation_steps:
        return update(plan, state, gradients, dict.fromkeys(gradients, True), eta, decay)

    state = accumulate(plan, state, gradients)

    def update_and_clear() -> State:
        active = {i: state.gradients_seen[i] > 0 for i in state.accumulators}
        return update(plan, state, state.accumulators, active, eta, decay)._replace(
            accumulators={i: ops.zeros_like(a) for i, a in state.accumulators.items()},
            gradients_seen=ops.zeros_like(state.gradients_seen),
            micro_batches=ops.zeros_like(state.micro_batches),
        )

    due = state.micro_batches >= plan.accumulation_steps
    return ops.cond(due, update_and_clear, lambda: state)


def update(
    plan: Plan, state: State, gradients: Tensors, active: Tensors, eta: Tensor, decay: Tensor
) -> State:
    """Update s. `active` says which variables move: True, or a boolean tensor."""
    s = state.updates + 1
    if plan.cosine_horizon:
        eta = eta * rule.cosine_factor(plan.cosine_horizon, s, dtype_of(eta))
    accepted = all_finite(gradients) if plan.skip_nonfinite else True
    active = {i: flag & accepted for i, flag in active.items()}
    learned = {i: g for i, g in gradients.items() if i not in plan.overwritten}

    learned = _clipping.clip(plan.clipping, learned)
    weights = decay_weights(plan, {i: state.weights[i] for i in learned}, decay * eta)
    weights, moments = descend(plan, state, weights, learned, active, eta)
    weights = constrain(plan, state, gradients | weights)
    weights, averages = average(plan, state, weights, active)

    return state._replace(
        weights=state.weights
        | {i: pick(active[i], x, state.weights[i]) for i, x in weights.items()},
        moments=moments,
        averages=averages,
        updates=pick(accepted, s, state.updates),
        skipped_updates=pick(accepted, state.skipped_updates, state.skipped_updates + 1),
        last_eta=pick(accepted, cast_like(eta, state.last_eta), state.last_eta),
    )


def unscale(plan: Plan, gradients: Tensors) -> Tensors:
    wide = {i: ops.cast(g, plan.dtypes[i]) for i, g in gradients.items()}
    if plan.loss_scale is None:
        return wide
    return {i: g if i in plan.overwritten else g / plan.loss_scale for i, g in wide.items()}


def accumulate(plan: Plan, state: State, gradients: Tensors) -> State:
    """Keeps the mean gradient or, for a variable that is overwritten, the largest."""
    totals = dict(state.accumulators)
    for i, g in gradients.items():
        if i in plan.overwritten:
            totals[i] = ops.where(state.gradients_seen[i] > 0, ops.maximum(totals[i], g), g)
        else:
            totals[i] = totals[i] + g / plan.accumulation_steps
    given = ops.convert_to_tensor([int(i in gradients) for i in range(len(plan.dtypes))])
    return state._replace(
        accumulators=totals,
        gradients_seen=state.gradients_seen + cast_like(given, state.gradients_seen),
        micro_batches=state.micro_batches + 1,
    )


def decay_weights(plan: Plan, weights: Tensors, rate: Tensor) -> Tensors:
    wide = {i: ops.cast(x, plan.dtypes[i]) for i, x in weights.items()}
    return {i: x - x * cast_like(rate, x) if i in plan.decayed else x for i, x in wide.items()}


def descend(
    plan: Plan, state: State, weights: Tensors, gradients: Tensors, active: Tensors, eta: Tensor
) -> tuple[Tensors, list[tuple[Tensor, ...]]]:
    """The paper's rule, a pack at a time."""
    weights, moments = dict(weights), list(state.moments)
    coefficients = {
        dtype: rule.coefficients(
            plan.constants, ops.cast(eta, dtype), ops.cast(state.updates + 1, dtype)
        )
        for dtype in sorted(set(plan.dtypes))
    }
    turn = None
    # Last layer first, as backpropagation delivers them.
    for k, pack in reversed(list(enumerate(plan.packs))):
        if not any(i in gradients for i in pack.members):
            continue
        g, moves = gather(pack, gradients, active)
        if turn is not None:
            g = g * cast_like(turn, g)
        new = rule.next_moments(plan.constants, g, *moments[k])
        moments[k] = tuple(pick(moves, *pair) for pair in zip(new, moments[k], strict=True))
        at, (m, v, *_) = coefficients[pack.dtype], moments[k]
        for i, step in pack.split(rule.step(at, m, rule.denominator(at, m, v))).items():
            if i in weights:
                weights[i] = weights[i] - step
                if plan.packs_take_turns and pack.is_large:
                    turn = true_after(weights[i])
    return weights, moments


def true_after(x: Tensor) -> Tensor:
    """Always true, but XLA cannot tell before it has `x`.

    Left free, a CPU does the m and v of all packs and then their x, by when the
    moments have left the cache. Making each pack wait for the last saves a tenth.
    """
    return ~(x[(0,) * len(x.shape)] > math.inf)


def gather(pack: Pack, gradients: Tensors, active: Tensors) -> tuple[Tensor, Tensor]:
    """A pack's gradient, and which of its coordinates move."""
    shapes = dict(zip(pack.members, pack.shapes, strict=True))
    parts = [gradients[i] if i in gradients else ops.zeros(shapes[i], pack.dtype) for i in shapes]
    flags = {i: active.get(i, False) for i in shapes}
    if all(flag is True for flag in flags.values()):
        return pack.join(parts), True
    masks = [ops.broadcast_to(ops.convert_to_tensor(flags[i]), shapes[i]) for i in shapes]
    return pack.join(parts), pack.join(masks)


def constrain(plan: Plan, state: State, weights: Tensors) -> Tensors:
    """Rounds each weight to its variable's dtype, and applies its constraint there."""
    rounded = {i: cast_like(x, state.weights[i]) for i, x in weights.items()}
    for i, x in rounded.items():
        if (constraint := plan.constraints[i]) is not None:
            rounded[i] = cast_like(constraint(x), x)
    return rounded


def average(plan: Plan, state: State, weights: Tensors, active: Tensors) -> tuple[Tensors, Tensors]:
    """Moves the averages, which start from the weights after the first update."""
    weights, averages = dict(weights), {}
    s, period = state.updates + 1, plan.ema_overwrite_frequency
    for i, old in state.averages.items():
        x = cast_like(state.weights[i], old)
        if i in weights:
            x = pick(active[i], cast_like(weights[i], old), x)
            old = pick(active[i], old + (x - old) * (1 - plan.ema_momentum), old)
        averages[i] = ops.where(s == 1, x, old)
        if period and i in weights:
            weights[i] = ops.where(s % period == 0, cast_like(averages[i], weights[i]), weights[i])
    return weights, averages


def all_finite(gradients: Tensors) -> Tensor:
    return ops.all(ops.stack([ops.all(ops.isfinite(g)) for g in gradients.values()]))


def pick(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """`ops.where`, at no cost if the condition is known to hold."""
    return new if condition is True else ops.where(condition, new, old)


def dtype_of(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def cast_like(x: Tensor, model: Tensor) -> Tensor:
    return x if x.dtype == model.dtype else ops.cast(x, dtype_of(model))
