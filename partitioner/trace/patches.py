"""What every patch of PyTorch has in common: one that cannot take effect is an error, and never passed over."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from partitioner.runtime import private
from partitioner.runtime.errors import UnsupportedError


def original(owner: Any, name: str) -> Any:
    """The attribute that is about to be replaced."""
    if not hasattr(owner, name):
        raise _unknown(f"{getattr(owner, '__name__', owner)} has no {name}")
    _check_callers(owner, name)
    return getattr(owner, name)


@functools.cache
def _check_callers(owner: Any, name: str) -> None:
    """A private function can outlive its use, as a shim for other people's code."""
    for caller in private.callers_of(owner, name):
        if not _looks_up(caller, name):
            raise _unknown(f"{caller.__module__}.{caller.__qualname__} no longer calls {name}")


def _looks_up(function: Callable[..., Any], name: str, depth: int = 2) -> bool:
    """Whether a function names it, itself or through helpers in its module."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    names = function.__code__.co_names if hasattr(function, "__code__") else ()
    helpers = (function.__globals__.get(other) for other in names if depth)
    own = (helper for helper in helpers if getattr(helper, "__module__", None) == function.__module__)
    return name in names or any(_looks_up(helper, name, depth - 1) for helper in own if callable(helper))


def _unknown(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"partitioner cannot record steps under PyTorch {torch.__version__}, where {what}. "
        "Install PyTorch 2.11, 2.13 or 2.14, or a newer partitioner."
    )
