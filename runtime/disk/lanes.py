"""The disk tier: one queue that reads spill files and one that writes them, each with several requests in flight."""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol

import torch

from partitioner.runtime.constants import (
    BOUNCE_SHARE,
    DIRECT_REQUEST_BYTES,
    DISK_DEPTH,
    LARGE_BOUNCE_SHARE,
    MAX_BOUNCE_BYTES,
    MIN_SHARE_BYTES,
    USUAL_BOUNCE_BYTES,
)
from partitioner.runtime.disk.borrowed import Borrowed, Source
from partitioner.runtime.disk.requests import Requests
from partitioner.runtime.disk.spill import Extent, SpillFile, default_directory
from partitioner.runtime.spec.boxes import with_parts
from partitioner.runtime.spec.queues import Queue
from partitioner.runtime.spec.sizes import PAGE, whole_pages
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.runtime.system import map_pages
from partitioner.runtime.workers import Job

MIN_BOUNCE_BYTES = 2 * PAGE


class Link(Protocol):
    """What the disk needs of a device's `Streams`."""

    disk_queues: dict[Queue, Requests]

    def pin(self, address: int, nbytes: int) -> bool: ...
    def unpin(self, address: int) -> None: ...
    def copy_now(self, queue: Queue, target: torch.Tensor, source: torch.Tensor) -> None: ...


def _memory(address: int, nbytes: int) -> memoryview:
    # `Tensor.numpy` would mark the storage as shared for good.
    return memoryview((ctypes.c_ubyte * nbytes).from_address(address)).cast("B")


def _is_direct(extent: Extent, data: torch.Tensor) -> bool:
    """Whether its whole pages can go straight between the file and that memory."""
    return extent.box is None and data.is_cpu and not data.data_ptr() % PAGE and not extent.offset % PAGE


