"""A file of rows, format 1: `MAGIC`, then blocks, then an empty block. Everything is little-endian.

A block is its count of rows and a CRC-32 of the rest, as uint32s, then the int64 keys, then the float32 rows.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from partitioner.runtime.tables.rows import Array

MAGIC = b"partitioner rows 1\n"
MAX_BLOCK_ROWS = 4096
_HEAD = struct.Struct("<II")
Blocks = Iterable[tuple[Array, Array]]


def write(path: Path, blocks: Blocks) -> None:
    with path.open("wb") as file:
        file.write(MAGIC)
        for keys, rows in blocks:
            data = keys.astype("<i8").tobytes() + rows.astype("<f4").tobytes()
            file.write(_HEAD.pack(len(keys), zlib.crc32(data)) + data)
        file.write(_HEAD.pack(0, 0))
        file.flush()
        os.fsync(file.fileno())


def read(path: Path, columns: int) -> Iterator[tuple[Array, Array]]:
    if not path.is_file():
        raise ValueError(f"{path.parent} is damaged: {path.name} is not there.")
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise ValueError(f"{path} is damaged, or from a later release: it does not begin as rows of format 1 do.")
        while (head := file.read(_HEAD.size)) != _HEAD.pack(0, 0):
            count, checksum = _HEAD.unpack(head.ljust(_HEAD.size, b"\xff"))
            data = file.read(min(count, MAX_BLOCK_ROWS) * (8 + 4 * columns))
            if len(data) != count * (8 + 4 * columns) or zlib.crc32(data) != checksum:
                raise ValueError(f"{path} is damaged: it is cut short, or its rows do not match their checksum.")
            yield np.frombuffer(data, "<i8", count), np.frombuffer(data, "<f4", offset=8 * count).reshape(count, -1)
