"""Hold PyTorch's caching allocator to a budget, and keep its free memory in pieces that can be used."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch

from partitioner.runtime.backends import torch_allocator
from partitioner.runtime.backends.allocator import Allocator
from partitioner.runtime.backends.compaction import PAGE, Compactor
from partitioner.runtime.backends.cuda_streams import CudaStreams
from partitioner.runtime.backends.device import Device
from partitioner.runtime.constants import (
    BETWEEN_BYTES,
    CREEP_BYTES,
    LARGE_WORKSPACE_BYTES,
    MAX_BOUNCE_BYTES,
    MAX_MARGIN_BYTES,
    ROOMY_SHARE,
    SMALL_POOL_BYTES,
    WORKSPACE_BYTES,
)
from partitioner.runtime.memory.buffers import DeviceBuffer, Slot
from partitioner.runtime.spec.sizes import SMALL_BYTES

SLACK_BYTES = BETWEEN_BYTES + SMALL_POOL_BYTES + PAGE  # what no plan may use


def workspace_bytes(capability: float) -> int:
    """What PyTorch allocates for cuBLAS on such a card."""
    return LARGE_WORKSPACE_BYTES if capability >= 9 else WORKSPACE_BYTES


class CudaAllocator(Allocator):
    """Sets the limit of PyTorch's allocator while a schedule runs, and has the compactor make holes for its tensors."""

    fragments = True

    def __init__(self, device: Device, streams: CudaStreams) -> None:
        self._device, self._streams = device, streams
        self.torch, self._stranded = torch_allocator.TorchAllocator(device.native), torch_allocator.Stranded()
        self._compactor = Compactor(self.torch, streams.moving)
        self._expandable, self._adopted = torch_allocator.prefer_expandable_segments(), False
        self._bounce_bytes = 2 * MAX_BOUNCE_BYTES * device.shares_host

    def reserved_bytes(self) -> int:
        return self.torch.reserved_bytes()

    def release_cache(self) -> None:
        torch.cuda.empty_cache()

    def cache_releases(self) -> int:
        return int(self.torch.stats()["num_alloc_retries"])

    def outside_bytes(self) -> int:
        """What others' tensors take or hold in place, and what no plan may use."""
        others = self.torch.others_bytes(self._device.own.requested, self._device.own.count)
        return others + self.holes_bytes() + self._bounce_bytes

    def holes_bytes(self) -> int:
        return self._stranded.scattered + SLACK_BYTES

    def survey(self) -> None:
        self._stranded = self.torch.stranded({buffer.storage.data_ptr() for buffer in self._own_buffers()})

    def stranded_bytes(self) -> int:
        return self._stranded.useful

    @staticmethod
    def margin_bytes(floor: int) -> int:
        return CREEP_BYTES + min(floor, MAX_MARGIN_BYTES)

    def _own_buffers(self, slots: Iterable[Slot] = ()) -> list[DeviceBuffer]:
        device, own = self._device, self._device.own
        buffers = (slot.device for slot in (*slots, *device.held, *device.experts.slots()))
        return [buffer for buffer in buffers if buffer is not None and buffer.tally is own and buffer.requested]

    def taken(self, buffer: DeviceBuffer) -> None:
        self._compactor.taken(buffer)

    def adopted(self, storage: torch.UntypedStorage) -> None:
        self._adopted |= storage.nbytes() > SMALL_BYTES

    def freeing(self, buffer: DeviceBuffer) -> None:
        self._compactor.freed(buffer)

    def compacts(self, peak_bytes: int) -> bool:
        return peak_bytes > self._limit() * ROOMY_SHARE

    def make_way(self, sizes: Iterable[int], slots: Iterable[Slot]) -> None:
        self._compactor.prepare(sizes, lambda: self._own_buffers(slots))

    def gather(self) -> None:
        if self._expandable:
            self._compactor.gather(self._limit(), self._own_buffers, self._adopted)
        self._adopted = False

    def _limit(self) -> int:
        """The allocator checks a request against it, and then maps whole pages."""
        return self._device.limits.budget - BETWEEN_BYTES - self._bounce_bytes - PAGE

    @contextlib.contextmanager
    def limited(self) -> Iterator[None]:
        self._streams.wait_for_side_streams()
        self._compactor.begin(self._limit())
        try:
            with self.torch.limited(self._limit()):
                yield
        finally:
            self._compactor.end()

    def unlimited(self) -> contextlib.AbstractContextManager[None]:
        return self.torch.limited(None)

    def measuring(self, taken: list[int], exactly: bool) -> contextlib.AbstractContextManager[None]:
        return self.torch.measuring(taken, exactly)

    def shortfall(self, error: BaseException) -> int:
        asked = torch_allocator.refused_bytes(error)
        free = self.torch.free_bytes()
        return asked + SLACK_BYTES if asked and free > self._limit() - self.reserved_bytes() else 0
