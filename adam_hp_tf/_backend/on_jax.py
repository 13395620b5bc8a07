"""The JAX backend."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from keras import Variable, ops, tree

from adam_hp_tf._backend.plain import unchanged
from adam_hp_tf._backend.single_replica import *  # noqa: F403

native = jax.numpy
elementwise = unchanged
private_randomness = contextlib.nullcontext
seldom_called = jax.jit  # or JAX would compile each operation apart, for each shape


def to_dense(x: Any, dtype: str) -> jax.Array:
    x = x.value if isinstance(x, Variable) else x
    return x if isinstance(x, jax.Array) else ops.convert_to_tensor(x, dtype, sparse=False)


def is_sharded(variable: Any) -> bool:
    return not variable.value.sharding.is_fully_replicated


def xla_runs_on_cpu(variable: Any) -> bool:
    return jax.default_backend() == "cpu"


def can_compile(function: Callable[..., Any], x: Any) -> bool:
    try:
        jax.eval_shape(lambda value: function(value), jax.ShapeDtypeStruct(x.shape, x.dtype))
    except TypeError:  # what JAX raises when Python asks a tracer for its value
        return False
    return True


def in_place(step: Callable[..., Any], variables: Any, jit: bool) -> Callable[..., None]:
    step = traced(step, jit, eager=not jit)
    flat = tree.flatten(variables)

    def update(*inputs: Any) -> None:
        values = step(tree.map_structure(lambda x: x.value, variables), *inputs)
        for variable, value in zip(flat, tree.flatten(values), strict=True):
            variable.assign(value)

    return update


def traced(function: Callable[..., Any], jit: bool, eager: bool) -> Callable[..., Any]:
    return jax.jit(function) if jit and not eager else function


def gradient(function: Callable[..., Any], weights: list[Any]) -> tuple[list[Any], Any]:
    return jax.grad(function, has_aux=True)(weights)


def is_chief(model: Any) -> bool:
    return jax.process_index() == 0
