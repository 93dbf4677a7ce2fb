"""A schedule's peaks in each tier, as a function of its values' sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from partitioner.passes.schedule.build import Schedule
from partitioner.runtime.spec.sizes import PAGE
from partitioner.runtime.spec.tensor_layout import BLOCK_BYTES


class Footprint(NamedTuple):
    """The most that a schedule holds in each tier."""

    peak_bytes: int
    host_peak_bytes: int
    disk_peak_bytes: int
    disk_growth_bytes: int  # beyond what it held at the start


class Usage:
    """The arrivals and departures of values that the verifier has followed."""

    def __init__(
        self,
        schedule: Schedule,
        changes: Sequence[Sequence[tuple[int, int]]],
        given: Sequence[int],
        launches: Sequence[int],
    ) -> None:
        """For each tier, `changes` has a value and a sign, of which the first are `given` at the start.

        `launches` says for each step how many changes the device has had by then.
        """
        values, steps = schedule.program.values, schedule.program.steps
        self._places = {name: place for place, name in enumerate(values)}
        self._nbytes = np.array([value.nbytes for value in values.values()], np.int64)
        self._counted = np.array([not value.lent for value in values.values()], np.int64)
        self._changes = [
            np.array([(self._places[name], sign) for name, sign in tier], np.int64).reshape(-1, 2).T for tier in changes
        ]
        self._given, self._launches, self._copy_bytes = given, np.array(launches, np.int64), schedule.copy_bytes
        begins = [t * (not (t and steps[t - 1].joined)) for t in range(len(steps))]
        self._firsts = np.maximum.accumulate(np.array(begins, np.int64))  # of each step's joined launch

    def footprint(self, nbytes: Mapping[int, int], scratch: Sequence[int]) -> Footprint:
        """If some values had these bytes, and the steps this scratch."""
        sizes, known = self._nbytes.copy(), [name for name in nbytes if name in self._places]
        sizes[[self._places[name] for name in known]] = [nbytes[name] for name in known]
        pages = -(-sizes // PAGE) * PAGE
        each = -(-sizes // BLOCK_BYTES) * BLOCK_BYTES * self._counted, np.maximum(pages, PAGE), pages
        device, host, disk = (
            _totals(size[places] * signs) for size, (places, signs) in zip(each, self._changes, strict=True)
        )
        before = _totals(np.array(scratch, np.int64))
        during = device[self._launches] + before[1:] - before[self._firsts]
        peak, on_disk = int(during.max(initial=device.max())), int(disk.max())
        return Footprint(peak, int(host.max()) + self._copy_bytes, on_disk, on_disk - int(disk[self._given[-1]]))


def _totals(changes: np.ndarray) -> np.ndarray:
    """Before the first change, and after each."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(changes)])
