"""The instructions that move values between the device, the host and the disk.

A schedule orders its own work with explicit events. Work on host memory that an earlier run left in
flight, such as a CPU update, is waited for here, by whoever touches that memory first. Disk work never
outlasts its run.
"""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from partitioner.runtime.backends.device import Device
from partitioner.runtime.disk.borrowed import Borrowed
from partitioner.runtime.disk.spill import Extent
from partitioner.runtime.distributed.network import Wait, abandon
from partitioner.runtime.memory.buffers import Buffer, DeviceBuffer, HostBuffer, QueuedWork, Slot
from partitioner.runtime.spec.errors import DeviceFault
from partitioner.runtime.spec.queues import Event, Queue

Writes = Sequence[tuple[Slot, Slot]]  # (version before, version after)
CPU = torch.device("cpu")


class Transfers:
    """The part of a `Machine` that moves values between the tiers, and orders the queues."""

    def __init__(self, device: Device) -> None:
        self.device = device
        device.runs += 1
        self._run = device.runs
        self.finished = 0  # steps that have been issued
        self.slots: Sequence[Slot] = ()  # all of the schedule's
        self.may_retry = True  # after an out-of-memory error, the rest can be planned again
        self._tearing = False  # a write in tiles is under way, which an error would leave half done
        self._windows: list[Slot] = []  # of the latest frame
        self.unfilled: set[Slot] = set()  # allocated on the device, and not fetched yet
        # Collectives, by each buffer of theirs. With each come all of its buffers, and those that it writes.
        self._in_flight: dict[Buffer, tuple[Wait, Sequence[Buffer], Sequence[Buffer]]] = {}
        self._disk_work: list[tuple[Future[None], Slot, str]] = []  # with the copy that each one fills

    # Ordering

    def record(self, queue: Queue) -> Event:
        return self.device.streams.record(queue)

    def wait(self, queue: Queue, event: Event) -> None:
        self.device.streams.wait(queue, event)

    def finish(self, *kept: Slot) -> None:
        """Hand the buffers that stay on the device back to the compute queue."""
        if self._disk_work:
            for disk_queue in self.device.disk.lanes:
                event = self.record(disk_queue)
                for queue in Queue:
                    self.wait(queue, event)
        self.device.access(Queue.COMPUTE, (), [self._filled(slot) for slot in kept])
        self.device.settle()

    def abandon(self, cause: BaseException) -> BaseException | None:
        """After an error: end all work, and forget the copies that were never filled. Returns a CPU job's error."""
        error = self.device.streams.drain()
        traceback.clear_frames(cause.__traceback__)  # they hold buffers that a later plan will count on freeing
        abandon(self._in_flight)
        self._in_flight, self._windows = {}, []
        for slot in self.unfilled:
            slot.device = None
        for future, slot, tier in self._disk_work:
            if future.exception() is not None:
                setattr(slot, tier, None)
        self._disk_work.clear()
        self.unfilled.clear()
        return error

    def _insisting(self, action: Callable[..., Any], *args: Any) -> Any:
        """Where there is no way back, passing the budget for a moment is better than stopping."""
        try:
            return action(*args)
        except torch.OutOfMemoryError:
            if self.may_retry and not self._tearing:
                raise
        with self.device.allocator.unlimited():
            return action(*args)

    def _land(self, slot: Slot, early: bool = True) -> DeviceBuffer:
        """A value's device memory, once no collective works on it.

        On a GPU the wait holds only the compute queue. If it is `early`, none of the schedule's events comes after it.
        """
        buffer = on_device(slot)
        if buffer in self._in_flight:
            wait, buffers, written = self._in_flight[buffer]
            for other in buffers:
                self._in_flight.pop(other, None)
            wait()
            self.device.access(Queue.COMPUTE, (), written if early else ())
            for queue in (Queue.COPY_OUT, Queue.DISK_OUT) if early else ():
                self.wait(queue, self.record(Queue.COMPUTE))
        return buffer

    # The device and the host

    def allocate(self, slot: Slot) -> None:
        self.device.allocator.make_way((slot.nbytes,), self.slots)
        slot.device = self._insisting(self.device.allocate, slot.nbytes, CPU if slot.on_cpu else None)
        self.unfilled.add(slot)

    def free(self, slot: Slot) -> None:
        self.device.access(Queue.COMPUTE, (), (buffer := self._land(slot),))
        self.device.allocator.freeing(buffer)
        slot.device = None

    def reserve_host(self, slot: Slot) -> None:
        slot.host = self.device.pool.allocate(slot.nbytes)

    def free_host(self, slot: Slot) -> None:
        slot.host = None

    evict = free_host  # the schedule has waited for the copy on disk

    def drop_copy(self, slot: Slot) -> None:
        on_host(slot).copy = None

    def fetch(self, slot: Slot) -> None:
        """Copy to the device. If a CPU update is writing the value, each tile goes as soon as it is done."""
        source, target = on_host(slot), on_device(slot)
        written = source.written
        running = (
            written
            and written.run != self._run
            and written.event.tiles
            and not self.device.streams.is_done(written.event)
        )
        tiles = written.event.tiles if written and running and source.parent is None else ()
        if written and tiles:
            self.device.streams.wait_tiles(Queue.COPY_IN, written.event)
        else:
            self._inherit(Queue.COPY_IN, (source,), ())
        self.device.access(Queue.COPY_IN, (source,), (target,))
        source_bytes, target_bytes = source.raw(), target.raw()
        start = 0
        for index, (share, future) in enumerate(tiles[:-1]):
            future.result()
            if not tiles[index + 1][1].done():
                end = math.floor(share * slot.nbytes) & -8  # never past the tile's true end
                self.device.streams.copy(Queue.COPY_IN, target_bytes[start:end], source_bytes[start:end])
                start = end
        if tiles:
            tiles[-1][1].result()
        if start:
            target_bytes, source_bytes = target_bytes[start:], source_bytes[start:]
        if source.box is None:
            self.device.streams.copy(Queue.COPY_IN, target_bytes, source_bytes)
        else:
            self.device.streams.copy_box(Queue.COPY_IN, source.box, source, target_bytes)
        self.device.bytes_to_device += slot.nbytes
        self.unfilled.discard(slot)
        target.copied = self.record(Queue.COPY_IN)
        self._note(target.copied, (source,), ())

    def offload(self, slot: Slot) -> None:
        source, target = self._land(slot), slot.host or self.device.pool.allocate(slot.nbytes)
        self._inherit(Queue.COPY_OUT, (), (target,))
        self.device.access(Queue.COPY_OUT, (source,), (target,))
        if target.box is None:
            self.device.streams.copy(Queue.COPY_OUT, target.raw(), source.raw())
        else:
            self.device.streams.copy_box(Queue.COPY_OUT, target.box, target, source.raw())
        self.device.bytes_to_host += slot.nbytes
        source.copied = self.record(Queue.COPY_OUT)
        self._note(source.copied, (), (target,))
        slot.host = target

    # The disk

    def reserve_disk(self, slot: Slot) -> None:
        slot.disk = self.device.disk.file.allocate(slot.nbytes)

    def free_disk(self, slot: Slot) -> None:
        slot.disk = None

    def read(self, slot: Slot) -> None:
        """From the disk to the device."""
        self._read(slot, on_device(slot), "device")
        self.unfilled.discard(slot)
        self.device.bytes_to_device += slot.nbytes

    def write(self, slot: Slot) -> None:
        """From the device to the disk."""
        self._write(slot, self._land(slot))
        self.device.bytes_to_host += slot.nbytes

    def load(self, slot: Slot) -> None:
        """From the disk to the host."""
        target = self.device.pool.allocate(slot.nbytes)
        self._inherit(Queue.DISK_IN, (), (target,))
        self._read(slot, target, "host")
        self._note(self.record(Queue.DISK_IN), (), (target,))
        slot.host = target

    def spill(self, slot: Slot) -> None:
        """From the host to the disk."""
        source = on_host(slot)
        self._inherit(Queue.DISK_OUT, (source,), ())
        self._write(slot, source)
        self._note(self.record(Queue.DISK_OUT), (source,), ())

    def _read(self, slot: Slot, target: Buffer, tier: str) -> None:
        source = _on_disk(slot)
        self.device.access(Queue.DISK_IN, (source,), (target,))
        self._disk_work.append((self.device.disk.submit(Queue.DISK_IN, source, target.raw(), target), slot, tier))

    def _write(self, slot: Slot, source: Buffer) -> None:
        target = slot.disk or self.device.disk.file.allocate(slot.nbytes)
        self.device.access(Queue.DISK_OUT, (source,), (target,))
        self._disk_work.append((self.device.disk.submit(Queue.DISK_OUT, target, source.raw(), source), slot, "disk"))
        slot.disk = target

    # Values that visit the device a piece at a time

    def trips(self, count: int, carried: Writes) -> Iterator[int]:
        """Of a loop. Each (first version, last version) of a sum goes on in the next trip from where one left it."""
        first = self.finished
        for trip in range(count):
            if trip:
                self.finished = first
                self._disk_work = [work for work in self._disk_work if not work[0].done() or work[0].exception()]
                for begun, ended in carried:
                    begun.device, ended.device = ended.device, None
            yield trip

    def open(self, op: int, pieces: Sequence[tuple[Any, ...]], written: Sequence[Slot], tears: bool = False) -> None:
        """Make each (piece, whole, first byte) a window on the whole's memory, on the host or else on the disk.

        A window that is not one run has its box as a fourth item. It `tears` if the pieces overwrite a value that was
        there before.
        """
        for slot in written:
            if slot.host is not None:
                self._writable(slot)
            elif isinstance(slot.disk, Borrowed):
                slot.disk = slot.disk.copied()
        self._tearing, self._windows = tears, [piece for piece, *_ in pieces]
        for piece, whole, start, *box in pieces:
            if whole.host is not None:
                piece.host = whole.host.window(int(start), piece.nbytes, *box)
            else:
                piece.disk = _on_disk(whole).window(int(start), piece.nbytes, *box)
        self.finished += 1

    def close(self, op: int, wholes: Sequence[Slot], writes: Writes) -> None:
        """The compute queue has waited for every piece. No window may now keep a whole's memory from being freed."""
        self._tearing = False
        for piece in self._windows:
            piece.host = piece.disk = None
        event = self.record(Queue.COMPUTE)
        self._note(event, [slot.host for slot in wholes if slot.host], [old.host for old, _ in writes if old.host])
        for old, new in writes:
            new.host, new.disk, old.host, old.disk = old.host, old.disk, None, None
        self.finished += 1

    def _filled(self, slot: Slot) -> DeviceBuffer:
        if slot in self.unfilled:
            raise DeviceFault("an operand was allocated on the device, but never fetched")
        return on_device(slot)

    def _writable(self, slot: Slot) -> HostBuffer:
        buffer = on_host(slot)
        if buffer.shared:
            shared, buffer = self.device.settled(buffer), self.device.idle_host_buffer(slot.nbytes)
            buffer.raw().copy_(shared.raw())
            slot.host = buffer
        buffer.copy = None
        return buffer

    def _inherit(self, queue: Queue, reads: Sequence[HostBuffer], writes: Sequence[HostBuffer]) -> None:
        for buffers, writing in ((reads, False), (writes, True)):
            for buffer in buffers:
                for event, run in buffer.work(writing):
                    if run != self._run:
                        self.device.streams.inherit(queue, event)

    def _note(self, event: Event, reads: Sequence[Any], writes: Sequence[HostBuffer]) -> None:
        work = QueuedWork(event, self._run)
        for buffer in reads:
            buffer.read[event.queue] = work
        for buffer in writes:
            buffer.written, buffer.read = work, {}


def on_device(slot: Slot) -> DeviceBuffer:
    if slot.device is None:
        raise DeviceFault("an operand is not on the device")
    return slot.device


def on_host(slot: Slot) -> HostBuffer:
    if slot.host is None:
        raise DeviceFault("an operand is not on the host")
    return slot.host


def _on_disk(slot: Slot) -> Extent:
    if slot.disk is None:
        raise DeviceFault("an operand is not on the disk")
    return slot.disk
