"""Pages for the CPU's large values. Filling a page afresh is slower than most kernels, so freed ones are reused."""

from __future__ import annotations

import bisect
import mmap
import sys
import weakref
from collections import deque
from typing import NamedTuple

import torch

from partitioner.runtime import system
from partitioner.runtime.spec.sizes import whole_pages

_PARTS_GO_BACK = sys.platform == "linux"  # elsewhere only a whole mapping does


class _Span(NamedTuple):
    """Free pages of one mapping."""

    base: int  # the mapping's address
    start: int
    stop: int
    warm: bool  # they are resident

    @property
    def size(self) -> int:
        return self.stop - self.start


class Arena:
    """Maps regions of pages, and hands out storages in them. Freed pages are the first to be used again."""

    def __init__(self) -> None:
        self._regions: dict[int, mmap.mmap] = {}  # by address
        self._free: list[_Span] = []  # in order
        self._returned: deque[_Span] = deque()  # storages die on any thread, so they only append here
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._fresh: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # not yet seen to be resident

    @property
    def mapped_bytes(self) -> int:
        return sum(map(len, self._regions.values()))

    def __contains__(self, storage: torch.UntypedStorage) -> bool:
        return storage in self._storages

    def idle_bytes(self) -> int:
        """Resident, and used by nothing."""
        return sum([span.size for span in self._spans() if span.warm])

    def unfilled_bytes(self) -> int:
        """Handed out, and not resident until a kernel or a read from the disk has written them."""
        absent = {storage: system.absent_bytes(storage.data_ptr(), storage.nbytes()) for storage in self._fresh}
        self._fresh.difference_update(storage for storage, nbytes in absent.items() if not nbytes)
        return sum(absent.values())

    def reuse(self, nbytes: int) -> torch.UntypedStorage | None:
        """A storage in resident pages, if enough of them lie together."""
        fitting = [span for span in self._spans() if span.warm and span.size >= nbytes]
        return self._cut(min(fitting, key=lambda span: span.size), nbytes) if fitting else None

    def grow(self, nbytes: int, region_bytes: int) -> torch.UntypedStorage:
        """A storage in as few new pages as may be. If it needs a new mapping, that has at least `region_bytes`."""
        spans, starts = self._spans(), []
        for span, after in zip(spans, [*spans[1:], None], strict=False):
            beyond = after.size if after and (after.base, after.start) == (span.base, span.stop) else 0
            if span.size + beyond >= nbytes:
                starts.append(span)
        if starts:
            return self._cut(max(starts, key=lambda span: (span.warm * span.size, -span.size)), nbytes)
        region = system.map_pages(max(nbytes, region_bytes) if _PARTS_GO_BACK else nbytes)
        base = system.storage_over(region, 1).data_ptr()
        self._regions[base] = region
        bisect.insort(self._free, span := _Span(base, 0, len(region), False))
        return self._cut(span, nbytes)

    def release(self, nbytes: int) -> None:
        """Give so many idle bytes back to the system, from the smallest pieces first."""
        for span in sorted((span for span in self._spans() if span.warm), key=lambda span: span.size):
            if nbytes <= 0:
                return
            start = max(span.start, span.stop - whole_pages(nbytes))
            nbytes -= span.stop - start
            system.advise(span.base + start, span.stop - start, system.MADV_DONTNEED)
            self._free.remove(span)
            self._add(span._replace(stop=start))
            self._add(span._replace(start=start, warm=False))

    def sweep(self) -> None:
        """A huge page makes its neighbours resident too. Give back those that are free."""
        for span in self._spans():
            if not span.warm:
                system.advise(span.base + span.start, span.size, system.MADV_DONTNEED)

    def _spans(self) -> list[_Span]:
        while self._returned:
            self._add(self._returned.popleft())
        return self._free

    def _cut(self, span: _Span, nbytes: int) -> torch.UntypedStorage:
        """From the start of `span`, and on into the next one."""
        position, stop = self._free.index(span), span.start + whole_pages(nbytes)
        last = position + (stop > span.stop)
        rest = self._free[last]._replace(start=stop)
        self._free[position : last + 1] = [rest] if rest.size else []
        region = self._regions[span.base]
        storage = torch.frombuffer(region, dtype=torch.uint8, count=nbytes, offset=span.start).untyped_storage()
        self._storages.add(storage)
        if last > position or not span.warm:
            self._fresh.add(storage)
        weakref.finalize(storage, self._returned.append, span._replace(stop=stop, warm=True)).atexit = False
        return storage

    def _add(self, span: _Span) -> None:
        if not span.size:
            return
        free, first = self._free, bisect.bisect(self._free, span)
        last = first
        if first and (free[first - 1].base, free[first - 1].stop, free[first - 1].warm) == (*span[:2], span.warm):
            first -= 1
            span = span._replace(start=free[first].start)
        if last < len(free) and (free[last].base, free[last].start, free[last].warm) == (span.base, *span[2:]):
            span = span._replace(stop=free[last].stop)
            last += 1
        if not span.warm and span.size == len(self._regions[span.base]):
            del self._regions[span.base], free[first:last]
        else:
            free[first:last] = [span]
