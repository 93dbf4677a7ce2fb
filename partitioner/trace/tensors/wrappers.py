"""Objects that stand for a tensor without being one, as kernel libraries make for formats that PyTorch lacks.

Triton takes any object that has a `data_ptr`, and a tensor descriptor, which has its tensor as its `base`.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from partitioner.runtime import private
from partitioner.trace.tensors.companions import MAX_DEPTH
from partitioner.trace.tensors.tensor import Managed

MAX_SEARCHED = 1000  # objects for each module, the nearest first
_PLAIN = frozenset([int, float, bool, str, bytes, type(None), torch.dtype])
_WITHOUT: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()  # the modules that have been searched in vain
_set = object.__setattr__  # a frozen dataclass refuses `setattr`


def is_wrapper(item: object) -> bool:
    return not isinstance(item, torch.Tensor | type) and hasattr(type(item), "data_ptr")


def map_inside(kind: type, function: Callable[[Any], Any], arguments: Any) -> Any:
    """Apply `function` to each `kind` among a kernel's arguments. A wrapper that has one is copied."""
    return private.tree_map(lambda item: _mapped(kind, function, item, 0), arguments)


def _mapped(kind: type, function: Callable[[Any], Any], item: Any, depth: int) -> Any:
    if isinstance(item, kind):
        return function(item)
    attributes = _attributes(item) if depth < MAX_DEPTH else {}
    if not (depth or is_wrapper(item) or "base" in attributes):
        return item
    mapped = {key: _mapped(kind, function, old, depth + 1) for key, old in attributes.items()}
    if any(new is not attributes[key] for key, new in mapped.items()):
        item = copy.copy(item)
        for key, new in mapped.items():
            _set(item, key, new)
    return item


def wrapped_weights(module: torch.nn.Module, name: str, device: torch.device) -> list[tuple[str, torch.Tensor]]:
    """The tensors on `device` in the wrappers that a module holds, itself or through other objects."""
    if not (found := _places(module, name)):
        _WITHOUT.add(module)
        return []
    with private.unrecorded():
        here = [(label, owner, key) for label, owner, key in found if getattr(owner, key).device == device]
        for _, owner, key in here:
            _drop_base(owner, key)
    return [(label, getattr(owner, key)) for label, owner, key in here]


def may_have_wrappers(module: torch.nn.Module) -> bool:
    """A wrapper that is added after a search is not found by a step. Its memory then stays where it is."""
    return module not in _WITHOUT


@contextlib.contextmanager
def replaced(model: torch.nn.Module, function: Callable[[Managed], torch.Tensor]) -> Iterator[None]:
    """For a while, a model's wrappers hold what `function` gives for those of their tensors that are ours."""
    with contextlib.ExitStack() as stack:
        for _, owner, key in [place for part in model.modules() for place in _places(part, "")]:
            if isinstance(tensor := getattr(owner, key), Managed):
                stack.callback(_set, owner, key, tensor)
                _set(owner, key, function(tensor))
        yield


def _drop_base(owner: object, key: str) -> None:
    """A view's base would keep it on the device. So it gives way to a twin, unless someone else holds it too."""
    if not isinstance(getattr(owner, key), Managed) and private.view_base(getattr(owner, key)) is not None:
        view = weakref.ref(getattr(owner, key))
        _set(owner, key, getattr(owner, key).detach())
        if view() is not None:
            _set(owner, key, view())


def _attributes(item: Any) -> dict[str, Any]:
    """Slots too."""
    if type(item) in _PLAIN or callable(item) or isinstance(item, torch.Tensor):
        return {}
    state: Any = object.__getstate__(item)
    return {**(state[0] or {}), **state[1]} if type(state) is tuple else state or {}


def _places(module: torch.nn.Module, name: str) -> list[tuple[str, object, str]]:
    """Each frozen tensor in a wrapper: its name, the object that has it, and under which attribute."""
    found, seen = [], set[int]()
    queue = [(f"{name}.{key}", item, False) for key, item in vars(module).items() if type(item) not in _PLAIN]
    for label, item, inside in itertools.islice(queue, MAX_SEARCHED):
        if id(item) in seen:
            continue
        seen.add(id(item))
        inside = inside or is_wrapper(item)
        contains = isinstance(item, dict | list | tuple)
        parts = (item.items() if isinstance(item, dict) else enumerate(item)) if contains else _attributes(item).items()
        for key, part in itertools.islice(parts, MAX_SEARCHED):
            if not isinstance(part, torch.Tensor):
                queue += [] if type(part) in _PLAIN else [(label if inside else f"{label}.{key}", part, inside)]
            elif inside and not contains and not part.requires_grad:
                found.append((label, item, str(key)))
    return found
