"""The JAX backend."""

from typing import Any

import jax
from keras import Model, Variable, ops

from adam_hp_tf._backend.interface import Backend, Function


class Jax(Backend):
    native = jax.numpy

    def to_dense(self, x: Any, dtype: str) -> jax.Array:
        x = x.value if isinstance(x, Variable) else x
        return x if isinstance(x, jax.Array) else ops.convert_to_tensor(x, dtype, sparse=False)

    def can_compile(self, function: Function, x: Variable) -> bool:
        try:
            jax.eval_shape(lambda value: function(value), jax.ShapeDtypeStruct(x.shape, x.dtype))
        except TypeError:  # what JAX raises when Python asks a tracer for its value
            return False
        return True

    def gradient(self, function: Function, weights: list[Any]) -> tuple[list[Any], Any]:
        return jax.grad(function, has_aux=True)(weights)

    def is_chief(self, model: Model) -> bool:
        return jax.process_index() == 0

    def is_sharded(self, variable: Variable) -> bool:
        return not variable.value.sharding.is_fully_replicated

    def traced(self, function: Function, jit: bool) -> Function:
        return jax.jit(function) if jit else function

    def seldom_called(self, function: Function) -> Function:
        return jax.jit(function)  # or JAX would compile each operation apart, for each shape


backend = Jax()
