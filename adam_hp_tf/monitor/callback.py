"""ConvergenceMonitor: its arguments, and what it does in each of Keras's hooks."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras

from adam_hp_tf import _arguments as check
from adam_hp_tf import _keras
from adam_hp_tf._backend import backend
from adam_hp_tf.monitor.clock import Clock
from adam_hp_tf.monitor.diagnose import findings
from adam_hp_tf.monitor.measure import adaptivity
from adam_hp_tf.monitor.measure.batches import sampler_for
from adam_hp_tf.monitor.measure.estimators import Gradients
from adam_hp_tf.monitor.measure.probe import Probe
from adam_hp_tf.monitor.recorder import Recorder
from adam_hp_tf.monitor.show.events import Curves, Folder
from adam_hp_tf.optimizer import AdamHP


class Before(NamedTuple):
    """What was taken at the weights x_s, and waits for update s."""

    step: int
    gradients: Gradients | None
    snapshot: adaptivity.Snapshot | None


class ConvergenceMonitor(keras.callbacks.Callback):
    """Logs ‖∇f(x_s)‖, its noise, b_s and the adaptive-momentum ratio to TensorBoard.

    It also says in plain words what looks wrong, and changes nothing in the run.

    Args:
        log_dir: The folder for the events.
        data: Training data as `fit` takes it: a batched dataset, a `PyDataset`, or a
            tuple of arrays. `None` turns the gradient probe off.
        every: Logs updates n, 2n, …. `None` logs densely at first and then thins out.
        probe_batches: Batches for each estimate of ∇f. `None` takes all of `data`.
        batch_size: The batch size, if `data` is arrays.
        optimizer: The optimizer to watch, if it is not the model's.
        loss_fn: Maps a batch to the loss, for a model with its own `train_step`.
    """

    def __init__(
        self,
        log_dir: Folder,
        data: Any,
        *,
        every: int | None = None,
        probe_batches: int | None = 8,
        batch_size: int | None = None,
        optimizer: keras.optimizers.Optimizer | None = None,
        loss_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(log_dir, str | os.PathLike) or Path(log_dir).is_file():
            raise check.refuse("log_dir", log_dir, "the path of a folder")
        if not isinstance(optimizer, keras.optimizers.Optimizer | None):
            raise check.refuse("optimizer", optimizer, "a Keras optimizer")
        if not (loss_fn is None or callable(loss_fn)):
            raise check.refuse("loss_fn", loss_fn, "a function of a batch")
        self.log_dir = log_dir
        self.every = None if every is None else check.count("every", every)
        count = None if probe_batches is None else check.count("probe_batches", probe_batches)
        self._given_optimizer = optimizer
        self._probe = None
        if data is not None:
            self._probe = Probe(sampler_for(data, batch_size, count is None), count, loss_fn)
        self._recorder = Recorder(None, 0)
        self._optimizer: Any = None  # as the model has it, perhaps in a LossScaleOptimizer
        self._ended_at: tuple[Any, int] | None = None
        self._clock: Clock | None = None
        self._before: Before | None = None
        self._length_is_known = self._saw_nonfinite_loss = False

    @property
    def history(self) -> Curves:
        """The `(step, value)` pairs of each scalar tag."""
        return self._recorder.history

    @property
    def findings(self) -> list[findings.Finding]:
        """What it concluded, each kind at most once."""
        return self._recorder.findings

    def on_train_begin(self, logs: Any = None) -> None:
        self._choose_optimizer()  # so that what is missing is told before any training
        self._clock = self._before = None
        self._length_is_known = self._saw_nonfinite_loss = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        params = self.params or {}
        if params.get("steps") and params.get("epochs") and not self._length_is_known:
            clock, batches = self._running_clock(), (params["epochs"] - epoch) * params["steps"]
            self._check_length(clock.done + 1, clock.done + batches // clock.batches_per_update)
            self._length_is_known = True

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        clock = self._running_clock()
        if not self._before and clock.begin_call():
            self._before = self._look_before(clock.done + 1)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        clock, loss = self._running_clock(), (logs or {}).get("loss")
        if self._before and clock.read() >= self._before.step:
            self._look_after(self._before, clock.done)
            self._before = None
            clock.move_on()
        elif isinstance(loss, float) and not (math.isfinite(loss) or self._saw_nonfinite_loss):
            self._saw_nonfinite_loss, clock.due = True, 0  # look at the very next update

    def on_train_end(self, logs: Any = None) -> None:
        if self._clock:
            done = self._clock.read()
            if not (self._length_is_known or getattr(self.model, "stop_training", False)):
                self._check_length(done, done)
            self._check_spike(done)
            self._ended_at = self._watched, done
        self._clock = self._before = None
        self._recorder.events.close()

    @property
    def _watched(self) -> Any:
        return _keras.unwrapped(self._optimizer)

    def _choose_optimizer(self) -> keras.optimizers.Optimizer:
        model = self.model
        if model is None:
            raise ValueError("Outside `fit`, call `monitor.set_model(model)` first.")
        optimizer = self._given_optimizer or getattr(model, "optimizer", None)
        is_custom, missing = _has_custom_step(model), []
        # With a custom step, `model.optimizer` may be a default that nothing uses.
        is_ours = isinstance(_keras.unwrapped(optimizer), AdamHP)
        if optimizer is None or (is_custom and not self._given_optimizer and not is_ours):
            missing.append("`optimizer`, the one to watch")
        if is_custom and self._probe and not self._probe.loss_fn:
            missing.append("`loss_fn`, which maps a batch to the loss that is minimised")
        if missing:
            raise ValueError(
                "This model is not trained by Keras's own `train_step`, so ConvergenceMonitor "
                f"needs {', and '.join(missing)}."
            )
        return optimizer

    def _running_clock(self) -> Clock:
        """Starts after every `on_train_begin`, in which a callback may restore a backup."""
        if self._clock is None:
            self._optimizer = self._choose_optimizer()
            per_call = getattr(self.model, "steps_per_execution", 1)
            per_update = self._watched.gradient_accumulation_steps or 1
            self._clock = clock = Clock(self._read_counter, self.every, per_call, per_update)
            if clock.done and not (self._optimizer.built or _has_custom_step(self.model)):
                self._optimizer.build(self.model.trainable_variables)  # brings in loaded state
            if self._ended_at != (self._watched, clock.done):
                folder = self.log_dir if backend.is_chief(self.model) else None
                self._recorder = Recorder(folder, clock.done)
            self._recorder.open(clock.done)
        return self._clock

    def _read_counter(self) -> int:
        _ = self.model  # on JAX, this brings the variables up to date
        return _keras.updates_of(self._watched)

    def _look_before(self, step: int) -> Before:
        gradients = None
        if self._probe:
            gradients = self._probe.measure(self.model, self._optimizer, step)
            # At once, since the update may be skipped, or spread the fault to every layer.
            self._recorder.check_finite(step, gradients, self.model.name)
        if not isinstance(self._watched, AdamHP):
            return Before(step, gradients, None)
        return Before(step, gradients, adaptivity.snapshot(self._watched, step - 1))

    def _look_after(self, before: Before, step: int) -> None:
        name = self.model.name
        if before.gradients:
            watched = before.gradients.restricted_to(_keras.variables_of(self._watched))
            self._recorder.add_gradients(before.step, watched, name)
        if isinstance(self._watched, AdamHP):
            reading = adaptivity.read(self._watched, step, before.snapshot, name)
            self._recorder.add_reading(step, reading)
            self._check_spike(step)
            if step > (self._watched.horizon or math.inf):
                self._check_length(step, step)

    def _check_length(self, step: int, updates: int) -> None:
        if isinstance(self._watched, AdamHP) and self._watched.horizon:
            self._recorder.report(step, findings.in_length(self._watched, updates))

    def _check_spike(self, step: int) -> None:
        if isinstance(self._watched, AdamHP) and (spike := self._watched.last_spike()):
            self._recorder.report(step, findings.in_guarded_spike(*spike))


def _has_custom_step(model: Any) -> bool:
    step = getattr(getattr(model, "train_step", None), "__func__", None)
    return step is not keras.Model.train_step or not model.compiled
