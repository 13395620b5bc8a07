"""What JAX and PyTorch share: to the optimizer, each looks like one replica."""

import contextlib
from typing import Any

outside_traces = contextlib.nullcontext


def has_shape(x: Any, shape: tuple[int, ...]) -> bool:
    return x.shape == shape


def all_reduce(gradients: dict[int, Any], by_maximum: frozenset[int]) -> dict[int, Any]:
    return gradients


def assign_everywhere(variable: Any, value: Any) -> None:
    variable.assign(value)


def loss_share() -> float:
    return 1.0
