"""Files that are known to hold what was written to them, and to give what their checksum was taken of."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BLOCK_BYTES = 256 << 10


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(functools.partial(file.read, BLOCK_BYTES), b"")


class Scanned:
    """A file that has been read once. A second reading is held to the first, block by block."""

    def __init__(self, path: Path) -> None:
        self.path, self.nbytes, self.sums, digest = path, 0, list[int](), hashlib.sha256()
        for block in _blocks(path):
            digest.update(block)
            self.sums.append(zlib.crc32(block))
            self.nbytes += len(block)
        self.checksum = digest.hexdigest()

    @contextlib.contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        with self.path.open("rb") as file:
            yield io.BufferedReader(_Again(self, file))


class _Again(io.RawIOBase):
    """Reads a file a second time, and checks each block against what the first reading found."""

    def __init__(self, scanned: Scanned, file: Any) -> None:
        self._scanned, self._file, self._position = scanned, file, 0
        self._block = -1, b""

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._scanned.nbytes)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._scanned.nbytes:
            return 0
        number, start = divmod(self._position, BLOCK_BYTES)
        if self._block[0] != number:
            self._file.seek(number * BLOCK_BYTES)
            if zlib.crc32(data := self._file.read(BLOCK_BYTES)) != self._scanned.sums[number]:
                raise OSError(errno.EIO, f"{self._scanned.path.name} does not give the same bytes twice")
            self._block = number, data
        part = memoryview(self._block[1])[start : start + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


@contextlib.contextmanager
def written(path: Path) -> Iterator[Any]:
    """A file to write from start to end, which is then read back."""
    with path.open("wb") as file:
        yield (summing := _Summing(file))
    if functools.reduce(lambda total, block: zlib.crc32(block, total), _blocks(path), 0) != summing.total:
        raise OSError(errno.EIO, f"{path.name} does not hold what was written to it")


class _Summing:
    """A file that keeps a checksum of what is written to it."""

    def __init__(self, file: Any) -> None:
        self._file, self.total = file, 0

    def write(self, data: Any) -> Any:
        self.total = zlib.crc32(data, self.total)
        return self._file.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
