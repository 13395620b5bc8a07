"""Every private name of Keras that the library uses. `test_keras.py` checks each one."""

import traceback
from collections.abc import Sequence
from typing import Any

import keras

from adam_hp_tf._backend import Tensor, backend, ops

type Optimizer = keras.optimizers.Optimizer


def unwrapped(optimizer: Any) -> Any:
    """The optimizer itself, or the one inside it if it is a LossScaleOptimizer."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def updates_of(optimizer: Optimizer) -> int:
    return int(ops.convert_to_numpy(optimizer.iterations))


def counter(optimizer: Optimizer) -> keras.Variable:
    return optimizer._iterations


def rate(optimizer: Optimizer) -> Any:
    """The learning rate as it is kept: a variable, a schedule or a function."""
    return optimizer._learning_rate


def keep_rate_in(optimizer: Optimizer, variable: keras.Variable) -> None:
    optimizer._learning_rate = variable


def variables_of(optimizer: Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def index_of(optimizer: Optimizer, variable: Any) -> Any:
    """None for a stranger. It also knows a variable by its backend's handle."""
    return optimizer._trainable_variables_indices.get(optimizer._var_key(variable))


def averages(optimizer: Optimizer) -> list[keras.Variable | None]:
    return optimizer._model_variables_moving_average if optimizer.use_ema else []


def accumulators(optimizer: Optimizer) -> list[keras.Variable]:
    return optimizer._accumulated_gradients if optimizer.gradient_accumulation_steps else []


def is_decayed(optimizer: Optimizer, variable: Any) -> bool:
    return optimizer._use_weight_decay(variable)


def with_gradients(optimizer: Optimizer, grads: Sequence[Tensor], variables: list[Any]) -> Any:
    """The pairs whose gradient is not None. Keras warns of the others."""
    return zip(*optimizer._filter_empty_gradients(grads, variables), strict=True)


def loss_in_training(model: keras.Model, batch: Any) -> Tensor:
    """The forward half of Keras's `train_step`."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    y_pred = model(x, training=True) if model._call_has_training_arg else model(x)
    return model._compute_loss(x, y, y_pred, sample_weight, training=True)


def nested_layers(model: keras.Model) -> list[keras.Layer]:
    return model._flatten_layers()


def callers[Kind](kind: type[Kind]) -> list[Kind]:
    """The objects of that kind whose methods are running, for where Keras gives no other sign."""
    selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return list({id(x): x for x in selves if isinstance(x, kind)}.values())


def checkpointed_in_saved_form[Class: type](cls: Class) -> Class:
    """Gives `tf.train.Checkpoint` what `save_own_variables` writes, not the layout in memory."""
    base: Any = keras.optimizers.Optimizer

    def view(self: Optimizer) -> Any:
        return vars(self).setdefault("_checkpoint_view", backend.checkpoint_view(self))

    def children(self: Optimizer, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        if save_type == "checkpoint":
            return {"state": view(self)}
        return base._trackable_children(self, save_type, **kwargs)

    hooks: Any = cls
    hooks._trackable_children = children
    hooks._lookup_dependency = lambda self, name, *_, **__: view(self) if name == "state" else None
    return cls
