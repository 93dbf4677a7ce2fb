"""The rows in RAM. A key may be in any of the ways of one set, and the least used gives way."""

from __future__ import annotations

import numpy as np

from partitioner.runtime.tables.rows import Array, kernel, mixed

WAYS = 16
_KEY, _USES, _TIME, _DIRTY = range(4)  # a place with no uses is empty
RECENT = 2  # lookups. A row that one of these used goes last, since its update or its batch is about to come.


class Cache:
    """A set-associative cache of a table's rows."""

    def __init__(self, columns: int, nbytes: int) -> None:
        places = max(1, nbytes // (4 * columns + 32))
        ways = min(WAYS, places)
        self._tags = np.zeros((places // ways, 4, ways), np.int64)
        self._rows = np.zeros((places // ways, ways, columns), np.float32)
        self.time = RECENT + 1

    def get(self, keys: Array, counts: bool) -> tuple[Array, Array]:
        """The rows, and the positions of those that are not here. `counts` is whether this is a use."""
        rows = np.empty((len(keys), self._rows.shape[2]), np.float32)
        return rows, _get(self._tags, self._rows, keys, rows, self.time, counts)

    def put(self, keys: Array, rows: Array, dirty: bool) -> tuple[Array, Array]:
        """The changed rows that had to leave. A key may be among them twice, and the later is the newer."""
        gone_keys, gone = np.empty_like(keys), np.empty_like(rows)
        count = _put(self._tags, self._rows, keys, rows, self.time, dirty, gone_keys, gone)
        return gone_keys[:count], gone[:count]

    def changed(self, sets: slice) -> tuple[Array, Array]:
        dirty = self._tags[sets, _DIRTY] != 0
        return self._tags[sets, _KEY][dirty], self._rows[sets][dirty]

    def mark_clean(self, sets: slice) -> None:
        self._tags[sets, _DIRTY] = 0

    def __len__(self) -> int:
        """In sets."""
        return len(self._tags)


@kernel
def _find(tags: Array, key: int) -> tuple[int, int]:
    number = np.int64(mixed(key, 4) % np.uint64(len(tags)))
    for way in range(tags.shape[2]):
        if tags[number, _KEY, way] == key and tags[number, _USES, way]:
            return number, way  # type: ignore[return-value]
    return number, -1  # type: ignore[return-value]


@kernel
def _get(tags: Array, held: Array, keys: Array, rows: Array, time: int, counts: bool) -> Array:
    missing, count = np.empty(len(keys), np.int64), 0
    for i in range(len(keys)):
        number, way = _find(tags, keys[i])
        if way < 0:
            missing[count] = i
            count += 1
            continue
        tags[number, _USES, way] += counts
        tags[number, _TIME, way] = time
        for j in range(rows.shape[1]):
            rows[i, j] = held[number, way, j]
    return missing[:count]


@kernel
def _put(
    tags: Array, held: Array, keys: Array, rows: Array, time: int, dirty: bool, gone_keys: Array, gone: Array
) -> int:
    count = 0
    for i in range(len(keys)):
        number, way = _find(tags, keys[i])
        own = tags[number]
        if way < 0:
            least = 1 << 62
            for other in range(own.shape[1]):
                worth = own[_USES, other] + (1 << 61) * (own[_TIME, other] + RECENT >= time)
                if worth < least:
                    way, least = other, worth
            if own[_DIRTY, way]:
                gone_keys[count] = own[_KEY, way]
                for j in range(rows.shape[1]):
                    gone[count, j] = held[number, way, j]
                count += 1
            # A newcomer starts from the count of the row that left, so rows that were once popular age.
            own[_KEY, way], own[_USES, way], own[_DIRTY, way] = keys[i], max(own[_USES, way], 1), 0
        own[_TIME, way] = time
        own[_DIRTY, way] |= dirty
        for j in range(rows.shape[1]):
            held[number, way, j] = rows[i, j]
    return count