class _Lane:
    """A queue. What is not whole pages of RAM, as on a GPU, passes through a share of its bounce buffer."""

    def __init__(self, queue: Queue, link: Link) -> None:
        self.queue, self._link = queue, link
        self.workers = link.disk_queues[queue]
        self.size = USUAL_BOUNCE_BYTES
        self.bounce: torch.Tensor | None = None
        self._shares: SimpleQueue[torch.Tensor] = SimpleQueue()  # that no request is using
        self._pinned = False

    @property
    def _share_bytes(self) -> int:
        return self.size // min(max(self.size // MIN_SHARE_BYTES, 1), DISK_DEPTH) // PAGE * PAGE

    def drop_bounce(self) -> None:
        if self.bounce is not None and self._pinned:
            self._link.unpin(self.bounce.data_ptr())
        self.bounce, self._shares = None, SimpleQueue()

    def _prepare(self) -> None:
        if self.bounce is None:
            self.bounce = torch.frombuffer(map_pages(self.size), dtype=torch.uint8)
            self._pinned = self._link.pin(self.bounce.data_ptr(), self.size)
            for share in self.bounce.split(self._share_bytes)[: self.size // self._share_bytes]:
                self._shares.put(share)

    def submit(self, extent: Extent, data: torch.Tensor, keep_alive: object) -> Future[None]:
        """A write that shares a page with its neighbours reads that page first, so such writes take turns."""
        self._prepare()
        writing = self.queue is Queue.DISK_OUT
        if extent.box is not None:
            whole = [functools.partial(self._request, self._transfer_box, extent, data, keep_alive)]
            return (
                self.workers.submit_requests((), whole, alone=True) if writing else self.workers.submit_requests(whole)
            )
        free, in_turn = list[Job](), list[Job]()
        for start, stop in self._cut(extent, data):
            part, last = extent.window(start, stop - start), stop == extent.nbytes
            # The last page of a whole extent is all its own.
            shared = writing and (part.offset % PAGE or (last and extent.parent is not None and part.nbytes % PAGE))
            transfer = functools.partial(self._transfer_run, shared=bool(shared))
            share = data if part.nbytes == extent.nbytes else data[start:stop]
            job = functools.partial(self._request, transfer, part, share, keep_alive)
            (in_turn if shared else free).append(job)
        return self.workers.submit_requests(free, in_turn)

    def _cut(self, extent: Extent, data: torch.Tensor) -> Iterator[tuple[int, int]]:
        """Into requests, between the file's pages."""
        step = DIRECT_REQUEST_BYTES if _is_direct(extent, data) else self._share_bytes
        edges = range(step - extent.offset % PAGE, extent.nbytes, step)
        return itertools.pairwise([0, *edges, extent.nbytes])

    def _request(self, transfer: Callable[..., None], extent: Extent, data: torch.Tensor, keep_alive: object) -> None:
        if _is_direct(extent, data) and not extent.nbytes % PAGE:
            return transfer(extent, data, None)
        shares = self._shares
        bounce = shares.get()
        try:
            transfer(extent, data, bounce)
        finally:
            shares.put(bounce)

    def _transfer_box(self, extent: Extent, data: torch.Tensor, bounce: torch.Tensor) -> None:
        assert extent.box is not None
        for part, share in with_parts(extent.box, len(bounce) - PAGE, data):
            window = extent.window(part.offset, part.span)
            if share.dim() == 1:
                self._transfer_run(window, share, bounce, shared=True)
            else:
                self._transfer_runs(window, part, share, bounce)

    def _transfer_runs(self, extent: Extent, part: TensorLayout, data: torch.Tensor, bounce: torch.Tensor) -> None:
        """Short ones, which go with the gaps between them."""
        skew = extent.offset % PAGE
        pages = _memory(bounce.data_ptr(), whole_pages(skew + extent.nbytes))
        extent.read(extent.offset - skew, pages)
        runs = bounce[skew:].as_strided(part.shape, part.stride)
        if self.queue is Queue.DISK_IN:
            self._link.copy_now(self.queue, data, runs)
        else:
            self._link.copy_now(self.queue, runs, data)
            extent.write(extent.offset - skew, pages)

    def _transfer_run(self, extent: Extent, data: torch.Tensor, bounce: torch.Tensor, shared: bool) -> None:
        """If it is `shared`, the rest of its first and last page is its neighbours'."""
        nbytes, done = extent.nbytes, 0
        reading = self.queue is Queue.DISK_IN
        if _is_direct(extent, data) and nbytes >= PAGE:
            done = nbytes // PAGE * PAGE
            (extent.read if reading else extent.write)(extent.offset, _memory(data.data_ptr(), done))
        while done < nbytes:
            skew = (extent.offset + done) % PAGE
            start, count = extent.offset + done - skew, min(len(bounce) - skew, nbytes - done)
            pages = _memory(bounce.data_ptr(), whole_pages(skew + count))
            if reading:
                extent.read(start, pages)
                self._copy(data[done : done + count], bounce[skew : skew + count])
            else:
                if skew:
                    extent.read(start, pages[:PAGE])
                if shared and (skew + count) % PAGE:
                    extent.read(start + len(pages) - PAGE, pages[-PAGE:])
                self._copy(bounce[skew : skew + count], data[done : done + count])
                extent.write(start, pages)
            done += count

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if target.is_cpu and source.is_cpu:  # `copy_` would start a team of threads beside the step's own
            ctypes.memmove(target.data_ptr(), source.data_ptr(), len(source))
        else:
            self._link.copy_now(self.queue, target, source)


class Disk:
    """A device's spill files, and the two queues that read and write them."""

    def __init__(self, link: Link) -> None:
        self.lanes = {queue: _Lane(queue, link) for queue in (Queue.DISK_IN, Queue.DISK_OUT)}
        self.directory: Path | None = None
        self._files: dict[Path | None, SpillFile] = {}
        self._borrowed: weakref.WeakSet[Borrowed] = weakref.WeakSet()

    def configure(self, directory: Path | None, ram_bytes: int) -> int:
        """Spill to `directory` from now on. Returns how much of `ram_bytes` the bounce buffers may take."""
        self.directory = directory
        wanted = min(max(ram_bytes // LARGE_BOUNCE_SHARE, USUAL_BOUNCE_BYTES), MAX_BOUNCE_BYTES)
        size = max(min(ram_bytes // BOUNCE_SHARE, wanted) // PAGE * PAGE, MIN_BOUNCE_BYTES)
        for lane in self.lanes.values():
            if lane.size != size:
                lane.drop_bounce()
                lane.size = size
        return size * len(self.lanes)

    @property
    def file(self) -> SpillFile:
        if self.directory not in self._files:
            self._files[self.directory] = SpillFile(self.directory or default_directory())
        return self._files[self.directory]

    @property
    def ram_bytes(self) -> int:
        return sum(lane.size for lane in self.lanes.values() if lane.bounce is not None)

    def in_use(self) -> int:
        return sum(file.in_use() for file in self._files.values()) + sum(extent.nbytes for extent in self._borrowed)

    def borrow(self, sources: Sequence[Source]) -> Extent:
        self._borrowed.add(extent := Borrowed(self.file, sources))
        return extent

    def trim(self) -> None:
        for file in self._files.values():
            file.trim()

    def submit(self, queue: Queue, extent: Extent, data: torch.Tensor, keep_alive: object = None) -> Future[None]:
        """Queue a read into, or a write from, a row of bytes as long as the extent."""
        extent.file.check_process()
        return self.lanes[queue].submit(extent, data, keep_alive)

    def transfer(self, queue: Queue, extent: Extent, data: torch.Tensor) -> None:
        """Read or write, and wait. No schedule may be running."""
        future = self.submit(queue, extent, data)
        try:
            future.result()
        finally:
            self.lanes[queue].workers.drain()
