"""The rows on disk, in RocksDB. It is working space: it goes with the process, and checkpoints are copies."""

from __future__ import annotations

import collections
import contextlib
import errno
import itertools
import os
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import rocksdict

from partitioner.runtime.disk.spill import explained
from partitioner.runtime.tables import folders
from partitioner.runtime.tables.rows import Array

MIN_BUFFER_BYTES = 1 << 20
AT_A_TIME = 4096  # keys
BUFFERS = 2  # that RocksDB fills before it has to wait for one to be written


class Store:
    """After one failed write RocksDB takes no more. The rows that it had not written are then taken out of its buffers,
    and put again once it has been reopened.
    """

    def __init__(self, columns: int, directory: Path, nbytes: int) -> None:
        """`nbytes` is the RAM for its write buffers, indices and filters."""
        self._directory, self._row = directory, np.dtype((np.void, 4 * columns))
        self._columns = columns
        self._buffer_bytes = max(nbytes // 4, MIN_BUFFER_BYTES)
        with self._errors("make a table's folder"):
            self._folder, lock = folders.claim(directory)
        self._open: list[Any] = []  # the database, unless it has failed
        self.close = weakref.finalize(self, _remove, self._open, self._folder, lock, os.getpid())
        self._unlogged: Any = rocksdict.WriteOptions()
        self._unlogged.disable_wal = True  # type: ignore[method-assign, assignment]
        # The keys that were put last, which are more than the buffers can hold.
        self._recent: collections.deque[Array] = collections.deque()
        self._recent_rows, self._most_recent = 0, (BUFFERS + 1) * (self._buffer_bytes // (4 * columns) + 1 + AT_A_TIME)
        self._rescued: tuple[Array, Array] | None = None
        self._failed = False
        with self._errors("make a table's folder"):
            self.database()

    def database(self) -> Any:
        if self._failed:
            if self._rescued is None:
                keys = np.unique(np.concatenate([np.empty(0, np.int64), *self._recent]))
                positions, rows = self._get(self._open[0], keys)
                self._rescued = keys[positions], rows
            _close(self._open)
            self._failed = False
        if not self._open:
            self._open.append(rocksdict.Rdict(self._folder, _options(self._buffer_bytes)))
            if self._rescued is not None:
                self._put(self._open[0], *self._rescued)
                self._rescued = None
        return self._open[0]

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
        with self._errors("read a table's rows"):
            return self._get(self.database(), keys)

    def _get(self, db: Any, keys: Array) -> tuple[Array, Array]:
        found: list[Any] = []
        order = in_order(keys)
        for first in range(0, len(keys), AT_A_TIME):
            found += db[_names(keys[order[first : first + AT_A_TIME]])]
        return order[np.fromiter(map(bool, found), bool, len(found))], self._rows(filter(None, found))

    def put(self, keys: Array, rows: Array) -> None:
        """Of a key that comes twice, the later row stays."""
        with self._errors("write a table's rows"):
            self._put(self.database(), keys, rows)

    def _put(self, db: Any, keys: Array, rows: Array) -> None:
        order = in_order(keys)
        for first in range(0, len(keys), AT_A_TIME):
            part, batch = order[first : first + AT_A_TIME], rocksdict.WriteBatch(raw_mode=True)
            values = np.ascontiguousarray(rows[part], "<f4").view(self._row).ravel().tolist()
            collections.deque(map(batch.put, _names(keys[part]), values), 0)
            self._failed = True
            db.write(batch, self._unlogged)
            self._failed = False
            self._recent.append(keys[part])
            self._recent_rows += len(part)
            while self._recent_rows - len(self._recent[0]) >= self._most_recent:
                self._recent_rows -= len(self._recent.popleft())

    def everything(self) -> Iterator[tuple[Array, Array]]:
        with self._errors("read a table's rows"):
            items = _items(self.database())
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
    options.set_max_write_buffer_number(BUFFERS)
    options.set_max_open_files(256)
    return options


def _close(databases: list[Any]) -> None:
    while databases:
        with contextlib.suppress(Exception):  # it tries to write its buffers, and closes whether or not it can
            databases.pop().close()


def _remove(databases: list[Any], folder: str, lock: int, pid: int) -> None:
    if os.getpid() == pid:  # not in a DataLoader's worker
        _close(databases)
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lock)
