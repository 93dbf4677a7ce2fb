"""Record ops on tensors that a lossy option has changed: coded ones, and weights whose update is delayed.

A coded cell's versions hold codes, while its tensors go on showing the values that those stand for. Each op
that reads it is recorded after an op that decodes it. A write gives the cell its full precision back.

A delayed weight has a `newer` twin, which the optimizer updates. The weight itself gets the twin's values one
optimizer step later, or as soon as anything but training needs them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from partitioner.runtime.spec.arguments import ShapeOf
from partitioner.runtime.spec.ops import decode, hand_over
from partitioner.trace.journal import Journal
from partitioner.trace.tensors.storage import Cell, Watcher
from partitioner.trace.tensors.tensor import Managed, wrap


class LossyChoices:
    """The lasting options that one compiled step has taken, by parameter."""

    def __init__(self, allowed: bool = False, delay_after: int = 0) -> None:
        self.allowed, self.delay_after = allowed, delay_after
        self.warned = False  # of 16-bit weights without a master copy
        self.options: weakref.WeakKeyDictionary[Cell, set[str]] = weakref.WeakKeyDictionary()
        self.on_sight: Callable[[Any], None] = lambda _: None  # of a module or a parameter, before its use

    def has(self, tensor: torch.Tensor, option: str) -> bool:
        return isinstance(tensor, Managed) and option in self.options.get(tensor._cell, ())


class Lossy:
    """Records the decoding of coded tensors and the handing over of delayed updates."""

    def __init__(self, record: Callable[..., Any], journal: Journal) -> None:
        self._record, self._journal = record, journal
        self.choices = LossyChoices()  # of the latest step
        self.watcher = Watcher()
        self._delayed: weakref.WeakKeyDictionary[Cell, None] = weakref.WeakKeyDictionary()
        self.moments: dict[Cell, tuple[Managed, ...]] = {}  # that could be coded, of this call's parameters
        self.masters: set[Cell] = set()  # those of its float32 parameters that could be kept in 24 bits

    @property
    def delayed(self) -> list[Cell]:
        return [cell for cell in self._delayed if cell.newer is not None] if self._delayed else []

    def operand(self, cell: Cell, written: bool) -> Cell:
        """The cell that an op of the user's should use."""
        if written:
            self.make_exact(cell)
        return cell if cell.version.value.coding is None else self.decoded(cell)

    def decoded(self, cell: Cell) -> Cell:
        coding = cell.version.value.coding
        assert coding is not None
        values: Managed = self._record(decode, wrap(cell, coding.rows), coding.book, ShapeOf(coding.flat))
        return values._cell

    def make_exact(self, cell: Cell) -> None:
        self.watcher.before_change(cell)
        if cell.newer is not None:
            self.drain()
        coded = cell.version
        if coded.value.coding is not None:
            cell.version = self.decoded(cell).version
            cell.version.cell, cell.version.value = weakref.ref(cell), coded.value.exact
            self._journal.save_version(cell, coded)

    def delay(self, weight: Managed) -> torch.Tensor:
        """The twin that takes a weight's updates."""
        cell = weight._cell
        if cell.newer is None:
            self.make_exact(cell)
            newer = self._record(torch.ops.aten.clone.default, weight)
            newer._cell.lasting, version = True, newer._cell.version
            version.value = replace(version.value, label=f"{cell.version.value.label} (newer)")
            self._set_newer(cell, newer)
        twin: torch.Tensor = cell.newer
        return twin

    def hand_over(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            self._record(hand_over, wrap(cell, cell.newer._layout), cell.newer, None, None, None, None, None)

    def drain(self) -> None:
        """Bring every delayed weight up to date."""
        for cell in self.delayed:
            self.hand_over([cell])
            self._set_newer(cell, None)

    def _set_newer(self, cell: Cell, newer: Any) -> None:
        self._journal.save_attribute(cell, "newer")
        cell.newer, self._delayed[cell] = newer, None
