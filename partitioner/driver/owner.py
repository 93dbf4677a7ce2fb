"""The owner of a device: the one place where its calls, syncs and stray ops meet."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from partitioner import profiles
from partitioner.driver.dry_run.recording import DryRun
from partitioner.driver.dry_run.rehearsal import Rehearsal
from partitioner.driver.execute import recovery, results
from partitioner.driver.execute.pinned import PinnedWatch
from partitioner.driver.job.executor import JobExecutor
from partitioner.driver.job.process import Job
from partitioner.driver.plans import budgets
from partitioner.driver.plans.account import Account
from partitioner.driver.plans.caches import Caches
from partitioner.driver.plans.kernel_trials import KernelTrials
from partitioner.driver.plans.lossy import Precision
from partitioner.driver.plans.planner import Planner
from partitioner.options import Options, parse_options
from partitioner.passes.ir.graph import Phase
from partitioner.passes.ir.op_info import aten, facts
from partitioner.passes.schedule.residency import NEVER
from partitioner.plan import Plan, Stats
from partitioner.report.parts import Setting, SyncPoint
from partitioner.runtime import private, system
from partitioner.runtime.backends.cpu import CpuDevice
from partitioner.runtime.backends.cuda import CudaDevice
from partitioner.runtime.backends.device import Device
from partitioner.runtime.backends.virtual import VirtualDevice
from partitioner.runtime.errors import BudgetError, UnsupportedError
from partitioner.runtime.kernels import fusion
from partitioner.runtime.memory.buffers import Buffer
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace import immediate
from partitioner.trace.dispatch import RECORD_STREAM, dispatch, tensors_in
from partitioner.trace.guard import Guard
from partitioner.trace.hooks.foreign import refuse_tracing
from partitioner.trace.hooks.modes import Gates
from partitioner.trace.origins import user_line, users_file
from partitioner.trace.recorder import Recorder
from partitioner.trace.tensors import contents
from partitioner.trace.tensors.entries import entry_of
from partitioner.trace.tensors.storage import Cell, Version
from partitioner.trace.tensors.tensor import Managed, is_delayed, wrap
from partitioner.trace.tensors.turning import become

_LOG = logging.getLogger(__name__)

# A loss computed outside the step holds about this many tensors the size of the model's output.
LOSS_COPIES = 3
STRAY_OPS = 20_000  # the room for plans of ops between steps, which are tiny but counted as a hundred
MAX_PARTS = 10_000  # schedules that a plan remembers
OWNERS: dict[str, Owner] = {}
_CALLS = threading.RLock()  # the gates are process-wide, so one step records at a time


def calling_owner() -> Owner | None:
    """The one whose compiled call this thread is inside."""
    return next((owner for owner in list(OWNERS.values()) if owner.caller == threading.get_ident()), None)


def any_in_call() -> bool:
    return calling_owner() is not None


def owner_of(name: str) -> Owner:
    if name == "cuda":
        name = f"cuda:{torch.cuda.current_device()}"
    if name not in OWNERS:
        kind, _, index = name.partition(":")
        device = CudaDevice(int(index)) if kind == "cuda" else CpuDevice() if kind == "cpu" else VirtualDevice()
        OWNERS.setdefault(name, Owner(device))
    return OWNERS[name]


class Owner:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.recorder = Recorder(self)
        self.executor = JobExecutor(self.recorder)
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.caller: int | None = None  # the thread whose call is in progress
        self._lock = Guard(self._is_whole, self._settle_plain_tensors)
        self._caches = Caches(device, self.recorder.shapes)
        self._trials, self._pinned = KernelTrials(device), PinnedWatch(device.pool)
        self._stray = self.open_account(parse_options(), Stats(), lambda plan: None)  # for ops between steps
        self._account, self._last = self._stray, replace(self._stray)
        self._default = self._last
        self._stray.impose(device)
        self._stray.planner.limit_to(STRAY_OPS, 1)
        # A step may span calls: a model's forward, then backward, then the optimizer. Its unit stays open meanwhile.
        self._open = False
        self._dry: DryRun | None = None
        self._refusal: BudgetError | None = None  # of this call, which has dropped ops that eager would have run
        self._gathered: dict[Cell, Buffer] = {}

    def open_account(
        self, options: Options, stats: Stats, publish: Callable[[Plan], None], absent: bool = False
    ) -> Account:
        """An `absent` account plans for the card that its profile describes, and for that card's host."""
        profile = options.hardware or profiles.of_device(self.device.name)
        profile = budgets.share_of_host(options, profile) if absent else profile
        limits = budgets.of_card(options, profile) if absent else budgets.of_device(options, self.device)
        if options.fuse and not absent:
            fusion.prepare(self.device.native)
        planner = Planner(options, replace(profile, fuses=options.fuse, links=options.links), stats)
        precision, trials = Precision(planner, self.recorder), KernelTrials(None) if absent else self._trials
        return Account(planner, precision, *limits, options.spill_dir, stats, publish, trials, absent)

    def _is_whole(self) -> bool:
        """Whether a signal's handler may run. Under a layout what it reads would involve the other processes."""
        return self.caller is None or not (self.recorder.torn or self.recorder.staging)

    def _settle_plain_tensors(self) -> None:
        """A handler's ops are not recorded, so it would find such as batch norm's statistics still to be written."""
        with self._lock:
            if self.caller is not None and self._dry is None and self.recorder.ownership.awaited(only_writes=False):
                self.finish_all()
                self.recorder.ownership.forget_all()

    def use(self, account: Account) -> None:
        """Make this the last budget, which covers whatever happens to our tensors outside a call."""
        stray = self._stray
        self._last, stray.budget, stray.stats = account, account.budget, account.stats
        stray.host_budget, stray.spill_dir, stray.grows = account.host_budget, account.spill_dir, account.grows

    @property
    def has_budget(self) -> bool:
        """Whether any step, model or trainer has stated one."""
        return self._last is not self._default

    def take_layout(self, options: Options, dry: bool = False) -> None:
        """Before a step of the user's. A dry run needs no other process."""
        mesh, job = options.layout and options.layout._mesh(dry, options.rank), self.executor.job
        if (mesh if options.spreads else None) != (job and job.mesh):
            if job is not None:
                job.check_unused()
            self.finish_all()
            self.executor.take_job(Job(self.recorder, mesh) if mesh and options.spreads else None)

    # A compiled call

    @private.hidden_from_dynamo
    def call(self, account: Account, step: Callable[[], Any], keep_open: bool = False, resumed: bool = False) -> Any:
        """With `keep_open`, an update that comes after the call is planned as part of the same step."""
        if any_in_call():
            return step()  # it is part of the outer step, and of that one's plan
        with _CALLS, self._lock.deferring(), system.collector_slowed():
            try:
                self._begin(account, resumed)
                try:
                    result = self._record_whole(step)
                except BaseException as error:
                    self._after_error(error)
                    raise
                result = self._finish(result, escaped=True, keep_open=keep_open)
                if not self._open or self.recorder.tape.units[-1].phase is Phase.UPDATE:
                    with private.unrecorded():
                        account.precision.settle()
                return result
            except (BudgetError, UnsupportedError) as error:
                _LOG.info("refused a call: %s", str(error))  # the error itself would keep the step's tensors
                raise
            finally:
                self._end(account)

    def call_aside(self, account: Account, step: Callable[[], Any]) -> None:
        """Run work of our own under a budget that does not outlast it."""
        with self.aside():
            self.call(account, step)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        last, limits = self._last, self.device.limits
        try:
            yield
        finally:
            self.use(last)
            with private.unrecorded():
                self.device.impose(limits)
                self.device.trim()

    def resume(self, step: Callable[[], Any], keep_open: bool) -> Any:
        """Run the next part of a step, such as its backward pass, under the last budget."""
        return self.call(self._last, step, keep_open, resumed=True)

    @contextlib.contextmanager
    def rehearsal(self, account: Account, step: Callable[[], Any], arguments: Any) -> Iterator[Rehearsal]:
        if any_in_call():
            raise UnsupportedError("dry_run cannot be called inside a compiled step. Call it between steps.")
        with _CALLS, self._lock.deferring():
            self._take_choices(account)
            self.finish_all()
            self.recorder.shapes.refusal = ""
            with private.unrecorded():
                account.impose(self.device)
            self.caller, self._dry = threading.get_ident(), DryRun(self.recorder, self.executor.job)
            try:
                with self._dry.rehearsal(account, functools.partial(self._record, step), arguments) as rehearsal:
                    yield rehearsal
            finally:
                self.optimizers.update(self.recorder.optimizers.values())
                self.recorder.end_call()
                self.caller, self._dry, self._open, self._account = None, None, False, self._stray

    def _record_whole(self, step: Callable[[], Any]) -> Any:
        """A `BudgetError` ends the call, even if the step or a library has caught it."""
        try:
            result = self._record(functools.partial(self._with_buffers, step))
        except Exception:
            if self._refusal is None:
                raise
        if self._refusal is not None:
            raise self._refusal
        return result

    def _with_buffers(self, step: Callable[[], Any]) -> Any:
        replicas, job = self.recorder.replicas, self.executor.job
        if replicas is None or job is None:
            return step()
        replicas.trained = False
        result = step()
        if replicas.trained:
            job.buffers.make_alike(job.network)
        return result

    def _record(self, step: Callable[[], Any]) -> Any:
        try:
            with Gates(self.recorder, self._lock).recording(), self._lock.released():
                return step()
        except RuntimeError as error:
            if not str(error).startswith(private.NO_POINTER):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            caller = next(frame for frame in reversed(frames) if users_file(frame.filename))
            raise UnsupportedError(
                f"{users_file(caller.filename)}:{caller.lineno} ({caller.line}) hands a tensor to an extension that "
                "takes its pointer, before its values are there. Wrap the call in torch.library.custom_op."
            ) from error

    def _begin(self, account: Account, resumed: bool) -> None:
        device, recorder = self.device, self.recorder
        self._take_choices(account)
        with private.unrecorded():
            account.impose(device)
        self._caches.share_out(account.planner)
        recorder.mirrors.take_edits()
        in_forward = recorder.tape.units[-1].phase is Phase.FORWARD and bool(recorder.ownership.attached)
        if not (self._open and (resumed or in_forward)):
            recorder.tape.start_unit()
            recorder.forget_modules()
            self._pinned.after_step(self._last.parts)
            account.parts, account.began = [], time.perf_counter()
            account.headroom.next_step(account.budget, device.cache_releases())
            device.bytes_to_device = device.bytes_to_host = 0
            if device.network is not None:
                device.network.bytes_sent = 0
        self.caller, self._account, self._open = threading.get_ident(), account, False
        self.executor.last_sync = recorder.tape.tick()
        if not account.stats.plans_built and device.outside_bytes() > account.budget // 2:
            self._adopt_everything()

    def _take_choices(self, account: Account) -> None:
        """Another step, such as an evaluation, has not agreed to weights that are an update behind."""
        if self.recorder.lossy.choices is not account.precision.choices:
            self.drain()
            self.recorder.lossy.choices = account.precision.choices

    def _adopt_everything(self) -> None:
        """Weights that the step has not reached yet would otherwise count as memory that cannot move."""
        if self.device.reported.type == "cpu":
            return
        for item in gc.get_objects():
            if issubclass(type(item), torch.nn.Parameter) and not is_lazy(item):
                self.recorder.ownership.adopt(item, weight=True)
            elif issubclass(type(item), torch.optim.Optimizer) and hasattr(item, "state"):
                self.recorder.ownership.adopt_state(item)

    def _after_error(self, error: BaseException) -> None:
        """The step's Python raised. What it had recorded still runs, as it would have by now in eager."""
        update = recovery.update_around(self.recorder, self.recorder.tape.tick())
        if self.recorder.staging or self._refusal:  # under a layout the other processes may have recorded more
            recovery.cancel_from(self.recorder, self.executor.last_sync)
        elif update is not None and not update[1] and not isinstance(error, Exception):
            recovery.cancel_from(self.recorder, update[0])  # Ctrl-C must not leave half an update
        with contextlib.suppress(BudgetError) if isinstance(error, BudgetError) else contextlib.nullcontext():
            self._finish(None, escaped=False)

    def _finish(self, result: Any, escaped: bool, keep_open: bool = False) -> Any:
        recorder = self.recorder
        with private.no_modes():
            recorder.mirrors.take_edits()
            results.mark_lasting(recorder)
            cells = results.cells_to_return(recorder, result, escaped)
            in_forward = recorder.tape.units[-1].phase is Phase.FORWARD
            if in_forward:  # backward is still to come
                keep_open = any(tensor.grad_fn for tensor in results.returned_tensors(result))
            try:
                self._run_all(cells, keep_open)
            except Exception:
                self._run_what_is_left()
                raise
            result = results.hand_over(recorder, cells, result)
            self._keep_open(keep_open)
            if keep_open and in_forward:
                self.executor.make_room(self._account, LOSS_COPIES * sum(cell.version.nbytes for cell in cells))
            return result

    def _run_all(self, cells: list[Cell], keep_open: bool) -> None:
        versions = [cell.version for cell in cells]
        self.executor.run(self._account, versions, deliver=True, everything=True, keep_open=keep_open)

    def _keep_open(self, wanted: bool) -> None:
        """The user may now write to plain tensors unseen, so no recipe may go on reading one."""
        recipes = self.recorder.tape.units[-1].recipes if wanted else []
        with private.unrecorded():
            lent = {version for record in recipes for version in record.versions if version.value.lent}
            self._open = wanted and all(map(self.recorder.ownership.detach_from_user, lent))
        if wanted and not self._open:
            self.finish_all()

    def _run_what_is_left(self) -> None:
        """Ops recorded before the one that failed. If one of them fails too, give up on them all."""
        tape = self.recorder.tape
        if any(unit.pending or unit.staged or unit.recipes for unit in tape.units):
            try:
                self.executor.run(self._account, everything=True)
            except Exception:
                recovery.cancel_from(self.recorder, min((r.time for r in tape.waiting()), default=tape.tick()))

    def _end(self, account: Account) -> None:
        recorder, stats = self.recorder, account.stats
        self.device.end_call()
        self._refusal = None
        stats.resident_peak_bytes = system.peak_resident_bytes()
        stats.bytes_to_device, stats.bytes_to_host = self.device.bytes_to_device, self.device.bytes_to_host
        notes = [note for key, note in recorder.ownership.notes.items() if key in recorder.parameters]
        notes += self.device.caveats(account.budget)
        stats.bytes_sent = self.device.network.bytes_sent if self.device.network else 0
        del account.parts[:-MAX_PARTS]
        if account.parts:
            with private.unrecorded():
                lossy = account.precision.listed()
            hardware = account.planner.hardware
            setting = Setting(account.budget, self.device.name, hardware, tuple(notes), lossy, account.began)
            reserve, headroom = account.reserve_bytes(self.device), account.headroom.nbytes
            setting = setting._replace(reserve_bytes=reserve, headroom_bytes=headroom)
            job = self.executor.job
            account.publish(Plan(account.parts, job.described(setting) if job else setting))
        self.optimizers.update(recorder.optimizers.values())
        recorder.end_call(self._open)
        self.use(account)
        self.caller, self._account = None, account if self._open else self._stray
        recorder.mirrors.refresh()

    # What the tracer asks for

    def sync(self, versions: Sequence[Version], *, on_device: bool = False, spare_bytes: int = 0) -> None:
        if self._dry is not None:
            if on_device:
                raise UnsupportedError(
                    f"{user_line()} has an op that only running it can describe: it is sparse, has no fake kernel, "
                    "or is about to raise. dry_run cannot plan it; call the step, and read its plan."
                    + f" PyTorch says of {self.recorder.shapes.refusal}"
                    * bool(self.recorder.shapes.refusal)
                )
            return
        with self._lock:
            if spare_bytes or not all(v.device is not None if on_device else v.present for v in versions):
                self._run_for_python(versions, deliver=on_device, spare_bytes=spare_bytes)
            if not all(version.present for version in versions):
                raise RuntimeError(f"this tensor {recovery.NO_VALUE}")

    def finish_all(self) -> None:
        with self._lock:
            if self._dry is None and any(unit.records or unit.staged for unit in self.recorder.tape.units):
                self._run_for_python(everything=True)

    def start_early(self) -> None:
        unit = self.recorder.tape.units[-1]
        worthwhile = self.device.runs_ahead and self._dry is None and self.recorder.updating is None
        with private.unrecorded():
            starts = self._account.planner.early_starts(unit) if worthwhile and not self.recorder.staging else []
        due = any(unit.start_at <= start <= len(unit.records) for start in starts)
        unit.start_at = min((start for start in starts if start > len(unit.records)), default=NEVER)
        if due:
            self._run_in_step(everything=True, keep_open=True)

    def finish_draws(self) -> None:
        with self._lock:
            if self._dry is None:
                self._run_for_python(draws=True)
            else:
                self._dry.note_sync()
                self.recorder.stream.skip()

    def _run_for_python(self, needed: Sequence[Version] = (), **request: Any) -> None:
        parts = self._account.parts
        before = len(parts)
        with self._lock.deferring():
            self._run_in_step(needed, **request)
        if len(parts) > before and self.caller is not None:
            parts[-1] = parts[-1]._replace(syncs=(SyncPoint(user_line()),))

    def _run_in_step(self, needed: Sequence[Version] = (), **request: Any) -> None:
        if self._refusal is not None:
            raise self._refusal
        try:
            self.executor.run(self._account, needed, **request)
        except BudgetError as error:
            self._refusal = error if self.caller is not None else None
            raise

    @private.hidden_from_dynamo
    def read(self, cell: Cell, layout: TensorLayout, may_map: bool = False) -> torch.Tensor:
        with self._lock:
            if self._dry is not None:
                return self._dry.read(self.recorder.lossy.operand(cell, written=False).version, layout)
            if cell.newer is not None:
                self.drain()
            self.recorder.ownership.fingerprints.report(wait=True)
            self.recorder.mirrors.take_edits([cell])
            if cell in self._gathered:
                return self._gathered[cell].view(layout)
            if self.stays_spread(cell):
                cell = self._whole_copy(cell)
            self.sync([cell.version])
            with private.unrecorded():
                return contents.download(self.device, cell.version, layout, may_map)

    @contextlib.contextmanager
    def gathered(self, tensors: Sequence[torch.Tensor], keep: bool) -> Iterator[None]:
        """Every process enters this. Inside it, one that will `keep` them may read these tensors alone."""
        try:
            for cell in dict.fromkeys(t._cell for t in tensors if isinstance(t, Managed) and t._cell.version.spread):
                data = self.read(cell, TensorLayout.flat(torch.uint8, cell.version.nbytes), may_map=keep)
                if keep:
                    self._gathered[cell] = Buffer(data.untyped_storage(), len(data))
            yield
        finally:
            self._gathered.clear()

    def stays_spread(self, cell: Cell) -> bool:
        return self.recorder.staging and cell.lasting and not cell.version.present

    def _whole_copy(self, cell: Cell) -> Cell:
        whole = wrap(cell, TensorLayout.flat(cell.version.value.dtype, cell.version.nbytes))
        with torch.no_grad():
            copy: Cell = self.record(lambda recorder: recorder.record_own(aten.clone.default, whole)._cell)
        return copy

    def run_outside(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An op on our tensors between calls, or from another thread. It runs now, under the last budget."""
        known, recorder = facts(op), self.recorder
        if private.being_traced():
            refuse_tracing("Call partitioner.release on the model first.")
        if self.device.native.type in known.composite_on:
            return private.decompose(op, args, kwargs)
        if known.view or op is RECORD_STREAM:
            with private.no_function_modes():
                return dispatch(recorder, op, args, kwargs)
        if self.caller is None and any(map(is_delayed, tensors_in(args, kwargs))):
            self.drain()
        # On a GPU the user would say `.cpu()` first, which on the virtual device does nothing.
        may_fall_back = not (known.written or known.random) and self.device.reported.type == "cpu"
        fallback = functools.partial(immediate.on_cpu, recorder, op, args, kwargs, plain=True)
        action = functools.partial(dispatch, recorder, op, args, kwargs)
        result = self._outside(action, fallback if may_fall_back else None)
        if known.written and recorder.staging:
            with self._lock:
                recorder.mirrors.refresh_viewed()
        return result

    @private.hidden_from_dynamo
    def record(self, action: Callable[[Recorder], Any]) -> Any:
        if self.caller == threading.get_ident():
            with self._lock, private.unrecorded():
                return action(self.recorder)
        return self._outside(functools.partial(action, self.recorder))

    def drain(self) -> None:
        if self.recorder.lossy.delayed:
            self.record(lambda recorder: recorder.lossy.drain())

    def known_optimizers(self) -> list[torch.optim.Optimizer]:
        return [*self.optimizers, *self.recorder.optimizers.values()]

    def _outside(self, action: Callable[[], Any], if_too_big: Callable[[], Any] | None = None) -> Any:
        recorder = self.recorder
        with self._lock.deferring(), private.no_function_modes():
            if self.caller is not None:
                return self._run_now(action, keep_open=True)
            if not self._open:
                recorder.tape.units[-1].phase = Phase.UPDATE
                self._stray.parts.clear()
            self.executor.last_sync = recorder.tape.tick()
            was_open, self._open = self._open, False
            try:
                result = self._run_now(action, was_open)
                self._keep_open(was_open)
                return result
            except Exception as error:
                self._run_what_is_left()
                if if_too_big is None or not isinstance(error, BudgetError):
                    raise
                return if_too_big()
            finally:
                del self._account.parts[:-MAX_PARTS]
                recorder.end_call(self._open)
                self._account = self._account if self._open else self._stray

    def _run_now(self, action: Callable[[], Any], keep_open: bool) -> Any:
        first = len(self.recorder.cells)
        result = action()
        cells = [cell for reference in self.recorder.cells[first:] if (cell := reference())]
        if cells or any(self.recorder.tape.waiting()):
            self._run_all(cells, keep_open)
        return results.hand_over(self.recorder, cells, result)

    @private.hidden_from_dynamo
    def mirror(self, tensor: Managed, exposed: bool = True, gather: bool = True) -> torch.Tensor:
        with self._lock:
            if self._dry is not None:
                return self.read(tensor._cell, tensor._layout, may_map=True)
            if tensor._cell.newer is not None:
                self.drain()
            if not self.stays_spread(tensor._cell):
                self.sync([tensor._cell.version])
            return self.recorder.mirrors.plain(tensor, exposed, gather)

    def add_viewer(self, cell: Cell, viewer: object) -> None:
        with self._lock:
            self.recorder.mirrors.add_viewer(cell, viewer)

    def refresh_viewed(self) -> None:
        if self.caller is not None and self._dry is None:  # between calls, `run_outside` does it once the op has run
            with self._lock:
                self.recorder.mirrors.refresh_viewed()

    @private.hidden_from_dynamo
    def rebind(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        with self._lock, private.unrecorded():
            undo = self.recorder.ownership.rebind(tensor, source, in_call=self.caller is not None)
            if self.caller is not None:
                self.recorder.journal.add(undo)
                self.recorder.torn |= isinstance(tensor, torch.nn.Parameter)

    @private.hidden_from_dynamo
    def take_over(self, tensor: torch.Tensor, label: str) -> bool:
        with self._lock:
            return self.recorder.ownership.adopt(tensor, label, weight=isinstance(tensor, torch.nn.Parameter))

    def take_over_state(self, optimizer: torch.optim.Optimizer) -> None:
        with self._lock, private.no_function_modes():
            self.optimizers.add(optimizer)
            self.recorder.ownership.referrers.look_again()
            self.recorder.ownership.adopt_state(optimizer)
            self.recorder.ownership.referrers.look_again()

    @private.hidden_from_dynamo
    def give_back(self, tensor: Managed) -> None:
        with self._lock, private.unrecorded():
            become(tensor, self.recorder.ownership.lent_view(tensor))

    @private.hidden_from_dynamo
    def state_entry(self, tensor: Managed) -> torch.Tensor:
        """What a state dict holds for one of our tensors. One that is divided among processes is gathered now."""
        if self._dry is not None or tensor._cell.loan is not None:
            return self.mirror(tensor)
        job = self.executor.job
        gathered = self.mirror(tensor, exposed=False) if job is not None and job.mesh.data < job.mesh.world else None
        with private.unrecorded():
            return entry_of(tensor, gathered)
