"""The paper's rule, applied a pack at a time in an order that spares a CPU's memory."""

import math

from adam_hp_tf import rule
from adam_hp_tf._backend import backend, ops
from adam_hp_tf._packing import Pack
from adam_hp_tf._plan import Plan, State, cast_like, pick
from adam_hp_tf.rule import Tensor, Tensors

type Moments = tuple[Tensor, ...]


def descend(
    plan: Plan,
    state: State,
    weights: Tensors,
    packed: Tensors,
    positions: Tensors,
    active: Tensors,
    eta: Tensor,
) -> tuple[Tensors, list[Moments]]:
    """The new weights and moments. `packed` has the gradients by the number of their pack."""
    weights, moments = dict(weights), list(state.moments)
    coefficients = {
        dtype: rule.coefficients(
            plan.constants, ops.cast(eta, dtype), ops.cast(state.updates + 1, dtype)
        )
        for dtype in sorted(set(plan.dtypes))
    }
    last_weight = None
    # Last layer first, as backpropagation delivers them.
    for k, g in reversed(packed.items()):
        pack = plan.packs[k]
        # Left free, a CPU does the m and v of all packs and then their x, by when the
        # moments have left the cache. Making each pack wait for the last saves a tenth.
        g = after(last_weight, g)
        if pack.members[0] in positions:
            new = next_moments_from_rows(plan, g, positions[pack.members[0]], moments[k])
        else:
            new = next_moments_from_dense(plan.constants, g, *moments[k])
        moves = moving_coordinates(pack, active)
        moments[k] = tuple(pick(moves, *pair) for pair in zip(new, moments[k], strict=True))
        steps = step_from_moments(coefficients[pack.dtype], *moments[k][:2])
        split = pack.split_by_rows if plan.compiled_for_cpu else pack.split
        for i, step in split(steps).items():
            if i in weights:
                weights[i] = weights[i] - step
                if plan.compiled_for_cpu and pack.is_large:
                    last_weight = weights[i]
    return weights, moments


@backend.elementwise
def step_from_moments(at: rule.Coefficients, m: Tensor, v: Tensor) -> Tensor:
    return rule.step(at, m, rule.denominator(at, m, v))


next_moments_from_dense = backend.elementwise(rule.next_moments)


def next_moments_from_rows(plan: Plan, rows: Tensor, positions: Tensor, old: Moments) -> Moments:
    """For the gradient `rows[positions]`, which XLA would write out if m and v shared it."""

    def next_moments(positions: Tensor) -> Moments:
        return rule.next_moments(plan.constants, ops.take(rows, positions, axis=0), *old)

    m, *_ = next_moments(positions)
    _, *others = next_moments(after(m, positions))
    return m, *others


def after(earlier: Tensor | None, x: Tensor) -> Tensor:
    """`x`, but XLA cannot tell before it has computed `earlier`."""
    if earlier is None or 0 in tuple(earlier.shape):
        return x
    always = ~(earlier[(0,) * len(earlier.shape)] > math.inf)
    return x * cast_like(always, x)


def moving_coordinates(pack: Pack, active: Tensors) -> Tensor:
    flags = [active.get(i, False) for i in pack.members]
    if all(flag is flags[0] for flag in flags):
        return flags[0]
    masks = map(ops.broadcast_to, map(ops.convert_to_tensor, flags), pack.shapes, strict=True)
    return pack.join(list(masks))
