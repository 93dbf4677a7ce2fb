"""Stop a dry run where its script would save. The weights have no real values then, and must replace nobody's."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from partitioner.trace.tensors.tensor import Managed

_WRITES = os.O_WRONLY | os.O_RDWR


@contextlib.contextmanager
def stopping_at_saves(stop: Callable[[str], Any], in_step: Callable[[], bool]) -> Iterator[None]:
    """`stop` raises, and is told why. Python's audit events show each change to a file before it is made.

    PyTorch and safetensors open files without one, and other savers begin by asking for a tensor's memory.
    """
    began, process, created = time.time_ns(), os.getpid(), list[str]()

    def check(path: Any, folder: Any = None) -> None:
        with contextlib.suppress(OSError, TypeError):
            found = os.stat(path, dir_fd=None if folder in (None, -1) else folder)
            old = stat.S_ISREG(found.st_mode) and found.st_size and found.st_mtime_ns < began
            if old and "__pycache__" not in os.fsdecode(path):
                stop(f"change {os.fsdecode(path)}")

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if not began or os.getpid() != process:
            return
        if event == "open" and not isinstance(args[0], int) and args[2] & _WRITES and not args[2] & os.O_APPEND:
            check(args[0])
            if not os.path.lexists(args[0]):
                created.append(os.path.abspath(args[0]))
        elif event == "os.rename":
            check(args[0], args[2])
            check(args[1], args[3])
        elif event in ("os.remove", "os.truncate"):
            check(*args[: 2 if event == "os.remove" else 1])

    def memory(tensor: Managed) -> Any:
        return refuse(tensor) if in_step() else stop("save tensors")

    refuse, savers = Managed.untyped_storage, [(torch, "save"), (Managed, "__reduce_ex__")]
    if importlib.util.find_spec("safetensors"):
        savers.append((importlib.import_module("safetensors.torch"), "save_file"))
    with contextlib.ExitStack() as stack:
        for owner, name in savers:
            stack.enter_context(mock.patch.object(owner, name, lambda *_, **__: stop("save tensors")))
        stack.enter_context(mock.patch.object(Managed, "untyped_storage", memory))
        sys.addaudithook(audit)
        try:
            yield
        finally:
            began = 0  # a hook cannot be removed
            for path in created:  # opened for a save that never came
                with contextlib.suppress(OSError):
                    if not os.path.getsize(path):
                        os.remove(path)
