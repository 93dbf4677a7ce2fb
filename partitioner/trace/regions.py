"""Watch a function while it runs, to tell whether running it again would give the same results and change nothing."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from partitioner.trace.reach import Reach
from partitioner.trace.tensors.storage import Cell, Version


class CheckpointRegion:
    """What one run of a checkpointed function has read, written and drawn."""

    def __init__(self, draws_repeat: bool, *roots: Any) -> None:
        """`draws_repeat` says whether the default generator is rewound for a second run."""
        self.repeatable, self._draws_repeat = True, draws_repeat
        self._own: set[weakref.ref[Cell]] = set()  # the storages that it made
        self._read: dict[weakref.ref[Cell], int] = {}  # the others, with how often each had been written
        self._python = Reach()
        self._python.add(*roots)

    def on_module(self, module: torch.nn.Module) -> None:
        self._python.add_called(module)

    def on_op(self, cells: Sequence[Cell], written: Iterable[int], made: Iterable[Version]) -> None:
        for cell in cells:
            if (reference := weakref.ref(cell)) not in self._own:
                self._read.setdefault(reference, cell.writes)
        self._own.update(version.cell for version in made if version.cell not in self._read)
        self.repeatable &= all(weakref.ref(cells[i]) in self._own for i in written)

    def on_draw(self, from_default: bool) -> None:
        self.repeatable &= from_default and self._draws_repeat

    def unchanged(self) -> bool:
        if any((cell := reference()) and cell.writes != writes for reference, writes in self._read.items()):
            return False
        return self.repeatable and self._python.unchanged()
