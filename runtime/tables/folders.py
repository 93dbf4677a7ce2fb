"""The folders of tables' working copies. Each is locked while its process lives, and a later table removes it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
import zlib
from pathlib import Path

from partitioner.runtime.disk.spill import is_remote

PREFIX = "partitioner-rows-"
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
IDLE_SECONDS = 7 * 24 * 3600  # after which another machine's folder is taken to be dead, if it is not locked either


def claim(directory: Path) -> tuple[str, int]:
    """A new folder, and the descriptor that locks it."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    turn, own = _locked(directory, wait=True), f"{PREFIX}{kernel_id()}-"
    try:
        shared = is_remote(directory)
        for other in directory.glob(f"{PREFIX}*"):
            with contextlib.suppress(OSError):
                os.close(_locked(other, wait=False))
                if shared and not other.name.startswith(own):  # a folder's lock is seen only by its own machine
                    _check_abandoned(other)
                shutil.rmtree(other)
        folder = tempfile.mkdtemp(prefix=own, dir=directory)
        return folder, _locked(Path(folder), wait=False)
    finally:
        os.close(turn)


def kernel_id() -> str:
    """Containers on one machine have names of their own, and share its locks."""
    return f"{zlib.crc32(BOOT_ID.read_bytes() if BOOT_ID.exists() else os.fsencode(os.uname().nodename)):08x}"


def _check_abandoned(folder: Path) -> None:
    """RocksDB locks a file, which most network file systems show to every machine, though not all."""
    if time.time() - max(path.stat().st_mtime for path in (folder, *folder.iterdir())) < IDLE_SECONDS:
        raise BlockingIOError
    with (folder / "LOCK").open("ab") as file:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _locked(folder: Path, wait: bool) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
