"""TorchScript's C++ saves, copies and freezes a module from its tensors' memory, so ours are plain meanwhile."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from partitioner.runtime import private
from partitioner.trace.tensors.entries import source_of
from partitioner.trace.tensors.tensor import Managed, Wrapper, on_host
from partitioner.trace.tensors.turning import become


@contextlib.contextmanager
def _plain(module: Any, on_cpu: bool) -> Iterator[None]:
    ours = {id(tensor): tensor for tensor in private.script_tensors(module) if isinstance(tensor, Wrapper)}
    with contextlib.ExitStack() as stack:
        for tensor in ours.values():
            source = source_of(tensor)
            values = source._cell.keeper.read(source._cell, source._layout, may_map=True)
            with private.unrecorded():
                stack.callback(become, tensor, tensor.data)
                become(tensor, values if on_cpu else values.to(tensor.device))
        with private.no_modes() if ours else contextlib.nullcontext():
            yield


def save(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    with _plain(module, on_cpu=True):
        return original(module, *args, **kwargs)


def freeze(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """The weights become constants of the new module, which are the user's own."""
    with _plain(module, on_cpu=False):
        return original(module, *args, **kwargs)


def copy(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """As with any copy of a tensor of ours, one for a GPU is kept in host memory."""
    with _plain(module, on_cpu=True):
        result = original(module, *args, **kwargs)
    for old, new in zip(private.script_tensors(module), private.script_tensors(result), strict=True):
        if isinstance(old, Managed) and old.device != new.device:
            with private.unrecorded():
                become(new, on_host(old._cell.keeper, new, old._cell.version.value.weight))
    return result
