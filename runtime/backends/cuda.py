"""The CUDA back end. Its budget covers all that PyTorch's allocator reserves on the card."""

from __future__ import annotations

import os

import torch

from partitioner.runtime import system
from partitioner.runtime.backends.cuda_allocator import CudaAllocator
from partitioner.runtime.backends.cuda_streams import CudaStreams
from partitioner.runtime.backends.device import Device
from partitioner.runtime.constants import DEFAULT_RESERVE_BYTES, DEFAULT_RESERVE_SHARE, FRAGMENT_SHARE
from partitioner.runtime.kernels.compilers import triton_compiles
from partitioner.runtime.memory.buffers import DeviceBuffer, HostBuffer
from partitioner.runtime.spec.errors import UnsupportedError


def default_budget(free: int, total: int) -> int:
    return max(1, free - max(DEFAULT_RESERVE_BYTES, int(total * DEFAULT_RESERVE_SHARE)))


class CudaDevice(Device):
    """One NVIDIA card."""

    streams: CudaStreams
    allocator: CudaAllocator

    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}"
        self.reported = self.native = torch.device("cuda", index)
        self.shares_host = bool(torch.cuda.get_device_properties(index).is_integrated)
        self.updates_in_one_pass = triton_compiles(self.native)
        super().__init__(CudaStreams(self.native))
        self.streams.pinned_parts = self.pool.slabs.parts
        self.allocator = CudaAllocator(self, self.streams)
        self._process = os.getpid()
        self.streams.use_current()

    def total_bytes(self) -> int:
        return self.allocator.torch.total_bytes

    def available_bytes(self) -> int:
        reserved, users_limit = self.allocator.reserved_bytes(), self.allocator.torch.users_limit()
        if self.shares_host:  # CUDA's own figure takes the page cache for used
            return min(system.share_bytes() + reserved, users_limit)
        free, total = torch.cuda.mem_get_info(self.native)
        return min(default_budget(free + reserved, total), users_limit)

    def outside_bytes(self) -> int:
        return self.allocator.outside_bytes()

    def take(self, storage: torch.UntypedStorage, nbytes: int) -> DeviceBuffer:
        buffer = DeviceBuffer(storage, nbytes, self.own)
        self.allocator.taken(buffer)
        return buffer

    def adopt(self, storage: torch.UntypedStorage, nbytes: int) -> DeviceBuffer:
        self.allocator.adopted(storage)
        return super().adopt(storage, nbytes)

    def peak_bytes(self) -> int:
        return self.allocator.torch.peaks()[0]

    def reserved_peak_bytes(self) -> int:
        return self.allocator.torch.peaks()[1]

    def reset_peak(self) -> None:
        self.allocator.torch.reset_peaks()

    def begin(self, budget: int) -> None:
        self.streams.use_current()

    def reserve_bytes(self, budget: int) -> int:
        return int(max(0, budget - self.outside_bytes()) * FRAGMENT_SHARE)

    def settled(self, buffer: HostBuffer) -> HostBuffer:
        if os.getpid() != self._process:
            raise UnsupportedError(
                "a forked process reads a CUDA tensor, and has no access to its memory. Copy it with .cpu() before "
                "the fork."
            )
        return super().settled(buffer)

    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.native.index]
