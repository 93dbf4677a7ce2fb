"""The owner of a device: the one place where its calls, syncs and stray ops meet."""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from partitioner.driver import recovery, results
from partitioner.driver.executor import Account, Executor
from partitioner.driver.planner import Planner
from partitioner.options import Options, parse_options
from partitioner.passes import hardware
from partitioner.passes.ir import Phase
from partitioner.passes.ops import facts
from partitioner.plan import Plan, Stats
from partitioner.runtime import private
from partitioner.runtime.cuda import CudaDevice
from partitioner.runtime.device import Device
from partitioner.runtime.errors import BudgetError
from partitioner.runtime.layout import Layout
from partitioner.runtime.virtual import VirtualDevice
from partitioner.trace import immediate
from partitioner.trace.dispatch import dispatch
from partitioner.trace.gates import Gates
from partitioner.trace.ownership import become
from partitioner.trace.recorder import Recorder
from partitioner.trace.storage import Cell, Version
from partitioner.trace.tensor import Managed, repoint

OWNERS: dict[str, Owner] = {}
_CALLS = threading.RLock()  # the gates are process-wide, so one step records at a time


def owner_of(name: str) -> Owner:
    if name == "cuda":
        name = f"cuda:{torch.cuda.current_device()}"
    with _CALLS:
        if name not in OWNERS:
            OWNERS[name] = Owner(VirtualDevice() if name == "virtual" else CudaDevice(int(name.split(":")[1])))
        return OWNERS[name]


