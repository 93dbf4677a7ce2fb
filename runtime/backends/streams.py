"""A device's queues, and the events that order their work.

Every device allocation and every kernel belongs to the compute queue. The copy queues only copy, and
the compute queue waits for them before it frees what they touched. `docs/devices.md` gives the reasons.
"""

from __future__ import annotations

import concurrent.futures
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from partitioner.runtime.constants import DISK_DEPTH
from partitioner.runtime.disk.requests import Requests
from partitioner.runtime.distributed.locality import own_cores
from partitioner.runtime.memory.buffers import Buffer
from partitioner.runtime.spec.queues import Event, Queue
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.runtime.workers import Workers

STREAMS = (Queue.COPY_IN, Queue.COPY_OUT, Queue.COMPUTE)
DISK_QUEUES = (Queue.DISK_IN, Queue.DISK_OUT)
Stamp = Callable[[], float]  # waits for a moment on a queue, and gives it by `time.perf_counter`


class Streams:
    """The CPU's and the disk's queues are threads on every back end. Here the three others run work as it is issued.

    A back end on which they run later overrides the four hooks at the end, and the ways to copy.
    """

    def __init__(self, card: int | None = None) -> None:
        cores = own_cores(card)

        def begin() -> None:
            cores.bind()
            if card is not None:  # a new thread's calls would otherwise make a context on the first GPU
                torch.cuda.set_device(card)

        cores.bind()
        self.disk_queues = {queue: Requests(DISK_DEPTH, begin) for queue in DISK_QUEUES}
        self.threads = {Queue.CPU: Workers(cores.threads, begin), **self.disk_queues}

    @property
    def workers(self) -> Workers:
        return self.threads[Queue.CPU]

    # Copying

    def pin(self, address: int, nbytes: int) -> bool:
        """Lock host memory, so that copies from it can run beside kernels. False if that cannot be done."""
        return False

    def unpin(self, address: int) -> None:
        pass

    def copy(self, queue: Queue, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source)

    def copy_box(self, queue: Queue, box: TensorLayout, whole: Buffer, data: torch.Tensor) -> None:
        """Between some runs of host memory and a row of bytes on the device, in the queue's direction."""
        pair = data.view(box.shape), whole.view(box)
        self.copy(queue, *(pair if queue is Queue.COPY_IN else pair[::-1]))

    def copy_now(self, queue: Queue, target: torch.Tensor, source: torch.Tensor) -> None:
        """Copy on a disk queue's own thread, and wait."""
        target.copy_(source)

    def merged_accesses(self, histories: Sequence[Any]) -> Any:
        """What a back end that checks ordering remembers of memory that several buffers have used."""
        return None

    # The user's own streams

    def leave_side_stream(self) -> None:
        """While a step is recorded: if its Python has switched to another stream, switch back."""

    def end_call(self) -> None:
        """All of a call's work has been issued."""

    # Events

    def record(self, queue: Queue) -> Event:
        threads = self.threads.get(queue)
        return Event(queue, self._mark(queue), threads.last if threads else None)

    def set_clock(self) -> None:
        """Call before a run's first `stamp`."""

    def stamp(self, queue: Queue) -> Stamp:
        """The moment at which the work now on `queue` ends."""
        moments = [time.perf_counter()]
        if queue not in self.threads:
            return lambda: moments[0]
        future = self.threads[queue].submit(lambda: moments.append(time.perf_counter()))

        def moment() -> float:
            concurrent.futures.wait([future])
            return moments[-1]

        return moment

    def wait(self, queue: Queue, event: Event) -> None:
        """Order later work on `queue` after `event`.

        No stream can wait for a thread, so the caller does. It also waits for the disk on anyone's behalf,
        so that nothing is issued on the strength of a transfer that then fails.
        """
        if event.queue is queue:
            return
        if queue in self.threads and event.queue not in DISK_QUEUES:
            if event.future is not None or not self._query(event):
                self.threads[queue].hold(functools.partial(self.synchronize, event))
        elif event.future is not None:
            event.future.result()
        self._order(queue, event)

    def inherit(self, queue: Queue, event: Event) -> None:
        """Like `wait`, for work of an earlier run, which has usually ended and whose error is history."""
        if self.is_done(event) and self.workers.error is None:
            self._order(queue, event)
        else:
            self.wait(queue, event)

    def wait_tiles(self, queue: Queue, event: Event) -> None:
        """Like `wait`, for a caller that waits for each of the event's tiles itself."""
        self._order(queue, event)

    def synchronize(self, event: Event) -> None:
        """Block the calling thread until `event`."""
        if event.future is not None:
            event.future.result()
        else:
            self._block(event)

    def is_done(self, event: Event) -> bool:
        return event.future.done() if event.future is not None else self._query(event)

    def catch_up(self) -> None:
        """Block until all work has ended. Errors stay where they are."""
        concurrent.futures.wait([threads.last for threads in self.threads.values()])
        for queue in STREAMS:
            self._block(self.record(queue))

    def drain(self) -> BaseException | None:
        """End all work. Returns the error of a CPU job that failed."""
        self.catch_up()
        error, *_ = [threads.drain() for threads in self.threads.values()]
        for queue in Queue:
            for other in Queue:
                self._order(queue, self.record(other))
        return error

    def _mark(self, queue: Queue) -> Any:
        """The back end's own form of an event at the end of a queue."""
        return None

    def _order(self, queue: Queue, event: Event) -> None:
        """Make a stream wait for another's event."""

    def _block(self, event: Event) -> None:
        """Make the calling thread wait for a stream's event."""

    def _query(self, event: Event) -> bool:
        """Whether a stream has reached an event."""
        return True
