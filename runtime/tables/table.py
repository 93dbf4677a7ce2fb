"""A table as its user sees it. One thread does its work in order, so a lookup follows every earlier update."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from partitioner.runtime.distributed.joining import rows_group
from partitioner.runtime.spec.errors import PeerError, UnsupportedError
from partitioner.runtime.tables import rows
from partitioner.runtime.tables.rounds import OPEN, Rounds
from partitioner.runtime.tables.rows import Array, Rates
from partitioner.runtime.tables.shard import Gradients, Setup

MAX_WAITING = 8  # updates and prefetches


class Line(NamedTuple):
    """The thread and the rounds through which tables' requests pass in order."""

    rounds: Rounds
    thread: ThreadPoolExecutor
    numbers: itertools.count[int]


def own_line() -> Line:
    return Line(Rounds(), ThreadPoolExecutor(1, "partitioner-table"), itertools.count())


@functools.cache
def jobs_line(servers: int) -> Line:
    """All of a job's tables share it, so that their rounds come in one order."""
    group = rows_group(servers)
    line = own_line()._replace(rounds=Rounds(group, group.size() - servers))

    @atexit.register
    def end() -> None:
        with contextlib.suppress(PeerError):
            line.thread.shutdown()
            line.rounds.end()

    return line


class Table:
    """Queues a table's lookups, prefetches and updates, and divides their keys among the processes."""

    def __init__(self, setup: Setup, line: Line) -> None:
        self.setup, self.spec, self._line, self._number = setup, setup.spec, line, next(line.numbers)
        self.holders, self._pid = len(line.rounds.holders), os.getpid()
        self.shared = len(line.rounds.trainers) > 1 or line.rounds.rank not in line.rounds.holders
        self._waiting: collections.deque[Future[Any]] = collections.deque()
        self._tell(OPEN, setup)
        if not self.shared:
            weakref.finalize(self, line.rounds.shards.pop, self._number)

    def look_up(self, keys: Array) -> Array:
        def work() -> Array:
            picks = self._picks(keys)
            answers = self._ask("look_up", [keys[pick] for pick in picks])
            if self.holders == 1:
                return answers[0]  # type: ignore[no-any-return]
            weights = np.empty((len(keys), self.spec.width), np.float32)
            for pick, answer in zip(picks, answers, strict=True):
                weights[pick] = answer
            return weights

        weights: Array = self._finish(work)
        return weights

    def warm(self, keys: Array) -> None:
        self._start(lambda: self._ask("warm", [keys[pick] for pick in self._picks(keys)]))

    def update(self, keys: Array, grads: Array, finite: bool, rates: Rates) -> None:
        self._start(
            lambda: self._ask("update", [Gradients(keys[p], grads[p], finite, rates) for p in self._picks(keys)])
        )

    def served(self, reset: bool) -> collections.Counter[str]:
        return sum(self._tell("count", reset), collections.Counter())

    def save(self, stem: Path) -> None:
        """Holder `i` writes the file with the suffix `.i`."""
        self._tell("save", stem.absolute())

    def load(self, source: Iterable[Path | tuple[Array, Array]]) -> None:
        self._tell("load", list(source) if self.shared else source)

    def copy_to_file(self, head: bytes) -> torch.Tensor:
        data: torch.Tensor = self._tell("copy_to_file", head)[0]
        return data

    def gather(self, most_bytes: int) -> list[tuple[Array, Array]] | None:
        parts = self._tell("gather", most_bytes // self.holders)
        return None if any(part is None for part in parts) else [block for part in parts for block in part]

    def _picks(self, keys: Array) -> Sequence[Any]:
        if self.holders == 1:
            return [slice(None)]
        holders = rows.holders_of(keys, self.holders)
        return np.split(holders.argsort(kind="stable"), np.bincount(holders, minlength=self.holders).cumsum()[:-1])

    def _ask(self, action: str, contents: Sequence[Any]) -> list[Any]:
        return self._line.rounds.ask(action, self._number, contents)

    def _tell(self, action: str, content: Any) -> list[Any]:
        answers: list[Any] = self._finish(lambda: self._ask(action, [content] * self.holders))
        return answers

    def _start(self, work: Callable[[], Any]) -> None:
        """If it fails, a later call raises."""
        if os.getpid() != self._pid:
            raise UnsupportedError("a table cannot be used in a forked process, such as a DataLoader's worker.")
        self._waiting.append(self._line.thread.submit(work))
        if len(self._waiting) > MAX_WAITING:
            self._waiting.popleft().result()

    def _finish(self, work: Callable[[], Any]) -> Any:
        self._start(work)
        futures, self._waiting = self._waiting, collections.deque()
        futures[-1].exception()
        return [future.result() for future in futures][-1]
