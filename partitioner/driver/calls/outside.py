"""Ops on our tensors that no recording sees: those between calls, and those of other threads."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from partitioner.driver.calls.player import MAX_PARTS, TapePlayer
from partitioner.driver.constants import LOAD_SHARE
from partitioner.driver.execute import lingering, results
from partitioner.passes.ir.graph import Phase
from partitioner.passes.ir.op_info import CAST, aten, facts
from partitioner.runtime import private
from partitioner.runtime.spec.errors import BudgetError
from partitioner.trace import immediate
from partitioner.trace.dispatch import RECORD_STREAM, dispatch, tensors_in
from partitioner.trace.guard import Guard
from partitioner.trace.hooks.foreign import refuse_tracing
from partitioner.trace.replay.graph import DeferredGraph
from partitioner.trace.tensors.tensor import Managed, is_delayed


class OutsideOps:
    """Each is recorded and run at once, under the last step's budget."""

    def __init__(self, player: TapePlayer, lock: Guard, deferred: DeferredGraph) -> None:
        self._player, self._recorder, self._lock, self._deferred = player, player.recorder, lock, deferred

    def run_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        known, recorder, device = facts(op), self._recorder, self._recorder.device
        if private.being_traced():
            refuse_tracing("Call partitioner.release on the model first.")
        if device.native.type in known.composite_on:
            return private.decompose(op, args, kwargs)
        if known.view or op is RECORD_STREAM:
            with private.no_function_modes():
                return dispatch(recorder, op, args, kwargs)
        if recorder.call.thread is None and any(map(is_delayed, tensors_in(args, kwargs))):
            recorder.keeper.drain()
        if op is CAST and id(args[0]) in recorder.parameters:  # autocast may keep it
            self._deferred.casts.theirs.add(id(args[0]))
        elif known.written and self._deferred.casts.ours:
            self._deferred.catch_up("a write that may leave autocast's casts stale")
        # On a GPU the user would say `.cpu()` first, which on the virtual device does nothing.
        may_fall_back = not (known.written or known.random) and device.reported.type == "cpu"
        fallback = functools.partial(immediate.on_cpu, recorder, op, args, kwargs, plain=True)
        action = functools.partial(dispatch, recorder, op, args, kwargs)
        if op is aten.copy_.default and self._is_a_large_load(*args[:2]):
            action = functools.partial(self._load, *args[:2])
        # A plain `clone` is the way to a plain tensor. With a format it stands for `contiguous`.
        of_a_loss = any(isinstance(t, Managed) and t._cell.lingers for t in tensors_in(args, kwargs))
        of_a_loss &= op is not aten.clone.default or bool(kwargs)
        result = self.run(action, fallback if may_fall_back else None, of_a_loss)
        if known.written and recorder.staging:
            with self._lock:
                recorder.mirrors.refresh_viewed()
        return result

    def _is_a_large_load(self, target: torch.Tensor, source: Any) -> bool:
        """Where the device says `cpu`, a plain tensor would count as being on it, and could not be moved."""
        if not isinstance(target, Managed) or type(source) not in (torch.Tensor, torch.nn.Parameter):
            return False
        recorder = self._recorder
        plain = target.is_cpu and source.is_cpu and source.layout is torch.strided and recorder.call.thread is None
        return plain and source.untyped_storage().nbytes() > self._player.accounts.current.budget // LOAD_SHARE

    def _load(self, target: torch.Tensor, source: torch.Tensor) -> Any:
        values = self._recorder.copy_in(immediate.settled(self._recorder, source))
        return dispatch(self._recorder, aten.copy_.default, (target, values), {})

    def run(
        self, action: Callable[[], Any], if_too_big: Callable[[], Any] | None = None, of_a_loss: bool = False
    ) -> Any:
        """The result of `action`, once the ops that it records have run."""
        player, tape = self._player, self._recorder.tape
        with self._lock.deferring(), private.no_function_modes():
            if self._recorder.call.thread is not None:
                return self._run_now(action, keep_open=True)
            if not tape.left_open:
                tape.units[-1].phase = Phase.UPDATE
                player.accounts.stray.parts.clear()
            tape.last_sync = tape.tick()
            was_open, tape.left_open = tape.left_open, False
            try:
                result = self._run_now(action, was_open, of_a_loss)
                player.leave_open(was_open)
                return result
            except Exception as error:
                nothing_lost = player.run_what_is_left()
                if not nothing_lost or if_too_big is None or not isinstance(error, BudgetError):
                    raise
                return if_too_big()
            finally:
                del player.accounts.current.parts[:-MAX_PARTS]
                player.end_call()

    def _run_now(self, action: Callable[[], Any], keep_open: bool, of_a_loss: bool = False) -> Any:
        recorder = self._recorder
        first = len(recorder.call.cells)
        result = action()
        cells = [cell for reference in recorder.call.cells[first:] if (cell := reference())]
        large = lingering.choose(recorder, cells, result, self._player.accounts.current.budget) if of_a_loss else []
        cells = [cell for cell in cells if cell not in large]
        if cells or any(recorder.tape.waiting()):
            self._player.deliver(cells, keep_open, large)
        return results.hand_over(recorder, cells, result)
