"""Measures the gradient of the training loss and its noise, and leaves the model as it was."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from adam_hp_tf import _keras
from adam_hp_tf._backend import Tensor, backend, ops, working_dtype
from adam_hp_tf.monitor.measure.batches import Sampler, as_tensors, map_leaves, private_randomness
from adam_hp_tf.monitor.measure.estimators import Gradients


class Probe:
    def __init__(
        self, sampler: Sampler, count: int | None, loss_fn: Callable[[Any], Tensor] | None
    ) -> None:
        self.sampler, self.count, self.loss_fn = sampler, count, loss_fn
        self.traced: dict[tuple[int, ...], Callable[..., Any]] = {}

    def measure(
        self, model: keras.Model, optimizer: keras.optimizers.Optimizer, step: int
    ) -> Gradients:
        """At the present weights. `optimizer` may scale the loss, against underflow."""
        scale = float(ops.convert_to_numpy(optimizer.scale_loss(1.0)))
        with private_randomness():
            gradients = self._measure(model, optimizer, step, scale)
            if scale > 1 and not gradients.is_finite:  # a dynamic scale overshoots on purpose
                gradients = self._measure(model, optimizer, step, 1.0)
        return gradients

    def _measure(
        self, model: keras.Model, optimizer: keras.optimizers.Optimizer, step: int, scale: float
    ) -> Gradients:
        batches = map(as_tensors, self.sampler.draw(self.count, step))
        if (batch := next(batches, None)) is None:
            raise ValueError("The monitor's `data` has no batches.")
        if not (model.built or self.loss_fn):
            with keras.StatelessScope():
                model(keras.utils.unpack_x_y_sample_weight(batch)[0])
        watched, others = _watched_and_others(model, optimizer)
        add = self._adder(model, watched, others)

        weights = [x.value for x in watched]
        means = [ops.zeros(x.shape, working_dtype(x)) for x in watched]
        state = [backend.to_dense(x, x.dtype) for x in others]
        sizes, spread = [], np.zeros(len(watched))
        while batch is not None:
            sizes.append(next(x.shape[0] for x in keras.tree.flatten(batch) if x is not None))
            share = sizes[-1] / sum(sizes)
            scalars = ops.convert_to_tensor([share, scale], "float32")
            means, state, distances, norms = add(weights, state, means, batch, scalars)
            # Welford's sum, which needs no stored gradients and does not cancel.
            if share < 1:
                spread += sizes[-1] * (1 - share) * ops.convert_to_numpy(distances)
            batch = next(batches, None)
        mean_sq = ops.convert_to_numpy(norms).astype("float64")
        return Gradients(watched, mean_sq, spread, sizes, self.sampler.covered)

    def _adder(
        self, model: keras.Model, watched: list[Any], others: list[Any]
    ) -> Callable[..., Any]:
        """A function that adds one batch's gradient to the running means."""
        loss_fn = self.loss_fn or functools.partial(training_loss, model)

        def add(weights: Any, state: Any, means: Any, batch: Any, scalars: Tensor) -> Any:
            def scaled_loss(weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
                mapping = list(zip(watched + others, weights + state, strict=True))
                mapping += [(x, ops.zeros(x.shape, x.dtype)) for x in model.metrics_variables]
                with keras.StatelessScope(mapping, collect_losses=True) as scope:
                    loss = ops.sum(loss_fn(batch))
                # The state goes on to the next batch, so that each has its own dropout.
                state_after = [scope.get_current_value(x) for x in others]
                return loss * ops.cast(scalars[1], loss.dtype), state_after

            gradients, state_after = backend.gradient(scaled_loss, weights)
            moved, distances = [], []
            for g, mean in zip(gradients, means, strict=True):
                share, scale = ops.unstack(ops.cast(scalars, mean.dtype))
                difference = ops.cast(g, mean.dtype) / scale - mean
                moved.append(mean + share * difference)
                distances.append(difference)
            return moved, state_after, _squared_norms(distances), _squared_norms(moved)

        key = (len(watched), *map(id, [model, *watched, *others]))
        if key not in self.traced:
            jit = getattr(model, "compiled", False) and model.jit_compile
            is_eager = getattr(model, "run_eagerly", False)
            self.traced = {key: add if is_eager else backend.traced(add, jit)}
        return self.traced[key]


def training_loss(model: keras.Model, batch: Any) -> Tensor:
    """What `fit` minimises on a batch: under a strategy, the mean over the replicas' parts."""
    parts = getattr(getattr(model, "distribute_strategy", None), "num_replicas_in_sync", 1)
    if parts == 1 or any(getattr(x, "synchronized", False) for x in _keras.nested_layers(model)):
        return _keras.loss_in_training(model, batch) / backend.loss_share()

    def part(index: int, x: Tensor) -> Tensor:
        size = (ops.shape(x)[0] + parts - 1) // parts
        return x[index * size : (index + 1) * size]

    shards = [map_leaves(functools.partial(part, i), batch) for i in range(parts)]
    total = sum(_keras.loss_in_training(model, shard) for shard in shards)
    return total / parts / backend.loss_share()


def _watched_and_others(model: keras.Model, optimizer: Any) -> tuple[list[Any], list[Any]]:
    # Until its first update, an optimizer in a custom step has not been told its variables.
    trained = _keras.variables_of(optimizer) if optimizer.built else model.trainable_variables
    if not all(isinstance(x, keras.Variable) for x in trained):
        raise ValueError("The probe needs Keras variables. To do without it, pass `data=None`.")
    watched = [x for x in trained if x.trainable and not x.overwrite_with_gradient]
    known = set(map(id, watched))
    return watched, [x for x in model.variables if id(x) not in known]


def _squared_norms(tensors: list[Tensor]) -> Tensor:
    return ops.stack([ops.cast(backend.squared_norm(x), "float32") for x in tensors])
