"""What replay keeps in place of autograd's graph: one node for each call."""

from __future__ import annotations

import abc
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch

from partitioner.runtime import private
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.replay.player import Register
from partitioner.trace.replay.redo import Redo, as_they_were, stand_in, unexpected
from partitioner.trace.replay.scripts import Call, Saved, Use
from partitioner.trace.shapes import flatten, map_leaves
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import wrap

_NUMBERS = itertools.count()
# A real tensor that must not be written, with its version at the time. The first item is its number in the call if
# autograd is to save this very tensor, and None if it is only a view of it that is saved.
Watched = tuple[int | None, torch.Tensor, int]


class Frame(abc.ABC):
    """One call of a checkpointed function. Its hooks hear of replayed calls only if the graph becomes real."""

    def __init__(self) -> None:
        self.unheard: list[tuple[int, Sequence[Saved]]] = []  # by each node's number

    @abc.abstractmethod
    def pack(self, tensor: torch.Tensor) -> Any: ...

    @abc.abstractmethod
    def unpack(self, saved: Any) -> torch.Tensor: ...

    @abc.abstractmethod
    def is_repeatable(self) -> bool:
        """Whether a second run of the function would give the same tensors, and change nothing."""


class DeferredNode(abc.ABC):
    """A call whose results have gradients."""

    __slots__ = ("edges", "frame", "graph", "held", "hooks", "made", "number", "origin", "watched")

    def __init__(self, graph: Any, edges: list[Any], made: list[weakref.ref[Cell]], origin: Any) -> None:
        self.graph, self.number, self.origin = graph, next(_NUMBERS), origin
        self.edges = edges  # for each slot: a leaf, or a node and which of its outputs
        self.made = made  # the cells of its outputs
        self.held: Sequence[Register] | None = ()  # what backward reads. None once that has been freed.
        self.watched: Sequence[Watched] = ()
        self.frame: Frame | None = None
        self.hooks: dict[int, OrderedDict[int, Any]] | None = None  # by output

    def free(self) -> None:
        self.held, self.edges, self.watched, self.frame = None, [], (), None

    def tensors(self) -> list[torch.Tensor]:
        """Those that it keeps as they are, where autograd's node would have C++ hold them."""
        kept = [*self.edges, *(self.held or ()), *[tensor for _, tensor, _ in self.watched]]
        return [item for item in kept if isinstance(item, torch.Tensor)]

    @abc.abstractmethod
    def frees(self) -> bool:
        """Whether its backward pass can run only once."""

    @abc.abstractmethod
    def described(self) -> list[tuple[TensorLayout, str]]:
        """Each output's layout, and the name of its `grad_fn`."""

    @abc.abstractmethod
    def stand_ins(self, redo: Redo) -> list[torch.Tensor]:
        """A tensor for each slot that leads nowhere."""

    @abc.abstractmethod
    def redo(self, redo: Redo, inputs: Sequence[torch.Tensor], lasting: bool) -> list[torch.Tensor]:
        """Its outputs with real histories, from a tensor for each slot. A `lasting` graph is the user's to keep."""


class CallNode(DeferredNode):
    """The node of a function that has a script."""

    __slots__ = ("call",)
    call: Call

    def frees(self) -> bool:
        return self.call.frees

    def described(self) -> list[tuple[TensorLayout, str]]:
        return [(use.layout, name) for use, name in zip(self.call.outputs, self.call.names, strict=True) if use.layout]

    def stand_ins(self, redo: Redo) -> list[torch.Tensor]:
        held = dict(zip(self.call.retained, self.held or (), strict=True))
        slots = ((held.get(use.register), use.layout) for use in self.call.slots if use.layout)
        return [stand_in(cell or redo.empty_cell(layout), layout) for cell, layout in slots]

    def redo(self, redo: Redo, inputs: Sequence[torch.Tensor], lasting: bool) -> list[torch.Tensor]:
        call, watched = self.call, self.watched if lasting else ()
        registers = {use.register: made() for use, made in zip(call.outputs, self.made, strict=True)}
        registers.update(zip(call.retained, self.held or (), strict=True))
        tensors = {number: tensor for number, tensor, _ in watched if number is not None}
        for use, tensor in zip(call.slots, inputs, strict=True):
            tensors[use.number] = tensor
            redo.registers[id(tensor)] = tensor, use.register

        def new(use: Use) -> torch.Tensor:
            tensor: Any = registers.get(use.register)
            if use.layout is not None:
                registers[use.register] = cell = tensor or redo.empty_cell(use.layout)
                tensor = wrap(cell, use.layout)
            redo.registers[id(tensor)] = tensor, use.register
            return tensor  # type: ignore[no-any-return]

        def known(leaf: Any) -> Any:
            if type(leaf) is Use and leaf.number not in tensors:
                tensors[leaf.number] = new(leaf)
            return tensors[leaf.number] if type(leaf) is Use else leaf

        def answer(op: Any) -> Any:
            if op is step.op:
                return map_leaves(known, step.results)
            # An op that writes in place first copies what its backward pass needs.
            return new(next(one for one in reversed(call.script.steps[:at]) if one.op is op).results)

        redo.answer = answer
        with as_they_were(watched):
            for at, step in enumerate(call.script.steps):  # noqa: B007 (`answer` reads both)
                if step.tracked:
                    kwargs = {name: map_leaves(known, arg) for name, arg in step.kwargs.items()}
                    results = flatten(step.op(*map_leaves(known, step.args), **kwargs))
                    pairs = zip(flatten(step.results), results, strict=True)
                    tensors.update({use.number: tensor for use, tensor in pairs if type(use) is Use})
                    if lasting and not private.in_backward():
                        redo.recorder.origins.assign(self.origin)
        redo.answer = unexpected
        return [tensors[use.number] for use in call.outputs]


def behind(nodes: Sequence[DeferredNode]) -> list[DeferredNode]:
    """These and all that they lead to, in the order in which they were made."""
    found, due = set(nodes), list(nodes)
    while due:
        for edge in due.pop().edges:
            if type(edge) is tuple and edge[0] not in found:
                found.add(edge[0])
                due.append(edge[0])
    return sorted(found, key=lambda node: node.number)
