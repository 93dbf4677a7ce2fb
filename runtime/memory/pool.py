"""The pool of pinned host memory.

Pinning is slow, so memory is pinned once and then serves buffers of any size. PyTorch's own pinned allocator rounds
every request up to a power of two, which can nearly double the RAM that optimizer state takes.
"""

from __future__ import annotations

import bisect
import dataclasses
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from partitioner.runtime.constants import GROWTH_SHARE, MAX_GROWTH_BYTES, PATIENCE_SHARE
from partitioner.runtime.memory.buffers import HostBuffer, QueuedWork
from partitioner.runtime.memory.slabs import Pinner, Ranges, Slabs
from partitioner.runtime.spec.queues import Event, Queue
from partitioner.runtime.spec.sizes import PAGE, pooled_bytes, whole_pages
from partitioner.runtime.workers import ended

EARLIER_OWNER = -1  # a `QueuedWork.run` that no run has


class PoolStreams(Pinner, Protocol):
    """What the pool needs of a device's `Streams`."""

    def is_done(self, event: Event) -> bool: ...
    def catch_up(self) -> None: ...
    def merged_accesses(self, histories: Sequence[Any]) -> Any: ...


class _Used(NamedTuple):
    """Memory that was given back, and the work that may still be using it."""

    start: int
    stop: int
    events: list[Event]
    accesses: Any


class HostPool:
    """Hands out host buffers from pinned slabs, and remembers what work may still be using those that come back."""

    def __init__(self, streams: PoolStreams) -> None:
        self._streams = streams
        self.slabs = Slabs(streams)
        self._free = Ranges()
        self._history: list[_Used] = []  # of what is free, in order
        # Buffers die on any thread and inside the garbage collector, so they only append here.
        self._returned: deque[_Used] = deque()
        # A stream waits for another stream at no cost, but waiting for the CPU would stall the calling thread.
        self._with_cpu: deque[_Used] = deque()
        self.limit = 1 << 62
        self.most_held = 0
        self.live_bytes = 0
        self._most_live = self._lately_live = 0

    @property
    def held_bytes(self) -> int:
        return self.slabs.nbytes

    def allocate(self, nbytes: int) -> HostBuffer:
        """A buffer that may still be in use by its last owner: `buffer.work` says what to wait for."""
        self._collect()
        size = pooled_bytes(nbytes)
        self._lately_live = max(self._lately_live, self.live_bytes + size)
        self._most_live = max(self._most_live, self._lately_live)
        start = self._best_fit(size)
        enough = min(self.limit, self._most_live + self._most_live // PATIENCE_SHARE)
        while start is None and self._with_cpu and self.held_bytes + size > enough:
            self._make_free(self._with_cpu.popleft())
            start = self._best_fit(size)
        start = self._grow(size) if start is None else start
        self._free.remove(start, start + size)
        self.live_bytes += size
        buffer = HostBuffer(self.slabs.storage(start, size), nbytes, self._returner(start, start + size))
        earlier = self._take_history(start, start + size)
        events = sorted((event for used in earlier for event in used.events), key=lambda event: event.serial)
        buffer.read = {event.queue: QueuedWork(event, EARLIER_OWNER) for event in events}
        buffer.accesses = self._streams.merged_accesses([used.accesses for used in earlier])
        return buffer

    def in_use(self) -> int:
        self._collect()
        return self.live_bytes

    def take_most_live(self) -> int:
        """The most that was in use since the last call."""
        most, self._lately_live = max(self._lately_live, self.in_use()), self.live_bytes
        return most

    def reset_peak(self) -> None:
        self.trim(self.limit)
        self.most_held = self.held_bytes

    def trim(self, keep_bytes: int = 0) -> None:
        """Give idle pages back to the system until the pool holds at most `keep_bytes`."""
        if self.held_bytes <= max(keep_bytes, 0):
            return
        self._streams.catch_up()
        self._collect()
        for start, stop in sorted(self._free.items, key=lambda item: item[0] - item[1]):
            start = max(start, stop - whole_pages(self.held_bytes - keep_bytes))
            if start < stop:
                self._free.remove(start, stop)
                self._take_history(start, stop)
                self.slabs.release(start, stop)
        self._most_live = min(self._most_live, self.held_bytes)

    def _returner(self, start: int, stop: int) -> Callable[[HostBuffer], None]:
        def give_back(buffer: HostBuffer) -> None:
            self._returned.append(_Used(start, stop, [work.event for work in buffer.work(True)], buffer.accesses))

        return give_back

    def _collect(self) -> None:
        def cpu_is_done(used: _Used) -> bool:
            return all(self._streams.is_done(event) for event in used.events if event.queue is Queue.CPU)

        while self._returned:
            used = self._returned.popleft()
            self.live_bytes -= used.stop - used.start
            self._make_free(used) if cpu_is_done(used) else self._with_cpu.append(used)
        while self._with_cpu and cpu_is_done(self._with_cpu[0]):
            self._make_free(self._with_cpu.popleft())

    def _make_free(self, used: _Used) -> None:
        self._free.add(used.start, used.stop)
        for position, event in enumerate(used.events):
            if event.future is not None and event.future.done() and event.future.exception():
                # The error's traceback would keep the caller's frames, and with them a whole model.
                used.events[position] = dataclasses.replace(event, future=ended(), tiles=())
        bisect.insort(self._history, used, key=lambda entry: entry.start)

    def _take_history(self, start: int, stop: int) -> list[_Used]:
        history = self._history
        first = bisect.bisect(history, start, key=lambda used: used.stop)
        last = bisect.bisect_left(history, stop, key=lambda used: used.start)
        taken = history[first:last]
        left = (taken[0]._replace(stop=start), taken[-1]._replace(start=stop)) if taken else ()
        history[first:last] = [used for used in left if used.start < used.stop]
        return taken

    def _best_fit(self, size: int) -> int | None:
        fitting = [(stop - start, start) for start, stop in self._free.items if stop - start >= size]
        return min(fitting)[1] if fitting else None

    def _grow(self, size: int) -> int:
        """Pin as little more as makes `size` free bytes in a row, and return where those start."""
        start, first, room = self._site(size)
        if self.held_bytes + start + size - first > self.limit:
            self._streams.catch_up()  # work in flight holds buffers that its schedule has freed
            self._collect()
            if (freed := self._best_fit(size)) is not None:
                return freed
            self.trim(self.limit - size)
            start, first, room = self._site(size)
        ahead = min(self.held_bytes // GROWTH_SHARE, MAX_GROWTH_BYTES, self.limit - self.held_bytes) // PAGE * PAGE
        stop = max(start + size, first + min(ahead, room))
        self.slabs.grow(first, stop)
        self._free.add(first, stop)
        self.most_held = max(self.most_held, self.held_bytes)
        return start

    def _site(self, size: int) -> tuple[int, int, int]:
        """Where a buffer would start, where the untouched pages that it needs do, and how many of them there are."""
        free_up_to = {stop: start for start, stop in self._free.items}
        sites = ((free_up_to.get(first, first), first, stop - first) for first, stop in self.slabs.untouched.items)
        fitting = [(start, first, room) for start, first, room in sites if first + room - start >= size]
        if not fitting:
            self.slabs.map(size, self.limit)
            return self._site(size)
        return min(fitting, key=lambda site: (site[0] - site[1], site[2]))
