"""The instructions that straight code calls around its kernels. `passes/schedule/straight.py` writes that code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from partitioner.runtime.backends.device import Device
from partitioner.runtime.machine.machine import Machine, bind_one
from partitioner.runtime.machine.transfers import on_device
from partitioner.runtime.memory.buffers import DeviceBuffer, Slot
from partitioner.runtime.spec.draws import Draw
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.spec.tensor_layout import BLOCK_BYTES, TensorLayout

_COMPUTE = Queue.COMPUTE


class StraightMachine(Machine):
    """A `Machine` whose code calls most kernels itself, and keeps `finished` and `current` up to date."""

    def __init__(self, device: Device, origin: Callable[[int], str] = str) -> None:
        super().__init__(device, origin)
        self._access, self._count = device.access, device.count

    @property
    def insists(self) -> bool:
        """Whether a kernel that runs out of memory must be tried again outside the limit, as only `launch` does."""
        return not self.may_retry and self.device.allocator.fragments

    def view(self, slot: Slot, layout: TensorLayout) -> torch.Tensor:
        buffer = slot.device
        if buffer is None or slot in self.unfilled:
            buffer = self._filled(slot)
        self._access(_COMPUTE, (buffer,), ())
        if buffer.layout == layout:
            return buffer.result
        tensor = buffer.view(layout)
        if buffer.layout is None and buffer.tally is self.device.own and not (layout.conj or layout.neg):
            buffer.keep(tensor, layout)
        return tensor

    def wrote(self, old: Slot, new: Slot) -> None:
        new.device, old.device = on_device(old), None
        self._access(_COMPUTE, (), (new.device,))

    def own(self, tensor: torch.Tensor, layout: TensorLayout, index: int | None) -> torch.Tensor:
        """A result that stays in a variable. On sizes that its kernel has not run with, it may need laying out anew."""
        if tensor.stride() != layout.stride or tensor.shape != layout.shape or tensor.storage_offset():
            return self._mended(tensor, Slot(layout.end_bytes), layout, index).view(layout)
        self._count(tensor)
        return tensor

    def put(self, slot: Slot, tensor: torch.Tensor, layout: TensorLayout, index: int | None) -> None:
        """The same for one that has a slot."""
        storage = tensor.untyped_storage()
        odd = tensor.stride() != layout.stride or tensor.shape != layout.shape or tensor.storage_offset()
        if odd or not 0 <= storage.nbytes() - slot.nbytes <= -slot.nbytes % BLOCK_BYTES:
            slot.device = self._mended(tensor, slot, layout, index)
        else:
            buffer = slot.device = self.device.take(storage, slot.nbytes)
            buffer.keep(tensor, layout)

    def _mended(self, tensor: torch.Tensor, slot: Slot, layout: TensorLayout, index: int | None) -> DeviceBuffer:
        """A joined launch's results have no `index` among those of one step."""
        known = len(self.strides)
        buffer = self._own(tensor, slot, layout, [], "an op", index or 0)
        if index is None:
            del self.strides[known:]
        return buffer

    def make_way(self, scratch: int, *results: Slot) -> None:
        self.device.allocator.make_way([scratch, *[slot.nbytes for slot in results]], self.slots)

    def drawing(self, draw: Draw, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with draw.active():
            return kernel(*args, **kwargs)

    def bound(self, arg: Any) -> Any:
        return bind_one(arg, on_device, self.device.native, [])

    def rescue(self, slot: Slot, tensor: torch.Tensor) -> None:
        """After an error: give a variable its slot, where the next schedule will look for it."""
        slot.device = self.device.adopt(tensor.untyped_storage(), slot.nbytes)
