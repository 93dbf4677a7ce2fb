"""Give Python the values of tensors whose ops are still on the tape."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from partitioner.driver.calls.player import TapePlayer
from partitioner.driver.constants import DIRECT_SHARE, MAX_OPS_BEFORE_DIRECT
from partitioner.driver.execute import recovery
from partitioner.driver.job import gathering
from partitioner.passes.ir.op_info import aten
from partitioner.passes.schedule.residency import NEVER
from partitioner.report.parts import SyncPoint
from partitioner.runtime import private
from partitioner.runtime.memory.buffers import Buffer
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.guard import Guard
from partitioner.trace.origins import own_line
from partitioner.trace.tensors import contents
from partitioner.trace.tensors.entries import entry_of
from partitioner.trace.tensors.storage import Cell, Version
from partitioner.trace.tensors.tensor import Managed, wrap


class Values(abc.ABC):
    """The requests of `Keeper` that a dry run answers in its own way. The caller holds the device's lock."""

    @abc.abstractmethod
    def sync(self, versions: Sequence[Version], on_device: bool, spare_bytes: int) -> None: ...

    @abc.abstractmethod
    def finish_all(self) -> None: ...

    @abc.abstractmethod
    def finish_draws(self) -> None: ...

    @abc.abstractmethod
    def start_early(self) -> None: ...

    @abc.abstractmethod
    def room_to_run_directly(self, absent_bytes: int) -> int: ...

    @abc.abstractmethod
    def settle_plain_tensors(self) -> None:
        """A signal handler's ops are not recorded, so it must not find such as batch norm's statistics unwritten."""

    @abc.abstractmethod
    def refresh_viewed(self) -> None: ...

    @abc.abstractmethod
    def read(self, cell: Cell, layout: TensorLayout, may_map: bool = False) -> torch.Tensor: ...

    @abc.abstractmethod
    def mirror(self, tensor: Managed, exposed: bool = True, gather: bool = True) -> torch.Tensor: ...

    @abc.abstractmethod
    def state_entry(self, tensor: Managed) -> torch.Tensor:
        """What a state dict holds for one of our tensors."""


