"""Checks of arguments. Each refusal gives the argument's name and value."""

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any

import numpy as np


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
