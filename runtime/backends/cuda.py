"""The CUDA back end: streams, events, pinned pages, and a budget for what the allocator reserves."""

from __future__ import annotations

import contextlib
import mmap
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from partitioner.runtime import private, system
from partitioner.runtime.backends import allocator
from partitioner.runtime.backends.compaction import PAGE, Compactor
from partitioner.runtime.backends.device import STREAMS, Device, Stamp
from partitioner.runtime.disk.lanes import MAX_BOUNCE_BYTES
from partitioner.runtime.errors import UnsupportedError
from partitioner.runtime.kernels.compilers import triton_compiles
from partitioner.runtime.memory.buffers import DeviceBuffer, HostBuffer, Slot
from partitioner.runtime.spec.queues import Event, Queue
from partitioner.runtime.spec.sizes import SMALL_BYTES

BETWEEN_BYTES = 4 << 20  # kept from schedules, for the scalars that the step's Python makes between them
SLACK_BYTES = BETWEEN_BYTES + allocator.SMALL_POOL_BYTES + PAGE  # what no plan may use
FRAGMENT_SHARE = 1 / 32  # of what a budget leaves for plans, left for the holes between tensors
MAX_MARGIN_BYTES = 128 << 20  # for the same in the smallest budget, whose few tensors each end inside a page
CREEP_BYTES = 1 << 20  # for results that the user keeps from one call to the next, such as the loss
# Left free by the default budget, for libraries and kernels that are loaded later.
DEFAULT_RESERVE_BYTES = 512 << 20
DEFAULT_RESERVE_SHARE = 0.05
CONTEXT_BYTES = 512 << 20  # assumed, for a card that is not here
_HOST_REGISTER_PORTABLE = 1


def default_budget(free: int, total: int) -> int:
    return max(1, free - max(DEFAULT_RESERVE_BYTES, int(total * DEFAULT_RESERVE_SHARE)))


