"""Notice when a plain tensor is overwritten between the recording of an op that reads it and the running of that op.

A C++ extension can do that, and so can another thread through numpy or `.data`, and no version counter tells of it.
So a few sums are taken over the memory at both moments. A GPU's are compared once they have arrived. We wait for them
only the first time that a line is seen, and before Python reads a tensor of ours.
"""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch

from partitioner.runtime import private
from partitioner.runtime.backends.device import Device
from partitioner.runtime.memory.buffers import Buffer
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.queues import Event, Queue
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.tape import Tape
from partitioner.trace.tensors.storage import Cell, Version
from partitioner.trace.tensors.tensor import Managed

WORD_BYTES = 8
MAX_COPIED_BYTES = 512 << 10  # of a GPU's tensor, such as a batch of tokens, which then costs no kernel
ROW_WORDS = 509  # a prime, so that moving a tensor's own rows about changes the sums


@dataclass
class _Read:
    """The bytes of a plain tensor that a recorded op will read, and their sums when it was recorded."""

    version: Version
    start: int  # in bytes, from the start of the storage
    end: int
    line: str
    sums: list[torch.Tensor] | None = None  # None while the tape runs, and while `version` is still to be made


_Pair = tuple[list[torch.Tensor], list[torch.Tensor], str]  # the sums then and now, and the line


class Fingerprints:
    """Sums over the plain tensors that the tape reads, which are compared again before it runs."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._reads: dict[Cell, list[_Read]] = {}
        self._due: deque[tuple[Event, list[_Pair]]] = deque()
        self._lines: set[str] = set()

    def on_read(self, cell: Cell, tensor: torch.Tensor, line: str) -> None:
        assert cell.loan is not None
        ours = isinstance(tensor, Managed)
        layout = tensor._layout if isinstance(tensor, Managed) else TensorLayout.of(tensor)
        start = layout.offset * layout.dtype.itemsize + cell.loan.base * ours
        end, reads = start + layout.span * layout.dtype.itemsize, self._reads.setdefault(cell, [])
        known = any(read.version is cell.version and read.start <= start and end <= read.end for read in reads)
        if start < end and not known and not cell.shared_with_numpy:  # such a tensor is copied, or used at once
            reads.append(read := _Read(cell.version, start, end, line))
            read.sums = _sums(cell, read)

    def forget(self, cell: Cell) -> None:
        self._reads.pop(cell, None)

    def forget_all(self) -> None:
        self._reads.clear()

    def check(self) -> None:
        """Before the tape runs."""
        pairs = [
            (read.sums, now, read.line)
            for cell, reads in self._reads.items()
            for read in reads
            if read.sums is not None and (now := _sums(cell, read)) is not None
        ]
        for read in itertools.chain(*self._reads.values()):
            read.sums = None
        lines = {line for *_, line in pairs} - self._lines
        self._lines |= lines
        if pairs:
            self._due.append((self._device.streams.record(Queue.COMPUTE), pairs))
        self.report(wait=bool(lines))

    def report(self, wait: bool) -> None:
        while self._due and (wait or self._device.streams.is_done(self._due[0][0])):
            arrived, pairs = self._due.popleft()
            self._device.streams.synchronize(arrived)
            with private.unrecorded():
                line = next((line for then, now, line in pairs if not all(map(_same, then, now))), None)
            if line is not None:
                self._reads.clear()
                raise UnsupportedError(
                    f"a tensor was overwritten after {line} had used it, and before that op had run. If an extension "
                    "wrote it, wrap that call in torch.library.custom_op. If another thread did, hand work over "
                    "through a queue, an event or a future. Or give the step a clone of the tensor."
                )

    def after_run(self, tape: Tape) -> None:
        """Go on watching only what is still to be read."""
        if not self._reads:
            return
        ops = itertools.chain(tape.waiting(), *(unit.recipes for unit in tape.units))
        wanted = {version for op in ops for version in op.reads if version.value.lent}
        kept = ((cell, [read for read in reads if read.version in wanted]) for cell, reads in self._reads.items())
        self._reads = {cell: reads for cell, reads in kept if reads}
        for cell, reads in self._reads.items():
            for read in reads:
                read.sums = _sums(cell, read)


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return np.array_equal(one.numpy(), other.numpy())  # `torch.equal` on bytes stood out in a step's profile


def _sums(cell: Cell, read: _Read) -> list[torch.Tensor] | None:
    """In RAM, where they pin none of a GPU's pages. None if the memory does not hold that version."""
    if cell.loan is None or read.version.device is not cell.loan:
        return None
    with private.unrecorded():
        storage = cell.loan.storage
        data = Buffer(storage, storage.nbytes()).raw()
        first = read.start + -read.start % WORD_BYTES
        # An odd number of rows, since an even number of changes to a word's top bit would cancel out.
        rows = ((read.end - first) // (WORD_BYTES * ROW_WORDS) - 1) | 1
        parts = [data[read.start : read.end]]
        if rows > 1 and (data.is_cpu or read.end - read.start > MAX_COPIED_BYTES):
            last = first + rows * ROW_WORDS * WORD_BYTES
            columns = data[first:last].view(torch.int64).view(rows, ROW_WORDS).sum(0)
            parts = [data[read.start : first], columns, data[last : read.end]]
        return [part.to("cpu", non_blocking=True, copy=True) for part in parts if len(part)]
