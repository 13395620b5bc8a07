"""AdamHP: its arguments, its config and the saving of its state."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from adam_hp_tf import _arguments as check
from adam_hp_tf import _saving, rule
from adam_hp_tf._backend import backend
from adam_hp_tf._pipeline import Pipeline

LONGEST_HORIZON = 2**31 - 2  # JAX and PyTorch count updates in 32 bits
SCHEDULES = ("constant", "cosine")


def _fixed(name: str) -> Any:
    """An argument that can be read back and not set, since the state depends on it."""

    def refuse(self: AdamHP, value: Any) -> None:
        raise AttributeError(f"`{name}` is fixed. Create a new AdamHP to use {name}={value!r}.")

    return property(lambda self: self._arguments[name], refuse)


@keras.saving.register_keras_serializable(package="adam_hp_tf")
class AdamHP(Pipeline):
    """Adam with the constants under which Hong and Lin prove its convergence.

    For a run of T updates, β₂ = 1 − 1/T, η = c0·√(1−β₂) and ε = epsilon_0·√(1−β₂).
    `adam_hp_tf.rule` has the update.

    >>> optimizer = AdamHP(horizon=10_000)
    >>> optimizer.beta_2, round(float(optimizer.learning_rate), 6)
    (0.9999, 0.001)

    Args:
        horizon: T, the number of updates in the run. Training may go on past it.
        c0: The step constant, the one number to tune. `None` is the variant's default.
        beta_1: The decay of the first moment, below β₂.
        epsilon_0: The constant from which ε is scaled.
        variant: `"vanilla"` (Algorithm 1), `"noise_adaptive"` (Algorithm 2),
            `"v_corrected"` or `"uncorrected"` (Remark 16).
        schedule: `"constant"`, as in the paper, or `"cosine"`: a warm-up over 5% of
            T, then a cosine down to a hundredth at T.
        beta_2: Overrides 1 − 1/T.
        learning_rate: η itself, as a number or a Keras schedule, in place of `c0`.
        jit_compile: Whether XLA compiles the update. `"auto"` is wherever it can.
        skip_nonfinite: Whether a NaN or infinite gradient skips the update and adds
            one to `skipped_updates`, instead of reaching the weights. `None` is true
            under `mixed_float16` or inside a `LossScaleOptimizer`.
        **options: Any argument of `keras.optimizers.Optimizer`.
    """

    horizon = _fixed("horizon")
    variant = _fixed("variant")
    schedule = _fixed("schedule")
    beta_1 = _fixed("beta_1")
    epsilon_0 = _fixed("epsilon_0")
    c0 = _fixed("c0")
    beta_2 = _fixed("beta_2").getter(lambda self: self.constants.beta_2)

    def __init__(
        self,
        horizon: int | float,
        c0: float | None = None,
        beta_1: float = 0.9,
        epsilon_0: float = 1e-6,
        variant: str = "vanilla",
        *,
        schedule: str = "constant",
        beta_2: float | None = None,
        learning_rate: Any = None,
        jit_compile: bool | str = "auto",
        skip_nonfinite: bool | None = None,
        **options: Any,
    ) -> None:
        horizon = _checked_horizon(horizon)
        constants = checked_constants(horizon, beta_1, beta_2, epsilon_0, variant)
        if learning_rate is None:
            c0 = rule.VARIANTS[variant].default_c0 if c0 is None else check.positive("c0", c0)
            learning_rate = constants.scaled(c0)
        elif c0 is not None:
            raise ValueError(
                "Give `c0` or `learning_rate`, not both. "
                f"Received: c0={c0!r}, learning_rate={learning_rate!r}."
            )
        elif not callable(learning_rate):
            learning_rate = check.non_negative("learning_rate", learning_rate)
        super().__init__(
            constants,
            learning_rate,
            horizon if check.choice("schedule", schedule, SCHEDULES) == "cosine" else None,
            check.choice("jit_compile", jit_compile, ("auto", True, False)),
            check.choice("skip_nonfinite", skip_nonfinite, (None, True, False)),
            **_checked_options(options),
        )
        self._arguments = {
            "horizon": horizon,
            "c0": c0,
            "beta_1": constants.beta_1,
            "epsilon_0": constants.epsilon_0,
            "variant": variant,
            "schedule": schedule,
            "beta_2": None if beta_2 is None else float(beta_2),
            "jit_compile": jit_compile,
            "skip_nonfinite": skip_nonfinite,
        }
        # State that was loaded before `build` waits here for its variables.
        self._waiting: dict[str, np.ndarray] = {}

    def build(self, variables: Sequence[Any]) -> None:
        super().build(variables)
        if self._waiting:
            with backend.outside_traces():
                _saving.restore_slots(self, self._waiting)
            self._waiting.clear()

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | dict(self._arguments)
        eta = config["learning_rate"]
        is_from_c0 = self.c0 and isinstance(eta, float)
        if is_from_c0 and np.float32(eta) == np.float32(self.constants.scaled(self.c0)):
            return config | {"learning_rate": None}
        return config | {"c0": None}

    def save_own_variables(self, store: Any) -> None:
        for key, value in (self._waiting or _saving.export(self)).items():
            store[key] = value

    def load_own_variables(self, store: Any) -> None:
        saved = {key: np.asarray(store[key]) for key in list(store.keys())}
        if "header" in saved:
            _saving.restore(self, saved)
            self._waiting = {} if self.built else saved
        elif saved:
            warnings.warn(
                "The file holds the state of another optimizer, which AdamHP cannot use. "
                "The weights are loaded, and the optimizer's state is not.",
                stacklevel=2,
            )


def checked_constants(
    horizon: int, beta_1: Any, beta_2: Any, epsilon_0: Any, variant: str = "vanilla"
) -> rule.Constants:
    """The constants of a run, if they meet the paper's conditions (5)."""
    beta_1 = check.number("beta_1", beta_1, lambda x: 0 <= x < 1, "in [0, 1)")
    if beta_2 is not None:
        expected = f"between beta_1={beta_1} and 1"
        gap = 1 - check.number("beta_2", beta_2, lambda x: beta_1 < x < 1, expected)
    elif 1 - (gap := 1 / horizon) <= beta_1:
        hint = "The paper needs β₁ < β₂ = 1 − 1/horizon. For so short a run, lower `beta_1`."
        raise check.refuse("horizon", horizon, f"above {1 / (1 - beta_1):.6g}", hint)
    check.choice("variant", variant, rule.VARIANTS)
    return rule.Constants(variant, beta_1, gap, check.positive("epsilon_0", epsilon_0))


