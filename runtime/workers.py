"""The CPU queue: jobs run in order, and a job may spread its tiles over every core."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal.signal` is patched inside a step
import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from partitioner.runtime import private

Job = Callable[[], object]


def _begin_tiles(begin: Job) -> None:
    begin()
    # Moments decay into denormals, which x86 cores handle some twenty times slower. The setting is
    # per thread, so the user's own arithmetic is not affected.
    torch.set_flush_denormal(True)


@contextlib.contextmanager
def flushing_denormals(on: bool) -> Iterator[None]:
    before = private.flushes_denormals()
    try:
        torch.set_flush_denormal(on)
        yield
    finally:
        torch.set_flush_denormal(before)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C waits until the end, so that it does not leave half an update."""
    handler, interrupts = _signal.getsignal(_signal.SIGINT), list[int]()
    holds = callable(handler) and threading.current_thread() is threading.main_thread()
    try:
        if holds:
            _signal.signal(_signal.SIGINT, lambda number, _: interrupts.append(number))
        yield
    finally:
        if holds:
            _signal.signal(_signal.SIGINT, handler)
        if interrupts:
            _signal.raise_signal(_signal.SIGINT)


def ended() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


class Workers:
    """A queue of jobs on a thread of its own, with a pool of threads for jobs that come in tiles."""

    def __init__(self, threads: int | None = None, begin: Job = lambda: None) -> None:
        """Each thread calls `begin` first."""
        self.threads = threads or torch.get_num_threads()
        self._queue = ThreadPoolExecutor(1, "partitioner-queue", begin)
        self._tiles = ThreadPoolExecutor(self.threads, "partitioner-tile", _begin_tiles, (begin,))
        self.last = ended()
        self.error: BaseException | None = None  # while set, jobs fail with it instead of running

    def submit(self, job: Job, note: str = "") -> Future[None]:
        """`note` is added to an error that the job raises."""
        self.last = self._queue.submit(self._run, [job], note)
        return self.last

    def hold(self, job: Job) -> None:
        """Keep later jobs from starting until this one has returned."""
        self.submit(job)

    def submit_tiles(self, jobs: Sequence[Job], note: str = "") -> list[Future[None]]:
        """Queue jobs that may run side by side. Each has its own future, and `last` covers them all."""
        futures: list[Future[None]] = [Future() for _ in jobs]
        pending = [[job] for job in jobs]

        def run_tile(box: list[Job], future: Future[None]) -> None:
            try:
                future.set_result(self._run(box, note))  # type: ignore[func-returns-value]
            except BaseException as error:
                future.set_exception(error)

        def spread() -> None:
            for box, future in zip(pending, futures, strict=True):
                try:
                    self._tiles.submit(run_tile, box, future)
                except RuntimeError:  # the interpreter is exiting, and takes no new work
                    run_tile(box, future)
            for future in wait(futures).done:
                future.result()

        self.last = self._queue.submit(spread)
        return futures

    def run_tiles(self, jobs: Sequence[Job]) -> None:
        """Run jobs side by side and wait, while nothing is queued. The caller is one of the threads that run them."""
        due, helpers = iter(jobs), []

        def take_turns() -> None:
            for job in due:
                job()

        with uninterrupted(), flushing_denormals(True):
            try:
                with contextlib.suppress(RuntimeError):  # the interpreter is exiting, and takes no new work
                    for _ in range(min(self.threads, len(jobs)) - 1):
                        helpers.append(self._tiles.submit(take_turns))
                take_turns()
            finally:
                errors = [helper.exception() for helper in helpers if not helper.cancel()]
        for error in filter(None, errors):
            raise error

    def drain(self) -> BaseException | None:
        """Wait for every job. Returns the first error, once."""
        wait([self.last])
        self.last = ended()
        error, self.error = self.error, None
        return error

    def _run(self, box: list[Job], note: str) -> None:
        # The job leaves its box so that its buffers are released before anyone hears that it ended.
        job = box.pop()
        try:
            if self.error is not None:
                raise self.error
            job()
        except BaseException as error:
            if note and error is not self.error:
                error.add_note(note)
            traceback.clear_frames(error.__traceback__)  # they hold the job's buffers, and the error's cause holds them
            self.error = error.with_traceback(None)
            raise self.error  # noqa: B904
        finally:
            del job
