"""The pool of pinned host memory.

PyTorch's own pinned allocator rounds every request up to a power of two, which can nearly double the
RAM that optimizer state takes. This one pins plain pages and wastes at most a sixteenth.
"""

from __future__ import annotations

import warnings
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from partitioner.runtime.buffers import HostBuffer, Work
from partitioner.runtime.errors import format_bytes
from partitioner.runtime.events import Event, Queue
from partitioner.runtime.memory import PAGE, map_pages, storage_over

EARLIER_OWNER = -1  # a `Work.run` that no run has


class Pinner(Protocol):
    def pin(self, address: int, nbytes: int) -> bool: ...
    def unpin(self, address: int) -> None: ...
    def is_done(self, event: Event) -> bool: ...
    def catch_up(self) -> None: ...


@dataclass(eq=False)
class _Block:
    storage: torch.UntypedStorage
    pinned: bool
    events: list[Event] = field(default_factory=list)  # work that may still be using the memory
    accesses: Any = None


def size_class(nbytes: int) -> int:
    step = max(PAGE, (1 << nbytes.bit_length()) // 32)
    return max(1, -(-nbytes // step)) * step


class HostPool:
    def __init__(self, pinner: Pinner) -> None:
        self._pinner = pinner
        self._idle: defaultdict[int, deque[_Block]] = defaultdict(deque)
        # Buffers die on any thread and inside the garbage collector, so they only append here.
        self._returned: deque[_Block] = deque()
        self._warned = False
        self.limit = 1 << 62
        self.held_bytes = 0
        self.most_held = 0
        self.live_bytes = 0
        self._most_live = 0

    def allocate(self, nbytes: int) -> HostBuffer:
        """A buffer that may still be in use by its last owner: `buffer.work` says what to wait for."""
        self._collect()
        size = size_class(nbytes)
        self.live_bytes += size
        self._most_live = max(self._most_live, self.live_bytes)
        idle = self._idle[size]
        if not idle and not self._may_grow(size):
            self._pinner.catch_up()  # work in flight holds buffers that its schedule has freed
            self._collect()
        # A stream waits for another stream at no cost, but waiting for the CPU would stall the calling thread.
        stalls = idle and any(e.queue is Queue.CPU and not self._pinner.is_done(e) for e in idle[0].events)
        block = idle.popleft() if idle and (not stalls or self.held_bytes + size > self.limit) else self._grow(size)
        buffer = HostBuffer(block.storage, nbytes, self._returner(block))
        buffer.accesses = block.accesses
        buffer.read = {event.queue: Work(event, EARLIER_OWNER) for event in block.events}
        return buffer

    def in_use(self) -> int:
        self._collect()
        return self.live_bytes

    def reset_peak(self) -> None:
        if self.held_bytes > self.limit:
            self._pinner.catch_up()
            self.trim(self.limit)
        self.most_held = self.held_bytes

    def trim(self, keep_bytes: int = 0) -> None:
        """Give idle blocks back to the system until the pool holds at most `keep_bytes`."""
        self._collect()
        for size, blocks in self._idle.items():
            while self.held_bytes > keep_bytes and blocks and all(map(self._pinner.is_done, blocks[0].events)):
                block = blocks.popleft()
                self.held_bytes -= size
                if block.pinned:
                    self._pinner.unpin(block.storage.data_ptr())

    def _returner(self, block: _Block) -> Callable[[HostBuffer], None]:
        def give_back(buffer: HostBuffer) -> None:
            latest: dict[Queue, Event] = {work.event.queue: work.event for work in buffer.work(writing=True)}
            block.events, block.accesses = list(latest.values()), buffer.accesses
            self._returned.append(block)

        return give_back

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            self.live_bytes -= block.storage.nbytes()
            self._idle[block.storage.nbytes()].append(block)

    def _may_grow(self, size: int) -> bool:
        self.trim(self.limit - size)
        return self.held_bytes + size <= self.limit

    def _grow(self, size: int) -> _Block:
        # Changing shapes leave blocks that nobody asks for again. Half as much again as was ever in
        # use leaves room for a steady step, whose sizes peak at different moments.
        self.trim(min(self._most_live * 3 // 2, self.limit) - size)
        storage = storage_over(map_pages(size), size)
        pinned = self._pinner.pin(storage.data_ptr(), size)
        if not pinned and not self._warned:
            self._warned = True
            warnings.warn(
                f"could not pin host memory beyond {format_bytes(self.held_bytes)}; using pageable memory, "
                "so transfers will be slower and will not overlap compute. Free some RAM, or raise the "
                "limit on locked memory.",
                RuntimeWarning,
                stacklevel=2,
            )
        self.held_bytes += size
        self.most_held = max(self.most_held, self.held_bytes)
        return _Block(storage, pinned)
