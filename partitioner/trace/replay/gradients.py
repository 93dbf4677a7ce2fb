"""Gradients on their way through replayed calls, and what autograd does with them at a tensor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from partitioner.passes.ir.op_info import ACCUMULATE
from partitioner.runtime import private, private_autograd
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.guard import Guard
from partitioner.trace.recorder import Recorder
from partitioner.trace.replay.player import Register, record, tensor_of
from partitioner.trace.tensors.tensor import Managed


class PassedGradient:
    """Stands for one tensor, and is the same object wherever autograd would pass the same tensor on."""

    __slots__ = ("base", "held", "layout", "register")

    def __init__(self, register: Register, layout: TensorLayout | None, base: PassedGradient | None = None) -> None:
        self.register, self.layout, self.base = register, layout, base
        self.held = False  # by the user

    def tensor(self) -> torch.Tensor:
        return tensor_of(self.register, self.layout)


def gradient_of(tensor: torch.Tensor) -> PassedGradient:
    ours = type(tensor) is Managed and not tensor.requires_grad
    return PassedGradient(tensor._cell, tensor._layout) if ours else PassedGradient(tensor, None)  # type: ignore[attr-defined]


def taken_back(tensors: dict[int, torch.Tensor], known: dict[int, PassedGradient]) -> dict[int, PassedGradient]:
    """After the user's code has had these tensors, of which `known` were ours. Both are by id."""
    gradients = {key: known.get(key) or gradient_of(tensors[key]) for key in tensors}
    for key, gradient in gradients.items():
        gradient.held |= private.held_by_python(tensors, key) or private.holders(tensors[key]) > 0
    return gradients


@contextlib.contextmanager
def users_code(recorder: Recorder, lock: Guard) -> Iterator[None]:
    origin, recorder.origins.replayed = recorder.origins.replayed, None
    try:
        with lock.released(), private_autograd.function_modes_on():
            yield
    finally:
        recorder.origins.replayed = origin


def through_hooks(hooks: Iterable[Callable[..., Any]], gradient: PassedGradient | None) -> PassedGradient | None:
    """As in eager, a hook hears even of a gradient that turns out not to exist."""
    if gradient is None:
        for hook in hooks:
            _check_replacement(hook(None), None)
        return None
    tensor = gradient.tensor()
    tensors, known = {id(tensor): tensor}, {id(tensor): gradient}
    for hook in hooks:
        if (result := hook(tensor)) is not None:
            _check_replacement(result, tensor)
            tensor = result
    key = id(tensor)
    tensors[key] = tensor
    tensor = result = None  # type: ignore[assignment]
    return taken_back(tensors, known)[key]


def _check_replacement(new: Any, old: torch.Tensor | None) -> None:
    if new is None:
        return
    if old is None:
        raise RuntimeError("a hook cannot replace a gradient of None with a value")
    if not isinstance(new, torch.Tensor):
        raise TypeError(f"a hook must return a tensor or None, and returned a {type(new).__name__}")
    if (new.dtype, new.device) != (old.dtype, old.device):
        raise RuntimeError(f"a hook has changed the type of a gradient, from {old.type()} to {new.type()}")
    if new.shape != old.shape:
        raise RuntimeError(f"a hook has changed the size of a gradient, from {list(old.shape)} to {list(new.shape)}")


def accumulate(recorder: Recorder, lock: Guard, leaf: Managed, gradient: PassedGradient, shared: bool) -> None:
    """Into `leaf.grad`. It becomes that itself unless it is `shared`, or is laid out unlike the leaf."""
    old, layout = leaf.grad, gradient.layout
    if old is None and not shared and layout is not None and _suits(layout, leaf._layout):
        leaf.grad = gradient.tensor()
    elif type(old) is Managed and layout is not None:
        recorder.before_backward_op()
        record(recorder, ACCUMULATE, (old, gradient.tensor()), {})
        torch.autograd.graph.increment_version(old)
    else:  # PyTorch's own node copies it, and runs the hooks
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        with users_code(recorder, lock):
            node(gradient.tensor())  # type: ignore[operator]
        return
    if hooks := private_autograd.hooks_of(leaf)[1]:
        with users_code(recorder, lock):
            for hook in list(hooks.values()):
                if hook(leaf) is not None:
                    raise RuntimeError("a hook that runs after a gradient is accumulated must return None")


def _suits(gradient: TensorLayout, leaf: TensorLayout) -> bool:
    """Autograd's contract for the layout of a leaf's gradient."""
    if gradient.stride == leaf.stride and 0 not in leaf.stride and leaf.dense:
        return True
    if not leaf.dense:
        return gradient.is_contiguous
    steps = zip(leaf.shape, gradient.stride, leaf.stride, strict=True)
    return all(ours != 0 if size == 1 else ours == theirs for size, ours, theirs in steps)
