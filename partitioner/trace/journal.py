"""How to undo what Python did after an op that then fails, or never runs."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from partitioner.trace.tape import Tape
from partitioner.trace.tensors.storage import Cell, Version
from partitioner.trace.tensors.tensor import Managed, wrap
from partitioner.trace.tensors.turning import become

Reverted = Mapping[Version, Version]  # each cancelled write's result, to what it would have overwritten


class Journal:
    """Ways to undo changes to Python's state, each with its time on the tape."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._entries: list[tuple[int, Callable[[Reverted], object]]] = []
        self._gradients: list[Version] = []
        self.updates: list[list[int]] = []  # [start, end] in tape time, of each optimizer step
        self.kept_since: int | None = None  # entries from this time on are never forgotten

    def add(self, undo: Callable[[], object]) -> None:
        self._entries.append((self._tape.tick(), lambda _: undo()))

    def save_scalars(self, tensors: list[torch.Tensor]) -> None:
        """Before a write, made at once, to tensors such as an optimizer's step counts."""
        saved = [tensor.clone() for tensor in tensors]

        def undo() -> None:
            for tensor, old in zip(tensors, saved, strict=True):
                become(tensor, old) if isinstance(tensor, Managed) else tensor.data.copy_(old)  # taken over since

        self.add(undo)

    def save_gradient(self, param: torch.Tensor) -> None:
        """Before `param.grad` is replaced. The old gradient's memory is not kept for this."""
        old = param.grad
        if not isinstance(old, Managed):
            self.add(lambda: setattr(param, "grad", old))
            return
        keeper, layout, reference = old._cell.keeper, old._layout, weakref.ref(old._cell.version)
        self._gradients.append(old._cell.version)

        def undo(reverted: Reverted) -> None:
            version = reference()
            while version is not None and version in reverted:
                version = reverted[version]
            if version is None:
                param.grad = None
                return
            cell = version.cell() or Cell(keeper, version.value)
            cell.version, version.cell, cell.lasting = version, weakref.ref(cell), True
            param.grad = wrap(cell, layout)

        self._entries.append((self._tape.tick(), undo))

    def save_attribute(self, target: Any, name: str) -> None:
        self.add(functools.partial(setattr, target, name, getattr(target, name)))

    def save_version(self, cell: Cell, old: Version) -> None:
        """After a cell has taken the result of a recorded op for its version. If that op has run, it stays."""
        new = weakref.ref(cell.version)

        def undo(reverted: Reverted) -> None:
            version, decoded = old, new()
            while version in reverted:
                version = reverted[version]
            if version.present or not (cell.version.present or (decoded and decoded.present)):
                cell.version = version

        self._entries.append((self._tape.tick(), undo))

    def save_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        state = {param: dict(entry) for param, entry in optimizer.state.items()}

        def undo() -> None:
            optimizer.state.clear()
            optimizer.state.update(state)

        self.add(undo)
        self._save_groups(optimizer)

    def save_scheduler(self, scheduler: Any) -> None:
        attributes = dict(scheduler.__dict__)
        self.add(lambda: _restore(scheduler.__dict__, attributes))
        if isinstance(getattr(scheduler, "optimizer", None), torch.optim.Optimizer):
            self._save_groups(scheduler.optimizer)

    def _save_groups(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            self.add(functools.partial(_restore, group, dict(group)))

    def release_gradients(self) -> None:
        """The tape fits the budget, so a replaced gradient is needed only if the tape reads it."""
        self._gradients.clear()

    def roll_back(self, time: int, reverted: Reverted) -> None:
        while self._entries and self._entries[-1][0] >= time:
            self._entries.pop()[1](reverted)

    def forget_before(self, time: int) -> None:
        first = min(time, self.kept_since or time)
        self._entries = [entry for entry in self._entries if entry[0] >= first]
        self.updates = [span for span in self.updates if span[1] >= time]


def _restore(target: dict[str, Any], saved: dict[str, Any]) -> None:
    target.clear()
    target.update(saved)
