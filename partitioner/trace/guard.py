"""The lock on a device's bookkeeping, which also keeps signal handlers waiting until state is whole."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would wrap each of 64 answers in an enum, on every call
import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from partitioner.runtime import private
from partitioner.trace.origins import users_file

_SIGNALS = tuple(map(int, signal.valid_signals()))


class Guard:
    """A handler in the middle of recording an op, of a schedule or of an update would lose tensors, or see half."""

    def __init__(self, is_whole: Callable[[], bool], before_handler: Callable[[], None]) -> None:
        self._is_whole, self._before_handler = is_whole, before_handler
        self._lock = threading.RLock()
        self._main = threading.main_thread().ident
        self._depth = 0  # of the main thread, which is the one that runs signal handlers
        self._deferring = False
        self._waiting: dict[int, Any] = {}  # handlers, by signal. Not their frames, which may hold buffers.

    def __enter__(self) -> None:
        if threading.get_ident() == self._main:
            self._depth += 1
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        if threading.get_ident() == self._main:
            self._depth -= 1
            if self._waiting and not self._depth and self._is_whole():
                self._run_waiting()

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
            outermost = not self._deferring and threading.get_ident() == self._main
            try:
                if outermost:
                    self._deferring = True
                    _replace_handlers(self.deferred)
                yield
            finally:
                if outermost:
                    _replace_handlers(unwrapped)
                    self._deferring = False

    def deferred(self, handler: Any) -> Any:
        return _Deferred(self._on_signal, unwrapped(handler)) if callable(handler) else handler

    def _on_signal(self, handler: Any, number: int, frame: Any) -> None:
        # PyTorch's own Python is no safer, since much of it runs only to reach us.
        in_library = frame is not None and users_file(frame.f_code.co_filename) is None
        insists = number == signal.SIGINT and number in self._waiting
        self._waiting[number] = handler
        if not self._depth and (insists or (self._is_whole() and not in_library)):
            self._run_waiting(frame)

    def _run_waiting(self, frame: Any = None) -> None:
        """One that raises does not cost the others their turn."""
        number = next(iter(self._waiting))
        handler = self._waiting.pop(number)
        try:
            with private.no_modes():
                try:
                    self._before_handler()
                finally:
                    handler(number, frame or sys._getframe(1))
        finally:
            if self._waiting:
                self._run_waiting(frame)


class _Deferred:
    """Stands in for a signal's handler, and lets the guard choose when that runs."""

    def __init__(self, on_signal: Callable[..., None], handler: Any) -> None:
        self._on_signal, self.handler = on_signal, handler

    def __call__(self, number: int, frame: Any) -> None:
        self._on_signal(self.handler, number, frame)


def unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Deferred) else handler


def _replace_handlers(replacement: Callable[[Any], Any]) -> None:
    for number in _SIGNALS:
        if callable(handler := _signal.getsignal(number)):
            _signal.signal(number, replacement(handler))


def set_handler(gates: Any, original: Any, signalnum: int, handler: Any) -> Any:
    """`signal.signal`, inside a step."""
    return unwrapped(original(signalnum, gates.lock.deferred(handler)))


def get_handler(_: Any, original: Any, signalnum: int) -> Any:
    return unwrapped(original(signalnum))
