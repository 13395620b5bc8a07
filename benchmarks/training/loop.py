"""Trains as `fit` does, but with all updates between two validations in one call of JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import keras
import numpy as np
import optax

from benchmarks.training.workloads import Workload

SEEDS = 3


class Rule(NamedTuple):
    """An optimizer as a pure function."""

    state: Any
    apply: Callable[..., Any]  # state, gradients, weights → weights, state


def as_rule(optimizer: Any, variables: list[keras.Variable]) -> Rule:
    """For one of Keras's or Optax's, which starts from the variables' present values."""
    if isinstance(optimizer, keras.optimizers.Optimizer):
        optimizer.build(variables)
        return Rule([x.value for x in optimizer.variables], optimizer.stateless_apply)

    def apply(state: Any, gradients: Any, weights: Any) -> Any:
        changes, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, changes), state

    return Rule(optimizer.init([x.value for x in variables]), apply)


class Trainer:
    """For one workload. Every optimizer gets the same first weights, batches and dropout."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self.data, self.starts = workload, jax.device_put(workload.data()), []
        x, y = self.data.train
        for seed in range(SEEDS):
            keras.utils.set_random_seed(seed)
            (model := workload.model())(x[:1])
            groups = model.trainable_variables, model.non_trainable_variables
            self.starts.append([[v.value for v in group] for group in groups])
        self.model, self.criterion = model, keras.losses.MeanSquaredError()
        if y.dtype.kind == "i":
            self.criterion = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.validate = jax.jit(
            lambda weights, others, xy: self.loss(weights, others, xy, False)[0]
        )
        self.gradient = jax.jit(jax.grad(self.loss, has_aux=True))

    def loss(self, weights: Any, others: Any, batch: Any, training: bool = True) -> Any:
        predicted, others = self.model.stateless_call(weights, others, batch[0], training=training)
        return self.criterion(batch[1], predicted), others

    def batches(self, seed: int) -> np.ndarray:
        """Rows by validation, update and place in the batch. Each epoch is shuffled."""
        _, _, updates, size, validations = self.workload
        rng, rows = np.random.default_rng(seed), len(self.data.train[0])
        order = np.concatenate([rng.permutation(rows) for _ in range(updates * size // rows + 1)])
        return order[: updates * size].reshape(validations, -1, size)

    def compiled(self, apply: Callable[..., Any]) -> Callable[..., Any]:
        def train(carried: Any, batches: Any, xy: Any) -> Any:
            def update(carried: Any, rows: Any) -> Any:
                weights, others, state = carried
                gradients, others = self.gradient(weights, others, [a[rows] for a in xy])
                weights, state = apply(state, gradients, weights)
                return (weights, others, state), None

            return jax.lax.scan(update, carried, batches)[0]

        return jax.jit(train)

    def curves(self, make: Callable[[int], Any]) -> list[list[float]]:
        """The validation losses for each seed. `make` gives the optimizer for a horizon."""
        variables, train, curves = self.model.trainable_variables, None, []
        for seed, (weights, others) in enumerate(self.starts):
            for variable, value in zip(variables, weights, strict=True):
                variable.assign(value)
            rule = as_rule(make(self.workload.updates), variables)
            train = train or self.compiled(rule.apply)
            carried, losses = (weights, others, rule.state), []
            for batches in self.batches(seed):
                carried = train(carried, batches, self.data.train)
                losses.append(float(self.validate(*carried[:2], self.data.validation)))
            curves.append(losses)
        return curves
