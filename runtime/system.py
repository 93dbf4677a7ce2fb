"""The process's RAM: how much there is, how much is in use, and pages that go back to the system when freed."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import itertools
import mmap
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from platformdirs.unix import Unix

from partitioner.runtime.constants import USABLE_SHARE
from partitioner.runtime.spec.sizes import PAGE, whole_pages

HUGE_PAGE = 2 << 20
MADV_DONTNEED = getattr(mmap, "MADV_DONTNEED", 0)
MADV_DONTFORK = getattr(mmap, "MADV_DONTFORK", 0)
MADV_PAGEOUT = 21  # reclaim pages now. Unlike MADV_DONTNEED it never loses what was written to them.
TAPE_OBJECTS = 500_000  # about what 20,000 recorded ops keep alive
USER_FOLDERS = Unix("partitioner")  # the XDG ones on every system, so that the docs can name them
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


class _ControlGroup(NamedTuple):
    """A control group's files, and the entries of its `memory.stat`."""

    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, ...]  # the system takes it back when the group needs the room
    unwritten: tuple[str, ...]  # the part of it that must first go to disk


_CGROUP_V1 = _ControlGroup(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
    ("total_dirty", "total_writeback"),
)
# Past `memory.high` a group is not killed, but is slowed to a crawl.
_CGROUP_V2 = _ControlGroup(
    ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"), ("file_dirty", "file_writeback")
)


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


def absent_bytes(address: int, nbytes: int) -> int:
    """Of a range that starts a page, the pages that are not resident."""
    pages = (ctypes.c_char * (whole_pages(nbytes) // PAGE))()
    if _LIBC is None or _LIBC.mincore(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), pages):
        return 0
    return pages.raw.count(0) * PAGE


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


@functools.cache
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def resident_bytes() -> int:
    return _process(os.getpid()).memory_info().rss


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
        files, group = _CGROUP_V1 if controllers else _CGROUP_V2, Path(name.lstrip("/"))
        folders = (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))
        for folder, limit_file in itertools.product(folders, files.limits):
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                limit, usage = (int((folder / file).read_text()) for file in (limit_file, files.usage))
                stat = _table(folder / "memory.stat")
                cache, unwritten = (sum(stat.get(key, 0) for key in keys) for keys in (files.cache, files.unwritten))
                yield limit, limit - usage + max(0, cache - unwritten)


def system_bytes(root: Path = Path("/")) -> tuple[int, int]:
    """All RAM, and what is available now, under any container's limits."""
    machine = psutil.virtual_memory()
    totals, available = zip((machine.total, machine.available), *_cgroups(root), strict=True)
    return min(totals), max(0, min(available))


def local_processes() -> int:
    """How many of the job's processes this machine has. SLURM's `srun` may start several torchruns on it."""
    by_torchrun, node = (os.environ.get(name, "") for name in ("LOCAL_WORLD_SIZE", "SLURM_NODEID"))
    # Such as "4(x2),3". Only a step sets it: a batch script that calls no `srun` is one process, whatever it asked for.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    ends = itertools.accumulate(int(nodes or 1) for _, nodes in runs)
    position = int(node) if node.isdecimal() else 0
    tasks = next((int(tasks) for (tasks, _), end in zip(runs, ends, strict=True) if position < end), 1)
    workers = int(by_torchrun) if by_torchrun.isdecimal() else 1
    # A script under `srun` often sets torchrun's variables itself, and they then count the same processes.
    return max(1, tasks * workers if "TORCHELASTIC_RUN_ID" in os.environ else max(tasks, workers))


def share_bytes() -> int:
    """What this process may take by default."""
    return int(system_bytes()[1] * USABLE_SHARE) // local_processes()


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
