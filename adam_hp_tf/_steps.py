"""One call of the optimizer as a pure function, which is what XLA compiles.

Gradients arrive summed over replicas. They are dense, but for a variable with an entry
in `positions`: that one's has fewer rows, and stands for `gradient[positions]`.
"""

from adam_hp_tf import _clipping, rule
from adam_hp_tf._backend import branch, ops
from adam_hp_tf._descent import descend
from adam_hp_tf._plan import Plan, State, cast_like, dtype_of, pick
from adam_hp_tf.rule import Tensor, Tensors


def run(
    plan: Plan,
    state: State,
    gradients: Tensors,
    positions: Tensors,
    eta: Tensor,
    decay: Tensor = None,
) -> State:
    """Unscales and accumulates, and updates if an update is due."""
    eta = ops.cast(eta, max(plan.dtypes))
    gradients = unscale(plan, gradients)
    if not plan.accumulation_steps:
        return update(plan, state, gradients, positions, dict.fromkeys(gradients, True), eta, decay)

    state = accumulate(plan, state, gradients)

    def update_and_restart() -> State:
        active = {i: i in gradients or state.gradients_seen[i] > 0 for i in state.accumulators}
        new = update(plan, state, state.accumulators, {}, active, eta, decay)
        return new._replace(
            gradients_seen=ops.zeros_like(state.gradients_seen),
            micro_batches=ops.zeros_like(state.micro_batches),
        )

    due = state.micro_batches >= plan.accumulation_steps
    return branch(due, update_and_restart, lambda: state)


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
    if plan.cosine_horizon:
        eta = eta * rule.cosine_factor(plan.cosine_horizon, s, dtype_of(eta))
    learned = {i: g for i, g in gradients.items() if i not in plan.overwritten}
    overwriting = {i: g for i, g in gradients.items() if i in plan.overwritten}
    packed = pack_gradients(plan, _clipping.clip_each(plan.clipping, learned))

    def accept() -> State:
        clipped = _clipping.clip_as_one(plan.clipping, packed)
        weights = {i: ops.cast(state.weights[i], plan.dtypes[i]) for i in learned}
        if decay is not None:
            weights = decay_weights(plan, weights, cast_like(decay, eta) * eta)
        weights, moments = descend(plan, state, weights, clipped, positions, active, eta)
        weights = constrain(plan, state, overwriting | weights)
        weights, averages = average(plan, state, weights, active)
        moved = {i: pick(active[i], x, state.weights[i]) for i, x in weights.items()}
        return state._replace(
            weights=state.weights | moved,
            moments=moments,
            averages=averages,
            updates=s,
            last_eta=cast_like(eta, state.last_eta),
        )

    def skip() -> State:
        return state._replace(skipped_updates=state.skipped_updates + 1)

    if not plan.skip_nonfinite:
        return accept()
    return branch(all_finite([*packed.values(), *overwriting.values()]), accept, skip)


def unscale(plan: Plan, gradients: Tensors) -> Tensors:
    wide = {i: ops.cast(g, plan.dtypes[i]) for i, g in gradients.items()}
    if plan.loss_scale is None:
        return wide
    return {i: g if i in plan.overwritten else g / plan.loss_scale for i, g in wide.items()}


def accumulate(plan: Plan, state: State, gradients: Tensors) -> State:
    """Keeps the mean gradient or, for a variable that is overwritten, the largest."""
    # Cleared only now: in the update that reads them, a GPU would first copy each one.
    totals = {i: ops.where(state.micro_batches > 0, a, 0) for i, a in state.accumulators.items()}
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
    return {i: x - x * cast_like(rate, x) if i in plan.decayed else x for i, x in weights.items()}


def pack_gradients(plan: Plan, gradients: Tensors) -> Tensors:
    """By the number of the pack, for those that have any. Zeros fill the gaps."""
    return {
        k: pack.join(
            [
                gradients[i] if i in gradients else ops.zeros(shape, pack.dtype)
                for i, shape in zip(pack.members, pack.shapes, strict=True)
            ]
        )
        for k, pack in enumerate(plan.packs)
        if any(i in gradients for i in pack.members)
    }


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


def all_finite(gradients: list[Tensor]) -> Tensor:
    # g − g is 0 or NaN, and XLA sums floats much faster than it reduces booleans.
    return ops.all(ops.stack([ops.sum(g - g) == 0 for g in gradients]))
