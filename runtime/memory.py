"""The process's RAM: how much there is, how much is in use, and pages that go back to the system when freed."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20
MADV_DONTNEED = getattr(mmap, "MADV_DONTNEED", 0)
MADV_PAGEOUT = 21  # reclaim pages now. Unlike MADV_DONTNEED it never loses what was written to them.
TAPE_OBJECTS = 500_000  # about what 20,000 recorded ops keep alive
USABLE_SHARE = 0.8  # of available RAM, for a default budget. The rest is for the user's code and the system.
_UNKNOWN = 1 << 50
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
# The files with a group's limit and its use, and the entry of `memory.stat` that can be reclaimed.
_CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
_CGROUP_V2 = "memory.max", "memory.current", "inactive_file"


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE


def map_pages(nbytes: int) -> mmap.mmap:
    """Private, page-aligned memory, as direct I/O and pinning need. `malloc` would keep it when it is freed."""
    region = mmap.mmap(-1, max(PAGE, whole_pages(nbytes)), access=mmap.ACCESS_COPY)
    if nbytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel without them
            region.madvise(mmap.MADV_HUGEPAGE)
    return region


def storage_over(region: mmap.mmap, nbytes: int) -> torch.UntypedStorage:
    return torch.frombuffer(region, dtype=torch.uint8, count=nbytes).untyped_storage()


def advise(address: int, nbytes: int, advice: int) -> None:
    """`madvise` the pages that lie wholly inside a range."""
    start, end = whole_pages(address), (address + nbytes) // PAGE * PAGE
    if _LIBC is not None and start < end:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


def file_mappings() -> set[tuple[int, int]]:
    """The address and size of each private, writable mapping of a file, which is how checkpoints are read."""
    try:
        rows = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
    except OSError:
        return set()
    ranges = (row[0].split(b"-") for row in rows if row[1] == b"rw-p" and row[4] != b"0")
    return {(int(start, 16), int(end, 16) - int(start, 16)) for start, end in ranges}


def trim_heap() -> None:
    """Have glibc give back the memory that it keeps after `free`."""
    if hasattr(_LIBC, "malloc_trim") and _LIBC is not None:
        _LIBC.malloc_trim(0)


def resident_bytes() -> int:
    """The process's resident set, or zero where the system does not say."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read().split()[1]) * PAGE
    except OSError:
        return 0


def _table(path: Path) -> dict[str, int]:
    with contextlib.suppress(OSError):
        rows = (line.split() for line in path.read_text().splitlines())
        return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
    return {}


def peak_resident_bytes() -> int:
    return _table(Path("/proc/self/status")).get("VmHWM", 0) << 10


def reset_peak_resident() -> None:
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit, and what is left of it, of each control group that this process is in."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, usage_file, reclaimable = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(name.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                limit, usage = (int((folder / file).read_text()) for file in (limit_file, usage_file))
                yield limit, limit - usage + _table(folder / "memory.stat").get(reclaimable, 0)


def system_bytes(root: Path = Path("/")) -> tuple[int, int]:
    """All RAM, and what is available now, under any container's limits."""
    info = _table(root / "proc/meminfo")
    if "MemAvailable" in info:
        machine = info["MemTotal"] << 10, info["MemAvailable"] << 10
    else:
        total = os.sysconf("SC_PHYS_PAGES") * PAGE if hasattr(os, "sysconf") else _UNKNOWN
        machine = total, total // 2
    totals, available = zip(machine, *_cgroups(root), strict=True)
    return min(totals), max(0, min(available))


def share_bytes() -> int:
    """What this process may take by default. torchrun says how many others the machine has."""
    peers = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(system_bytes()[1] * USABLE_SHARE) // max(1, int(peers) if peers.isdecimal() else 1)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes millions of small objects, which the collector would walk again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def collector_slowed() -> Iterator[None]:
    """A tape outlives young collections, and so would bring on full ones, which walk every imported library."""
    young, *older = gc.get_threshold()
    slower = young and max(young, TAPE_OBJECTS)
    gc.set_threshold(slower, *older)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == slower:  # unless the step has set its own
            gc.set_threshold(young, *gc.get_threshold()[1:])
