"""The queues of a GPU, as CUDA streams and events."""

from __future__ import annotations

import contextlib
import mmap
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from partitioner.runtime import private, system
from partitioner.runtime.backends.streams import DISK_QUEUES, STREAMS, Stamp, Streams
from partitioner.runtime.constants import PART_BYTES
from partitioner.runtime.memory.buffers import Buffer, DeviceBuffer
from partitioner.runtime.spec.boxes import is_gathered, with_parts
from partitioner.runtime.spec.queues import Event, Queue
from partitioner.runtime.spec.tensor_layout import TensorLayout

_HOST_REGISTER_PORTABLE = 1


class CudaStreams(Streams):
    """Kernels run on the user's current stream, and each way of copying has a stream of its own."""

    pinned_parts: Callable[[torch.Tensor], Sequence[slice]]  # of a host buffer, each pinned in one piece

    def __init__(self, device: torch.device) -> None:
        super().__init__(device.index)
        self._device = device
        copying = Queue.COPY_IN, Queue.COPY_OUT, *DISK_QUEUES
        self._of: dict[Queue, Any] = {queue: torch.cuda.Stream(device) for queue in copying}
        self._side_streams: set[Any] = set()  # the user's, which this call has used
        self._users_events: dict[Any, None] = {}  # that it has recorded
        self._pinned: dict[int, int] = {}

    def pin(self, address: int, nbytes: int) -> bool:
        with torch.cuda.device(self._device):
            if int(torch.cuda.cudart().cudaHostRegister(address, nbytes, _HOST_REGISTER_PORTABLE)) == 0:
                self._pinned[address] = nbytes
                # Linux copies pinned pages at a fork, so each of a DataLoader's workers would get them all.
                system.advise(address, nbytes, getattr(mmap, "MADV_DONTFORK", 0))
                return True
            # CUDA keeps the failure as its last error, and the next kernel launch would report it.
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device=self._device)
        return False

    def unpin(self, address: int) -> None:
        torch.cuda.cudart().cudaHostUnregister(address)
        system.advise(address, self._pinned.pop(address), getattr(mmap, "MADV_DOFORK", 0))

    def note_users_event(self, event: Any, stream: Any, recorded: bool) -> None:
        """The step's Python has recorded an event on a stream, or made the stream wait for it."""
        if recorded:
            self._users_events[event] = None
        self._side_streams.add(stream)

    def wait_for_side_streams(self) -> None:
        for stream in self._side_streams:
            self._of[Queue.COMPUTE].wait_stream(stream)

    @contextlib.contextmanager
    def moving(self, buffers: Sequence[DeviceBuffer]) -> Iterator[None]:
        """Order copies within the device after these buffers' transfers, and before any later one."""
        for event in filter(None, (buffer.copied for buffer in buffers)):
            self._order(Queue.COMPUTE, event)
        try:
            yield
        finally:  # the events that a schedule has recorded for these values are from before they moved
            moved = self._mark(Queue.COMPUTE)
            for stream in self._of.values():
                stream.wait_event(moved)

    def leave_side_stream(self) -> None:
        """One stream, in the order of the program, is a way that the user's streams could have run."""
        if private.current_raw_stream(self._device.index) != self._raw_compute:
            self._side_streams.add(torch.cuda.current_stream(self._device))
            with torch.cuda.device(self._device):
                torch.cuda.set_stream(self._of[Queue.COMPUTE])

    def end_call(self) -> None:
        """What the user ordered after the step's ops, as they were recorded, must come after their kernels."""
        compute = self._of[Queue.COMPUTE]
        self.wait_for_side_streams()
        for event in self._users_events:
            event.record(compute)
        for stream in self._side_streams:
            stream.wait_stream(compute)
        self._side_streams, self._users_events = set(), {}

    def copy(self, queue: Queue, target: torch.Tensor, source: torch.Tensor) -> None:
        stream = self._of[queue]
        if target.device == source.device:  # a kernel's CPU result: no stream will order this copy
            stream.synchronize()
        parts = self.pinned_parts(target if queue is Queue.COPY_OUT else source)
        with torch.cuda.stream(stream):
            for to, origin in [(target, source)] if len(parts) == 1 else ((target[p], source[p]) for p in parts):
                to.copy_(origin, non_blocking=True)

    def copy_box(self, queue: Queue, box: TensorLayout, whole: Buffer, data: torch.Tensor) -> None:
        """PyTorch copies runs with gaps through a buffer of its own, which it fills at once, whatever is queued."""
        if is_gathered(box):
            self._of[queue].synchronize()
        for part, share in with_parts(box, PART_BYTES, data):
            pair = (share, whole.view(part)) if queue is Queue.COPY_IN else (whole.view(part), share)
            (self.copy if share.dim() == 1 else self.copy_now)(queue, *pair)

    def copy_now(self, queue: Queue, target: torch.Tensor, source: torch.Tensor) -> None:
        with torch.cuda.stream(self._of[queue]):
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
        return self._of[queue].record_event(torch.cuda.Event(enable_timing=True))

    def use_current(self) -> None:
        """Make the user's current stream the compute queue."""
        stream = torch.cuda.current_stream(self._device)
        if Queue.COMPUTE in self._of and stream == self._of[Queue.COMPUTE]:
            return
        torch.cuda.synchronize(self._device)
        self._of[Queue.COMPUTE], self._raw_compute = stream, stream.cuda_stream
        # cuBLAS and cuBLASLt each take a workspace per stream. Make them do it before anything is planned, and
        # not in a cached segment, which could then never be given back.
        torch.cuda.empty_cache()
        probe = torch.zeros(16, 16, device=self._device)
        torch.mm(probe, probe)
        torch.addmm(probe[0], probe, probe)

    def _mark(self, queue: Queue) -> Any:
        return self._of[queue].record_event() if queue in STREAMS else None

    def _order(self, queue: Queue, event: Event) -> None:
        if queue in STREAMS and event.queue in STREAMS:
            self._of[queue].wait_event(event.native)

    def _block(self, event: Event) -> None:
        event.native.synchronize()

    def _query(self, event: Event) -> bool:
        return bool(event.native.query())