class CudaDevice(Device):
    fragments = True

    def __init__(self, index: int) -> None:
        super().__init__()
        self.name = f"cuda:{index}"
        self.reported = self.native = torch.device("cuda", index)
        self.shares_host = bool(torch.cuda.get_device_properties(index).is_integrated)
        self.updates_in_one_pass = triton_compiles(self.native)
        copying = Queue.COPY_IN, Queue.COPY_OUT, Queue.DISK_IN, Queue.DISK_OUT
        self._streams: dict[Queue, Any] = {queue: torch.cuda.Stream(self.native) for queue in copying}
        self.side_streams: set[Any] = set()  # the user's, which this call has used
        self.users_events: dict[Any, None] = {}  # that it has recorded
        self._allocator, self._stranded = allocator.Allocator(self.native), allocator.Stranded()
        self._pinned: dict[int, int] = {}
        self._process = os.getpid()
        self._compactor = Compactor(self._allocator, self._moving)
        self._expandable, self._adopted = allocator.prefer_expandable_segments(), False
        self._use_current_stream()

    def total_bytes(self) -> int:
        return self._allocator.total_bytes

    def available_bytes(self) -> int:
        reserved = self.reserved_bytes()
        if self.shares_host:  # CUDA's own figure takes the page cache for used
            return min(system.share_bytes() + reserved, self._allocator.users_limit())
        free, total = torch.cuda.mem_get_info(self.native)
        return min(default_budget(free + reserved, total), self._allocator.users_limit())

    def outside_bytes(self) -> int:
        others = self._allocator.others_bytes(self.own.requested, self.own.count)
        return others + self._stranded.scattered + SLACK_BYTES + self._bounce_bytes()

    def _bounce_bytes(self) -> int:
        return 2 * MAX_BOUNCE_BYTES * self.shares_host

    def floor_bytes(self) -> int:
        return self.outside_bytes() + self._stranded.useful

    def margin_bytes(self, floor: int) -> int:
        return CREEP_BYTES + min(floor, MAX_MARGIN_BYTES)

    def survey(self) -> None:
        self._stranded = self._allocator.stranded({buffer.storage.data_ptr() for buffer in self._own_buffers()})

    def _own_buffers(self, slots: Iterable[Slot] = ()) -> list[DeviceBuffer]:
        buffers = (slot.device for slot in (*slots, *self.held))
        return [buffer for buffer in buffers if buffer is not None and buffer.tally is self.own and buffer.requested]

    def take(self, storage: torch.UntypedStorage, nbytes: int) -> DeviceBuffer:
        buffer = DeviceBuffer(storage, nbytes, self.own)
        self._compactor.taken(buffer)
        return buffer

    def adopt(self, storage: torch.UntypedStorage) -> DeviceBuffer:
        self._adopted |= storage.nbytes() > SMALL_BYTES
        return super().adopt(storage)

    def freeing(self, buffer: DeviceBuffer) -> None:
        self._compactor.freed(buffer)

    def make_way(self, sizes: Iterable[int], slots: Iterable[Slot]) -> None:
        self._compactor.prepare(sizes, lambda: self._own_buffers(slots))

    def gather(self) -> None:
        if self._expandable:
            self._compactor.gather(self._limit(), self._own_buffers, self._adopted)
        self._adopted = False

    @contextlib.contextmanager
    def _moving(self, buffers: Sequence[DeviceBuffer]) -> Iterator[None]:
        for event in filter(None, (buffer.copied for buffer in buffers)):
            self._order(Queue.COMPUTE, event)
        try:
            yield
        finally:  # the events that a schedule has recorded for these values are from before they moved
            moved = self._mark(Queue.COMPUTE)
            for stream in self._streams.values():
                stream.wait_event(moved)

    def peak_bytes(self) -> int:
        return self._allocator.peaks()[0]

    def reserved_peak_bytes(self) -> int:
        return self._allocator.peaks()[1]

    def reset_peak(self) -> None:
        self._allocator.reset_peaks()

    def reserved_bytes(self) -> int:
        return self._allocator.reserved_bytes()

    def release_cache(self) -> None:
        torch.cuda.empty_cache()

    def cache_releases(self) -> int:
        return int(self._allocator.stats()["num_alloc_retries"])

    def begin(self, budget: int) -> None:
        self._use_current_stream()

    def reserve_bytes(self, budget: int) -> int:
        return int(max(0, budget - self.outside_bytes()) * FRAGMENT_SHARE)

    def _limit(self) -> int:
        """The allocator checks a request against it, and then maps whole pages."""
        return self.limits.budget - BETWEEN_BYTES - self._bounce_bytes() - PAGE

    @contextlib.contextmanager
    def limited(self) -> Iterator[None]:
        compute = self._streams[Queue.COMPUTE]
        for stream in self.side_streams:
            compute.wait_stream(stream)
        self._compactor.begin(self._limit())
        try:
            with self._allocator.limited(self._limit()):
                yield
        finally:
            self._compactor.end()

    def unlimited(self) -> contextlib.AbstractContextManager[None]:
        return self._allocator.limited(None)

    def measuring(self, taken: list[int], exactly: bool) -> contextlib.AbstractContextManager[None]:
        return self._allocator.measuring(taken, exactly)

    def shortfall(self, error: BaseException) -> int:
        asked = allocator.refused_bytes(error)
        free = self._allocator.free_bytes()
        return asked + SLACK_BYTES if asked and free > self._limit() - self.reserved_bytes() else 0

    def pin(self, address: int, nbytes: int) -> bool:
        with torch.cuda.device(self.native):
            if int(torch.cuda.cudart().cudaHostRegister(address, nbytes, _HOST_REGISTER_PORTABLE)) == 0:
                self._pinned[address] = nbytes
                # Linux copies pinned pages at a fork, so each of a DataLoader's workers would get them all.
                system.advise(address, nbytes, getattr(mmap, "MADV_DONTFORK", 0))
                return True
            # CUDA keeps the failure as its last error, and the next kernel launch would report it.
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device=self.native)
        return False

    def unpin(self, address: int) -> None:
        torch.cuda.cudart().cudaHostUnregister(address)
        system.advise(address, self._pinned.pop(address), getattr(mmap, "MADV_DOFORK", 0))

    def settled(self, buffer: HostBuffer) -> HostBuffer:
        if os.getpid() != self._process:
            raise UnsupportedError(
                "a forked process reads a CUDA tensor, and has no access to its memory. Copy it with .cpu() before "
                "the fork."
            )
        return super().settled(buffer)

    def leave_side_stream(self) -> None:
        """One stream, in the order of the program, is a way that the user's streams could have run."""
        if private.current_raw_stream(self.native.index) != self._raw_compute:
            self.side_streams.add(torch.cuda.current_stream(self.native))
            with torch.cuda.device(self.native):
                torch.cuda.set_stream(self._streams[Queue.COMPUTE])

    def end_call(self) -> None:
        """What the user ordered after the step's ops, as they were recorded, must come after their kernels."""
        compute = self._streams[Queue.COMPUTE]
        for stream in self.side_streams:
            compute.wait_stream(stream)
        for event in self.users_events:
            event.record(compute)
        for stream in self.side_streams:
            stream.wait_stream(compute)
        self.side_streams, self.users_events = set(), {}

    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.native.index]

    def copy(self, queue: Queue, target: torch.Tensor, source: torch.Tensor) -> None:
        stream = self._streams[queue]
        if target.device == source.device:  # a kernel's CPU result: no stream will order this copy
            stream.synchronize()
        parts = self.pool.slabs.parts(target if queue is Queue.COPY_OUT else source)
        with torch.cuda.stream(stream):
            for to, origin in [(target, source)] if len(parts) == 1 else ((target[p], source[p]) for p in parts):
                to.copy_(origin, non_blocking=True)

    def copy_now(self, queue: Queue, target: torch.Tensor, source: torch.Tensor) -> None:
        with torch.cuda.stream(self._streams[queue]):
            target.copy_(source)

    def set_clock(self) -> None:
        event = self._timed_event(Queue.COMPUTE)
        event.synchronize()
        self._clock = event, time.perf_counter()

    def stamp(self, queue: Queue) -> Stamp:
        if queue not in STREAMS:
            return super().stamp(queue)
        event, (origin, start) = self._timed_event(queue), self._clock

        def moment() -> float:
            event.synchronize()
            return start + float(origin.elapsed_time(event)) / 1e3

        return moment

    def _timed_event(self, queue: Queue) -> Any:
        return self._streams[queue].record_event(torch.cuda.Event(enable_timing=True))

    def _use_current_stream(self) -> None:
        stream = torch.cuda.current_stream(self.native)
        if Queue.COMPUTE in self._streams and stream == self._streams[Queue.COMPUTE]:
            return
        torch.cuda.synchronize(self.native)
        self._streams[Queue.COMPUTE], self._raw_compute = stream, stream.cuda_stream
        # cuBLAS and cuBLASLt each take a workspace per stream. Make them do it before anything is planned.
        probe = torch.zeros(16, 16, device=self.native)
        torch.mm(probe, probe)
        torch.addmm(probe[0], probe, probe)

    def _mark(self, queue: Queue) -> Any:
        return self._streams[queue].record_event() if queue in STREAMS else None

    def _order(self, queue: Queue, event: Event) -> None:
        if queue in STREAMS and event.queue in STREAMS:
            self._streams[queue].wait_event(event.native)

    def _block(self, event: Event) -> None:
        event.native.synchronize()

    def _query(self, event: Event) -> bool:
        return bool(event.native.query())
