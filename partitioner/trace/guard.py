"""The lock on a device's bookkeeping. While the main thread holds it, Ctrl-C waits."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from partitioner.trace.origins import users_file

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Guard:
    """A signal in the middle of recording an op, or of a schedule, would lose tensors or leave half an update."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._main = threading.main_thread().ident
        self._depth = 0  # of the main thread, which is the one that runs signal handlers
        self._handlers: dict[int, Any] = {}
        self._waiting: tuple[Any, int] | None = None  # not its frame, which may hold buffers

    def __enter__(self) -> None:
        if threading.get_ident() == self._main:
            self._depth += 1
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        if threading.get_ident() == self._main:
            self._depth -= 1
            if self._waiting is not None and not self._depth:
                (handler, number), self._waiting = self._waiting, None
                handler(number, None)

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Let go of one hold, so that the user's Python can be interrupted and other threads can read."""
        try:
            self.__exit__()
            yield
        finally:
            self.__enter__()

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Hold the lock, with our handlers in front of the process's own."""
        with self:
            ours = not self._handlers and threading.get_ident() == self._main
            for number in _SIGNALS if ours else ():
                if callable(signal.getsignal(number)):
                    self._handlers[number] = signal.signal(number, self._on_signal)
            try:
                yield
            finally:
                for taken in list(self._handlers) if ours else ():
                    if signal.getsignal(taken) == self._on_signal:  # unless the step has set its own
                        signal.signal(taken, self._handlers[taken])
                    del self._handlers[taken]

    def _on_signal(self, number: int, frame: Any) -> None:
        # PyTorch's own Python is no safer, since much of it runs only to reach us. A second signal insists.
        in_library = frame is not None and users_file(frame.f_code.co_filename) is None
        if self._depth or (in_library and self._waiting is None):
            self._waiting = self._handlers[number], number
        else:
            self._waiting = None
            self._handlers[number](number, frame)
