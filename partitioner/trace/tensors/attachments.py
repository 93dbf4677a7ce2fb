"""Plain results that need a gradient, and the recorded tensors that they stand for.

A result's own node sees only the gradient from the user's code, while the recorded tensor also gets that of its uses
inside the model. So whatever asks about a result's gradient is passed on to the recorded tensor.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.weak import WeakIdKeyDictionary

from partitioner.runtime import private, private_autograd
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import Managed

_MARK = "partitioner"


class _Mark:
    """Lives as long as a node at which the user's graph joins a recorded one."""


class Attachments:
    """Those of one device."""

    def __init__(self) -> None:
        self._marks: weakref.WeakSet[_Mark] = weakref.WeakSet()
        self._recorded = WeakIdKeyDictionary()  # by result
        self._versions: weakref.WeakKeyDictionary[Cell, list[tuple[torch.Tensor, int]]] = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._marks)

    def mark(self, node: Any) -> None:
        self._marks.add(node.metadata.setdefault(_MARK, _Mark()))

    def is_marked(self, node: Any) -> bool:
        return node.metadata.get(_MARK) in self._marks

    def attach(self, recorded: Managed, values: torch.Tensor) -> torch.Tensor:
        """`values`, with a node that passes its gradient to `recorded`."""
        with torch.enable_grad():
            result: torch.Tensor = _Attached.apply(recorded, [values], self)  # type: ignore[no-untyped-call]
        self.mark(result.grad_fn)
        if not isinstance(result, Managed):  # the recorder sees a write to one of ours
            watcher = private.version_watcher(result)
            self._versions.setdefault(recorded._cell, []).append((watcher, private.version(watcher)))
        if recorded.retains_grad:
            result.retain_grad()
        return result

    def pair(self, result: torch.Tensor, recorded: Managed) -> None:
        """Say which Python objects the two have ended up as."""
        if _is_attached(node := result.grad_fn):
            self._recorded[result] = recorded
            node.recorded = weakref.ref(recorded)  # type: ignore[union-attr]

    def backward(self, run: Callable[[Sequence[Any]], Any], inputs: Sequence[Any], accumulates: bool) -> Any:
        """`run` is a backward pass, and takes the inputs whose gradients are wanted."""
        with private.no_function_modes():
            for result in list(self._recorded):
                if not _is_attached(result.grad_fn):  # it has been written since, and has a history of its own
                    del self._recorded[result]
            self.pass_on_writes()
            for result in inputs if accumulates else ():
                if isinstance(result, torch.Tensor) and result in self._recorded:
                    result.retain_grad()
            retaining = [pair for pair in self._recorded.items() if pair[0].retains_grad]
            for result, recorded in retaining:
                _with_history(recorded).retain_grad()
                recorded.grad = result.grad
            inputs = tuple(map(self._in_place_of, inputs))
        try:
            return run(inputs)
        finally:
            with private.no_function_modes():
                for result, recorded in retaining:
                    result.grad = recorded.grad

    def pass_on_writes(self) -> None:
        """Autograd then raises, as in eager, if backward needs the old values of a result that has been written."""
        for cell, watchers in list(self._versions.items()):
            if any(private.version(watcher) != version for watcher, version in watchers):
                del self._versions[cell]
                cell.keeper.catch_up("a write to a result")
                tensors = [t for ref in cell.wrappers if isinstance(t := ref(), Managed)]
                torch.autograd.graph.increment_version(tensors)

    def _in_place_of(self, wanted: torch.Tensor | GradientEdge) -> Any:
        if isinstance(wanted, torch.Tensor):
            return self._recorded.get(wanted, wanted)
        recorded = _recorded_behind(wanted.node)
        return wanted if recorded is None else get_gradient_edge(recorded)


class _Attached(torch.autograd.Function):
    """Joins a plain result to the recorded graph."""

    @staticmethod
    def forward(ctx: Any, _: Managed, values: list[torch.Tensor], attachments: Attachments) -> torch.Tensor:
        ctx.attachments, ctx.recorded = attachments, lambda: None
        return values.pop()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, None, None]:
        ctx.attachments.pass_on_writes()  # a hook may have made one
        return grads[0], None, None


def _is_attached(node: Any) -> bool:
    return private_autograd.function_of(node) is _Attached


def _recorded_behind(node: Any) -> Managed | None:
    recorded = node.recorded() if _is_attached(node) else None
    return None if recorded is None else _with_history(recorded)


def _with_history(recorded: Managed) -> Managed:
    recorded._cell.keeper.catch_up("a question about a result's gradient")
    return recorded


def _follow_hooks(node: Any, hooks: dict[int, Any]) -> bool:
    if (recorded := _recorded_behind(node)) is not None:
        recorded.register_hook(functools.partial(after_hooks, hooks.values()))  # type: ignore[no-untyped-call]
    return recorded is not None


def after_hooks(hooks: Iterable[Any], grad: Any) -> Any:
    """What a tensor's hooks make of its gradient."""
    for hook in list(hooks):
        grad = grad if (result := hook(grad)) is None else result
    return grad


private_autograd.divert_hooks(_Attached, _follow_hooks, lambda node: getattr(_recorded_behind(node), "grad_fn", None))