def _checked_horizon(value: Any) -> int:
    hint = (
        "The first argument of AdamHP is the horizon: the number of updates in the run, such as "
        "`epochs * steps_per_epoch`. A learning rate goes in `learning_rate=`. A negative "
        "cardinality means that the dataset is infinite or its length unknown."
    )
    horizon = check.count("horizon", value, hint=hint)
    if horizon > LONGEST_HORIZON:
        raise check.refuse("horizon", horizon, f"at most {LONGEST_HORIZON}")
    return horizon


def _checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """Keras accepts some values of its own options that then give a wrong result."""
    if "epsilon" in options:
        raise ValueError(
            f"AdamHP takes `epsilon_0`, not epsilon={options['epsilon']!r}: ε = epsilon_0·√(1−β₂)."
        )
    checks: dict[str, Any] = {
        **dict.fromkeys(
            ["weight_decay", "clipnorm", "clipvalue", "global_clipnorm"], check.non_negative
        ),
        "loss_scale_factor": check.positive,
        "ema_momentum": functools.partial(
            check.number, holds=lambda x: 0 <= x <= 1, expected="in [0, 1]"
        ),
        "ema_overwrite_frequency": check.count,
        "gradient_accumulation_steps": functools.partial(check.count, least=2),
    }
    return options | {
        name: checks[name](name, value)
        for name, value in options.items()
        # A variable stays one, so that a callback can schedule the weight decay.
        if name in checks
        and value is not None
        and not (name == "weight_decay" and hasattr(value, "assign"))
    }
