"""A stand-in GPU: real CPU arithmetic, with a GPU's capacity and ordering rules enforced.

Device work runs at once, in the order it is issued, so a missing wait would do no harm here. A vector
clock per queue finds it anyway. The CPU queue runs on real threads.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from partitioner.runtime.buffers import Buffer, DeviceBuffer, HostBuffer
from partitioner.runtime.device import Device
from partitioner.runtime.errors import DeviceFault, format_bytes
from partitioner.runtime.events import Event, Queue
from partitioner.runtime.layout import rounded

TOTAL_BYTES = 80 << 30  # an A100-80, like the default hardware profile

# The side that each queue reads from, and the side it writes to.
_SIDES = {
    Queue.COMPUTE: (DeviceBuffer, DeviceBuffer),
    Queue.COPY_IN: (HostBuffer, DeviceBuffer),
    Queue.COPY_OUT: (DeviceBuffer, HostBuffer),
    Queue.CPU: (HostBuffer, HostBuffer),
}


@dataclass(slots=True)
class _Accesses:
    write: tuple[Queue, int] | None = None
    reads: dict[Queue, int] = field(default_factory=dict)


class Ledger:
    """The bytes of live storages. A storage leaves when it dies, not when a schedule says so."""

    def __init__(self) -> None:
        self._live: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}
        self.nbytes = 0

    def add(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._live:
            size = rounded(storage.nbytes())
            self._live[key] = weakref.ref(storage, lambda _: self._forget(key)), size
            self.nbytes += size

    def remove(self, storage: torch.UntypedStorage) -> None:
        self._forget(id(storage))

    def _forget(self, key: int) -> None:
        entry = self._live.pop(key, None)
        if entry is not None:
            self.nbytes -= entry[1]


class VirtualDevice(Device):
    name = "virtual"
    reported = native = torch.device("cpu")

    def __init__(self, workspace_bytes: int = 0, pinnable_bytes: int | None = None) -> None:
        """`workspace_bytes` stands for library workspaces, and `pinnable_bytes` for a limit on pinning."""
        super().__init__()
        self.capacity = TOTAL_BYTES
        self.ledger = Ledger()
        self._workspace_bytes = workspace_bytes
        self._pinnable_bytes = pinnable_bytes
        self._pinned: dict[int, int] = {}
        self._peak = 0
        self._clocks = [[0] * len(Queue) for _ in Queue]

    def take(self, storage: torch.UntypedStorage, nbytes: int) -> DeviceBuffer:
        buffer = super().take(storage, nbytes)
        self.ledger.add(storage)
        if self.ledger.nbytes + self.outside_bytes() > self.capacity:
            gc.collect()  # Triton's interpreter, unlike a GPU, leaves its arguments in reference cycles
        used = self._measure()
        if used > self.capacity:
            raise DeviceFault(
                f"the virtual device is out of memory: allocating {format_bytes(storage.nbytes())} "
                f"took it to {used:,} of {self.capacity:,} bytes"
            )
        self.access(Queue.COMPUTE, (), (buffer,))
        return buffer

    def adopt(self, storage: torch.UntypedStorage) -> DeviceBuffer:
        self.ledger.add(storage)
        return super().adopt(storage)

    def borrow(self, storage: torch.UntypedStorage, base: int) -> DeviceBuffer:
        self.ledger.remove(storage)  # if it was ours, it now counts as the user's
        return super().borrow(storage, base)

    def total_bytes(self) -> int:
        return TOTAL_BYTES

    def available_bytes(self) -> int:
        return TOTAL_BYTES

    def outside_bytes(self) -> int:
        return self.lent.nbytes + self._workspace_bytes

    def peak_bytes(self) -> int:
        return self._peak

    def reset_peak(self) -> None:
        self._peak = 0

    def begin(self, budget: int) -> None:
        self.capacity = budget

    def pin(self, address: int, nbytes: int) -> bool:
        if self._pinnable_bytes is not None and sum(self._pinned.values()) + nbytes > self._pinnable_bytes:
            return False
        self._pinned[address] = nbytes
        return True

    def unpin(self, address: int) -> None:
        del self._pinned[address]

    def generator(self) -> torch.Generator:
        return torch.default_generator

    def access(self, queue: Queue, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
        self._measure()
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

    def copy(self, queue: Queue, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source)

    def _measure(self) -> int:
        used = self.ledger.nbytes + self.outside_bytes()
        self._peak = max(self._peak, used)
        return used

    def _mark(self, queue: Queue) -> tuple[int, ...]:
        return tuple(self._clocks[queue])

    def _order(self, queue: Queue, event: Event) -> None:
        self._clocks[queue] = list(map(max, self._clocks[queue], event.native))

    def _block(self, event: Event) -> None:
        pass

    def _query(self, event: Event) -> bool:
        return True
