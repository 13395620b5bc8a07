"""For a backend that has nothing to add."""

from collections.abc import Callable
from typing import Any


def unchanged(function: Callable[..., Any]) -> Callable[..., Any]:
    return function
