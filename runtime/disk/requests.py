"""A disk queue with several requests in flight. They end in any order, and are reported in the order of the queue."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from partitioner.runtime.workers import Job, Workers, ended


@dataclass
class _Entry:
    """What was submitted in one call."""

    left: int  # of its jobs
    future: Future[None] = field(default_factory=Future)
    error: BaseException | None = None


class Requests(Workers):
    """The queue's own thread holds later requests back, and runs those that must take turns."""

    def __init__(self, depth: int, begin: Job) -> None:
        super().__init__(depth, begin)
        self._issued = ended()  # by that thread
        self._open: deque[_Entry] = deque()
        self._lock = threading.Lock()
        self._failure: BaseException | None = None  # of an entry that has been reported

    def submit(self, job: Job, note: str = "") -> Future[None]:
        return self.submit_requests((), [job], alone=True)

    def hold(self, job: Job) -> None:
        self.submit_requests((), [job])

    def submit_requests(self, free: Sequence[Job], in_turn: Sequence[Job] = (), alone: bool = False) -> Future[None]:
        """Those `in_turn` never run beside each other. If they are `alone`, they run beside no other request either."""
        earlier, entry = self.last, _Entry(len(free) + len(in_turn) + 1)
        boxes = [[[job] for job in jobs] for jobs in (free, in_turn)]

        def issue() -> None:
            for box in boxes[0]:
                try:
                    self._tiles.submit(self._serve, box, entry)
                except RuntimeError:  # the interpreter is exiting, and takes no new work
                    self._serve(box, entry)
            wait([earlier] * alone)
            for box in boxes[1]:
                self._serve(box, entry)
            self._count(entry)

        with self._lock:
            self._open.append(entry)
        self.last = entry.future
        try:
            if in_turn or not self._issued.done():
                self._issued = self._queue.submit(issue)
            else:
                issue()
        except BaseException as error:  # an interrupt must not leave everyone waiting for what was never issued
            self._give_up(entry, [box for some in boxes for box in some], error)
            raise
        return entry.future

    def drain(self) -> BaseException | None:
        error, self._failure = super().drain(), None
        return error

    def _serve(self, box: list[Job], entry: _Entry) -> None:
        try:
            own = [box.pop()]
        except IndexError:  # it was given up
            return
        try:
            self._run(own, "")
        except BaseException as error:
            entry.error = error
        self._count(entry)

    def _give_up(self, entry: _Entry, boxes: Sequence[list[Job]], error: BaseException) -> None:
        self.error = entry.error = self.error or error
        for box in boxes:
            self._serve(box, entry)
        self._count(entry)

    def _count(self, entry: _Entry) -> None:
        with self._lock:
            entry.left -= 1
            while self._open and self._open[0].left <= 0:
                first = self._open.popleft()
                self._failure = self._failure or first.error
                first.future.set_exception(self._failure) if self._failure else first.future.set_result(None)
