"""The placeholders of one device, and how they become real tensors when something needs autograd itself."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from partitioner.runtime import private, private_autograd
from partitioner.trace.guard import Guard
from partitioner.trace.origins import user_line
from partitioner.trace.recorder import Recorder
from partitioner.trace.replay.casts import Casts, hand_over
from partitioner.trace.replay.joins import Join
from partitioner.trace.replay.nodes import DeferredNode, Frame, behind
from partitioner.trace.replay.placeholders import Placeholder, make_real
from partitioner.trace.replay.redo import Redo, redoing, spent
from partitioner.trace.replay.scripts import Saved
from partitioner.trace.shapes import flatten
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import Managed, point

_LOG = logging.getLogger(__name__)


class DeferredGraph:
    """Until it catches up, autograd has no node for any replayed call."""

    def __init__(self, recorder: Recorder, lock: Guard) -> None:
        self.recorder, self.lock = recorder, lock
        self.pending: list[weakref.ref[Placeholder]] = []
        self.casts = Casts()
        # Of the nodes that save tensors: those whose backward pass was replayed, and those that were made real.
        self.served = self.wasted = 0
        self.due: list[DeferredNode] = []  # of the backward pass that is running: the nodes that it has yet to finish
        self.real_edges: dict[Any, Any] = {}  # autograd's own for their outputs, if the graph has caught up since
        self.joins: weakref.WeakSet[Join] = weakref.WeakSet()  # that lead to its nodes
        self._frames: weakref.WeakSet[Frame] = weakref.WeakSet()

    def saves_in(self, frame: Frame, node: DeferredNode, saves: Sequence[Saved]) -> None:
        node.frame = frame
        if not frame.unheard:
            self._frames.add(frame)
        frame.unheard.append((node.number, saves))

    def note_aliases(self, tensor: Managed, result: Any) -> None:
        """A real tensor that shares a placeholder's memory does not share the version counter that it will have."""
        others = (leaf for leaf in flatten(result) if isinstance(leaf, Managed) and leaf is not tensor)
        if any(other._cell is tensor._cell for other in others):
            self.recorder.aliased.add(tensor._cell)

    def add_hook(self, tensor: Placeholder, hook: Any) -> RemovableHandle:
        node, output = tensor._edge
        node.hooks = node.hooks or {}
        hooks = node.hooks.setdefault(output, OrderedDict())
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        return handle

    def live(self) -> list[Placeholder]:
        found = [t for reference in self.pending if type(t := reference()) is Placeholder and t._edge is not None]
        self.pending[:] = map(weakref.ref, found)
        return found

    def outlive_the_call(self) -> None:
        """Let the user's own graph lead to each placeholder."""
        with private_autograd.building_a_graph():
            self.joins.update([Join(tensor) for tensor in self.live() if not tensor._joined])

    def nodes(self) -> list[DeferredNode]:
        return behind([one._edge[0] for one in self.live()] + [join.edge[0] for join in self.joins])

    def holdings(self) -> set[Cell | int]:
        """The cells that its nodes keep, and the ids of the tensors that they keep as they are."""
        nodes = self.nodes()
        tensors = [tensor for node in nodes for tensor in node.tensors() if isinstance(tensor, Managed)]
        tensors += self.casts.ours.values()
        cells = [cell for node in nodes for cell in node.held or () if type(cell) is Cell]
        return {*cells, *map(id, tensors), *[tensor._cell for tensor in tensors]}

    def watches(self, tensor: torch.Tensor) -> bool:
        """Whether some node has saved this real tensor."""
        return any(tensor is saved for node in self.nodes() for _, saved, _ in node.watched)

    def catch_up(self, cause: str) -> None:
        """Give every placeholder its real history. No op is recorded again, and none of the step's Python runs."""
        if not (self.pending or self._frames or self.joins):
            return
        with self.lock:
            live, frames = self.live(), list(self._frames)
            self.pending.clear()
            self._frames.clear()
            if live or frames or self.joins:
                with redoing(self.recorder) as redo:
                    count = self._redo(redo, live, frames)
                self.wasted += count
                if count and _LOG.isEnabledFor(logging.DEBUG):
                    _LOG.debug("%s at %s needs autograd's own graph of %d replayed calls", cause, user_line(), count)

    def _redo(self, redo: Redo, live: list[Placeholder], frames: list[Frame]) -> int:
        users = {tensor._edge: tensor for tensor in live}
        casts = {cast._edge[0]: cast for cast in self.casts.ours.values()}
        self.casts.theirs.update(self.casts.ours)
        self.casts.ours.clear()
        nodes = behind([*(node for node, _ in users), *(join.edge[0] for join in self.joins), *self.due])
        due: dict[int, Any] = {number: (frame, saves) for frame in frames for number, saves in frame.unheard}
        for frame in frames:
            frame.unheard.clear()
        real: dict[DeferredNode, list[Any]] = {}
        outlived = bool(self.joins)
        for number, item in sorted({**due, **{node.number: node for node in nodes}}.items()):
            if number in due and (type(item) is tuple or item.held is None):
                _pack_in_vain(redo, *due[number])
            if type(item) is tuple:
                continue
            with _leaves_as_they_were(item) if outlived else contextlib.nullcontext():
                if item in casts:
                    outputs = [hand_over(redo, item.edges[0], casts[item])]
                else:
                    outputs = _outputs(redo, item, [real[e[0]][e[1]] if type(e) is tuple else e for e in item.edges])
            real[item] = [self._replace(item, i, tensor, users.get((item, i))) for i, tensor in enumerate(outputs)]
            if self.due:
                self.real_edges.update({(item, i): get_gradient_edge(tensor) for i, tensor in enumerate(real[item])})
            redo.registers.clear()
        for join in list(self.joins):
            join.lead_to(real[join.edge[0]][join.edge[1]])
        self.joins.clear()
        return sum(bool(node.held) for node in nodes)

    def _replace(self, node: DeferredNode, output: int, real: Any, users: Placeholder | None) -> torch.Tensor:
        if users is not None:
            if private.holders(users):
                self.recorder.aliased.add(users._cell)
            point(real, users._cell, users._layout)
            make_real(users, real)
            real = users
        if node.hooks and output in node.hooks:
            private_autograd.give_hooks(real, node.hooks[output])
        return real  # type: ignore[no-any-return]


