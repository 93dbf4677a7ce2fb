"""PyTorch's caching allocator on one card: its settings, its limit, and what it has taken."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch

from partitioner.runtime import private
from partitioner.runtime.constants import SMALL_POOL_BYTES, USEFUL_BYTES
from partitioner.runtime.spec.tensor_layout import BLOCK_BYTES

# An expandable segment is mapped in pages: kSmallBuffer and the large segment's size in c10/core/AllocatorConfig.h.
PAGE_BYTES = {"small": 2 << 20, "large": 20 << 20}

_ASKED = re.compile(r"Tried to allocate ([\d.]+) (bytes|KiB|MiB|GiB)")


class Stranded(NamedTuple):
    """Free memory that the allocator cannot give back, because it shares a page or a segment with someone's tensor."""

    scattered: int = 0
    useful: int = 0


class AllocatorSegment(NamedTuple):
    """Mapped memory in a row."""

    start: int
    stop: int
    blocks: list[tuple[int, int]]  # those that are taken, in order
    expandable: bool
    page: int

    def holes(self) -> list[tuple[int, int]]:
        edges = [self.start, *(edge for block in self.blocks for edge in block), self.stop]
        return [(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop]


def prefer_expandable_segments() -> bool:
    """Their free pages go back to the driver one by one, so a tensor never holds a whole segment in place.

    Returns whether new segments are expandable.
    """
    settings = private.allocator_settings()
    ours = sys.platform == "linux" and torch.version.hip is None and torch.cuda.get_allocator_backend() == "native"
    if ours and "expandable_segments" not in settings:
        # Setting one option puts the others back to their defaults, so the user's are given again.
        private.set_allocator_settings(",".join(filter(None, (settings.strip(" ,"), "expandable_segments:True"))))
    return ours and "expandable_segments:True" in private.allocator_settings().replace(" ", "")


def refused_bytes(error: BaseException) -> int:
    """The size of the request that an out-of-memory error is for."""
    asked = _ASKED.search(str(error))
    return int(float(asked[1]) * 1024 ** "bKMG".index(asked[2][0])) if asked else 0


class TorchAllocator:
    """Reads the statistics and the segments of PyTorch's allocator, and sets its limit."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.total_bytes = torch.cuda.mem_get_info(device)[1]
        self._limits = torch.cuda.get_allocator_backend() == "native"
        self._users_fraction: float | None = None  # while ours is in force
        self._earlier_peaks = 0, 0

    def stats(self) -> dict[str, Any]:
        return torch.cuda.memory_stats_as_nested_dict(self.device)

    def reserved_bytes(self) -> int:
        return int(self.stats()["reserved_bytes"]["all"]["current"])

    def peaks(self) -> tuple[int, int]:
        """Allocated, and reserved."""
        stats, (allocated, reserved) = self.stats(), self._earlier_peaks
        return max(allocated, stats["allocated_bytes"]["all"]["peak"]), max(
            reserved, stats["reserved_bytes"]["all"]["peak"]
        )

    def reset_peaks(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)
        self._earlier_peaks = 0, 0

    def others_bytes(self, own_bytes: int, own_count: int) -> int:
        """What all but our allocations take, with the most that rounding can add to each."""
        stats = self.stats()
        # The cudaMallocAsync allocator leaves the requested bytes, and the count, at zero.
        used = stats["requested_bytes"]["all"]["current"] or stats["allocated_bytes"]["all"]["current"]
        return int(max(0, used - own_bytes) + BLOCK_BYTES * max(0, stats["allocation"]["all"]["current"] - own_count))

    def _segments(self, stream: int | None = None) -> Iterator[AllocatorSegment]:
        for entry in torch.cuda.memory_snapshot(include_traces=False) if self._limits else ():
            usual = stream is None or (entry["stream"] == stream and not any(entry["segment_pool_id"]))
            if entry["device"] == self.device.index and usual:
                start, page = entry["address"], PAGE_BYTES[entry["segment_type"]]
                taken = [(b["address"], b["address"] + b["size"]) for b in entry["blocks"] if b["state"] != "inactive"]
                yield AllocatorSegment(start, start + entry["total_size"], taken, entry["is_expandable"], page)

    def large_segments(self) -> list[AllocatorSegment]:
        """Those that a large request on the current stream is served from."""
        segments = self._segments(private.current_raw_stream(self.device.index))
        return [segment for segment in segments if segment.page == PAGE_BYTES["large"]]

    def stranded(self, own: Collection[int]) -> Stranded:
        """If the allocations at the `own` addresses were gone."""
        holes: dict[int, list[int]] = {page: [] for page in PAGE_BYTES.values()}
        for segment in self._segments():
            base, page, others = segment.start, segment.page, [b for b in segment.blocks if b[0] not in own]
            for start, stop in segment._replace(blocks=others).holes() if others else ():
                whole = max(0, (stop - base) // page + (base - start) // page) if segment.expandable else 0
                holes[page].append(stop - start - whole * page)
        small, large = holes.values()
        useful = sum(hole for hole in large if hole >= USEFUL_BYTES)
        return Stranded(sum(large) - useful + max(0, sum(small) - SMALL_POOL_BYTES), useful)

    def free_bytes(self) -> int:
        """That it could still reserve, but for our own limit."""
        return min(torch.cuda.mem_get_info(self.device)[0], self.users_limit() - self.reserved_bytes())

    def users_limit(self) -> int:
        return int(self._fraction() * self.total_bytes)

    @contextlib.contextmanager
    def limited(self, nbytes: int | None) -> Iterator[None]:
        """Rather than reserve more than `nbytes`, it gives back what it has cached, and then raises.

        None lifts an outer limit of ours. One that the user has set always holds.
        """
        if not self._limits:
            yield
            return
        before, outer = torch.cuda.get_per_process_memory_fraction(self.device), self._users_fraction
        users = self._users_fraction = self._fraction()
        wanted = users if nbytes is None else min(users, max(nbytes, 1) / self.total_bytes)
        torch.cuda.set_per_process_memory_fraction(wanted, self.device)
        try:
            yield
        finally:
            self._users_fraction = outer
            torch.cuda.set_per_process_memory_fraction(before, self.device)

    def _fraction(self) -> float:
        if self._users_fraction is not None:
            return self._users_fraction
        return float(torch.cuda.get_per_process_memory_fraction(self.device)) if self._limits else 1.0

    @contextlib.contextmanager
    def measuring(self, taken: list[int], exactly: bool) -> Iterator[None]:
        """Add to `taken` what the work inside allocates and does not keep.

        That counts memory twice if the work frees it and takes it again, unless it is measured `exactly`, which
        resets PyTorch's record of the peak.
        """
        if exactly:
            self._earlier_peaks = self.peaks()
            torch.cuda.reset_peak_memory_stats(self.device)
        before = self.stats()["allocated_bytes"]["all"]
        yield
        after = self.stats()["allocated_bytes"]["all"]
        taken.append(min(after["freed"] - before["freed"], after["peak"] - after["current"]))