class Owner:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.recorder = Recorder(self)
        self.executor = Executor(self.recorder)
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.in_call = False
        self._lock = threading.RLock()
        self._outside = self.open_account(parse_options(), Stats())  # for ops between calls
        self._account = self._outside

    def open_account(self, options: Options, stats: Stats) -> Account:
        device = self.device
        card = torch.cuda.get_device_name(device.native) if device.native.type == "cuda" else ""
        budget = options.budget.resolve(device.total_bytes()) or device.available_bytes()
        return Account(Planner(options, options.hardware or hardware.for_card(card), stats), budget, stats)

    # A compiled call

    def call(self, account: Account, step: Callable[[], Any], publish: Callable[[Plan], None]) -> Any:
        with _CALLS:
            if any(owner.in_call for owner in OWNERS.values()):
                return step()  # it is part of the outer step, and of that one's plan
            self._begin(account)
            try:
                try:
                    with Gates(self.recorder, self._lock).recording():
                        result = step()
                except BaseException as error:
                    self._after_error(error)
                    raise
                return self._finish(result, escaped=True)
            finally:
                self._end(account, publish)

    def _begin(self, account: Account) -> None:
        device = self.device
        with self._lock:
            self.in_call, self._account, account.parts = True, account, []
            device.bytes_to_device = device.bytes_to_host = 0
            self.executor.last_sync = self.recorder.tape.tick()
            if not account.stats.plans_built and device.outside_bytes() > account.budget // 2:
                self._adopt_everything()

    def _adopt_everything(self) -> None:
        """Weights that the step has not reached yet would otherwise count as memory that cannot move."""
        if self.device.reported.type == "cpu":
            return
        for item in gc.get_objects():
            if type(item) is torch.nn.Parameter:
                self.recorder.ownership.adopt(item, weight=True)
            elif issubclass(type(item), torch.optim.Optimizer) and hasattr(item, "state"):
                self.recorder.ownership.adopt_state(item)

    def _after_error(self, error: BaseException) -> None:
        """The step's Python raised. What it had recorded still runs, as it would have by now in eager."""
        with self._lock:
            update = recovery.update_around(self.recorder, self.recorder.tape.tick())
            if update is not None and not update[1] and not isinstance(error, Exception):
                recovery.cancel_from(self.recorder, update[0])  # Ctrl-C must not leave half an update
            with contextlib.suppress(BudgetError) if isinstance(error, BudgetError) else contextlib.nullcontext():
                self._finish(None, escaped=False)

    def _finish(self, result: Any, escaped: bool) -> Any:
        with self._lock, private.no_modes():
            results.mark_lasting(self.recorder)
            cells = results.cells_to_return(self.recorder, result, escaped)
            try:
                self.executor.run(self._account, [cell.version for cell in cells], deliver=True, everything=True)
            except Exception:
                self._run_what_is_left()
                raise
            return results.hand_over(self.recorder, cells, result)

    def _run_what_is_left(self) -> None:
        """Ops recorded before the one that failed. If one of them fails too, give up on them all."""
        tape = self.recorder.tape
        if any(unit.pending or unit.recipes for unit in tape.units):
            try:
                self.executor.run(self._account, everything=True)
            except Exception:
                recovery.cancel_from(self.recorder, min((r.time for r in tape.pending()), default=tape.tick()))

    def _end(self, account: Account, publish: Callable[[Plan], None]) -> None:
        with self._lock:
            recorder, stats = self.recorder, account.stats
            stats.bytes_to_device, stats.bytes_to_host = self.device.bytes_to_device, self.device.bytes_to_host
            notes = [note for key, note in recorder.ownership.notes.items() if key in recorder.parameters]
            if account.parts:
                publish(Plan(account.parts, account.budget, self.device.name, account.planner.hardware.name, notes))
            self.optimizers.update(recorder.optimizers.values())
            recorder.end_call()
            self._outside.budget, self._outside.stats = account.budget, stats
            self.in_call, self._account = False, self._outside

    # What the tracer asks for

    def sync(self, versions: Sequence[Version], *, on_device: bool = False, spare_bytes: int = 0) -> None:
        with self._lock:
            if spare_bytes or not all(v.device is not None if on_device else v.present for v in versions):
                self.executor.run(self._account, versions, deliver=on_device, spare_bytes=spare_bytes)
            if not all(version.present for version in versions):
                raise RuntimeError(f"this tensor {recovery.NO_VALUE}")

    def finish_all(self) -> None:
        with self._lock:
            if any(unit.records for unit in self.recorder.tape.units):
                self.executor.run(self._account, everything=True)

    def finish_draws(self) -> None:
        with self._lock:
            self.executor.run(self._account, draws=True)

    def note_resident(self, version: Version) -> None:
        self.executor.note_resident(version)

    def read(self, cell: Cell, layout: Layout) -> torch.Tensor:
        with self._lock:
            self.sync([cell.version])
            with private.unrecorded():
                return self.device.download(cell.version, layout)

    def run_outside(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An op on our tensors between calls, or from another thread. It runs now, under the last budget."""
        known, recorder = facts(op), self.recorder
        if known.composite:
            return private.decompose(op, args, kwargs)
        with self._lock, private.no_function_modes():
            if known.view:
                return dispatch(recorder, op, args, kwargs)
            if self.in_call:
                return self._run_now(op, args, kwargs)
            recorder.tape.units[-1].phase = Phase.UPDATE
            self._outside.parts.clear()
            self.executor.last_sync = recorder.tape.tick()
            try:
                return self._run_now(op, args, kwargs)
            except BudgetError:
                if self.device.reported.type != "cpu" or known.written or known.random:
                    raise
                # On a GPU the user would say `.cpu()` first, which on the virtual device does nothing.
                return immediate.on_cpu(recorder, op, args, kwargs, plain=True)
            finally:
                recorder.end_call()

    def _run_now(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = len(self.recorder.cells)
        result = dispatch(self.recorder, op, args, kwargs)
        cells = [cell for reference in self.recorder.cells[first:] if (cell := reference())]
        if cells or any(self.recorder.tape.pending()):
            self.executor.run(self._account, [cell.version for cell in cells], deliver=True, everything=True)
        return results.hand_over(self.recorder, cells, result)

    def rebind(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        if not isinstance(source, torch.Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(source).__name__}")
        ownership = self.recorder.ownership
        with self._lock, private.unrecorded():
            if type(tensor) is not Managed:
                if type(source) is Managed:
                    self.sync([source._cell.version], on_device=True)
                    self.finish_all()
                    self.sync([source._cell.version], on_device=True)
                    ownership.lend(source._cell)
                    source = ownership.plain(source).detach()
                private.set_data(tensor, source)
            elif type(source) is Managed or (self.in_call and source.device == tensor.device):
                cell, layout = (source._cell, source._layout) if type(source) is Managed else ownership.borrow(source)
                if self.in_call:
                    before = tensor._cell, tensor._layout
                    self.recorder.journal.add(lambda: repoint(tensor, *before))
                repoint(tensor, cell, layout)
            else:  # it shares the source's memory, as in eager, until a step can take it over again
                become(tensor, source.detach())
