"""Keep a GPU's free memory in pieces that the next op can use.

PyTorch's allocator puts each tensor in the smallest hole that holds it, and a step that fills the budget soon has
enough free bytes but no hole for its largest tensor. The allocator's own answer is to wait for the device and unmap
pages. Ours is to move a few of our tensors out of the way first, with copies on the compute stream.
"""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

import torch

from partitioner.runtime import private
from partitioner.runtime.backends.torch_allocator import PAGE_BYTES, AllocatorSegment, TorchAllocator
from partitioner.runtime.constants import MAX_SLIDES, SMALL_POOL_BYTES
from partitioner.runtime.memory.buffers import Buffer, DeviceBuffer
from partitioner.runtime.memory.slabs import Ranges
from partitioner.runtime.spec.sizes import SMALL_BYTES
from partitioner.runtime.spec.tensor_layout import rounded

PAGE = PAGE_BYTES["large"]
MAX_PARTS = 64  # that a block is copied in, when it slides by less than its length
MOVED_AT_ONCE = 256 << 20  # out of the segments that cannot shrink

Buffers = Callable[[], Iterable[DeviceBuffer]]
Range = tuple[int, int]


class Compactor:
    """What it knows of the holes only decides when to look. If that is wrong, the allocator still makes room."""

    def __init__(
        self,
        allocator: TorchAllocator,
        moving: Callable[[Sequence[DeviceBuffer]], contextlib.AbstractContextManager[None]],
    ) -> None:
        """Buffers are moved inside `moving`, which orders that after their transfers and before any later one."""
        self._allocator, self._moving = allocator, moving
        self._holes: Ranges | None = None
        self._limit = self._reserved = 0  # the second is never too low
        self._base = 1 << 62  # where our expandable segment starts
        self._tight = False  # the limit has been reached
        self._releases = 0

    def begin(self, limit: int) -> None:
        # A refusal of a small tensor would empty the whole cache, so large ones stop short of the limit.
        self._holes, self._limit, self._reserved = None, limit - SMALL_POOL_BYTES, limit

    def end(self) -> None:
        self._holes = None

    def taken(self, buffer: DeviceBuffer) -> None:
        if self._holes is not None and buffer.requested > SMALL_BYTES:
            start = buffer.storage.data_ptr()
            if self._holes.holds(start, stop := start + rounded(buffer.requested)):
                self._holes.remove(start, stop)
            else:
                self._holes = None

    def freed(self, buffer: DeviceBuffer) -> None:
        if self._holes is not None and buffer.requested > SMALL_BYTES:
            start = buffer.storage.data_ptr()
            self._holes.add(start, start + rounded(buffer.requested))

    def prepare(self, sizes: Iterable[int], buffers: Buffers) -> None:
        """Before allocations of these sizes. `buffers` are those that may move."""
        sizes = sorted((rounded(size) for size in sizes if size > SMALL_BYTES), reverse=True)
        if not sizes or (self._holes is not None and _fit(sizes, self._holes.items)):
            return
        growth = sum(sizes) + PAGE * len(sizes)
        if self._reserved + growth > self._limit:
            self._reserved = self._allocator.reserved_bytes()
        if self._reserved + growth <= self._limit:
            self._reserved, self._holes = self._reserved + growth, None
            return
        self._tight = True
        with contextlib.suppress(torch.OutOfMemoryError):  # it was wrong about a hole, and nothing is lost
            self._rearrange(sizes, buffers)
        self._look()

    def _rearrange(self, sizes: list[int], buffers: Buffers) -> None:
        segments = self._look()
        if not _fit(sizes, _holes_of(segments)) and self._map_the_rest(segments):
            segments = self._look()
        if _fit(sizes, _holes_of(segments)):
            return
        kept, movable = [], list(dict.fromkeys(buffers()))
        for position, size in enumerate(sizes, 1):
            found = _fit([size], _holes_of(segments))
            if not (found or self._clear(size, segments, movable) or self._close_up(size, movable)):
                self._free_pages(sum(sizes[position - 1 :]), movable)
                return
            if position < len(sizes):
                kept.append(self._plug(size))
                segments = self._look()

    def gather(self, limit: int, buffers: Buffers, adopted: bool) -> None:
        """Between schedules: make one unbroken segment of our memory, so that any two holes can be joined.

        Tensors that were `adopted` lie in segments that cannot grow. Giving back the cache leaves gaps in ours.
        """
        releases, self._releases = self._releases, self._allocator.stats()["num_device_free"]
        if not (adopted or (self._tight and releases != self._releases)):
            return
        self._limit = limit - SMALL_POOL_BYTES
        with contextlib.suppress(torch.OutOfMemoryError):
            self._bring_in(_by_address(buffers()))
            while self._tight and self._fill_gap():
                pass
        self._releases = self._allocator.stats()["num_device_free"]

    def _bring_in(self, movable: dict[int, DeviceBuffer]) -> None:
        while True:
            segments = self._look()
            outlying = self._outlying(segments)
            if any(not s.blocks or (s.expandable and s.stop - s.blocks[-1][1] >= PAGE) for s in outlying):
                torch.cuda.empty_cache()
                while self._tight and self._fill_gap():
                    pass
                segments = self._look()
                outlying = self._outlying(segments)
            inner = [hole for hole in _holes_of(segments) if not any(s.start <= hole[0] < s.stop for s in outlying)]
            room = self._unmapped_bytes() - PAGE
            chosen: list[Range] = []
            for segment in outlying:
                for blocks in [[block] for block in segment.blocks] if segment.expandable else [segment.blocks]:
                    sizes = sorted((stop - start for start, stop in (*chosen, *blocks)), reverse=True)
                    ours = all(start in movable for start, _ in blocks)
                    if ours and _bytes_of(chosen) < MOVED_AT_ONCE and (sum(sizes) <= room or _fit(sizes, inner)):
                        chosen += blocks
            if not chosen:
                return
            buffers = sorted((movable.pop(start) for start, _ in chosen), key=lambda buffer: -buffer.requested)
            plugs = self._plug_all(_holes_of(outlying), segments)
            self._move([buffer for buffer in buffers if _is_alone(buffer)])
            plugs.clear()

    def _outlying(self, segments: list[AllocatorSegment]) -> list[AllocatorSegment]:
        """Those that cannot grow, and the parts that lie where an unbroken segment would have met the limit."""
        outlying, pieces = ([s for s in segments if s.expandable is kind] for kind in (False, True))
        others = self._allocator.reserved_bytes() - _bytes_of(piece[:2] for piece in pieces)
        edge = self._base + (self._limit - others) // PAGE * PAGE
        for piece in pieces if len(pieces) > 1 else ():
            if piece.stop > edge:
                start = max([piece.start, *(stop for _, stop in piece.blocks if stop <= edge)])
                outlying.append(piece._replace(start=start, blocks=[b for b in piece.blocks if b[1] > edge]))
        return outlying

    def _fill_gap(self) -> bool:
        """The allocator maps the lowest stretch that holds a request, so ask for one that just fills the first gap."""
        segments = self._look()
        pieces = sorted(segment for segment in segments if segment.expandable)
        edges = zip([None, *pieces], pieces, strict=False)
        before, after = next(((a, b) for a, b in edges if b.start > (a.stop if a else self._base)), (None, None))
        gap = after.start - (before.stop if before else self._base) if after else 0
        if not 0 < gap <= self._unmapped_bytes():
            return False
        reserved = self._allocator.reserved_bytes()
        self._map(
            gap + (before.stop - max([before.start, *(stop for _, stop in before.blocks)]) if before else 0), segments
        )
        return self._allocator.reserved_bytes() > reserved

    def _unmapped_bytes(self) -> int:
        self._reserved = self._allocator.reserved_bytes()
        return min(self._limit - self._reserved, self._allocator.free_bytes())

    def _map(self, nbytes: int, segments: list[AllocatorSegment]) -> None:
        """Make a request that no hole can serve."""
        sizes = sorted((stop - start for start, stop in _holes_of(segments) if stop - start >= nbytes), reverse=True)
        plugs = [self._plug(size) for size in (*sizes, nbytes)]
        plugs.clear()
        self._reserved = self._allocator.reserved_bytes()

    def _look(self) -> list[AllocatorSegment]:
        segments, self._holes = self._allocator.large_segments(), Ranges()
        self._holes.items = sorted(_holes_of(segments))
        self._base = min([self._base, *(segment.start for segment in segments if segment.expandable)])
        return segments

    def _plug(self, nbytes: int) -> torch.UntypedStorage:
        return torch.UntypedStorage(nbytes, device=self._allocator.device)  # type: ignore[no-untyped-call, unused-ignore]

    def _plug_all(self, holes: Iterable[Range], segments: list[AllocatorSegment]) -> list[torch.UntypedStorage]:
        """Take these holes, so that nothing else is put in them."""
        last_resorts = {segment.stop for segment in segments if segment.expandable}  # a hole that could grow is one
        wanted = {
            start: stop - start for start, stop in holes if stop - start > SMALL_BYTES and stop not in last_resorts
        }
        equal = {start for start, stop in _holes_of(segments) if stop - start in wanted.values()}
        plugs, others = [], []
        for start, size in sorted(wanted.items(), key=lambda hole: hole[::-1]):
            plug = self._plug(size)
            while plug.data_ptr() < start and plug.data_ptr() in equal:  # of equal holes the lowest goes first
                others.append(plug)
                plug = self._plug(size)
            plugs.append(plug)
        return plugs

    def _map_the_rest(self, segments: list[AllocatorSegment]) -> bool:
        """The allocator refuses to grow for a request that is larger than what the limit has left."""
        rest = self._unmapped_bytes() // PAGE * PAGE
        if grows := rest >= PAGE and any(segment.expandable for segment in segments):
            self._map(rest, segments)
        return grows

    def _clear(self, size: int, segments: list[AllocatorSegment], buffers: list[DeviceBuffer]) -> bool:
        """Empty the stretch of `size` bytes that has the fewest to move, of those whose tensors fit elsewhere."""
        holes, movable, windows = _holes_of(segments), _by_address(buffers), []
        for segment in segments:
            blocks = segment.blocks
            starts = [*(start for start, _ in blocks), segment.stop]
            for first in range(len(blocks)):
                low = blocks[first - 1][1] if first else segment.start
                last = bisect.bisect_left(starts, low + size, first)
                if last < len(starts) and all(start in movable for start in starts[first:last]):
                    inside = blocks[first:last]
                    windows.append((_bytes_of(inside), low, starts[last], inside))
        for _, low, high, inside in sorted(windows):
            sizes = sorted((stop - start for start, stop in inside), reverse=True)
            if _fit(sizes, [(start, stop) for start, stop in holes if stop <= low or start >= high]):
                chosen = sorted((movable[start] for start, _ in inside), key=lambda buffer: -buffer.requested)
                if all(map(_is_alone, chosen)):
                    plugs = self._plug_all([hole for hole in holes if low <= hole[0] < high], segments)
                    self._move(chosen)
                    plugs.clear()
                    return True
        return False

    def _close_up(self, size: int, buffers: list[DeviceBuffer]) -> bool:
        """Where tensors fit nowhere else: slide them down, until the holes between them have become one."""
        for _ in range(MAX_SLIDES):
            segments = self._look()
            if _fit([size], _holes_of(segments)):
                return True
            if not self._slide_cheapest(segments, size, buffers):
                break
        return False

    def _free_pages(self, nbytes: int, buffers: list[DeviceBuffer]) -> None:
        """Where gaps or others' tensors keep holes apart: join those between, so that whole pages can be unmapped.

        The allocator then maps them again at a new address.
        """
        for _ in range(MAX_SLIDES):
            segments = [segment for segment in self._look() if segment.expandable]
            sizes = [stop - start for start, stop in _holes_of(segments)]
            if sum(max(0, size // PAGE - 1) for size in sizes) * PAGE + self._unmapped_bytes() >= nbytes + PAGE:
                return
            if not self._slide_cheapest(segments, None, buffers):
                return

    def _slide_cheapest(self, segments: list[AllocatorSegment], size: int | None, buffers: list[DeviceBuffer]) -> bool:
        """Slide the first block of the row with the fewest bytes, or strike it from `buffers`. False without a row."""
        movable = _by_address(buffers)
        rows = [row for segment in segments for row in _rows_to_slide(segment, size, movable)]
        if not rows:
            return False
        buffer = movable[min(rows)[1]]
        if _is_alone(buffer):
            self._slide(buffer)
        else:
            buffers.remove(buffer)
        return True

    def _move(self, buffers: Sequence[DeviceBuffer]) -> None:
        """Their old memory stays taken until all have moved."""
        old = [buffer.storage for buffer in buffers]
        with self._moving(buffers):
            for buffer, storage in zip(buffers, old, strict=True):
                buffer.storage = self._plug(storage.nbytes()).copy_(storage)

    def _slide(self, buffer: DeviceBuffer) -> None:
        """Freed, its memory joins the hole before it, and nothing is written there until it has been copied."""
        storage, nbytes = buffer.storage, buffer.requested
        with self._moving([buffer]):
            old = private.storage_at(storage.data_ptr(), storage.device, nbytes)
            storage.resize_(0)
            storage.resize_(nbytes)
            source, target = (Buffer(one, nbytes).raw() for one in (old, storage))
            step = min(nbytes, abs(old.data_ptr() - storage.data_ptr()))
            for start in range(0, nbytes, step) if step else ():
                target[start : start + step] = source[start : start + step]


def _rows_to_slide(segment: AllocatorSegment, size: int | None, movable: Container[int]) -> Iterator[tuple[int, int]]:
    """For each run of blocks that has `size` bytes of holes around it: the bytes in it, and its first address.

    Without a size, any two holes will do.
    """
    blocks = segment.blocks
    ends = [segment.start, *(stop for _, stop in blocks)]
    gaps = [start - end for end, start in zip(ends, [*(start for start, _ in blocks), segment.stop], strict=True)]
    for first in (i for i in range(len(blocks)) if gaps[i]):
        free, nbytes = gaps[first], 0
        for (start, stop), gap in zip(blocks[first:], gaps[first + 1 :], strict=True):
            if start not in movable or free * MAX_PARTS < stop - start:
                break
            free, nbytes = free + gap, nbytes + stop - start
            if free >= (size or gaps[first] + 1):
                yield nbytes, blocks[first][0]
                break


def _by_address(buffers: Iterable[DeviceBuffer]) -> dict[int, DeviceBuffer]:
    return {buffer.storage.data_ptr(): buffer for buffer in buffers}


def _bytes_of(ranges: Iterable[Range]) -> int:
    return sum(stop - start for start, stop in ranges)


def _holes_of(segments: Iterable[AllocatorSegment]) -> list[Range]:
    return [hole for segment in segments for hole in segment.holes()]


def _fit(sizes: Sequence[int], holes: Iterable[Range]) -> bool:
    """Whether each finds a hole, as the allocator would choose them."""
    free = sorted([stop - start for start, stop in holes])
    for size in sizes:
        position = bisect.bisect_left(free, size)
        if position == len(free):
            return False
        bisect.insort(free, free.pop(position) - size)
    return True


def _is_alone(buffer: DeviceBuffer) -> bool:
    """Whether no tensor views it, as a collective's or a disk queue's would while they work on it."""
    buffer.forget_views()
    return not private.views_of(buffer.storage)
