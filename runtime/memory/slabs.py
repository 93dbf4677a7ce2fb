"""Host memory that is pinned a slab at a time. Slabs lie side by side, so a buffer may span several."""

from __future__ import annotations

import bisect
import mmap
import warnings
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch

from partitioner.runtime import system
from partitioner.runtime.constants import MAX_SLAB_BYTES
from partitioner.runtime.spec.errors import format_bytes
from partitioner.runtime.spec.sizes import PAGE, whole_pages

REGION_BYTES = 4 << 30  # of addresses, mapped at a time


class Pinner(Protocol):
    """Something that can lock host memory for a device's copies."""

    def pin(self, address: int, nbytes: int) -> bool: ...
    def unpin(self, address: int) -> None: ...


class Ranges:
    """A set of addresses, as ranges in order that do not touch."""

    def __init__(self) -> None:
        self.items: list[tuple[int, int]] = []  # (start, stop)

    def add(self, start: int, stop: int) -> None:
        items = self.items
        first = last = bisect.bisect(items, (start, stop))
        if first and items[first - 1][1] == start:
            first -= 1
            start = items[first][0]
        if last < len(items) and items[last][0] == stop:
            last, stop = last + 1, items[last][1]
        items[first:last] = [(start, stop)]

    def holds(self, start: int, stop: int) -> bool:
        position = bisect.bisect(self.items, start, key=lambda item: item[0])
        return bool(position) and self.items[position - 1][1] >= stop

    def remove(self, start: int, stop: int) -> None:
        """They lie inside one range."""
        position = bisect.bisect(self.items, start, key=lambda item: item[0]) - 1
        low, high = self.items[position]
        self.items[position : position + 1] = [(a, b) for a, b in ((low, start), (stop, high)) if a < b]


class _Slab(NamedTuple):
    """A range of addresses that was pinned in one call, or could not be."""

    start: int
    stop: int
    pinned: bool


class Slabs:
    """The pool's addresses: which are mapped, and which of those are pinned."""

    def __init__(self, pinner: Pinner) -> None:
        self._pinner = pinner
        self._regions: list[tuple[int, mmap.mmap]] = []  # by address
        self._slabs: list[_Slab] = []  # in order
        self._warned = False
        self.untouched = Ranges()  # mapped, and in no slab
        self.nbytes = 0

    def map(self, nbytes: int, limit: int) -> int:
        """The address of at least `nbytes` more that are untouched."""
        size = max(nbytes, whole_pages(min(REGION_BYTES, limit, system.system_bytes()[0] // 4)))
        region = system.map_pages(size + PAGE)  # the spare page keeps its ranges apart from a neighbour's
        start = system.storage_over(region, 1).data_ptr()
        # The kernel would merge neighbours, and refuses to fork a process that has one mapping larger than its RAM.
        system.advise(start + size, PAGE, system.MADV_DONTFORK)
        bisect.insort(self._regions, (start, region), key=lambda entry: entry[0])
        self.untouched.add(start, start + size)
        return start

    def storage(self, start: int, nbytes: int) -> torch.UntypedStorage:
        base, region = self._regions[bisect.bisect(self._regions, start, key=lambda entry: entry[0]) - 1]
        return torch.frombuffer(region, dtype=torch.uint8, count=nbytes, offset=start - base).untyped_storage()

    def grow(self, start: int, stop: int) -> None:
        self.untouched.remove(start, stop)
        for first in range(start, stop, MAX_SLAB_BYTES):
            self._pin(first, min(first + MAX_SLAB_BYTES, stop))
        self.nbytes += stop - start

    def release(self, start: int, stop: int) -> None:
        """Give pages back to the system. No copy may be in flight."""
        for slab in list(self._over(start, stop)):
            self._slabs.remove(slab)
            if slab.pinned:
                self._pinner.unpin(slab.start)
            for low, high in ((slab.start, start), (stop, slab.stop)):
                if low < high:
                    self._pin(low, high)
        system.advise(start, stop - start, system.MADV_DONTNEED)
        self.untouched.add(start, stop)
        self.nbytes -= stop - start

    def parts(self, data: torch.Tensor) -> list[slice]:
        """Of a row of bytes, each inside one slab. CUDA refuses a copy that is pinned only in part."""
        start, nbytes = data.data_ptr(), data.numel()
        edges = [0, *[slab.stop - start for slab in self._over(start, start + nbytes)]][:-1] or [0]
        return list(map(slice, edges, [*edges[1:], nbytes]))

    def _over(self, start: int, stop: int) -> Iterator[_Slab]:
        position = bisect.bisect(self._slabs, start, key=lambda slab: slab.stop)
        while position < len(self._slabs) and self._slabs[position].start < stop:
            yield self._slabs[position]
            position += 1

    def _pin(self, start: int, stop: int) -> None:
        pinned = self._pinner.pin(start, stop - start)
        bisect.insort(self._slabs, _Slab(start, stop, pinned))
        if not pinned and not self._warned:
            self._warned = True
            warnings.warn(
                f"could not pin host memory beyond {format_bytes(self.nbytes)}; using pageable memory, "
                "so transfers will be slower and will not overlap compute. Free some RAM, or raise the "
                "limit on locked memory.",
                RuntimeWarning,
                stacklevel=2,
            )
