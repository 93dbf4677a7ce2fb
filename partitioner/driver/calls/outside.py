"""Ops on our tensors that no recording sees: those between calls, and those of other threads."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from partitioner.driver.calls.player import MAX_PARTS, TapePlayer
from partitioner.driver.execute import results
from partitioner.passes.ir.graph import Phase
from partitioner.passes.ir.op_info import CAST, facts
from partitioner.runtime import private
from partitioner.runtime.spec.errors import BudgetError
from partitioner.trace import immediate
from partitioner.trace.dispatch import RECORD_STREAM, dispatch, tensors_in
from partitioner.trace.guard import Guard
from partitioner.trace.hooks.foreign import refuse_tracing
from partitioner.trace.replay.graph import DeferredGraph
from partitioner.trace.tensors.tensor import is_delayed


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
        result = self.run(action, fallback if may_fall_back else None)
        if known.written and recorder.staging:
            with self._lock:
                recorder.mirrors.refresh_viewed()
        return result

    def run(self, action: Callable[[], Any], if_too_big: Callable[[], Any] | None = None) -> Any:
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
                result = self._run_now(action, was_open)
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

    def _run_now(self, action: Callable[[], Any], keep_open: bool) -> Any:
        recorder = self._recorder
        first = len(recorder.call.cells)
        result = action()
        cells = [cell for reference in recorder.call.cells[first:] if (cell := reference())]
        if cells or any(recorder.tape.waiting()):
            self._player.deliver(cells, keep_open)
        return results.hand_over(recorder, cells, result)