@contextlib.contextmanager
def _leaves_as_they_were(node: DeferredNode) -> Iterator[None]:
    """Between calls, a weight may have been frozen or thawed with no word to us."""
    edges = set(map(id, node.edges))
    leaves = {id(t): t for t in node.tensors() if type(t) is not Placeholder and _is_whole_leaf(t)}
    changed = [leaf for key, leaf in leaves.items() if leaf.requires_grad != (key in edges)]
    for leaf in changed:
        leaf.requires_grad = not leaf.requires_grad
    try:
        yield
    finally:
        for leaf in changed:
            leaf.requires_grad = not leaf.requires_grad


def _is_whole_leaf(tensor: torch.Tensor) -> bool:
    return not private_autograd.is_view(tensor) and tensor.is_leaf


def _outputs(redo: Redo, node: DeferredNode, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    if node.held is None:
        outputs = zip(node.made, node.described(), strict=True)
        return [spent(cell() or redo.empty_cell(layout), layout, name) for cell, (layout, name) in outputs]
    frame = node.frame
    with torch.autograd.graph.saved_tensors_hooks(frame.pack, frame.unpack) if frame else contextlib.nullcontext():
        return node.redo(redo, inputs, lasting=True)


def _pack_in_vain(redo: Redo, frame: Frame, saves: Sequence[Saved]) -> None:
    """A checkpoint counts what is saved, even for nodes that are gone."""
    for layout, device in saves:
        tensor = private.make_wrapper(Managed, layout, device)
        point(tensor, redo.empty_cell(layout), layout)
        frame.pack(tensor)
