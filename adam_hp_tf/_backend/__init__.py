"""The backend that Keras runs on, and tensor operations that are the same on each."""

import importlib
import types
from typing import Any

import keras

from adam_hp_tf._backend.interface import Backend
from adam_hp_tf._backend.interface import Tensor as Tensor
from adam_hp_tf._backend.interface import Tensors as Tensors

backend: Backend = importlib.import_module(f"{__name__}.on_{keras.backend.backend()}").backend

# `keras.ops`, but for the functions that round float64 to float32 on JAX or PyTorch.
_NARROWING = """
    abs clip concatenate expm1 log1p maximum minimum ones_like reshape sign sin sqrt
    stack sum where zeros_like
"""
ops: Any = types.SimpleNamespace(
    **vars(keras.ops) | {name: getattr(backend.native, name) for name in _NARROWING.split()}
)


def dtype_of(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def working_dtype(x: Tensor) -> str:
    """Half precision holds neither g² nor a slow average."""
    return "float64" if dtype_of(x) == "float64" else "float32"


def cast_like(x: Tensor, model: Tensor) -> Tensor:
    return x if x.dtype == model.dtype else ops.cast(x, dtype_of(model))
