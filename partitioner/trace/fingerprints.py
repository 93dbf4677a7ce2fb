"""Notice when a plain tensor is overwritten between the recording of an op that reads it and the running of that op.

A C++ extension can do that, and so can another thread through numpy or `.data`, and no version counter tells of it.
So a few sums are taken over the memory at both moments. On a GPU, comparing them is a sync. There it waits for one of
the user's, or until many are due, except the first time that a line is seen.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch

from partitioner.runtime import private
from partitioner.runtime.buffers import Buffer
from partitioner.runtime.errors import UnsupportedError
from partitioner.runtime.layout import Layout
from partitioner.trace.storage import Cell, Version
from partitioner.trace.tape import Tape
from partitioner.trace.tensor import Managed

WORD_BYTES = 8
ROW_WORDS = 509  # a prime, so that moving a tensor's own rows about changes the sums
MAX_UNREAD = 64  # comparisons on a GPU


@dataclass
class _Read:
    version: Version
    start: int  # in bytes, from the start of the storage
    end: int
    line: str
    sums: torch.Tensor | None = None  # None until the write that makes `version` has run


class Fingerprints:
    def __init__(self) -> None:
        self._reads: dict[Cell, list[_Read]] = {}
        self._unread: list[tuple[torch.Tensor, set[str]]] = []  # whether any differed, with their lines
        self._lines: set[str] = set()

    def on_read(self, cell: Cell, tensor: torch.Tensor, line: str) -> None:
        assert cell.loan is not None
        ours = isinstance(tensor, Managed)
        layout = tensor._layout if isinstance(tensor, Managed) else Layout.of(tensor)
        start = layout.offset * layout.dtype.itemsize + cell.loan.base * ours
        end, reads = start + layout.span * layout.dtype.itemsize, self._reads.setdefault(cell, [])
        known = any(read.version is cell.version and read.start <= start and end <= read.end for read in reads)
        if start < end and not known and not cell.shared_with_numpy:  # such a tensor is copied, or used at once
            reads.append(read := _Read(cell.version, start, end, line))
            read.sums = _sums(cell, read)

    def forget(self, cell: Cell) -> None:
        self._reads.pop(cell, None)

    def check(self) -> None:
        """Before the tape runs."""
        pairs = [
            (read.sums, now, read.line)
            for cell, reads in self._reads.items()
            for read in reads
            if read.sums is not None and (now := _sums(cell, read)) is not None
        ]
        if not pairs:
            return
        on_cpu = pairs[0][0].is_cpu
        with private.unrecorded():
            for group in [[pair] for pair in pairs] if on_cpu else [pairs]:
                before, after, lines = zip(*group, strict=True)
                self._unread.append(((torch.cat(before) != torch.cat(after)).any(), set(lines)))
        if on_cpu or len(self._unread) >= MAX_UNREAD or not self._lines.issuperset(lines):
            self._lines.update(lines)
            self.report()

    def report(self) -> None:
        unread, self._unread = self._unread, []
        with private.unrecorded():
            lines = next((lines for differs, lines in unread if differs), None)
        if lines is not None:
            self._reads.clear()
            raise UnsupportedError(
                f"a tensor was overwritten after {' or '.join(sorted(lines))} had used it, and before that op had run. "
                "If an extension wrote it, wrap that call in torch.library.custom_op. If another thread did, hand work "
                "over through a queue, an event or a future. Or give the step a clone of the tensor."
            )

    def after_run(self, tape: Tape) -> None:
        """Go on watching only what is still to be read."""
        if not self._reads:
            return
        ops = itertools.chain(tape.waiting(), *(unit.recipes for unit in tape.units))
        wanted = {version for op in ops for version in op.reads if version.value.lent}
        for cell, reads in self._reads.items():
            reads[:] = [read for read in reads if read.version in wanted]
            for read in reads:
                read.sums = _sums(cell, read) if read.sums is None else read.sums


def _sums(cell: Cell, read: _Read) -> torch.Tensor | None:
    """As bytes. None if the tensor's memory does not hold that version."""
    if cell.loan is None or read.version.device is not cell.loan:
        return None
    with private.unrecorded():
        storage = cell.loan.storage
        data = Buffer(storage, storage.nbytes()).raw()
        first = read.start + -read.start % WORD_BYTES
        # An odd number of rows, since an even number of changes to a word's top bit would cancel out.
        rows = ((read.end - first) // (WORD_BYTES * ROW_WORDS) - 1) | 1
        if rows < 3:
            return data[read.start : read.end].clone()
        last = first + rows * ROW_WORDS * WORD_BYTES
        columns = data[first:last].view(torch.int64).view(rows, ROW_WORDS).sum(0)
        return torch.cat([data[read.start : first], columns.view(torch.uint8), data[last : read.end]])
