"""A stand-in GPU: real CPU arithmetic, with a GPU's capacity and ordering rules enforced.

Device work runs at once, in the order it is issued, so a missing wait would do no harm here. A vector
clock per queue finds it anyway. The CPU's and the disk's queues run on real threads.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from partitioner.runtime.backends.ledger import LedgerDevice
from partitioner.runtime.backends.streams import Streams
from partitioner.runtime.disk.spill import Extent
from partitioner.runtime.kernels.updates import together
from partitioner.runtime.memory.buffers import Buffer, DeviceBuffer, HostBuffer, Memory
from partitioner.runtime.spec.errors import DeviceFault, format_bytes
from partitioner.runtime.spec.ops import adam, sgd
from partitioner.runtime.spec.queues import Event, Queue
from partitioner.runtime.spec.tensor_layout import TensorLayout

TOTAL_BYTES = 80 << 30  # an A100-80, like the default hardware profile

# The side that each queue reads from, and the side it writes to.
_SIDES: dict[Queue, tuple[type, type]] = {
    Queue.COMPUTE: (DeviceBuffer, DeviceBuffer),
    Queue.COPY_IN: (HostBuffer, DeviceBuffer),
    Queue.COPY_OUT: (DeviceBuffer, HostBuffer),
    Queue.CPU: (HostBuffer, HostBuffer),
    Queue.DISK_IN: (Extent, Buffer),
    Queue.DISK_OUT: (Buffer, Extent),
}


@dataclass(slots=True)
class _Accesses:
    """A buffer's latest write and the reads since, each with its queue's time."""

    write: tuple[Queue, int] | None = None
    reads: dict[Queue, int] = field(default_factory=dict)


def _registers(like: torch.Tensor) -> torch.Tensor:
    """A GPU's update takes one pass and no memory. Its twin here has eager's exact numbers, and needs a temporary."""
    layout = TensorLayout.of(torch.empty_like(like, device="meta"))
    data = torch.from_numpy(np.empty(layout.end_bytes, np.uint8))
    return Buffer(data.untyped_storage(), layout.end_bytes).view(layout)


class VirtualStreams(Streams):
    """Keeps a vector clock for each queue, to find accesses that no event orders."""

    def __init__(self, pinnable_bytes: int | None = None) -> None:
        """`pinnable_bytes` stands for a system's limit on pinning."""
        super().__init__()
        self._pinnable_bytes = pinnable_bytes
        self.pinned: dict[int, int] = {}  # sizes, by address
        self._clocks = [[0] * len(Queue) for _ in Queue]

    def pin(self, address: int, nbytes: int) -> bool:
        if self._pinnable_bytes is not None and sum(self.pinned.values()) + nbytes > self._pinnable_bytes:
            return False
        self.pinned[address] = nbytes
        return True

    def unpin(self, address: int) -> None:
        del self.pinned[address]

    def check(self, queue: Queue, reads: Sequence[Memory], writes: Sequence[Memory]) -> None:
        """Raise if work that is about to be queued would be a race on a GPU."""
        clock = self._clocks[queue]
        clock[queue] += 1
        for buffers, side, writing in zip((reads, writes), _SIDES[queue], (False, True), strict=True):
            for buffer in buffers:
                if not isinstance(buffer, side):
                    raise DeviceFault(f"work on the {queue.name} queue has an operand on the wrong side")
                history = buffer.accesses = buffer.accesses or _Accesses()
                earlier = [history.write] if history.write else []
                if writing:
                    earlier += history.reads.items()
                for other, time in earlier:
                    if clock[other] < time:
                        raise DeviceFault(
                            f"the {queue.name} queue {'writes or frees' if writing else 'reads'} a buffer "
                            f"that the {other.name} queue may still be using: no event orders them"
                        )
                if writing:
                    history.write, history.reads = (queue, clock[queue]), {}
                else:
                    history.reads[queue] = clock[queue]

    def merged_accesses(self, histories: Sequence[Any]) -> _Accesses:
        """The next owner writes first, so every earlier access may as well count as a read."""
        merged = _Accesses()
        for history in filter(None, histories):
            for queue, time in [*history.reads.items(), *filter(None, [history.write])]:
                merged.reads[queue] = max(time, merged.reads.get(queue, 0))
        return merged

    def _mark(self, queue: Queue) -> tuple[int, ...]:
        return tuple(self._clocks[queue])

    def _order(self, queue: Queue, event: Event) -> None:
        self._clocks[queue] = list(map(max, self._clocks[queue], event.native))


class VirtualDevice(LedgerDevice):
    """The back end for tests and dry runs. It raises when its budget is passed, as a full GPU would."""

    name = "virtual"
    streams: VirtualStreams

    def __init__(self, workspace_bytes: int = 0, streams: VirtualStreams | None = None) -> None:
        """`workspace_bytes` stands for libraries' workspaces."""
        super().__init__(streams or VirtualStreams())
        self._workspace_bytes = workspace_bytes

    def _check_capacity(self, storage: torch.UntypedStorage) -> None:
        if self.ledger.nbytes + self.outside_bytes() > self.capacity:
            gc.collect()  # Triton's interpreter, unlike a GPU, leaves its arguments in reference cycles
        used = self._measure()
        if used > self.capacity:
            raise DeviceFault(
                f"the virtual device is out of memory: allocating {format_bytes(storage.nbytes())} "
                f"took it to {used:,} of {self.capacity:,} bytes"
            )

    def total_bytes(self) -> int:
        return TOTAL_BYTES

    def available_bytes(self) -> int:
        return TOTAL_BYTES

    def outside_bytes(self) -> int:
        return super().outside_bytes() + self._workspace_bytes

    def access(self, queue: Queue, reads: Sequence[Memory], writes: Sequence[Memory]) -> None:
        super().access(queue, reads, writes)
        self.streams.check(queue, reads, writes)

    def kernel(self, target: Any, results: Sequence[TensorLayout | None], nbytes: int) -> Callable[..., Any]:
        if target is adam or target is sgd:
            return lambda *row, **kwargs: _one_by_one([row], **kwargs)
        return _one_by_one if target is together else super().kernel(target, results, nbytes)


def _one_by_one(rows: Sequence[Sequence[Any]], **kwargs: Any) -> None:
    for row in rows:
        together([row], **kwargs, empty=_registers)
