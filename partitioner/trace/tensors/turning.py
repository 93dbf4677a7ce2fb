"""Make a tensor ours, or plain again, while it stays the same tensor.

Only its memory and its class change. What it carries stays: attributes, hooks, `.grad`, `grad_dtype`, its version and
its `AccumulateGrad` node. Whatever refers to it follows too, in Python or in C++, such as an autograd graph or
TorchScript. Tensors that merely share its memory are the business of `referrers.py`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from partitioner.runtime import internals, private
from partitioner.trace.tensors.tensor import Managed, managed_class, plain_class, point


def become(tensor: torch.Tensor, other: torch.Tensor, label: str = "") -> None:
    """`tensor.data = other`, where either may be a wrapper. A tensor of ours is then ours for good."""
    if tensor.is_meta or other.is_meta or not private.can_set_data(tensor, other):
        return exchange(tensor, other, label)
    kind = plain_class(tensor)
    with private.no_modes():
        private.set_data(tensor, other)
    state = _wrapped(other)
    _forget_wrapped(tensor)
    tensor.__dict__.update(state)
    _set_class(tensor, kind, type(other), label)
    internals.set_python_dispatch(tensor, private.dispatches(type(tensor)))


def exchange(tensor: torch.Tensor, other: torch.Tensor, label: str = "") -> None:
    """Swap what two Python objects stand for, where `.data` cannot: for `meta`, a rare device or a new `grad_fn`.

    What `tensor` carries is copied over. References from C++ do not follow, as they do not after `Module.to_empty`.
    """
    kinds, classes = (plain_class(tensor), plain_class(other)), (type(tensor), type(other))
    grad = tensor.grad if tensor.is_leaf else None
    if tensor.is_leaf:
        other.requires_grad_(tensor.requires_grad)
        if tensor.requires_grad and tensor.grad_dtype != tensor.dtype:
            other.grad_dtype = tensor.grad_dtype
        tensor.grad = None
    ours, theirs = _wrapped(tensor), _wrapped(other)
    _forget_wrapped(tensor), _forget_wrapped(other)  # type: ignore[func-returns-value]
    private.swap(tensor, other)
    tensor.__dict__.update(theirs)
    other.__dict__.update(ours)
    _set_class(tensor, kinds[0], classes[1], label)
    other.__class__ = classes[0]
    if grad is not None and grad.device == tensor.device and grad.dtype == tensor.grad_dtype:
        tensor.grad = grad


def _set_class(tensor: torch.Tensor, kind: type[torch.Tensor], like: type[torch.Tensor], label: str) -> None:
    """`kind` is what it is to the user, and `like` says who keeps its memory."""
    tensor.__class__ = managed_class(kind) if issubclass(like, Managed) else like if private.dispatches(like) else kind
    if issubclass(kind, torch.nn.Parameter) and not issubclass(type(tensor), torch.nn.Parameter):
        private.mark_parameter(tensor)
    if isinstance(tensor, Managed):
        cell = tensor._cell
        cell.lasting = True
        if label:
            cell.version.value = replace(cell.version.value, label=label)
        point(tensor, cell, tensor._layout)


def _wrapped(tensor: torch.Tensor) -> dict[str, Any]:
    """The attributes that belong to a wrapper's kind, rather than to the user."""
    names = getattr(type(tensor), "WRAPPED_ATTRIBUTES", ())
    return {name: tensor.__dict__[name] for name in names if name in tensor.__dict__}


def _forget_wrapped(tensor: torch.Tensor) -> None:
    for name in (*_wrapped(tensor), private.PARAMETER_MARK):
        tensor.__dict__.pop(name, None)
