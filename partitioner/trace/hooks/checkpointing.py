"""`torch.utils.checkpoint` without reentrance, where the solver decides what to recompute.

PyTorch's own machinery is set up as usual, and we keep the saved tensors beside it. Backward is handed those if a
second run of the function could make no difference. Otherwise the function does run again, as in eager.
"""

from __future__ import annotations

import random
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from partitioner.runtime import private
from partitioner.runtime.spec.draws import Draw
from partitioner.trace.hooks import patches
from partitioner.trace.hooks.modes import Gates
from partitioner.trace.regions import CheckpointRegion
from partitioner.trace.replay.nodes import Frame
from partitioner.trace.tensors.tensor import Managed

KNOWS = frozenset(["fn", "args", "kwargs", "preserve_rng_state", "determinism_check", "early_stop"])


def checkpoint(gates: Gates, original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    """Stands in for a generator that yields while the function runs."""
    recorder, given = gates.recorder, patches.given(original, args, kwargs)
    theirs = original(*args, **kwargs)
    if private.in_backward() or not torch.is_grad_enabled():
        yield from theirs
        return
    if recorder.call.regions:  # the one around it is about to hear of what this one saves
        recorder.keeper.catch_up("a checkpoint inside another")
    try:
        with recorder.stream.promising() as states:
            next(theirs)
        region = CheckpointRegion(
            given.get("preserve_rng_state", True), given["fn"], given.get("args"), given.get("kwargs")
        )
        frame, generators = _Frame(gates, region, states), _python_generators()
        running = recorder.call.regions
        running.append(region)
        try:
            with torch.autograd.graph.saved_tensors_hooks(frame.pack, frame.unpack):
                yield
        finally:
            running.remove(region)
        region.repeatable &= generators == _python_generators()
        if frame.unheard and not region.unchanged():
            recorder.keeper.catch_up("a checkpointed function that must run again")
        frame.check()
        next(theirs, None)
    finally:
        theirs.close()


def _python_generators() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest


class _Saved:
    """A tensor that a checkpointed function saved for backward, beside what PyTorch packed for it."""

    __slots__ = ("__weakref__", "packed", "tensor", "version")

    def __init__(self, packed: Any, tensor: torch.Tensor) -> None:
        self.packed, self.version = packed, private.version(tensor)
        self.tensor: torch.Tensor | None = tensor.detach()
        if isinstance(self.tensor, Managed):
            self.tensor.saved_for_backward = True


class _Frame(Frame):
    """One call of a checkpointed function. Backward gets our saved tensors if running it again would give the same."""

    def __init__(self, gates: Gates, region: CheckpointRegion, states: list[tuple[torch.Tensor, Draw]]) -> None:
        super().__init__()
        self._keeper, self._region, self._states = gates.recorder.keeper, region, states
        self._pack, self._unpack = private.saved_tensors_hooks()
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self._checked_in: int | None = None  # which backward pass

    def pack(self, tensor: torch.Tensor) -> _Saved:
        if self.unheard:
            self._keeper.catch_up("an op that was not replayed, in a checkpoint,")
        self._saved.add(saved := _Saved(self._pack(tensor), tensor))
        return saved

    def is_repeatable(self) -> bool:
        return self._region.unchanged()

    def check(self) -> None:
        """Let go of the saved tensors, unless a second run would give the same ones and change nothing."""
        if not self._saved:
            return
        with private.no_function_modes():
            kept = [(saved.tensor, saved.version) for saved in self._saved if saved.tensor is not None]
            if not (self._region.unchanged() and all(private.version(tensor) == old for tensor, old in kept)):
                for saved in self._saved:
                    saved.tensor = None

    def unpack(self, saved: Any) -> torch.Tensor:
        if self._checked_in != private.backward_number():
            self._checked_in = private.backward_number()
            self.check()
        if saved.tensor is not None:
            return saved.tensor  # type: ignore[no-any-return]
        if self._states:
            self._keeper.finish_draws()
        with private.unrecorded():
            while self._states:
                state, draw = self._states.pop()
                state.copy_(state if draw.after is None else draw.after)  # a dry run draws nothing
        recomputed: torch.Tensor = self._unpack(saved.packed)
        return recomputed
