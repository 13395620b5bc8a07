"""From gradients to an update. This is the only file that touches Keras's private hooks.

A call sums a sparse gradient's rows, all-reduces, and hands the rest to `_steps.run`:
unscale, accumulate, clip, decay, update, constrain, average. Unscaling commutes with
the first two, so it waits for the compiled part, where it costs no pass over memory.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from adam_hp_tf import _packing, _steps, rule
from adam_hp_tf._backend import backend, ops
from adam_hp_tf._clipping import Limits
from adam_hp_tf._plan import Plan, State, dtype_of
from adam_hp_tf._slots import MOMENTS, Slots, working_dtype
from adam_hp_tf.rule import Tensor, Tensors


class Pipeline(keras.optimizers.Optimizer):
    """A Keras optimizer that updates all of its variables in one compiled call."""

    def __init__(
        self,
        constants: rule.Constants,
        learning_rate: Any,
        cosine_horizon: int | None,
        jit_compile: bool | str,
        skip_nonfinite: bool | None,
        **options: Any,
    ) -> None:
        is_number = not callable(learning_rate)
        # Keras would keep a number in `floatx`, which may be too narrow for η.
        super().__init__(learning_rate=float if is_number else learning_rate, **options)
        if is_number:
            self._learning_rate = self._add_scalar("learning_rate")
            backend.assign_everywhere(self._learning_rate, learning_rate)
        self.skipped_updates = self._add_scalar("skipped_updates", "int")
        self._micro_batches = self._add_scalar("micro_batches", "int")
        self._last_eta = self._add_scalar("last_eta")
        self.constants = constants
        self.jit_compile = jit_compile
        self.slots: Slots | None = None
        self._cosine_horizon = cosine_horizon
        self._skip_nonfinite = skip_nonfinite
        self._expects_overflow = _is_mixed_float16()
        self._has_own_exclusions = False

    def __setattr__(self, name: str, value: Any) -> None:
        # This assignment is the only sign that a LossScaleOptimizer has wrapped us.
        # It checks the first replica alone, so the other replicas are ours to check.
        if name == "loss_scale_factor" and value is None and hasattr(self, "slots"):
            self._expects_overflow = True
        super().__setattr__(name, value)

    @property
    def skip_nonfinite(self) -> bool:
        return self._expects_overflow if self._skip_nonfinite is None else self._skip_nonfinite

    @property
    def iterations(self) -> keras.Variable:
        """The updates made so far. Micro-batches and skipped updates do not count."""
        return self._iterations

    @property
    def scalars(self) -> dict[str, keras.Variable]:
        """The state that belongs to no one variable, by its name in a saved file."""
        scalars = {
            "updates": self._iterations,
            "skipped_updates": self.skipped_updates,
            "micro_batches": self._micro_batches,
            "last_eta": self._last_eta,
        }
        if isinstance(self._learning_rate, keras.Variable):
            scalars["learning_rate"] = self._learning_rate
        return scalars

    @property
    def learning_rate(self) -> Tensor:
        """η of the next update, with the schedule applied."""
        eta = self._get_current_learning_rate()
        if not self._cosine_horizon:
            return eta
        dtype = self._last_eta.dtype
        return ops.convert_to_tensor(eta, dtype) * self._cosine_factor(dtype)

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if self._cosine_horizon and not callable(value):
            warming_up = updates_of(self) + 1 < rule.WARMUP * self._cosine_horizon
            if warming_up and value > 1.000001 * ops.convert_to_numpy(self.learning_rate):
                raise ValueError(
                    "`learning_rate` cannot be raised during the warm-up of "
                    '`schedule="cosine"`, which would multiply it further. To set it from a '
                    f'callback, use `schedule="constant"`. Received: learning_rate={value}'
                )
            value = value / float(self._cosine_factor(self._last_eta.dtype))
        keras.optimizers.Optimizer.learning_rate.fset(self, value)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        super().exclude_from_weight_decay(var_list, var_names)
        self._has_own_exclusions = True

    def inherit_weight_decay(self, decayed: set[int]) -> None:
        """Takes a saved run's exclusions, which Keras's config leaves out."""
        if self.slots and not self._has_own_exclusions:
            self.slots.decayed = frozenset(decayed)

    def add_variable(
        self, shape: Any, initializer: Any = "zeros", dtype: Any = None, **kwargs: Any
    ) -> keras.Variable:
        """Keeps all state in float32 at least, Keras's averages and accumulators too."""
        dtype = keras.backend.standardize_dtype(dtype)
        wide = working_dtype(dtype) if keras.backend.is_float_dtype(dtype) else dtype
        return super().add_variable(shape, initializer, wide, **kwargs)

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        variables = list(variables)
        for variable in variables:
            if "complex" in (dtype := dtype_of(variable)):
                raise ValueError(
                    f"AdamHP trains real variables only, but `{variable.name}` is {dtype}. "
                    "Keep its real and imaginary parts as two variables."
                )
        self._expects_overflow |= _is_mixed_float16()
        with backend.outside_traces():
            super().build(variables)
            self.slots = self._build_slots(variables)

    @backend.as_written
    def apply(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> None:
        if len(grads) == 0:
            return
        gradients, positions = self._gradients_by_index(grads, trainable_variables)
        assert self.slots is not None
        gradients = backend.all_reduce(gradients, by_maximum=self.slots.overwritten)
        dtype = max(self.slots.dtypes)
        rates = self._get_current_learning_rate(), self.weight_decay
        scalars = [backend.to_dense(x, dtype) for x in rates if x is not None]
        self._updater()(gradients, positions, *scalars)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Replaces the variables by their averages, once there are any."""
        if self.slots and self.use_ema and updates_of(self) > 0:
            averages = self.slots.state.averages
            for variable in var_list:
                index = self._trainable_variables_indices.get(self._var_key(variable))
                if index in averages:
                    # `+ 0` copies: on JAX, two variables must not share a buffer.
                    variable.assign(ops.cast(averages[index].value + 0, variable.dtype))

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        """Gives `tf.train.Checkpoint` the saved form in place of the layout in memory."""
        if save_type != "checkpoint":
            return super()._trackable_children(save_type, **kwargs)
        return {"state": self._checkpoint_view}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return self._checkpoint_view if name == "state" else None

    @functools.cached_property
    def _checkpoint_view(self) -> Any:
        return backend.CheckpointView(self)

    def _add_scalar(self, name: str, dtype: str | None = None) -> keras.Variable:
        return self.add_variable((), dtype=dtype, name=name, aggregation="only_first_replica")

    def _cosine_factor(self, dtype: str) -> Tensor:
        return rule.cosine_factor(self._cosine_horizon or 1, self._iterations + 1, dtype)

    def _build_slots(self, variables: list[Any]) -> Slots:
        indexed = dict(enumerate(variables))
        overwritten = {i for i, x in indexed.items() if self._overwrite_variable_with_gradient(x)}
        packs = _packing.arrange(
            {i: tuple(x.shape) for i, x in indexed.items() if i not in overwritten},
            [working_dtype(dtype_of(x)) for x in variables],
            sharded={i for i, x in indexed.items() if backend.is_sharded(x)},
        )

        def add_moment(pack: _packing.Pack, name: str) -> keras.Variable:
            if len(pack.members) == 1:
                return self.add_variable_from_reference(variables[pack.members[0]], name)
            name = f"pack_from_{pack.members[0]}_{name}"  # `get_state_tree` needs unique paths
            return self.add_variable(pack.shape, dtype=pack.dtype, name=name)

        names = MOMENTS if self.constants.needs_carry else MOMENTS[:2]
        averages = self._model_variables_moving_average if self.use_ema else []
        accumulators = self._accumulated_gradients if self.gradient_accumulation_steps else []
        state = State(
            weights=indexed,
            moments=[tuple(add_moment(pack, name) for name in names) for pack in packs],
            averages={i: a for i, a in enumerate(averages) if a is not None},
            accumulators=dict(enumerate(accumulators)),
            gradients_seen=self.add_variable(
                (len(accumulators) or 1,), dtype="int", name="gradients_seen"
            ),
            micro_batches=self._micro_batches,
            updates=self._iterations,
            skipped_updates=self.skipped_updates,
            last_eta=self._last_eta,
        )
        decayed = {i for i, x in indexed.items() if self._use_weight_decay(x)}
        return Slots(state, tuple(packs), frozenset(overwritten), frozenset(decayed))

    def _gradients_by_index(
        self, grads: Sequence[Tensor], variables: Any
    ) -> tuple[Tensors, Tensors]:
        """The gradients and the positions, as `_steps` describes them."""
        if variables is None and not self.built:
            raise ValueError("Pass `trainable_variables` to `apply`, or call `build` first.")
        variables = list(self._trainable_variables if variables is None else variables)
        if len(grads) != len(variables):
            raise ValueError(f"Received {len(grads)} `grads` for {len(variables)} variables.")
        self.build(variables)
        slots, gradients, positions = self.slots, {}, {}
        assert slots is not None
        # Keras's lookup also knows a variable by its backend's handle, but is slow.
        self._check_variables_are_known([x for x in variables if id(x) not in slots.index_by_id])
        for g, variable in zip(*self._filter_empty_gradients(grads, variables), strict=True):
            if (index := slots.index_by_id.get(id(variable))) is None:
                index = self._get_variable_index(variable)
            shape, dtype = slots.shapes[index], slots.dtypes[index]
            if index in slots.tables and (rows := backend.to_rows(g, shape, dtype)):
                gradients[index], positions[index] = rows
                continue
            gradients[index] = g = backend.to_dense(g, dtype)
            if not backend.has_shape(g, shape):
                raise ValueError(
                    f"The gradient of `{variable.name}` has the shape {tuple(g.shape)}, "
                    f"but the variable has {shape}."
                )
        return gradients, positions

    def _updater(self) -> Callable[..., None]:
        """The update for the options as they stand, since Keras lets them be reassigned."""
        slots = self.slots
        assert slots is not None
        plan = Plan(
            constants=self.constants,
            cosine_horizon=self._cosine_horizon,
            packs=slots.packs,
            dtypes=slots.dtypes,
            overwritten=slots.overwritten,
            decayed=slots.decayed,
            constraints=tuple(x.constraint for x in slots.state.weights.values()),
            loss_scale=self.loss_scale_factor,
            accumulation_steps=self.gradient_accumulation_steps,
            skip_nonfinite=self.skip_nonfinite,
            clipping=Limits(self.clipvalue, self.clipnorm, self.global_clipnorm),
            ema_momentum=self.ema_momentum,
            ema_overwrite_frequency=self.ema_overwrite_frequency,
        )
        if (key := (plan, self.jit_compile)) not in slots.updaters:
            jit = slots.can_compile() if self.jit_compile == "auto" else bool(self.jit_compile)
            plan = dataclasses.replace(plan, compiled_for_cpu=jit and slots.is_on_cpu)
            run = functools.partial(_steps.run, plan)
            slots.updaters[key] = backend.in_place(run, slots.state.needed_by(plan), jit)
        return slots.updaters[key]


def _is_mixed_float16() -> bool:
    return keras.config.dtype_policy().name == "mixed_float16"


def unwrapped(optimizer: Any) -> Any:
    """The optimizer itself, or the one inside it if it is a LossScaleOptimizer."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def updates_of(optimizer: keras.optimizers.Optimizer) -> int:
    return int(ops.convert_to_numpy(optimizer.iterations))


def variables_of(optimizer: keras.optimizers.Optimizer) -> list[keras.Variable]:
    """The variables that any Keras optimizer was built for."""
    return list(optimizer._trainable_variables)


def loss_in_training(model: keras.Model, batch: Any) -> Tensor:
    """The forward half of Keras's `train_step`."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    y_pred = model(x, training=True) if model._call_has_training_arg else model(x)
    return model._compute_loss(x, y, y_pred, sample_weight, training=True)


def separate_replicas(model: keras.Model) -> int:
    """Into how many parts `fit` cuts a batch, as far as the loss can tell."""
    if any(getattr(layer, "synchronized", False) for layer in model._flatten_layers()):
        return 1
    return getattr(getattr(model, "distribute_strategy", None), "num_replicas_in_sync", 1)
