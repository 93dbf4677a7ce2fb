"""The rows on disk, in RocksDB. It is working space: it goes with the process, and checkpoints are copies."""

from __future__ import annotations

import collections
import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import rocksdict

from partitioner.runtime.spill import explained
from partitioner.runtime.tables.rows import Array

# On a shared file system, a folder's lock may be seen only by its own machine.
PREFIX = f"partitioner-rows-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"
MIN_BUFFER_BYTES = 1 << 20
AT_A_TIME = 4096  # keys


class Store:
    def __init__(self, columns: int, directory: Path, nbytes: int) -> None:
        """`nbytes` is the RAM for its write buffers, indices and filters."""
        self._directory, self._row = directory, np.dtype((np.void, 4 * columns))
        self._columns = columns
        with self._errors("make a table's folder"):
            folder, lock = _own_folder(directory)
            self._db: Any = rocksdict.Rdict(folder, _options(max(nbytes // 4, MIN_BUFFER_BYTES)))
        self._unlogged: Any = rocksdict.WriteOptions()
        self._unlogged.disable_wal = True  # type: ignore[method-assign, assignment]
        self.close = weakref.finalize(self, _remove, self._db, folder, lock, os.getpid())

    @contextlib.contextmanager
    def _errors(self, doing: str) -> Iterator[None]:
        with explained(doing, self._directory):
            try:
                yield
            except Exception as error:
                if type(error) is not Exception:  # which is what the binding raises
                    raise
                raise OSError(errno.ENOSPC if "No space" in str(error) else errno.EIO, str(error)) from None

    def get(self, keys: Array) -> tuple[Array, Array]:
        """The positions of those that are here, and their rows."""
        found: list[Any] = []
        order = in_order(keys)
        with self._errors("read a table's rows"):
            for first in range(0, len(keys), AT_A_TIME):
                found += self._db[_names(keys[order[first : first + AT_A_TIME]])]
        return order[np.fromiter(map(bool, found), bool, len(found))], self._rows(filter(None, found))

    def put(self, keys: Array, rows: Array) -> None:
        """Of a key that comes twice, the later row stays."""
        order = in_order(keys)
        keys, rows = keys[order], rows[order]
        with self._errors("write a table's rows"):
            for first in range(0, len(keys), AT_A_TIME):
                part, batch = slice(first, first + AT_A_TIME), rocksdict.WriteBatch(raw_mode=True)
                values = np.ascontiguousarray(rows[part], "<f4").view(self._row).ravel().tolist()
                collections.deque(map(batch.put, _names(keys[part]), values), 0)
                self._db.write(batch, self._unlogged)

    def everything(self) -> Iterator[tuple[Array, Array]]:
        with self._errors("read a table's rows"):
            items = _items(self._db)
            while pairs := list(itertools.islice(items, AT_A_TIME)):
                names, values = zip(*pairs, strict=True)
                yield np.frombuffer(b"".join(names), ">i8").astype(np.int64), self._rows(values)

    def _rows(self, values: Any) -> Array:
        return np.frombuffer(b"".join(values), "<f4").reshape(-1, self._columns)


def _items(db: Any) -> Iterator[tuple[bytes, bytes]]:
    """The binding's own `items` ends without a word at a block that cannot be read."""
    cursor = db.iter()
    cursor.seek_to_first()
    while cursor.valid():
        yield cursor.key(), cursor.value()
        cursor.next()
    cursor.status()


def in_order(keys: Array) -> Array:
    """Positions that sort them as the store does, so that neighbours share its searches."""
    return keys.view(np.uint64).argsort(kind="stable")


def _names(keys: Array) -> Any:
    return keys.astype(">i8").view("V8").tolist()


def _options(buffer_bytes: int) -> Any:
    """Two write buffers, and twice as much for the pieces of indices and filters that are in use."""
    blocks = rocksdict.BlockBasedOptions()
    blocks.set_bloom_filter(10, False)
    blocks.set_block_cache(rocksdict.Cache(2 * buffer_bytes))
    blocks.set_index_type(rocksdict.BlockBasedIndexType.two_level_index_search())
    blocks.set_partition_filters(True)
    blocks.set_cache_index_and_filter_blocks(True)
    options = rocksdict.Options(raw_mode=True)
    options.set_block_based_table_factory(blocks)
    options.set_compression_type(rocksdict.DBCompressionType.none())
    options.set_write_buffer_size(buffer_bytes)
    options.set_max_write_buffer_number(2)
    options.set_max_open_files(256)
    return options


def _own_folder(directory: Path) -> tuple[str, int]:
    """Each is locked while its process lives, so those that a killed one left can be told, and are removed."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    turn = _locked(directory, wait=True)
    try:
        for other in directory.glob(f"{PREFIX}*"):
            with contextlib.suppress(OSError):
                os.close(_locked(other, wait=False))
                shutil.rmtree(other)
        folder = tempfile.mkdtemp(prefix=PREFIX, dir=directory)
        return folder, _locked(Path(folder), wait=False)
    finally:
        os.close(turn)


def _locked(folder: Path, wait: bool) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove(db: Any, folder: str, lock: int, pid: int) -> None:
    if os.getpid() == pid:  # not in a DataLoader's worker
        with contextlib.suppress(Exception):
            db.close()
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lock)
