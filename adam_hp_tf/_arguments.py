"""Checks of arguments. Each refusal gives the argument's name and value."""

import functools
import math
import numbers
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from adam_hp_tf import anytime, rule
from adam_hp_tf._backend import dtype_of

LONGEST_HORIZON = 2**31 - 2  # JAX and PyTorch count updates in 32 bits


def refuse(name: str, value: Any, expected: str, hint: str = "") -> ValueError:
    return ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}. {hint}".strip())


def number(
    name: str, value: Any, holds: Callable[[float], bool], expected: str, hint: str = ""
) -> float:
    """A finite real number, from Python, NumPy or a scalar tensor."""
    if getattr(value, "shape", None) == ():
        value = np.asarray(value).item()
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and math.isfinite(value) and holds(float(value))):
        raise refuse(name, value, expected, hint)
    return float(value)


def positive(name: str, value: Any) -> float:
    return number(name, value, lambda x: x > 0, "a positive number")


def non_negative(name: str, value: Any) -> float:
    return number(name, value, lambda x: x >= 0, "a number that is not negative")


def count(name: str, value: Any, least: int = 1, hint: str = "") -> int:
    """A whole number, however it is written: 1e4 is one."""
    expected = f"a whole number of at least {least}"
    return int(number(name, value, lambda x: x >= least and x.is_integer(), expected, hint))


def choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    if not any(isinstance(value, type(option)) and value == option for option in choices):
        raise refuse(name, value, f"one of {', '.join(map(repr, choices))}")
    return value


def constants(
    horizon: int | None, beta_1: Any, beta_2: Any, epsilon_0: Any, variant: str = "vanilla"
) -> rule.Constants:
    """The constants of a run, if they meet the paper's conditions (5)."""
    beta_1 = number("beta_1", beta_1, lambda x: 0 <= x < 1, "in [0, 1)")
    gap = None if horizon is None else 1 / horizon
    if beta_2 is not None:
        expected = f"between beta_1={beta_1} and 1"
        gap = 1 - number("beta_2", beta_2, lambda x: beta_1 < x < 1, expected)
    elif 1 - (gap or anytime.FIRST_GAP) <= beta_1:
        gap = (1 - beta_1) / 2  # the paper needs β₁ < β₂
    choice("variant", variant, rule.VARIANTS)
    return rule.Constants(variant, beta_1, gap, positive("epsilon_0", epsilon_0))


def horizon(value: Any) -> int:
    hint = (
        "The first argument of AdamHP is the horizon: the number of updates in the run. A learning "
        "rate goes in `learning_rate=`. A negative cardinality means that the dataset is infinite "
        "or its length unknown. `AdamHP()` needs no horizon."
    )
    if (updates := count("horizon", value, hint=hint)) > LONGEST_HORIZON:
        raise refuse("horizon", updates, f"at most {LONGEST_HORIZON}")
    return updates


def real_variables(variables: Iterable[Any]) -> list[Any]:
    for variable in (variables := list(variables)):
        if "complex" in (dtype := dtype_of(variable)):
            raise ValueError(
                f"AdamHP trains real variables only, but `{variable.name}` is {dtype}. "
                "Keep its real and imaginary parts as two variables."
            )
    return variables


def keras_options(options: dict[str, Any]) -> dict[str, Any]:
    """Keras accepts some values of its own options that then give a wrong result."""
    if "epsilon" in options:
        raise ValueError(
            f"AdamHP takes `epsilon_0`, not epsilon={options['epsilon']!r}: ε = epsilon_0·√(1−β₂)."
        )
    checked = dict(options)
    for name, value in options.items():
        # A variable stays one, so that a callback can schedule the weight decay.
        is_variable = name == "weight_decay" and hasattr(value, "assign")
        if name in _OPTIONS and value is not None and not is_variable:
            checked[name] = _OPTIONS[name](name, value)
    return checked


_OPTIONS: dict[str, Callable[[str, Any], float]] = {
    **dict.fromkeys(["weight_decay", "clipnorm", "clipvalue", "global_clipnorm"], non_negative),
    "loss_scale_factor": positive,
    "ema_momentum": functools.partial(number, holds=lambda x: 0 <= x <= 1, expected="in [0, 1]"),
    "ema_overwrite_frequency": count,
    "gradient_accumulation_steps": functools.partial(count, least=2),
}
