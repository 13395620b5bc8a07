"""Keras's three kinds of clipping, safe from overflow and never hiding an infinity."""

from typing import NamedTuple

import keras

from adam_hp_tf import rule
from adam_hp_tf._backend import branch, ops
from adam_hp_tf.rule import Tensor, Tensors


class Limits(NamedTuple):
    clipvalue: float | None
    clipnorm: float | None
    global_clipnorm: float | None


def clip_each(limits: Limits, gradients: Tensors) -> Tensors:
    """The clipping that needs each variable's gradient apart."""
    return clip_by_norm(gradients, limits.clipnorm, together=False)


def clip_as_one(limits: Limits, gradients: Tensors) -> Tensors:
    """The clipping that gives the same however the gradients are packed."""
    if limits.clipvalue:
        return {i: rule.clamp(g, limits.clipvalue) for i, g in gradients.items()}
    return clip_by_norm(gradients, limits.global_clipnorm, together=True)


def clip_by_norm(by_key: Tensors, limit: float | None, together: bool) -> Tensors:
    """Shortens each gradient, or all as one vector, to a norm of at most `limit`."""
    if not (limit and by_key):
        return by_key
    gradients = list(by_key.values())
    dtypes = [keras.backend.standardize_dtype(g.dtype) for g in gradients]
    widest = max(dtypes)

    def squared_norms(tensors: list[Tensor]) -> Tensor:
        return ops.stack([ops.cast(squared_norm(t), widest) for t in tensors])

    def combined(each: Tensor) -> Tensor:
        return ops.sum(each) if together else each

    def scaled(tensors: list[Tensor], factors: Tensor) -> list[Tensor]:
        each = ops.unstack(factors) if len(factors.shape) else [factors] * len(tensors)
        return [t * ops.cast(f, d) for t, f, d in zip(tensors, each, dtypes, strict=True)]

    # A finite gradient can have a square that overflows. Only then is it measured
    # again, shrunk by a power of two, which is exact.
    squares = combined(each_square := squared_norms(gradients))
    overflows, ones = ops.isinf(squares), ops.ones_like(squares)
    shrink = ops.where(overflows, ones * 2.0 ** (-0.75 * rule.limits(squares).maxexp), ones)

    def measure_again() -> Tensor:
        # This is `shrink` for each gradient, but XLA cannot tell. It would broadcast one
        # shared factor into a temporary as large as a gradient.
        factors = ops.where(each_square < 0, ones, shrink)
        return combined(squared_norms(scaled(gradients, factors)))

    lengths = ops.sqrt(branch(ops.any(overflows), measure_again, lambda: squares))
    clipped = scaled(scaled(gradients, shrink), ops.minimum(limit / lengths, 1 / shrink))
    return dict(zip(by_key, clipped, strict=True))


def squared_norm(x: Tensor) -> Tensor:
    return ops.sum(x * x)
