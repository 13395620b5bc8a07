"""The TensorFlow backend, with `tf.distribute` and `tf.train.Checkpoint`."""

import contextlib
import functools
import io
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from adam_hp_tf._backend.plain import unchanged

native = keras.ops
elementwise = seldom_called = unchanged
as_written = tf.autograph.experimental.do_not_convert
outside_traces = tf.init_scope
private_randomness = contextlib.nullcontext


def to_dense(x: Any, dtype: str) -> tf.Tensor:
    if isinstance(x, tf.Tensor):
        return x
    if isinstance(x, tf.IndexedSlices):
        # Outside XLA, which would compile again for every number of rows.
        return tf.math.unsorted_segment_sum(tf.cast(x.values, dtype), x.indices, x.dense_shape[0])
    if isinstance(x, tf.SparseTensor):
        return tf.scatter_nd(x.indices, tf.cast(x.values, dtype), x.dense_shape)
    return keras.ops.cast(tf.convert_to_tensor(x, dtype_hint=dtype), dtype)


def to_rows(x: Any, shape: tuple[int, ...], dtype: str) -> tuple[tf.Tensor, tf.Tensor] | None:
    is_rows = isinstance(x, tf.IndexedSlices) and x.values.shape[1:] == shape[1:]
    if not is_rows or tf.distribute.has_strategy():
        return None
    ids, count = tf.cast(x.indices, tf.int32), tf.size(x.indices)
    # Two sizes only, since XLA compiles for each. The last row stays zero, for absent ids.
    few = count <= shape[0] // 8
    last = tf.where(few, shape[0] // 8, shape[0])
    places = tf.where(few, tf.range(count), ids)
    positions = tf.minimum(tf.math.unsorted_segment_min(places, ids, x.dense_shape[0]), last)
    if not has_shape(positions, shape[:1]):
        return None
    # Under XLA, an id out of range is no error. Like a dense sum, this one drops it.
    known = tf.clip_by_value(ids, 0, shape[0] - 1)
    places = tf.where(ids == known, tf.gather(positions, known), -1)
    return tf.math.unsorted_segment_sum(tf.cast(x.values, dtype), places, last + 1), positions


def has_shape(x: tf.Tensor, shape: tuple[int, ...]) -> bool:
    """Also tells the graph the shape, where it has lost track of it."""
    if not tf.is_symbolic_tensor(x):
        return tuple(x.shape) == shape  # far quicker than a TensorShape's `==`
    if fits := x.shape.is_compatible_with(shape):
        x.set_shape(shape)
    return fits


def is_sharded(variable: Any) -> bool:
    return False


def xla_runs_on_cpu(variable: keras.Variable) -> bool:
    return "CPU" in variable.value.device


def all_reduce(gradients: dict[int, tf.Tensor], by_maximum: frozenset[int]) -> dict[int, tf.Tensor]:
    replica = tf.distribute.get_replica_context()
    if replica is None or replica.num_replicas_in_sync == 1:
        return gradients
    # A sum in half precision could overflow.
    wide = {i: tf.cast(g, tf.float32) if g.dtype.size < 4 else g for i, g in gradients.items()}
    summed = {i: g for i, g in wide.items() if i not in by_maximum}
    largest = {
        i: tf.reduce_max(replica.all_gather(g[None], axis=0), axis=0)
        for i, g in wide.items()
        if i in by_maximum
    }
    return (replica.all_reduce("SUM", summed) if summed else {}) | largest


def assign_everywhere(variable: keras.Variable, value: Any) -> None:
    with tf.init_scope():
        for copy in tf.distribute.get_strategy().experimental_local_results(variable.value):
            copy.assign(np.asarray(value, copy.dtype.as_numpy_dtype))


def can_compile(function: Callable[..., Any], x: Any) -> bool:
    trial = tf.function(lambda value: function(value), jit_compile=True, autograph=False)
    try:
        with tf.init_scope():
            trial.experimental_get_compiler_ir(tf.TensorSpec(x.shape, x.dtype))(stage="hlo")
    except TypeError, ValueError, AttributeError, NotImplementedError, tf.errors.OpError:
        return False
    return True


def in_place(step: Callable[..., Any], variables: Any, jit: bool) -> Callable[..., None]:
    flat = [x.value if isinstance(x, keras.Variable) else x for x in tf.nest.flatten(variables)]
    compiled: dict[Any, Any] = {}

    def assign_step(copies: list[tf.Variable], *inputs: Any) -> None:
        old = [copy.read_value() for copy in copies]
        new = tf.nest.flatten(step(tf.nest.pack_sequence_as(variables, old), *inputs))
        for copy, before, after in zip(copies, old, new, strict=True):
            if after is not before:
                copy.assign(after, read_value=False)

    def on_device(first: tf.Variable, copies: list[tf.Variable], *inputs: Any) -> None:
        # On a TPU the whole training step is compiled already.
        if not jit or isinstance(tf.distribute.get_strategy(), tf.distribute.TPUStrategy):
            return assign_step(copies, *inputs)
        tensors = tf.nest.flatten(inputs)
        gradients, positions, *_ = inputs
        row_counts = tuple((i, gradients[i].shape[0]) for i in positions)
        key = first.ref(), row_counts, *gradients, *(x.dtype for x in tensors)
        if (function := compiled.get(key)) is None:
            function = compiled[key] = _compile(functools.partial(assign_step, copies), inputs)
        if tf.executing_eagerly():
            # The usual call checks each argument in Python, which takes as long as the update.
            function.inference_fn.call_flat(*tensors, *function.captured_inputs)
        else:
            function(*tensors)

    def on_each_device(strategy: tf.distribute.Strategy, *inputs: Any) -> None:
        strategy.extended.update(flat[0], on_device, args=(flat, *inputs), group=False)

    def update(*inputs: Any) -> None:
        if not tf.distribute.has_strategy():
            on_device(flat[0], flat, *inputs)
        elif replica := tf.distribute.get_replica_context():
            replica.merge_call(on_each_device, args=inputs)
        else:
            on_each_device(tf.distribute.get_strategy(), *inputs)

    return update


def _compile(function: Callable[..., None], inputs: Any) -> Any:
    """`function` under XLA, as a function of the flattened inputs."""
    nest = tf.nest.map_structure(lambda _: None, inputs)  # so that no gradient is kept alive

    def adam_hp_update(*tensors: tf.Tensor) -> None:
        function(*tf.nest.pack_sequence_as(nest, tensors))

    compiled = tf.function(adam_hp_update, jit_compile=True, autograph=False)
    return compiled.get_concrete_function(*tf.nest.flatten(inputs))


def traced(function: Callable[..., Any], jit: bool, eager: bool) -> Callable[..., Any]:
    if eager:
        return function
    return tf.function(function, jit_compile=jit, autograph=False, reduce_retracing=True)


def gradient(function: Callable[..., Any], weights: list[Any]) -> tuple[list[tf.Tensor], Any]:
    weights = [tf.convert_to_tensor(x) for x in weights]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(weights)
        loss, extra = function(weights)
    gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
    return [tf.convert_to_tensor(g) for g in gradients], extra


def loss_share() -> float:
    return 1 / tf.distribute.get_strategy().num_replicas_in_sync


def is_chief(model: keras.Model) -> bool:
    return getattr(
        model, "distribute_strategy", tf.distribute.get_strategy()
    ).extended.should_checkpoint


class CheckpointView(tf.train.experimental.PythonState):
    """An optimizer's saved form as one entry of a checkpoint, in NumPy's `.npz` format."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self.optimizer = weakref.proxy(optimizer)

    def serialize(self) -> bytes:
        arrays: dict[str, Any] = {}
        self.optimizer.save_own_variables(arrays)
        np.savez(buffer := io.BytesIO(), **arrays)
        return buffer.getvalue()

    def deserialize(self, string_value: bytes) -> None:
        self.optimizer.load_own_variables(np.load(io.BytesIO(string_value)))
