"""The gates through which replay hears of what no function mode sees."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from partitioner.trace.hooks.modes import Gates
from partitioner.trace.replay import functions


def apply_function(gates: Gates, original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """`Function.apply`, which joins its arguments to autograd's graph without any op."""
    with gates.direct.held_off() if torch.is_grad_enabled() else contextlib.nullcontext():
        return _apply(gates, original, function, args, kwargs)


def _apply(gates: Gates, original: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (replay := gates.replay) is not None:
        result = functions.apply(replay, function, args) if gates.hears_calls() and not kwargs else NotImplemented
        if result is not NotImplemented:
            return result
        replay.before_real(function, None, [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)])
        args = functions.without_husks(args)
    return original(function, *args, **kwargs)


def function_attribute(gates: Gates, original: Any, function: Any, name: str) -> Any:
    """The first sign of an `apply` that has passed that gate."""
    if name == "setup_context" and gates.replay is not None and torch.is_grad_enabled():
        gates.replay.graph.catch_up(f"{function.__name__}.apply")
    return original(function, name)


def call_script(gates: Gates, original: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript, whose optimised graphs do the same."""
    if gates.replay is not None:
        gates.replay.graph.catch_up("TorchScript")
    return original(*functions.without_husks(args), **kwargs)
