"""`torch.compile` beside us. Dynamo never sees our tensors, so a function that has to do with them runs as it is.

If it was compiled with Inductor, the ops that it records are marked, and our own pass fuses them. Any other compiled
function is left to Dynamo. These are the gates of lasting rows in `patch_table.py`.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from partitioner.driver.devices import OWNERS, any_in_call
from partitioner.runtime import private, private_dynamo
from partitioner.runtime.kernels import fusion
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.trace.hooks.modes import Gates
from partitioner.trace.origins import INDUCTOR
from partitioner.trace.reach import OfNoEffect, Reach
from partitioner.trace.tensors.tensor import Managed

_HOLDERS = torch.nn.Module, torch.optim.Optimizer, torch.nn.Parameter, OfNoEffect
_REACHED: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()  # by compiled function
_every_model = False


def leave_every_model_to_us(wanted: bool) -> None:
    """While the launcher is about, a model that is not ours yet becomes so when it is called."""
    global _every_model
    _every_model = wanted


def compile_function(original: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.compile`, which is what imports Dynamo."""
    compiled = original(*args, **kwargs)
    Gates.table.install_lasting()
    return compiled


def compile_module(original: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """`Module.compile` would take the place of our own way into a compiled model."""
    if (ours := vars(module).get(private.CALL_OVERRIDE)) is None:
        original(module, *args, **kwargs)
    else:
        private.override_call(module, torch.compile(private_dynamo.uncompiled(ours), *args, **kwargs))


def choose_compiler(original: Any, callback: Any) -> Any:
    """Each call of a compiled function asks this. None has it run as plain Python."""
    call = private_dynamo.CompiledCall.in_progress() if callback and not fusion.compiling() else None
    if call is None or not (private.recording() if any_in_call() else _is_for_us(call)):
        return original(callback)
    call.allow_no_graph()
    if call.wants_inductor:
        for owner in OWNERS.values():
            with contextlib.suppress(UnsupportedError):  # without a compiler each region warns, and runs op by op
                fusion.prepare(owner.device.native)
        INDUCTOR.enter()
        call.at_end(INDUCTOR.leave)
    return None


def _is_for_us(call: private_dynamo.CompiledCall) -> bool:
    given = private.tree_leaves(call.arguments)
    if call.key not in _REACHED:
        reach = Reach()
        reach.add(call.function, *given)
        _REACHED[call.key] = [weakref.ref(item) for item in reach.objects() if issubclass(type(item), _HOLDERS)]
    with private.no_function_modes():
        return any(map(_is_ours, given)) or any(_is_ours(reference()) for reference in _REACHED[call.key])


def _is_ours(item: Any) -> bool:
    tensors: Iterable[Any] = [item]
    if isinstance(item, OfNoEffect):  # such as the way into a compiled model
        return True
    if isinstance(item, torch.nn.Module):
        if _every_model:
            return True
        tensors = item.parameters()
    elif isinstance(item, torch.optim.Optimizer):
        tensors = (param for group in item.param_groups for param in group["params"])
    inner = (part for tensor in tensors if isinstance(tensor, torch.Tensor) for part in private.flattened(tensor))
    return any(isinstance(part, Managed) for part in inner)
