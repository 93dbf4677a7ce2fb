"""Other threads' ops are not recorded, so they must not overtake ours on a plain tensor or on the default generator.

A thread that works in turn with the step waits to be started or woken. So the tape runs just before that happens.
"""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType
from typing import Any

from partitioner.runtime import private
from partitioner.trace.hooks import patches
from partitioner.trace.hooks.modes import Gates
from partitioner.trace.origins import is_ours

_STANDARD = os.path.dirname(threading.__file__)
_PLUMBING = (
    *(os.path.join(_STANDARD, name) for name in ("threading.py", "queue.py", "concurrent")),
    patches.__file__,
    __file__,
)


def wake(gates: Gates, original: Any, *args: Any, **kwargs: Any) -> Any:
    alone = threading.active_count() == 1 and original.__name__ not in ("start", "submit")
    if not alone and _for_the_user(sys._getframe(1)):
        try:
            _catch_up(gates)
        except BaseException:
            if original.__name__ in ("notify", "release"):  # or a thread would wait for ever
                original(*args, **kwargs)
            raise
    return original(*args, **kwargs)


def _catch_up(gates: Gates) -> None:
    recorder = gates.recorder
    with private.no_modes():
        # Under a layout a sync involves every process, and only one of them may be logging through a queue.
        if recorder.ownership.awaited(only_writes=recorder.staging) or (
            recorder.stream.pending and not recorder.staging
        ):
            with gates.lock:
                recorder.keeper.finish_all()
                recorder.ownership.forget_all()


def _for_the_user(frame: FrameType | None) -> bool:
    """Only the outermost call counts. Inside `submit`, Python holds a lock that our own workers need too."""
    while frame is not None and frame.f_code.co_filename.startswith(_PLUMBING):
        if frame.f_code is wake.__code__:
            return False
        frame = frame.f_back
    path = frame.f_code.co_filename if frame else ""
    return not (is_ours(path) or path.startswith("<frozen importlib"))
