"""Send a module's calls through a runner, without changing its class. Copies of the module run as plain ones."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from partitioner.runtime import private, private_dynamo
from partitioner.trace.reach import OfNoEffect

Run = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]


class _Route(OfNoEffect):
    """It refers to its module weakly, so that dropping a model frees its memory at once."""

    def __init__(self, module: torch.nn.Module, run: Run, yields: bool) -> None:
        self.module, self.run, self.yields = weakref.ref(module), run, yields

    # Most modules leave the route out of their copies, but recurrent and parametrized ones copy every attribute.

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo[id(self.module())]

    def __reduce__(self) -> tuple[Any, ...]:
        return types.SimpleNamespace, (), {_call.__name__: None}


@torch.jit.ignore  # type: ignore[untyped-decorator]  # which has TorchScript bind it to the module that it makes
@private.hidden_from_dynamo
def _call(bound: _Route | torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(bound, _Route):
        return private.call_module(bound, *args, **kwargs)
    module = bound.module()
    assert module is not None
    return bound.run(module, args, kwargs)


def is_routed(module: torch.nn.Module) -> bool:
    return isinstance(
        getattr(private_dynamo.uncompiled(getattr(module, private.CALL_OVERRIDE)), "__self__", None), _Route
    )


def route(module: torch.nn.Module, run: Run, yields: bool = False) -> None:
    """One that `yields` replaces only its like, so a part that was compiled by itself keeps its own budget."""
    present = getattr(module, private.CALL_OVERRIDE)
    inner = private_dynamo.uncompiled(present)
    if not yields or not isinstance(old := getattr(inner, "__self__", None), _Route) or old.yields:
        call = types.MethodType(_call, _Route(module, run, yields))
        if inner is not present:  # after `module.compile()`
            private.override_call(module, private_dynamo.compiled_like(present, call))
        elif present is None or not yields or is_routed(module):
            private.override_call(module, call)
