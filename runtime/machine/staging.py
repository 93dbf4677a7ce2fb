"""Put values in and take them out, from the calling thread and between schedules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from partitioner.runtime.backends.device import Device
from partitioner.runtime.constants import PART_BYTES
from partitioner.runtime.disk import mapped
from partitioner.runtime.memory.buffers import Buffer, Slot
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.spec.sizes import pooled_bytes
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.runtime.system import map_pages


def parts_of(data: torch.Tensor) -> Iterator[torch.Tensor]:
    return (data[start : start + PART_BYTES] for start in range(0, len(data), PART_BYTES))


def stage(device: Device, slot: Slot, source: torch.Tensor) -> None:
    """Give a slot a copy of a contiguous, one-dimensional tensor, wherever the budgets leave room."""
    data = source.detach().resolve_conj().resolve_neg()
    stage_parts(device, slot, mapped.passing(data.view(torch.uint8), PART_BYTES) if len(data) else [])


def stage_parts(device: Device, slot: Slot, parts: Iterable[torch.Tensor], to_disk: bool = False) -> None:
    """The same from rows of bytes, which need not all be in memory at once."""
    nbytes, start = slot.nbytes, 0
    target: Buffer
    if not (to_disk and nbytes) and device.takes_staged(nbytes):
        target = slot.device = device.allocate(nbytes)
    elif not (to_disk and nbytes) and device.pool.in_use() + pooled_bytes(nbytes) <= device.host_room:
        target = slot.host = device.idle_host_buffer(nbytes)
    else:
        extent = device.disk.file.allocate(nbytes)
        for part in parts:
            for data in [part] if part.is_cpu else (data.cpu() for data in parts_of(part)):
                device.disk.transfer(Queue.DISK_OUT, extent.window(start, len(data)), data)
                start += len(data)
        slot.disk = extent
        return
    for part in parts:
        place = target.raw()[start : start + len(part)]
        for piece in device.pool.slabs.parts(place) if target is slot.host else [slice(None)]:
            place[piece] = part[piece]
        start += len(part)
    device.note(slot)


def read_into(device: Device, slot: Slot, start: int, target: torch.Tensor) -> None:
    """Copy bytes of a value that is present into a row of bytes on the CPU."""
    window = TensorLayout(torch.uint8, (len(target),), (1,), start)
    if slot.host is not None:
        target.copy_(device.settled(slot.host).view(window))
    elif slot.device is not None:
        device.access(Queue.COMPUTE, (slot.device,), ())
        target.copy_(slot.device.view(window))
    else:
        assert slot.disk is not None
        device.disk.transfer(Queue.DISK_IN, slot.disk.window(start, len(target)), target)


def read_parts(device: Device, slot: Slot, start: int, nbytes: int) -> Iterator[torch.Tensor]:
    """Each part lasts until the next is asked for."""
    buffer = torch.frombuffer(map_pages(min(nbytes, PART_BYTES)), dtype=torch.uint8)  # it would fragment the heap
    for done in range(0, nbytes, PART_BYTES):
        part = buffer[: nbytes - done]
        read_into(device, slot, start + done, part)
        yield part


def download(device: Device, slot: Slot, layout: TensorLayout, may_map: bool = False) -> torch.Tensor:
    """A CPU tensor with memory of its own, holding a view of a value that is present.

    With `may_map`, that memory is a file's if RAM has no room in the budget. All of a model can then be held.
    """
    start, nbytes = layout.offset * layout.dtype.itemsize, layout.span * layout.dtype.itemsize
    data = in_a_file(device, read_parts(device, slot, start, nbytes), nbytes) if may_map else None
    if data is None:
        read_into(device, slot, start, data := in_ram(device, nbytes, counted=may_map))
    return Buffer(data.untyped_storage(), nbytes).view(layout._replace(offset=0))


def in_a_file(device: Device, parts: Iterable[torch.Tensor], nbytes: int) -> torch.Tensor | None:
    """A copy for the user, as a row of bytes. None if it is better off in RAM."""
    if not mapped.suits(nbytes) or device.has_ram_for(nbytes):
        return None
    return mapped.copy_of(parts, nbytes, device.disk.file.directory)


def in_ram(device: Device, nbytes: int, counted: bool) -> torch.Tensor:
    data = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    if counted and mapped.suits(nbytes):
        device.copies.add(data.untyped_storage())
    return data
