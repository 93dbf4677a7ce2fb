"""Autocast's cache of the weights' casts, for replayed calls.

Calls in one `autocast` block share a weight's cast, so its gradients are summed in 16 bits, and it goes stale if the
weight is written. Each weight's cast is therefore in PyTorch's cache or in this one, and never in both.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable
from typing import Any

import torch

from partitioner.passes.ir.op_info import CAST
from partitioner.runtime import private_autograd
from partitioner.trace.replay.placeholders import Placeholder
from partitioner.trace.replay.redo import Redo, unexpected
from partitioner.trace.tensors.tensor import wrap


class Casts:
    """Which weights have been cast in the block that is open, and by whom."""

    def __init__(self) -> None:
        self.ours: dict[int, Placeholder] = {}  # by the weight's id. Its node keeps the weight alive.
        self.theirs: set[int] = set()  # that PyTorch's cache may have
        self._any_may_be_theirs = True  # the block has had calls that we did not follow
        self.thread: int | None = None  # whose block it is

    def begin_call(self, followed: bool) -> None:
        """A block may span compiled calls. `followed` is whether replay hears of the calls in this one."""
        if not private_autograd.inside_autocast():
            self.clear()
        elif self.thread != threading.get_ident():
            self._any_may_be_theirs = True
        self._any_may_be_theirs |= not followed
        self.thread = threading.get_ident()

    def clear(self) -> None:
        self.ours.clear()
        self.theirs.clear()
        self._any_may_be_theirs = False

    def may_be_ours(self, weights: Iterable[torch.Tensor], dtype: torch.dtype) -> bool:
        for weight in weights:
            cast = self.ours.get(id(weight))
            if self._any_may_be_theirs or id(weight) in self.theirs or (cast is not None and cast.dtype != dtype):
                return False
        return True


class _Cached(Exception):
    """Autocast has made its cast, and the op that asked for it need not run."""


def hand_over(redo: Redo, weight: torch.Tensor, cast: Placeholder) -> torch.Tensor:
    """Put a cast into PyTorch's cache, by starting an op that needs it. Returns it with a real history."""
    real, kind = wrap(cast._cell, cast._layout), weight.device.type

    def answer(op: Any) -> torch.Tensor:
        if op is not CAST:
            raise _Cached
        return real

    before = torch.get_autocast_dtype(kind), torch.is_autocast_cache_enabled()
    try:
        redo.answer = answer
        _set_autocast(kind, True, real.dtype, True)
        with contextlib.suppress(_Cached):
            torch.mm(weight, weight)
    finally:
        redo.answer = unexpected
        _set_autocast(kind, False, *before)
    return real


def _set_autocast(kind: str, enabled: bool, dtype: torch.dtype, caches: bool) -> None:
    """Without the block's own exit, which could empty the cache."""
    torch.set_autocast_enabled(kind, enabled)
    torch.set_autocast_dtype(kind, dtype)
    torch.set_autocast_cache_enabled(caches)