class RealValues(Values):
    """Runs as much of the tape as each request needs."""

    def __init__(self, player: TapePlayer, lock: Guard) -> None:
        self._player, self._recorder, self._lock = player, player.recorder, lock
        self._gathered: dict[Cell, Buffer] = {}

    def sync(self, versions: Sequence[Version], on_device: bool = False, spare_bytes: int = 0) -> None:
        if spare_bytes or not all(v.device is not None if on_device else v.present for v in versions):
            self._run_for_python(versions, deliver=on_device, spare_bytes=spare_bytes)
        if not all(version.present for version in versions):
            raise RuntimeError(f"this tensor {recovery.NO_VALUE}")

    def finish_all(self) -> None:
        if any(unit.records or unit.staged for unit in self._recorder.tape.units):
            self._run_for_python(everything=True)

    def finish_draws(self) -> None:
        self._run_for_python(draws=True)

    def start_early(self) -> None:
        recorder, unit = self._recorder, self._recorder.tape.units[-1]
        worthwhile = recorder.device.runs_ahead and recorder.call.updating is None and not recorder.staging
        with private.unrecorded():
            starts, fork = self._player.accounts.current.planner.early_starts(unit) if worthwhile else ([], NEVER)
        due = any(unit.start_at <= start <= len(unit.records) for start in starts)
        unit.start_at = min([fork, *(start for start in starts if start > len(unit.records))])
        if due:
            self._player.run(everything=True, keep_open=True)

    def room_to_run_directly(self, absent_bytes: int) -> int:
        """Plain tensors cannot be moved, so they get only a part of what the step's plans have left unneeded."""
        recorder, account = self._recorder, self._player.accounts.current
        device, units = recorder.device, recorder.tape.units
        waiting = sum([len(unit.pending) for unit in units])
        options = account.planner.options
        if not account.called or options.measure or options.fuse or recorder.on_trial:
            return 0
        if waiting > MAX_OPS_BEFORE_DIRECT or any(unit.recipes for unit in units):
            return 0
        needed = max(device.own.nbytes + absent_bytes, account.highest_floor) + account.reserve_bytes(device)
        room = (account.budget - needed) // DIRECT_SHARE
        # What waits would run now, though a loss that is still to come might have run it in chunks.
        largest = max((version.nbytes for record in recorder.tape.pending() for version in record.makes), default=0)
        if room <= device.outside_bytes() + largest:
            return 0
        if waiting:
            self._player.run(everything=True, keep_open=True)
        self._player.executor.before_direct(account)
        recorder.ownership.forget_all()
        return room if not any(unit.recipes for unit in units) else 0

    def settle_plain_tensors(self) -> None:
        ownership = self._recorder.ownership
        if self._recorder.call.thread is not None and ownership.awaited(only_writes=False):
            self.finish_all()
            ownership.forget_all()

    def refresh_viewed(self) -> None:
        if self._recorder.call.thread is not None:  # between calls, `OutsideOps` does it once the op has run
            self._recorder.mirrors.refresh_viewed()

    def _run_for_python(self, needed: Sequence[Version] = (), **request: Any) -> None:
        parts = self._player.accounts.current.parts
        before = len(parts)
        with self._lock.deferring():
            self._player.run(needed, **request)
        if len(parts) > before and self._recorder.call.thread is not None:
            parts[-1] = parts[-1]._replace(syncs=(SyncPoint(own_line()),))

    def read(self, cell: Cell, layout: TensorLayout, may_map: bool = False) -> torch.Tensor:
        recorder = self._recorder
        if cell.newer is not None:
            recorder.keeper.drain()
        recorder.ownership.fingerprints.report(wait=True)
        recorder.mirrors.take_edits([cell])
        if cell in self._gathered:
            return self._gathered[cell].view(layout)
        if recorder.keeper.stays_spread(cell):
            if (job := self._player.job) is not None:
                with private.unrecorded():
                    stack = gathering.gather_stack(recorder.device, job.network, cell.version, layout, may_map)
                if stack is not None:
                    return stack
            cell = self._whole_copy(cell)
        self.sync([cell.version])
        with private.unrecorded():
            return contents.download(recorder.device, cell.version, layout, may_map)

    def _whole_copy(self, cell: Cell) -> Cell:
        whole = wrap(cell, TensorLayout.flat(cell.version.value.dtype, cell.version.nbytes))
        with torch.no_grad():
            copy: Cell = cell.keeper.record(lambda recorder: recorder.record_own(aten.clone.default, whole)._cell)
        return copy

    @contextlib.contextmanager
    def gathered(self, tensors: Sequence[torch.Tensor], keep: bool) -> Iterator[None]:
        """Every process enters this. Inside it, one that will `keep` them may read these tensors alone."""
        try:
            for cell in dict.fromkeys(t._cell for t in tensors if isinstance(t, Managed) and t._cell.version.spread):
                data = self._recorder.keeper.read(cell, TensorLayout.flat(torch.uint8, cell.version.nbytes), keep)
                if keep:
                    self._gathered[cell] = Buffer(data.untyped_storage(), len(data))
            yield
        finally:
            self._gathered.clear()

    def mirror(self, tensor: Managed, exposed: bool = True, gather: bool = True) -> torch.Tensor:
        keeper = self._recorder.keeper
        if tensor._cell.newer is not None:
            keeper.drain()
        if not keeper.stays_spread(tensor._cell):
            self.sync([tensor._cell.version])
        return self._recorder.mirrors.plain(tensor, exposed, gather)

    def state_entry(self, tensor: Managed) -> torch.Tensor:
        """One that is divided among processes is gathered now."""
        if tensor._cell.loan is not None:
            return self.mirror(tensor)
        job = self._player.job
        divides = job is not None and (job.mesh.data < job.mesh.world or job.mesh.expert > 1)
        gathered = self.mirror(tensor, exposed=False) if divides else None
        with private.unrecorded():
            return entry_of(tensor, gathered)
