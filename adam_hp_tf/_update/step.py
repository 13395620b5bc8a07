"""One call of the optimizer as a pure function, which is what XLA compiles.

In order: unscale, accumulate, clip, guard, decay, descend, constrain, average. Gradients
arrive summed over replicas, which commutes with unscaling. They are dense, but for a variable
with an entry in `positions`: that one's has fewer rows, and stands for `gradient[positions]`.
"""

import numpy as np

from adam_hp_tf import rule
from adam_hp_tf._backend import Tensor, Tensors, backend, cast_like, ops
from adam_hp_tf._update import clipping, guard
from adam_hp_tf._update.packing import Pack
from adam_hp_tf._update.state import Moments, Plan, State


def run(
    plan: Plan,
    state: State,
    gradients: Tensors,
    positions: Tensors,
    eta: Tensor,
    decay: Tensor = None,
) -> State:
    """Accumulates, and updates if an update is due."""
    eta = ops.cast(eta, max(plan.dtypes))
    gradients = {i: ops.cast(g, plan.dtypes[i]) for i, g in gradients.items()}
    if not plan.options.gradient_accumulation_steps:
        return update(plan, state, gradients, positions, dict.fromkeys(gradients, True), eta, decay)

    state = accumulate(plan, state, unscale(plan, gradients))
    unscaled = plan._replace(options=plan.options._replace(loss_scale_factor=None))

    def update_and_restart() -> State:
        active = {i: i in gradients or state.gradients_seen[i] > 0 for i in state.accumulators}
        new = update(unscaled, state, state.accumulators, {}, active, eta, decay)
        return new._replace(
            gradients_seen=ops.zeros_like(state.gradients_seen),
            micro_batches=ops.zeros_like(state.micro_batches),
        )

    due = state.micro_batches >= plan.options.gradient_accumulation_steps
    return backend.branch(due, update_and_restart, lambda: state)


def update(
    plan: Plan,
    state: State,
    gradients: Tensors,
    positions: Tensors,
    active: Tensors,
    eta: Tensor,
    decay: Tensor,
) -> State:
    """Update s. `active` says which variables move: True, or a boolean tensor."""
    s = state.updates + 1
    eta = rule.scheduled(plan.constants, eta, s, state.paused_at)
    learned = {i: g for i, g in gradients.items() if i not in plan.overwritten}
    overwriting = {i: g for i, g in gradients.items() if i in plan.overwritten}
    packed = pack_gradients(plan, clipping.clip_each(plan.options, unscale(plan, learned)))

    def accept() -> State:
        clipped, factor, seen = clipping.clip_as_one(plan.options, packed), None, state.guard
        if plan.options.spike_guard and clipped:
            scale = plan.options.loss_scale_factor
            given = learned if scale or plan.options.clipnorm else packed  # packs are quicker
            norm = clipping.norm_once_clipped(plan.options, given, scale or 1, max(plan.dtypes))
            factor, seen = guard.judge(norm, seen, s)
        weights = {i: ops.cast(state.weights[i], plan.dtypes[i]) for i in learned}
        if decay is not None:
            rate = cast_like(decay, eta) * eta
            for i in plan.decayed & weights.keys():
                weights[i] = weights[i] - weights[i] * cast_like(rate, weights[i])
        weights, moments = descend(plan, state, weights, clipped, positions, active, eta, factor)
        weights = constrain(plan, state, overwriting | weights)
        weights, averages = average(plan, state, weights, active)
        moved = {i: pick(active[i], x, state.weights[i]) for i, x in weights.items()}
        return state._replace(
            weights=state.weights | moved,
            moments=moments,
            averages=averages,
            updates=s,
            last_eta=cast_like(eta, state.last_eta),
            guard=seen,
        )

    def skip() -> State:
        return state._replace(skipped_updates=state.skipped_updates + 1)

    if not plan.options.skip_nonfinite:
        return accept()
    return backend.branch(all_finite([*packed.values(), *overwriting.values()]), accept, skip)


