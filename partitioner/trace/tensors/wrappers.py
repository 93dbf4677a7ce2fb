"""Objects that stand for a tensor without being one, as kernel libraries make for formats that PyTorch lacks.

Triton takes any object that has a `data_ptr`, and a tensor descriptor, which has its tensor as its `base`.
"""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from partitioner.runtime import private
from partitioner.trace.tensors.companions import MAX_DEPTH
from partitioner.trace.tensors.tensor import Managed

_WITHOUT: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # the modules that have been searched in vain


def is_wrapper(item: object) -> bool:
    return not isinstance(item, torch.Tensor | type) and hasattr(type(item), "data_ptr")


def map_inside(kind: type, function: Callable[[Any], Any], arguments: Any) -> Any:
    """Apply `function` to each `kind` among a kernel's arguments. A wrapper that has one is copied."""
    return private.tree_map(lambda item: _mapped(kind, function, item, 0), arguments)


def _mapped(kind: type, function: Callable[[Any], Any], item: Any, depth: int) -> Any:
    if isinstance(item, kind):
        return function(item)
    attributes = _attributes(item, depth)
    if not (depth or is_wrapper(item) or "base" in attributes):
        return item
    mapped = {key: _mapped(kind, function, old, depth + 1) for key, old in attributes.items()}
    if any(new is not attributes[key] for key, new in mapped.items()):
        vars(item := copy.copy(item)).update(mapped)
    return item


def wrapped_weights(module: torch.nn.Module, name: str, device: torch.device) -> list[tuple[str, torch.Tensor]]:
    """The tensors on `device` in the wrappers that a module holds, itself or in its settings."""
    found = list(_places(vars(module), name, 0, False))
    if not found:
        _WITHOUT.add(module)
    with private.unrecorded():
        here = [(label, attributes, key) for label, attributes, key in found if attributes[key].device == device]
        for _, attributes, key in here:
            if not isinstance(attributes[key], Managed) and private.view_base(attributes[key]) is not None:
                attributes[key] = attributes[key].detach()  # its base would keep it on the device
    return [(label, attributes[key]) for label, attributes, key in here]


@contextlib.contextmanager
def replaced(model: torch.nn.Module, function: Callable[[Managed], torch.Tensor]) -> Iterator[None]:
    """For a while, a model's wrappers hold what `function` gives for those of their tensors that are ours."""
    with contextlib.ExitStack() as stack:
        for _, attributes, key in [place for part in model.modules() for place in _places(vars(part), "", 0, False)]:
            if isinstance(tensor := attributes[key], Managed):
                stack.callback(attributes.__setitem__, key, tensor)
                attributes[key] = function(tensor)
        yield


def may_have_wrappers(module: torch.nn.Module) -> bool:
    """A wrapper that is added after a search is not found by a step. Its memory then stays where it is."""
    return module not in _WITHOUT


def _attributes(item: Any, depth: int) -> dict[str, Any]:
    opaque = depth >= MAX_DEPTH or callable(item) or isinstance(item, torch.Tensor)
    found = None if opaque else getattr(item, "__dict__", None)
    return found if type(found) is dict else {}


def _places(attributes: dict[str, Any], name: str, depth: int, inside: bool) -> Iterator[tuple[str, Any, str]]:
    for key, item in attributes.items():
        if not isinstance(item, torch.Tensor):
            label = name if inside else f"{name}.{key}"
            yield from _places(_attributes(item, depth), label, depth + 1, inside or is_wrapper(item))
        elif inside and not item.requires_grad:
            yield name, attributes, key
