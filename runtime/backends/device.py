"""The interface between a schedule and a back end.

Every device allocation and every kernel belongs to the compute queue. The copy queues only copy, and
the compute queue waits for them before it frees what they touched. `docs/devices.md` gives the reasons.
"""

from __future__ import annotations

import abc
import concurrent.futures
import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from partitioner.runtime import private
from partitioner.runtime.disk.lanes import Disk
from partitioner.runtime.distributed.network import Network
from partitioner.runtime.memory.buffers import DeviceBuffer, HostBuffer, Memory, Operand, Slot, Tally
from partitioner.runtime.memory.pool import HostPool
from partitioner.runtime.spec.queues import Event, Queue
from partitioner.runtime.workers import Workers

# What plans, tapes and shapes may take of RAM: this share of the budget for it, where that is more than the minimum.
CACHE_SHARE, MIN_CACHE_BYTES = 32, 32 << 20
STREAMS = (Queue.COPY_IN, Queue.COPY_OUT, Queue.COMPUTE)
Stamp = Callable[[], float]  # waits for a moment on a queue, and gives it by `time.perf_counter`


class Limits(NamedTuple):
    budget: int
    host_budget: int
    spill_dir: Path | None


class Device(abc.ABC):
    name: str
    reported: torch.device  # what the user's tensors say
    native: torch.device  # where kernels really run
    limits: Limits  # the latest
    runs_ahead = True  # Python goes on while kernels run, or this stands in for a device where it does
    shares_host = False  # its memory is the host's, so there is one budget, with the disk behind it
    updates_in_one_pass = True
    fragments = False  # its free memory can be in pieces that are too small to use

    def __init__(self) -> None:
        self.pool = HostPool(self)
        self.host_room = self.pool.limit  # what the pool may hold
        self.disk = Disk(self)
        self.workers = Workers()
        self._threads = {Queue.CPU: self.workers} | {queue: lane.workers for queue, lane in self.disk.lanes.items()}
        self.held: weakref.WeakKeyDictionary[Slot, None] = weakref.WeakKeyDictionary()  # least recently used first
        self.own = Tally()  # memory that a schedule may move or free
        self.lent = Tally()  # the user's plain tensors, while a call uses them
        self.copies: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # of whole values, made for the user
        self.bytes_to_device = 0
        self.bytes_to_host = 0
        self.runs = 0
        self.excess_cache_bytes = 0  # what a large step's plans take beyond `cache_bytes`
        self.network: Network | None = None  # once a step with a layout has run

    # Memory

    def allocate(self, nbytes: int, where: torch.device | None = None) -> DeviceBuffer:
        tensor = torch.empty(nbytes, dtype=torch.uint8, device=where or self.native)
        return self.take(tensor.untyped_storage(), nbytes)

    def take(self, storage: torch.UntypedStorage, nbytes: int) -> DeviceBuffer:
        """Own a storage that the compute queue has just written."""
        return DeviceBuffer(storage, nbytes, self.own)

    def adopt(self, storage: torch.UntypedStorage) -> DeviceBuffer:
        """Own a storage that was on the device already, whatever the budget."""
        return DeviceBuffer(storage, storage.nbytes(), self.own)

    def borrow(self, storage: torch.UntypedStorage, base: int) -> DeviceBuffer:
        """Use a storage that stays the user's."""
        return DeviceBuffer(storage, 0, self.lent, base)

    def export(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """A storage that the user can treat as any other, in exchange for one of ours."""
        return storage

    def note(self, slot: Slot) -> None:
        """Learn that a value was just used, and takes memory on the device or the host."""
        self.held.pop(slot, None)
        self.held[slot] = None

    def takes_staged(self, nbytes: int) -> bool:
        """Whether a value from the user's RAM should go straight to the fast tier."""
        return self.shares_host and (
            not nbytes or self.own.nbytes + self.outside_bytes() + nbytes <= self.limits.budget // 2
        )

    def has_ram_for(self, nbytes: int) -> bool:
        """Whether copies of so many bytes, such as a saver or a loader makes, fit the budget for RAM beside ours."""
        if self.disk.in_use():
            return False
        nbytes += sum(storage.nbytes() for storage in self.copies)
        if self.shares_host:
            budget = self.limits.budget
            return self.own.nbytes + self.outside_bytes() + self.reserve_bytes(budget) + nbytes <= budget
        return self.pool.held_bytes + nbytes <= self.host_room

    def impose(self, limits: Limits) -> None:
        self.limits = limits
        self.begin(limits.budget)
        self.limit_host(limits.host_budget, limits.spill_dir)

    def limit_host(self, host_budget: int, spill_dir: Path | None) -> None:
        room = host_budget - self.disk.configure(spill_dir, host_budget)
        if host_budget >= CACHE_SHARE * MIN_CACHE_BYTES and not self.shares_host:  # a smaller one bounds tensors only
            room = max(room // 2, room - host_budget // CACHE_SHARE - self.excess_cache_bytes)
        self.host_room = 0 if self.shares_host else room
        self.pool.limit = room

    def cache_bytes(self) -> int:
        return max(
            MIN_CACHE_BYTES, (self.limits.budget if self.shares_host else self.limits.host_budget) // CACHE_SHARE
        )

    def host_peak_bytes(self) -> int:
        return self.pool.most_held + self.disk.ram_bytes if self.host_room else 0

    def settle(self) -> None:  # noqa: B027
        """A schedule has ended."""

    def trim(self) -> None:
        """Give back to the system what no value uses."""
        self.pool.trim()
        self.disk.trim()

    def native_tensor(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The real tensor behind one of the user's, or None for a subclass that computes in its own way."""
        return None if private.dispatches(type(tensor)) else tensor

    def user_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """The reverse of `native_tensor`."""
        return tensor

    @abc.abstractmethod
    def total_bytes(self) -> int: ...

    @abc.abstractmethod
    def available_bytes(self) -> int:
        """The default budget."""

    @abc.abstractmethod
    def outside_bytes(self) -> int:
        """Device memory that counts towards the budget, and that no schedule can move."""

    @abc.abstractmethod
    def peak_bytes(self) -> int:
        """The measured peak since `reset_peak`. It owes nothing to any plan."""

    def reserved_peak_bytes(self) -> int:
        """The same, with what an allocator had taken from the device and not handed out."""
        return self.peak_bytes()

    @abc.abstractmethod
    def reset_peak(self) -> None: ...

    @abc.abstractmethod
    def begin(self, budget: int) -> None:
        """Prepare to run under a budget."""

    def caveats(self, budget: int) -> list[str]:
        """What the user should know of a budget on this device."""
        return []

    def reserve_bytes(self, budget: int) -> int:
        """Room to leave, where possible, for what a plan cannot foresee."""
        return 0

    # A caching allocator, which only a GPU has

    def reserved_bytes(self) -> int:
        return 0

    def release_cache(self) -> None:  # noqa: B027
        pass

    def cache_releases(self) -> int:
        """How often the allocator has had to give back its cache to make room."""
        return 0

    def survey(self) -> None:  # noqa: B027
        """Learn how much more than their own size others' tensors hold in place."""

    def floor_bytes(self) -> int:
        """`outside_bytes`, and memory held in place that plans can use but a smaller budget would not free."""
        return self.outside_bytes()

    def margin_bytes(self, floor: int) -> int:
        """What to add to the least possible budget, to name one that will go on being enough."""
        return 0

    def make_way(self, sizes: Iterable[int], slots: Iterable[Slot]) -> None:  # noqa: B027
        """A schedule is about to allocate blocks of these sizes. Its `slots`, and those that are `held`, may move."""

    def freeing(self, buffer: DeviceBuffer) -> None:  # noqa: B027
        """A schedule is about to let go of it."""

    def gather(self) -> None:  # noqa: B027
        """Between schedules: put our values, and those taken over from the user, where they waste least."""

    def limited(self) -> contextlib.AbstractContextManager[None]:
        """Run a schedule in this, and it raises rather than pass the budget."""
        return contextlib.nullcontext()

    def unlimited(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def measuring(self, taken: list[int], exactly: bool) -> contextlib.AbstractContextManager[None]:
        """Add to `taken` the scratch of the kernels launched inside."""
        return contextlib.nullcontext()

    def shortfall(self, error: BaseException) -> int:
        """By how much an out-of-memory error says that the budget is too small. Zero if the device is full."""
        return 0

    @abc.abstractmethod
    def pin(self, address: int, nbytes: int) -> bool: ...

    @abc.abstractmethod
    def unpin(self, address: int) -> None: ...

    # Work

    @abc.abstractmethod
    def generator(self) -> torch.Generator: ...

    def access(self, queue: Queue, reads: Sequence[Memory], writes: Sequence[Memory]) -> None:  # noqa: B027
        """Declare work that is about to be queued, for a back end that checks ordering."""

    def merged_accesses(self, histories: Sequence[Any]) -> Any:
        """What such a back end remembers of memory that several buffers have used."""
        return None

    def leave_side_stream(self) -> None:  # noqa: B027
        """While a step is recorded: if its Python has switched to another stream, switch back."""

    def end_call(self) -> None:  # noqa: B027
        """All of a call's work has been issued."""

    @abc.abstractmethod
    def copy(self, queue: Queue, target: torch.Tensor, source: torch.Tensor) -> None: ...

    def copy_now(self, queue: Queue, target: torch.Tensor, source: torch.Tensor) -> None:
        """Copy on a disk queue's own thread, and wait."""
        target.copy_(source)

    def run(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: Sequence[Operand | None]) -> Any:
        """Launch a kernel. `out` says what it is expected to return."""
        return target(*args, **kwargs)

    def record(self, queue: Queue) -> Event:
        threads = self._threads.get(queue)
        return Event(queue, self._mark(queue), threads.last if threads else None)

    def set_clock(self) -> None:  # noqa: B027
        """Call before a run's first `stamp`."""

    def stamp(self, queue: Queue) -> Stamp:
        """The moment at which the work now on `queue` ends."""
        moments = [time.perf_counter()]
        if queue not in self._threads:
            return lambda: moments[0]
        future = self._threads[queue].submit(lambda: moments.append(time.perf_counter()))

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
        if queue in self._threads and event.queue not in self.disk.lanes:
            if event.future is not None or not self._query(event):
                self._threads[queue].submit(functools.partial(self.synchronize, event))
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
        concurrent.futures.wait([threads.last for threads in self._threads.values()])
        for queue in STREAMS:
            self._block(self.record(queue))

    def drain(self) -> BaseException | None:
        """End all work. Returns the error of a CPU job that failed."""
        self.catch_up()
        error, *_ = [threads.drain() for threads in self._threads.values()]
        for queue in Queue:
            for other in Queue:
                self._order(queue, self.record(other))
        return error

    @abc.abstractmethod
    def _mark(self, queue: Queue) -> Any: ...

    @abc.abstractmethod
    def _order(self, queue: Queue, event: Event) -> None: ...

    @abc.abstractmethod
    def _block(self, event: Event) -> None: ...

    @abc.abstractmethod
    def _query(self, event: Event) -> bool: ...

    # Host memory, from the calling thread

    def idle_host_buffer(self, nbytes: int) -> HostBuffer:
        """A host buffer that the calling thread may write."""
        buffer = self.pool.allocate(nbytes)
        for work in buffer.work(writing=True):
            if not self.is_done(work.event):
                self.synchronize(work.event)
        buffer.read, buffer.accesses = {}, None
        return buffer

    def settled(self, buffer: HostBuffer) -> HostBuffer:
        """The buffer, once the calling thread may read it."""
        if buffer.written is not None:
            self.synchronize(buffer.written.event)
        return buffer
