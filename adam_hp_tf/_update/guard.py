"""The spike guard. v forgets too slowly to recover from one huge gradient, so it never sees one."""

from typing import NamedTuple

from adam_hp_tf._backend import Tensor, cast_like, ops

SPIKE = 10  # times the longest gradient so far
FAMILIAR = 10  # updates; a run that has seen fewer gradients knows less of their range
CALM = 4  # ordinary updates take back one doubling of the limit


class Guard(NamedTuple):
    """Stored as one vector, and all zeros at first."""

    seen: Tensor  # gradients, up to FAMILIAR; state from before the guard starts again at 0
    longest: Tensor  # the norm of the longest gradient that was let through
    doublings: Tensor  # of the limit, one for each recent spike, so that a lasting rise gets in
    spike_update: Tensor  # the last spike's, unless it turned out to be a lasting rise
    spike_size: Tensor  # its norm over `longest`


def judge(norm: Tensor, stored: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """The factor on the gradient of update s, 1 but for a spike, and the next state."""
    old, s = Guard(*ops.unstack(stored)), cast_like(s, stored)
    ones = ops.ones_like(s)
    old = old._replace(seen=ops.minimum(old.seen + 1, FAMILIAR * ones))
    limit, far = old.longest * 2**old.doublings, SPIKE * (FAMILIAR / old.seen) ** 2
    is_spike = (norm > far * limit) & (limit > 0)  # never of NaN; an infinity times 0 is NaN
    factor = ops.where(is_spike, limit / norm, ones)

    spiked = old._replace(
        doublings=old.doublings + 1, spike_update=s, spike_size=norm / old.longest
    )
    longest = ops.where((norm > old.longest) & (norm - norm == 0), norm, old.longest)
    is_rise = (longest > far * old.longest) & (old.doublings > 0)
    doublings = ops.where(is_rise, 0 * ones, ops.maximum(old.doublings - 1 / CALM, 0 * ones))
    spike_update = ops.where(is_rise, 0 * ones, old.spike_update)
    calm = old._replace(longest=longest, doublings=doublings, spike_update=spike_update)
    new = ops.where(is_spike, ops.stack(list(spiked)), ops.stack(list(calm)))
    return factor, new
