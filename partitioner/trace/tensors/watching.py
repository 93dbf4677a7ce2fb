"""Watch the plain tensors that the tape uses, since other threads and C++ extensions are not recorded and run at once.

`threads.py` covers a thread that the step wakes. If one that polls uses a tensor that the tape has yet to write, the
tape runs first, and if it writes one that the tape has yet to read, that is refused. C++ gets no pointer to memory that
the tape has yet to write. `fingerprints.py` finds the writes that PyTorch does not count.
"""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from partitioner.runtime import internals, private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.trace.origins import user_line
from partitioner.trace.tensors.storage import Cell, Keeper
from partitioner.trace.tensors.tensor import Managed

_WRITERS: dict[int, tuple[int, Keeper]] = {}  # by the id of an awaited tensor: the thread that records its write


class Awaited(torch.Tensor):
    """The class of a plain tensor until a recorded write to it has run."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in private.tree_tensors((args, kwargs)):
            thread, keeper = _WRITERS.get(id(tensor), (None, None))
            if keeper is not None and thread != threading.get_ident():
                keeper.finish_all()
        with private.no_subclass_functions():
            return func(*args, **(kwargs or {}))


def make_plain(tensor: Any) -> None:
    if type(tensor) is Awaited:
        tensor.__class__ = torch.Tensor  # type: ignore[assignment]


class Watch:
    """Notices when a plain tensor is used out of turn, while ops on it still wait on the tape."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._read: dict[Cell, tuple[torch.Tensor, int, int, str]] = {}  # a watcher, its version, writes and the line
        self._written: dict[Cell, list[tuple[int, weakref.ref[torch.Tensor]]]] = {}
        self._closed: dict[Cell, tuple[torch.Tensor, Callable[[], object]]] = {}  # with how to open it again

    def on_first_use(self, cell: Cell, tensor: torch.Tensor) -> None:
        if threading.active_count() > 1 and tensor.numel() and not tensor.is_inference():
            self._read[cell] = private.version_watcher(tensor), private.version(tensor), cell.writes, user_line()

    def on_write(self, cell: Cell, tensor: torch.Tensor) -> None:
        for one in (tensor, private.view_base(tensor)) if cell in self._read else ():
            if type(one) is torch.Tensor:
                _WRITERS[id(one)] = threading.get_ident(), self._keeper
                self._written.setdefault(cell, []).append((id(one), weakref.ref(one)))
                one.__class__ = Awaited
        if cell not in self._closed and not isinstance(tensor, Managed):
            native = self._keeper.device.native_tensor(tensor)
            assert native is not None
            with private.unrecorded():
                self._close(cell, native.data)

    def _close(self, cell: Cell, alias: torch.Tensor) -> None:
        self._closed[cell] = alias, internals.suspend_pointers(alias)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """For running or cancelling ops. What the tape has then still to write is closed again."""
        closed, self._closed = self._closed, {}
        for _, reopen in closed.values():
            reopen()
        try:
            yield
        finally:
            for cell, (alias, _) in closed.items():
                if not cell.version.present:
                    self._close(cell, alias)

    def stop(self, cell: Cell) -> None:
        self._read.pop(cell, None)
        if cell in self._closed:
            self._closed[cell][1]()
            del self._closed[cell]
        for key, reference in self._written.pop(cell, ()):
            _WRITERS.pop(key, None)
            make_plain(reference())

    def check_unwritten(self) -> None:
        for cell, (watcher, version, writes, line) in list(self._read.items()):
            if cell.writes == writes and private.version(watcher) != version:
                del self._read[cell]
                # A tensor that was rebound keeps its counter, so the step's own write to it may be what we see.
                if private.shares_version(watcher, [t for t in gc.get_objects() if issubclass(type(t), Managed)]):
                    continue
                raise UnsupportedError(
                    f"another thread wrote to a tensor after {line} had used it, and before that op had run. Hand work "
                    "over through a queue, an event or a future, or give the step a clone of the tensor."
                )
