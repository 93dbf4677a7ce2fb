"""Move single experts of a stack that is off the device, while the op that routes rows to them runs.

Which ones move is known only then, so these transfers are no instructions of the schedule. The op stands in a frame,
which keeps its stacks where they are, and all of its transfers have ended on the compute queue when it returns.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

from partitioner.runtime.kernels.grouped import ExpertRows, Work
from partitioner.runtime.machine.transfers import Transfers, on_device
from partitioner.runtime.memory.buffers import Slot
from partitioner.runtime.spec.queues import Event, Queue
from partitioner.runtime.spec.tensor_layout import TensorLayout


class Remote(NamedTuple):
    """A stack on the host or the disk."""

    courier: Courier
    slot: Slot
    layout: TensorLayout
    lasting: bool  # it is a weight, so its busy experts may stay on the device

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape


class _Visit(NamedTuple):
    """A matrix on the device, and the end of its transfer."""

    expert: ExpertRows
    piece: Slot
    moved: Event


class Courier:
    """Issues one op's transfers through a machine."""

    def __init__(self, machine: Transfers) -> None:
        self._machine, self._device, self._busy = machine, machine.device, machine.device.experts

    def on_cpu(self, expert: ExpertRows, writing: bool) -> torch.Tensor | None:
        """It does not depend on what is on the device, so that a recomputation rounds as forward did."""
        stack: Remote = expert.stack
        host, (start, nbytes, view) = stack.slot.host, expert.matrix
        if host is None or (expert.row_count and expert.row_count > self._busy.cpu_rows(view)):
            return None
        for event, _ in host.work(writing):
            self._device.streams.synchronize(event)
        return host.window(start, nbytes).view(view)

    def bring(self, experts: Sequence[ExpertRows], skipped: Sequence[ExpertRows], depth: int, work: Work) -> None:
        groups = (experts, True), (skipped, False)
        self._busy.begin(
            (one.stack.slot, one.matrix[:2], wanted) for some, wanted in groups for one in some if one.stack.lasting
        )
        found = [(expert, self._busy.find(expert.stack.slot, expert.matrix[:2])) for expert in experts]
        absent, coming = (expert for expert, piece in found if piece is None), deque[_Visit]()
        try:
            coming.extend(map(self._fetch, itertools.islice(absent, depth)))
            for expert, piece in found:
                if piece is not None:
                    self._use(expert, piece, work)
            while coming:
                expert, piece, moved = coming[0]
                self._machine.wait(Queue.COMPUTE, moved)
                self._use(expert, piece, work)
                coming.popleft()
                piece.host = piece.disk = None
                if not (expert.stack.lasting and self._busy.offer(expert.stack.slot, expert.matrix[:2], piece)):
                    self._machine.free(piece)
                coming.extend(map(self._fetch, itertools.islice(absent, 1)))
        finally:
            self._busy.end()
            self._finish(coming)

    def send(self, experts: Sequence[ExpertRows], depth: int, work: Work) -> None:
        machine, going = self._machine, deque[_Visit]()
        try:
            for expert in experts:
                if len(going) == depth:
                    self._release(going.popleft())
                piece = self._piece(expert)
                machine.unfilled.discard(piece)
                work(expert, on_device(piece).raw())
                queue, move = (Queue.COPY_OUT, machine.offload) if piece.host else (Queue.DISK_OUT, machine.write)
                machine.wait(queue, machine.record(Queue.COMPUTE))
                move(piece)
                going.append(_Visit(expert, piece, machine.record(queue)))
        finally:
            self._finish(going)

    def _piece(self, expert: ExpertRows) -> Slot:
        """Memory on the device, and a window on the stack."""
        whole, (start, nbytes, _) = expert.stack.slot, expert.matrix
        piece = Slot(nbytes)
        if whole.host is not None:
            piece.host = whole.host.window(start, nbytes)
        else:
            piece.disk = whole.disk.window(start, nbytes)
        self._machine.allocate(piece)
        return piece

    def _fetch(self, expert: ExpertRows) -> _Visit:
        machine, piece = self._machine, self._piece(expert)
        queue, move = (Queue.COPY_IN, machine.fetch) if piece.host else (Queue.DISK_IN, machine.read)
        machine.wait(queue, machine.record(Queue.COMPUTE))
        move(piece)
        return _Visit(expert, piece, machine.record(queue))

    def _use(self, expert: ExpertRows, piece: Slot, work: Work) -> None:
        self._device.access(Queue.COMPUTE, (buffer := on_device(piece),), ())
        work(expert, buffer.raw())

    def _release(self, visit: _Visit) -> None:
        self._machine.wait(Queue.COMPUTE, visit.moved)
        self._machine.free(visit.piece)
        visit.piece.host = visit.piece.disk = None

    def _finish(self, visits: deque[_Visit]) -> None:
        while visits:
            self._release(visits.popleft())
