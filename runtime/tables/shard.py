"""One process's rows of a table, in its two tiers."""

from __future__ import annotations

import collections
import errno
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from partitioner.runtime.constants import SLACK_SHARE, STORE_SHARE
from partitioner.runtime.disk import mapped
from partitioner.runtime.disk.spill import default_directory, nameless_file
from partitioner.runtime.tables import rows, saved
from partitioner.runtime.tables.cache import WAYS, Cache
from partitioner.runtime.tables.rows import Array, Rates, Spec
from partitioner.runtime.tables.store import AT_A_TIME, Store


class Setup(NamedTuple):
    """What a process needs to know to hold its rows of a table."""

    spec: Spec
    ram_bytes: int
    directory: Path | None


class Gradients(NamedTuple):
    """The gradients that one process sends for the rows that another holds."""

    keys: Array
    values: Array
    finite: bool  # all of the process's, of which these are a part
    rates: Rates


class Shard:
    """A disk that fails loses nothing: what could not be applied or written waits, and the next call tries again."""

    def __init__(self, setup: Setup, position: int = 0, count: int = 1) -> None:
        self.setup, self.spec, self._position, self._count = setup, setup.spec, position, count
        self.served: collections.Counter[str] = collections.Counter()  # distinct rows, by where they were
        self._cache, self._store = self._new_cache(), self._new_store()
        self._unwritten: list[tuple[Array, Array]] = []
        self._unapplied: collections.deque[tuple[Array, Array, Rates]] = collections.deque()
        self._warmed = np.empty(0, np.int64)

    def _new_cache(self) -> Cache:
        total = self.setup.ram_bytes
        return Cache(self.spec.columns, total - total // STORE_SHARE - total // SLACK_SHARE)

    def _new_store(self) -> Store:
        return Store(
            self.spec.columns, self.setup.directory or default_directory(), self.setup.ram_bytes // STORE_SHARE
        )

    # What a round asks for. Each takes one request from every process that trains.

    def look_up(self, requests: Sequence[Array]) -> list[Array]:
        keys, places = rows.distinct(np.concatenate(requests))
        self._catch_up()
        self._cache.time += 1
        found, absent = self._get(keys, use=True)
        # A row that a prefetch brought has been counted already.
        self.served["ram"] += len(keys) - absent - self._take_warmed(keys)
        weights = found[:, : self.spec.width]
        if len(requests) == 1:
            return [weights if len(keys) == len(places) else weights[places]]
        return np.split(weights[places], np.cumsum([len(request) for request in requests[:-1]]))

    def warm(self, requests: Sequence[Array]) -> None:
        """It only fills the cache, which updates go through, so nothing that it brings can be stale."""
        self._catch_up()
        keys = rows.distinct(np.concatenate(requests))[0]
        missing = keys[self._cache.get(keys, False)[1]]
        self._bring(missing, count=True)
        self._warmed = missing

    def update(self, requests: Sequence[Gradients]) -> None:
        """With the mean of the processes' gradients, unless one of those has overflowed."""
        if all(request.finite for request in requests):
            keys, places = rows.distinct(np.concatenate([request.keys for request in requests]))
            values = np.concatenate([request.values for request in requests])
            self._unapplied.append((keys, rows.summed(values, places, len(keys), 1 / len(requests)), requests[0].rates))
        self._catch_up()

    def count(self, resets: Sequence[bool]) -> list[collections.Counter[str]]:
        served = self.served.copy()
        if any(resets):
            self.served.clear()
        return [served] * len(resets)

    def save(self, requests: Sequence[Path]) -> None:
        saved.write(path := requests[0].with_suffix(f".{self._position}"), self.everything())
        try:
            collections.deque(saved.read(path, self.spec.columns), 0)
        except ValueError as error:
            raise OSError(errno.EIO, f"{path.name} does not hold what was written to it") from error

    def load(self, requests: Sequence[Iterable[Path | tuple[Array, Array]]]) -> None:
        """From files, or from keys and rows. If it raises, the old rows stay."""
        store, columns = self._new_store(), self.spec.columns
        blocks = (b for part in requests[0] for b in (saved.read(part, columns) if isinstance(part, Path) else [part]))
        for keys, values in blocks:
            own = rows.holders_of(keys, self._count) == self._position
            store.put(keys[own], values[own])
        self._store.close()
        self._store, self._cache, self._unwritten = store, self._new_cache(), []
        self._unapplied.clear()

    def gather(self, requests: Sequence[int]) -> list[list[tuple[Array, Array]] | None]:
        """Every row, or None if they are more than so many bytes."""
        blocks, nbytes = [], 0
        for block in self.everything():
            blocks.append(block)
            if (nbytes := nbytes + block[1].nbytes) > requests[0]:
                return [None] * len(requests)
        return [blocks] * len(requests)

    def copy_to_file(self, requests: Sequence[bytes]) -> list[torch.Tensor]:
        """These bytes and then every record, as a tensor whose memory is a file's. It is for a table of one process."""
        directory = self.setup.directory or default_directory()
        with nameless_file(directory) as file:
            mapped.append(file, memoryview(requests[0]), directory)
            for block in self.everything():
                mapped.append(file, rows.records(*block).data, directory)
            return [mapped.of_file(file, file.tell())]

    # The tiers

    def everything(self) -> Iterator[tuple[Array, Array]]:
        self._catch_up()
        for first in range(0, len(self._cache), AT_A_TIME // WAYS):
            sets = slice(first, first + AT_A_TIME // WAYS)
            self._store.put(*self._cache.changed(sets))
            self._cache.mark_clean(sets)
        return self._store.everything()

    def _take_warmed(self, keys: Array) -> int:
        warmed, self._warmed = self._warmed, self._warmed[:0]
        return len(keys) + len(warmed) - len(rows.distinct(np.concatenate([keys, warmed]))[0]) if len(warmed) else 0

    def _get(self, keys: Array, use: bool) -> tuple[Array, int]:
        found, missing = self._cache.get(keys, use)
        absent = keys[missing]
        if use and len(self._warmed) and len(absent):  # a cache too small to keep them: they count as read twice
            self._warmed = np.setdiff1d(self._warmed, absent, assume_unique=True)
        found[missing] = self._bring(absent, count=use)
        return found, len(missing)

    def _bring(self, keys: Array, count: bool) -> Array:
        stored, values = self._store.get(keys)
        found = np.empty((len(keys), self.spec.columns), np.float32)
        new = np.ones(len(keys), bool)
        new[stored] = False
        found[stored], found[new] = values, rows.new_rows(self.spec, keys[new])
        if count:
            self.served.update({"disk": len(values), "new": len(keys) - len(values)})
        self._unwritten.append(self._cache.put(keys, found, dirty=False))
        self._write_out()
        return found

    def _write_out(self) -> None:
        while self._unwritten:
            self._store.put(*self._unwritten[0])
            del self._unwritten[0]

    def _catch_up(self) -> None:
        self._write_out()
        while self._unapplied:
            keys, grads, rates = self._unapplied[0]
            found = self._get(keys, use=False)[0]
            rows.update(self.spec, found, grads, rates)
            self._unwritten.append(self._cache.put(keys, found, dirty=True))
            self._unapplied.popleft()
            self._write_out()
