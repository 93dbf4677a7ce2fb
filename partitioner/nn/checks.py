"""Checks of the layers' arguments."""

from __future__ import annotations

import math
import numbers
from typing import Any


def whole_number(name: str, value: Any, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not a {type(value).__name__}.")
    if not 1 <= int(value) <= most:
        raise ValueError(f"{name} must be 1 or more{f', up to {most:,}' * (most < math.inf)}, not {value}.")
    return int(value)


def number(name: str, value: Any, below: float = math.inf) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not a {type(value).__name__}.")
    if not 0 <= float(value) < below:
        raise ValueError(f"{name} must be 0 or more, and less than {below}, not {value}.")
    return float(value)
