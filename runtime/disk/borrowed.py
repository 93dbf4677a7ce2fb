"""Values that stay where a checkpoint has them, in place of a copy in a spill file. Its files are only read."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import errno
import itertools
import os
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from partitioner.runtime.constants import PART_BYTES
from partitioner.runtime.disk.spill import Extent, SpillFile
from partitioner.runtime.spec.sizes import PAGE, whole_pages
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.runtime.system import map_pages

COPIED_BYTES = 1 << 20  # at a time, into a spill file


class CheckpointFile:
    """It is held open, so it may be moved, deleted or replaced. Writing over it is found out."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("rb", buffering=0)
        self.checksums: dict[tuple[int, int], int] = {}  # of the runs that are borrowed, by offset and length
        self._stamp, self._lock = self._now(), threading.Lock()
        weakref.finalize(self, self._file.close)
        self._direct: int | None = None  # the same file, for direct I/O
        with contextlib.suppress(AttributeError, OSError):
            direct = os.open(f"/proc/self/fd/{self._file.fileno()}", os.O_RDONLY | os.O_DIRECT)
            weakref.finalize(self, os.close, direct)
            os.preadv(direct, [map_pages(PAGE)], 0)
            self._direct = direct
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # or each tail would read ahead

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def parts(self, offset: int, nbytes: int) -> Iterator[bytes]:
        for start in range(offset, offset + nbytes, PART_BYTES):
            yield os.pread(self._file.fileno(), min(PART_BYTES, offset + nbytes - start), start)

    def read(self, offset: int, target: memoryview) -> None:
        done = self._read_directly(offset, target)
        done += self._read_through_the_cache(offset + done, target[done:])
        if done < len(target) or not self._is_unchanged():
            raise OSError(
                errno.ESTALE,
                f"{self.path} was written over while partitioner was reading weights from it. Load the model again. "
                "To replace a checkpoint that is in use, write a new file and rename it, as safetensors does",
            )

    def _read_directly(self, offset: int, target: memoryview) -> int:
        """All but a tail of about a page, if it can. Returns the bytes that are in place.

        A run starts anywhere in a page of the file, so whole pages are read and then moved down to the target's start.
        """
        if self._direct is None or len(target) < 2 * PAGE:
            return 0
        address = ctypes.addressof(ctypes.c_char.from_buffer(target))
        first, skew = -address % PAGE, offset % PAGE
        pages = target[first : first + (len(target) - first) // PAGE * PAGE]
        done = max(0, os.preadv(self._direct, [pages], offset - skew) - skew)
        ctypes.memmove(address, address + first + skew, done)
        return done

    def _read_through_the_cache(self, offset: int, target: memoryview) -> int:
        done, descriptor = 0, self._file.fileno()
        while done < len(target) and (count := os.preadv(descriptor, [target[done:]], offset + done)):
            done += count
        if done and self._direct is None and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, offset, done, os.POSIX_FADV_DONTNEED)
        return done

    def _is_unchanged(self) -> bool:
        """A later time may only mean that someone has touched it."""
        with self._lock:
            if (stamp := self._now()) != self._stamp:
                for run, checksum in list(self.checksums.items()):
                    found = 0
                    for part in self.parts(*run):
                        found = zlib.crc32(part, found)
                    if found != checksum:
                        return False
                self._stamp = stamp
        return True


Source = tuple[CheckpointFile, int, int]  # with an offset and a length


def _joined(sources: Sequence[Source]) -> list[Source]:
    """Runs that follow each other in a file are read as one."""
    runs: list[Source] = []
    for file, offset, length in sources:
        if runs and runs[-1][0] is file and runs[-1][1] + runs[-1][2] == offset:
            runs[-1] = file, runs[-1][1], runs[-1][2] + length
        else:
            runs.append((file, offset, length))
    return runs


class Borrowed(Extent):
    """An extent whose bytes are some runs of checkpoints' files, one after another."""

    __slots__ = ("__weakref__", "_starts", "sources")

    def __init__(self, file: SpillFile, sources: Sequence[Source], whole: Borrowed | None = None) -> None:
        """`file` is where it goes if it is to be written."""
        sources = sources if whole else _joined(sources)
        lengths = (length for *_, length in sources)
        self._starts: list[int] = whole._starts if whole else list(itertools.accumulate(lengths, initial=0))
        self.sources = sources
        super().__init__(file, (), self._starts[-1], parent=whole)

    def window(self, start: int, nbytes: int, box: TensorLayout | None = None) -> Extent:
        window = Borrowed(self.file, self.sources, self)
        window.offset, window.nbytes, window.box = self.offset + start, nbytes, box
        return window

    def read(self, start: int, pages: memoryview) -> None:
        for place in range(bisect.bisect(self._starts, start) - 1, len(self.sources)):
            (file, offset, length), skipped = self.sources[place], max(0, start - self._starts[place])
            file.read(offset + skipped, pages[: length - skipped])
            if not len(pages := pages[length - skipped :]):
                return

    def write(self, start: int, pages: memoryview) -> None:
        raise OSError(errno.EROFS, "partitioner never writes to a checkpoint. This is a bug in partitioner")

    def copied(self) -> Extent:
        """The same bytes in the spill file."""
        extent, buffer = self.file.allocate(self.nbytes), memoryview(map_pages(COPIED_BYTES))
        for start in range(0, self.nbytes, COPIED_BYTES):
            self.read(start, pages := buffer[: whole_pages(self.nbytes - start)])
            extent.write(start, pages)
        return extent
