"""The results of replayed calls, which have no `grad_fn` until something needs the real one.

Whatever reaches a placeholder without our function mode is caught by its own `__torch_function__`, and what passes that
too, as C++ does, by a dispatch key above autograd.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, NoReturn

import torch

from partitioner.runtime import internals, private, private_autograd
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.replay import safe
from partitioner.trace.replay.safe import Effect
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import Managed, point


class Placeholder(Managed):
    """One of our tensors whose history is a `DeferredNode`. To C++ it is a leaf that requires a gradient."""

    WRAPPED_ATTRIBUTES = (*Managed.WRAPPED_ATTRIBUTES, "_edge", "_viewed", "_joined")
    _edge: Any  # its node, and which output of that it is. None in a husk.
    _viewed: torch.Tensor | None = None  # the leaf that it is a view of, whose version it shares
    _joined = False  # it has outlived its call, and to C++ it is the result of a join's node
    _real: Managed  # of a husk, which is what C++ still holds of a placeholder that has become real

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        found = _among(args, kwargs)
        kind = safe.kind_of(func, kwargs)
        reads = kind in (Effect.DESCRIBES, Effect.READS)
        needs_no_history = reads or (kind is Effect.PURE and not torch.is_grad_enabled())
        if not needs_no_history or len(types) > 1 or any(one._edge is None for one in found):
            return _for_real(func, *args, **kwargs)
        with private.no_subclass_functions(), private_autograd.past_the_net():
            result = func(*args, **kwargs)
        for one in found if kind is not Effect.DESCRIBES else ():
            if one._edge is not None:
                one._edge[0].graph.note_aliases(one, result)
        return result


def _among(args: Any, kwargs: dict[str, Any]) -> list[Placeholder]:
    return [leaf for leaf in private.tree_leaves((args, kwargs)) if type(leaf) is Placeholder]


def _for_real(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    for one in _among(args, kwargs):
        if type(one) is Placeholder and one._edge is not None:
            one._edge[0].graph.catch_up(getattr(function, "__name__", "a call"))
    if _among(args, kwargs):
        args, kwargs = private.tree_map_tensors(lambda t: t._real if type(t) is Placeholder else t, (args, kwargs))
    return function(*args, **kwargs)


@functools.cache
def spread_the_net() -> object:
    return private_autograd.catch_in_the_net(_for_real)


def placeholder(cell: Cell, layout: TensorLayout, edge: Any, pending: list[weakref.ref[Placeholder]]) -> Placeholder:
    tensor: Placeholder = private.make_wrapper(Placeholder, layout, cell.keeper.device.reported, True)
    internals.add_dispatch_keys(tensor, private_autograd.NET_BITS)
    tensor._edge = edge
    point(tensor, cell, layout)
    pending.append(weakref.ref(tensor))
    return tensor


def versioned(tensor: torch.Tensor) -> torch.Tensor | None:
    """The real tensor whose version tells of a write to this one. A write to any other makes the graph catch up."""
    return tensor._viewed if type(tensor) is Placeholder else tensor


def make_real(tensor: Placeholder, real: Managed) -> None:
    """The user's object takes the real tensor's place, and `real` is left as the husk."""
    held = private.holders(tensor) and not tensor._joined
    private.swap(tensor, real)
    del tensor._edge
    vars(tensor).pop("_viewed", None)
    vars(tensor).pop("_joined", None)
    vars(real).update(_edge=None, _real=tensor)
    if held:
        torch.Tensor.register_hook(real, _refuse)  # type: ignore[no-untyped-call]


def _refuse(_: torch.Tensor) -> NoReturn:
    raise UnsupportedError(
        "an extension, or another thread, has joined a tensor to autograd's graph without calling any op on it, so "
        "its gradient cannot be passed on. Pass replay=False."
    )
