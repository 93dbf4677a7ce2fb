"""The life of a compiled call: begin, record the step's Python, run what is left of the tape, and publish the plan."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from partitioner.driver.calls.player import MAX_PARTS, TapePlayer
from partitioner.driver.constants import LOSS_COPIES
from partitioner.driver.execute import lingering, recovery, results
from partitioner.driver.execute.pinned import PinnedWatch
from partitioner.driver.plans.account import Account
from partitioner.driver.plans.caches import Caches
from partitioner.passes.ir.graph import Phase
from partitioner.plan import Plan
from partitioner.report.bindings import Ends
from partitioner.report.parts import Setting
from partitioner.runtime import private, system
from partitioner.runtime.spec.errors import BudgetError, PeerError, UnsupportedError
from partitioner.trace.guard import Guard
from partitioner.trace.hooks.modes import Gates
from partitioner.trace.origins import users_file
from partitioner.trace.replay.calls import Terms
from partitioner.trace.replay.graph import DeferredGraph

_LOG = logging.getLogger(__name__)

ONE_AT_A_TIME = threading.RLock()  # the gates are process-wide, so one step records at a time


class CompiledCalls:
    """Runs the compiled calls of one device. A call inside another is part of that one, and must not come here."""

    def __init__(self, player: TapePlayer, lock: Guard, deferred: DeferredGraph) -> None:
        self._player, self._accounts, self._lock, self._deferred = player, player.accounts, lock, deferred
        self._recorder, self._device = player.recorder, player.recorder.device
        self._pinned = PinnedWatch(self._device.pool)
        self.caches = Caches(self._device, self._recorder.shapes)
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # that have state of ours

    @private.hidden_from_dynamo
    def run(
        self, account: Account, step: Callable[[], Any], keep_open: bool = False, resumed: bool = False,
        model: bool = False, arguments: Any = (),
    ) -> Any:  # fmt: skip
        """With `keep_open`, an update that comes after the call is planned as part of the same step.

        So is the loss that is computed from the large results of a `model`.
        """
        job = self._player.job
        collector = system.collector_paused if job is not None and job.shares_a_model else system.collector_slowed
        with ONE_AT_A_TIME, self._lock.deferring(), collector():
            try:
                self._begin(account, resumed)
                try:
                    result = self._record_whole(step)
                except BaseException as error:
                    self._after_error(error)
                    raise
                results.note_ends(self._recorder, account.ends, arguments, result)
                result = self._finish(result, escaped=True, keep_open=keep_open, model=model)
                tape = self._recorder.tape
                if not tape.left_open or tape.units[-1].phase is Phase.UPDATE:
                    with private.unrecorded():
                        account.precision.settle()
                return result
            except BudgetError as error:
                _LOG.info("refused a call: %s", str(error))  # the error itself would keep the step's tensors
                raise
            finally:
                self._end(account)

    def run_aside(self, account: Account, step: Callable[[], Any]) -> None:
        """Run work of our own under a budget that does not outlast it."""
        with self._accounts.aside():
            self.run(account, step)

    def resume(self, step: Callable[[], Any], keep_open: bool) -> Any:
        """Run the next part of a step, such as its backward pass, under the last budget."""
        if (options := self._accounts.last.planner.options).spreads:  # an optimizer's closure may be the first call
            self._player.take_layout(options)
        return self.run(self._accounts.last, step, keep_open, resumed=True)

    def record(self, step: Callable[[], Any]) -> Any:
        """Run the step's Python with the gates open, and the lock free for other threads."""
        recorder, account = self._recorder, self._accounts.current
        options = account.planner.options
        replays = options.replay and not recorder.conduct.undone
        gates = Gates(
            recorder, self._lock, Terms(self._deferred, account.patience, options.verify) if replays else None
        )
        if gates.replay is None:
            self._deferred.catch_up("a call that is not replayed")
        self._deferred.casts.begin_call(followed=gates.replay is not None)
        result = None
        try:
            with gates.recording(), self._lock.released():
                result = step()
            return result
        except RuntimeError as error:
            if not str(error).startswith(private.NO_POINTER):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            caller = next(frame for frame in reversed(frames) if users_file(frame.filename))
            raise UnsupportedError(
                f"{users_file(caller.filename)}:{caller.lineno} ({caller.line}) hands a tensor to an extension that "
                "takes its pointer, before its values are there. Wrap the call in torch.library.custom_op."
            ) from error
        finally:
            if gates.replay is not None:
                gates.replay.end(results.returned_tensors(result) if self._deferred.pending else ())

    def _begin(self, account: Account, resumed: bool) -> None:
        device, recorder, tape = self._device, self._recorder, self._recorder.tape
        self._accounts.take_choices(account)
        with private.unrecorded():
            account.impose(device)
        self.caches.share_out(account.planner)
        recorder.mirrors.take_edits()
        in_forward = tape.units[-1].phase is Phase.FORWARD and bool(recorder.ownership.attached)
        if not (tape.left_open and (resumed or in_forward)):
            self._begin_step(account)
        recorder.call.thread, self._accounts.current = threading.get_ident(), account
        tape.left_open, tape.last_sync = False, tape.tick()
        if not account.stats.plans_built and device.outside_bytes() > account.budget // 2:
            self._adopt_everything()

    def _begin_step(self, account: Account) -> None:
        device = self._device
        self._recorder.tape.start_unit()
        self._recorder.forget_modules()
        self._pinned.after_step(self._accounts.last.parts)
        account.parts, account.ends, account.began = [], Ends(), time.perf_counter()
        account.headroom.next_step(account.budget, device.allocator.cache_releases())
        device.bytes_to_device = device.bytes_to_host = account.stats.ops_replayed = account.stats.direct_calls = 0
        if device.network is not None:
            device.network.bytes_sent = 0

    def _adopt_everything(self) -> None:
        """Weights that the step has not reached yet would otherwise count as memory that cannot move."""
        if self._device.reported.type == "cpu":
            return
        for item in gc.get_objects():
            if issubclass(type(item), torch.nn.Parameter) and not is_lazy(item):
                self._recorder.ownership.adopt(item, weight=True)
            elif issubclass(type(item), torch.optim.Optimizer) and hasattr(item, "state"):
                self._recorder.ownership.adopt_state(item)

    def _record_whole(self, step: Callable[[], Any]) -> Any:
        """A `BudgetError` ends the call, even if the step or a library has caught it."""
        call = self._recorder.call
        try:
            result = self.record(functools.partial(self._with_buffers, step))
        except Exception:
            if call.refusal is None:
                raise
        if call.refusal is not None:
            raise call.refusal
        return result

    def _with_buffers(self, step: Callable[[], Any]) -> Any:
        replicas, job = self._recorder.replicas, self._player.job
        if replicas is None or job is None:
            return step()
        replicas.trained = False
        result = step()
        if replicas.trained:
            job.buffers.make_alike(job.network, self._accounts.current.planner.options.replicated)
        return result

    def _after_error(self, error: BaseException) -> None:
        """The step's Python raised. What it had recorded still runs, as it would have by now in eager."""
        recorder = self._recorder
        update = recovery.update_around(recorder, recorder.tape.tick())
        if recorder.staging or recorder.call.refusal:  # under a layout the other processes may have recorded more
            recovery.cancel_from(recorder, recorder.tape.last_sync)
        elif update is not None and not update[1] and not isinstance(error, Exception):
            recovery.cancel_from(recorder, update[0])  # Ctrl-C must not leave half an update
        with contextlib.suppress(PeerError, *[BudgetError] * isinstance(error, BudgetError)):  # `error` is their cause
            self._finish(None, escaped=False)

    def _finish(self, result: Any, escaped: bool, keep_open: bool = False, model: bool = False) -> Any:
        recorder, player = self._recorder, self._player
        with private.no_modes():
            recorder.mirrors.take_edits()
            results.mark_lasting(recorder)
            kept = self._deferred.holdings() if recorder.call.cells else set()
            cells = results.cells_to_return(recorder, result, escaped, kept)
            in_forward = recorder.tape.units[-1].phase is Phase.FORWARD
            large = lingering.choose(recorder, cells, result, self._accounts.current.budget) if model else []
            cells = [cell for cell in cells if cell not in large]
            if in_forward:  # backward, or at least the loss, is still to come
                keep_open = bool(large) or any(tensor.grad_fn for tensor in results.returned_tensors(result))
            try:
                player.deliver(cells, keep_open, large)
            except Exception:
                player.run_what_is_left()
                raise
            result = results.hand_over(recorder, cells, result, kept)
            result = lingering.joined_to_the_graph(recorder, large, result)
            player.leave_open(keep_open)
            if keep_open and in_forward:
                output_bytes = sum(cell.version.nbytes for cell in cells)
                player.executor.make_room(self._accounts.current, LOSS_COPIES * output_bytes)
            return result

    def _end(self, account: Account) -> None:
        self._device.end_call()
        account.called = True
        self._recorder.call.refusal = None  # its traceback holds the step's tensors
        self._publish(account)
        self._accounts.use(account)
        self._accounts.current = account
        self.forget_call()
        self._recorder.mirrors.refresh()

    def forget_call(self) -> None:
        self.optimizers.update(self._recorder.call.optimizers.values())
        self._player.end_call()

    def _publish(self, account: Account) -> None:
        """Bring the step's `stats` and `plan` up to date."""
        device, recorder, stats = self._device, self._recorder, account.stats
        stats.resident_peak_bytes = system.peak_resident_bytes()
        stats.bytes_to_device, stats.bytes_to_host = device.bytes_to_device, device.bytes_to_host
        stats.ops_replayed += recorder.call.replayed
        stats.direct_calls += recorder.call.direct
        stats.bytes_sent = device.network.bytes_sent if device.network else 0
        del account.parts[:-MAX_PARTS]
        if not account.parts:
            return
        notes = [note for key, note in recorder.ownership.notes.items() if key in recorder.parameters]
        notes += device.caveats(account.budget)
        with private.unrecorded():
            lossy = account.precision.listed()
        setting = Setting(account.budget, device.name, account.planner.hardware, tuple(notes), lossy, account.began)
        free = account.reserve_bytes(device) + device.allocator.holes_bytes()
        keeps = account.planner.options.keeps
        setting = setting._replace(reserve_bytes=free, headroom_bytes=account.headroom.nbytes, keeps=keeps)
        setting, job = setting._replace(updated=recorder.call.stepped, ends=account.ends), self._player.job
        account.publish(Plan(account.parts, job.described(setting) if job else setting))
