"""What JAX and PyTorch share: to the optimizer, each looks like one replica."""

import contextlib
from typing import Any

import numpy as np

from adam_hp_tf._backend.plain import unchanged

as_written = unchanged
outside_traces = contextlib.nullcontext


def has_shape(x: Any, shape: tuple[int, ...]) -> bool:
    return x.shape == shape


def to_rows(x: Any, shape: tuple[int, ...], dtype: str) -> None:
    return None


def all_reduce(gradients: dict[int, Any], by_maximum: frozenset[int]) -> dict[int, Any]:
    return gradients


def assign_everywhere(variable: Any, value: Any) -> None:
    variable.assign(np.asarray(value, variable.dtype))


def loss_share() -> float:
    return 1.0