def descend(
    plan: Plan,
    state: State,
    weights: Tensors,
    packed: Tensors,
    positions: Tensors,
    active: Tensors,
    eta: Tensor,
    factor: Tensor,
) -> tuple[Tensors, list[Moments]]:
    """The paper's rule. `packed` has the gradients by their pack, and `factor` is the guard's."""
    weights, moments = dict(weights), list(state.moments)
    by_dtype = rule.coefficients_by_dtype(plan.constants, eta, state.updates + 1, plan.dtypes)

    def guarded_moments(at: rule.Coefficients, g: Tensor, *old: Tensor) -> Moments:
        return rule.next_moments(at, g if factor is None else g * cast_like(factor, g), *old)

    for k, g in reversed(packed.items()):  # last layer first, as backpropagation delivers them
        pack, old = plan.packs[k], moments[k]
        at = with_gains(by_dtype[pack.dtype], pack, plan.gains, state.paused_at)

        def next_moments(g: Tensor, at: rule.Coefficients = at, old: Moments = old) -> Moments:
            return backend.elementwise(guarded_moments, at, g, *old)

        rows = positions.get(pack.members[0])
        new = next_moments(g) if rows is None else backend.from_rows(next_moments, g, rows)
        moves = moving_coordinates(pack, active)
        moments[k] = tuple(pick(moves, *pair) for pair in zip(new, old, strict=True))
        steps = pack.split(backend.elementwise(rule.step, at, *moments[k][:2]))
        weights |= {i: weights[i] - step for i, step in steps.items() if i in weights}
    return weights, moments


def with_gains(
    at: rule.Coefficients, pack: Pack, gains: list[float] | None, paused_at: Tensor
) -> rule.Coefficients:
    """A scheduler that has set η from the first update on sets it for every variable."""
    if gains is None:
        return at
    each = [gains[i] for i in pack.members]
    gain = each[0] if len(each) == 1 else backend.to_dense(np.repeat(each, pack.sizes), pack.dtype)
    return at._replace(step_size=ops.where(paused_at == 1, at.step_size, at.step_size * gain))


def unscale(plan: Plan, gradients: Tensors) -> Tensors:
    if (scale := plan.options.loss_scale_factor) is None:
        return gradients
    return {i: g if i in plan.overwritten else g / scale for i, g in gradients.items()}


def accumulate(plan: Plan, state: State, gradients: Tensors) -> State:
    """Keeps the mean gradient or, for a variable that is overwritten, the largest."""
    # Cleared only now: in the update that reads them, a GPU would first copy each one.
    totals = {i: ops.where(state.micro_batches > 0, a, 0) for i, a in state.accumulators.items()}
    for i, g in gradients.items():
        if i in plan.overwritten:
            totals[i] = ops.where(state.gradients_seen[i] > 0, ops.maximum(totals[i], g), g)
        else:
            totals[i] = totals[i] + g / plan.options.gradient_accumulation_steps
    given = ops.convert_to_tensor([int(i in gradients) for i in range(len(plan.dtypes))])
    return state._replace(
        accumulators=totals,
        gradients_seen=state.gradients_seen + cast_like(given, state.gradients_seen),
        micro_batches=state.micro_batches + 1,
    )


def pack_gradients(plan: Plan, gradients: Tensors) -> Tensors:
    """By the number of the pack, for those that have any. Zeros fill the gaps."""
    packs = {k: pack for k, pack in enumerate(plan.packs) if gradients.keys() & pack.members}
    return {k: pack.join(gradients) for k, pack in packs.items()}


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
    s, period = state.updates + 1, plan.options.ema_overwrite_frequency
    for i, old in state.averages.items():
        x = cast_like(state.weights[i], old)
        if i in weights:
            x = pick(active[i], cast_like(weights[i], old), x)
            old = pick(active[i], old + (x - old) * (1 - plan.options.ema_momentum), old)
        averages[i] = ops.where(s == 1, x, old)
        if period and i in weights:
            weights[i] = ops.where(s % period == 0, cast_like(averages[i], weights[i]), weights[i])
    return weights, averages


def all_finite(gradients: list[Tensor]) -> Tensor:
    # g − g is 0 or NaN, and XLA sums floats much faster than it reduces booleans.
    return ops.all(ops.stack([ops.sum(g - g) == 0 for g in gradients]))


def moving_coordinates(pack: Pack, active: Tensors) -> Tensor:
    flags = [active.get(i, False) for i in pack.members]
    if all(flag is flags[0] for flag in flags):
        return flags[0]
    masks = map(ops.broadcast_to, map(ops.convert_to_tensor, flags), pack.shapes, strict=True)
    return pack.join(dict(zip(pack.members, masks, strict=True)))


def pick(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """`ops.where`, at no cost if the condition is known to hold."""
    return new if condition is True else ops.where(condition, new, old)
