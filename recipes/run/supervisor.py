"""The callback that shows progress, validates, saves, and stops a run in good order."""

import contextlib
import math
import signal
import sys
import time
from collections.abc import Generator
from typing import Any

import keras
import numpy as np

from adam_hp_tf.monitor.show.events import EventLog

from ..config import Config, RecipeError
from ..data.batches import Batches
from .devices import Devices
from .folder import TRAINING_MARK, RunFolder, how_to_resume


class Diverged(RecipeError):
    """The loss or a weight is no longer finite."""


class Supervisor(keras.callbacks.Callback):
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        devices: Devices,
        validation: Batches,
        progress: dict[str, Any],
    ) -> None:
        super().__init__()
        self.config, self.folder, self.devices = config, folder, devices
        self.validation, self.progress = validation, progress
        self.started = time.monotonic() - progress["seconds"]
        self.stop_signal: int | None = None
        self.events = EventLog(folder.training_events if devices.is_chief else None, TRAINING_MARK)
        self.bar = keras.utils.Progbar(
            config.steps - progress["step"],
            verbose=int(devices.is_chief),
            interval=0.1 if sys.stdout.isatty() else 5,
            stateful_metrics=["loss", "val_loss", "val_accuracy"],
        )

    @contextlib.contextmanager
    def watching(self) -> Generator[None]:
        """Within this, Ctrl-C and SIGTERM wait for the end of the update and a checkpoint."""

        def remember(number: int, frame: Any) -> None:
            self.stop_signal = number

        handlers = {n: signal.signal(n, remember) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            self.events.close()
            for number, handler in handlers.items():
                signal.signal(number, handler)
        if self.stop_signal or self.progress["step"] < self.config.steps:
            print(f"\nSaved at update {self.progress['step']}. {how_to_resume(self.folder.path)}")
            sys.exit(128 + (self.stop_signal or signal.SIGTERM))

    def on_train_begin(self, logs: Any = None) -> None:
        if self.config.init_from and not self.progress["step"]:  # its model may stay the best
            self.events.write(0, self._validate())

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        config = self.config
        step = self.progress["step"] = self.progress["step"] + 1
        self._require_finite("loss", math.isfinite(logs["loss"]))
        shown, is_last = {"loss": logs["loss"]}, step == config.steps
        if is_last or step % (config.eval_every or math.ceil(config.steps / 5)) == 0:
            shown |= self._validate()
            self.events.write(step, shown)
        stopping = self.devices.any_worker(self.stop_signal is not None, step)
        if is_last or stopping or step % config.checkpoint_every == 0:
            self._save()
        if stopping:
            self.model.stop_training = True
        self.bar.update(batch + 1, list(shown.items()))

    def _validate(self) -> dict[str, float]:
        result = self.model.evaluate(self.validation, verbose=0, return_dict=True)
        self.model.reset_metrics()
        self._require_finite("validation loss", math.isfinite(result["crossentropy"]))
        scores = {"val_loss": result["crossentropy"], "val_accuracy": result["accuracy"]}
        self.progress |= scores
        if scores["val_loss"] < self.progress.get("best_val_loss", math.inf):
            self.progress |= {
                "best_step": self.progress["step"],
                "best_val_loss": scores["val_loss"],
            }
            self.folder.best_weights = self.model.get_weights()
        return scores

    def _save(self) -> None:
        # The loss was taken before the update, so it does not vouch for these weights.
        self._require_finite("weights", all(np.isfinite(w).all() for w in self.model.get_weights()))
        self.progress["seconds"] = time.monotonic() - self.started
        if self.devices.is_chief:
            self.folder.save(self.model, self.progress)

    def _require_finite(self, what: str, is_finite: bool) -> None:
        if not is_finite:
            print()
            raise Diverged(
                f"Stopped at update {self.progress['step']}: the {what} became non-finite. Any "
                "earlier checkpoint is kept. Try a lower --c0 or --learning_rate."
            )
