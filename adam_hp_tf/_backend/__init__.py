"""The few things that differ by backend. Each module offers the same names.

native                         the backend's NumPy-like namespace
to_dense(x, dtype)             a dense tensor; `dtype` is for what has none, or must be summed
to_rows(x, shape, dtype)       a sparse gradient as `(rows, positions)`, or None
as_written(function)           `function`, which a user's `tf.function` will not rewrite
has_shape(x, shape)            whether the tensor can have that shape
is_sharded(variable)           whether devices hold different parts of it
xla_runs_on_cpu(variable)      whether its compiled update would run on a CPU
all_reduce(gradients, ...)     their sums over the replicas
outside_traces()               a context in which variables can be made
assign_everywhere(variable, x) assigns on every replica, from any context
can_compile(function, x)       whether XLA takes `function` on a tensor like `x`
in_place(step, variables, jit) a function that assigns `step(values, *inputs)` to `variables`
traced(function, jit, eager)   `function`, traced once where that makes it faster
elementwise(function)          `function(constants, *tensors)`, by blocks where that is faster
seldom_called(function)        `function`, in the form that costs least over a few calls
gradient(function, weights)    the dense gradient of `function(weights)[0]`, and its `[1]`
private_randomness()           a context that leaves the backend's global generator as it was
is_chief(model)                whether this process is the one that writes files
loss_share()                   the part of the loss that Keras computes in this context
"""

import importlib
import types
from collections.abc import Callable
from typing import Any

import keras

backend: Any = importlib.import_module(f"{__name__}.on_{keras.backend.backend()}")

# `keras.ops`, but for the functions that round float64 to float32 on JAX or PyTorch.
_NARROWING = """
    abs clip concatenate expm1 maximum minimum ones_like reshape sign sin sqrt
    stack sum where zeros_like
"""
ops: Any = types.SimpleNamespace(
    **vars(keras.ops) | {name: getattr(backend.native, name) for name in _NARROWING.split()}
)


def branch(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Runs one of the two. XLA may turn an `ops.cond` into running both and selecting."""
    return ops.switch(ops.cast(condition, "int32"), [if_false, if_true])
