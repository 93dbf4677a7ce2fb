"""Record a step without running it. Its Python runs, and everything that it did to tensors is then undone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from partitioner.driver.dry_run.job import DryJob
from partitioner.driver.dry_run.rehearsal import Rehearsal
from partitioner.driver.dry_run.values import AssumedValues
from partitioner.driver.execute import recovery, results
from partitioner.driver.job.process import Job
from partitioner.driver.job.retaping import Retaped
from partitioner.driver.plans.account import Account, Request, split
from partitioner.passes.ir.graph import Value
from partitioner.runtime import private
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.runtime.system import collector_paused
from partitioner.trace.hooks.as_cuda import as_cuda
from partitioner.trace.recorder import Recorder
from partitioner.trace.shapes import meta_tensor
from partitioner.trace.tensors.storage import Cell, Version
from partitioner.trace.tensors.tensor import wrap
from partitioner.trace.tensors.turning import exchange


class DryRun:
    """One dry run. While it lasts, its `values` answer the tracer in place of the device."""

    def __init__(self, recorder: Recorder, job: Job | None) -> None:
        self.recorder = recorder
        self.values = AssumedValues(recorder)
        self._job = DryJob(job) if job else None
        self._retaped: list[Retaped] = []
        self._from_meta: list[tuple[torch.Tensor, TensorLayout]] = []

    @contextlib.contextmanager
    def rehearsal(self, account: Account, record: Callable[[], Any], arguments: Any) -> Iterator[Rehearsal]:
        recorder, first = self.recorder, 0
        if account.absent:
            record = as_cuda(account.planner.hardware.capability)(record)
        with recorder.ownership.on_trial(), self._undone(account.absent):
            for tensor in private.tree_tensors(arguments):
                self._leave_meta(tensor)
            result = record()
            if recorder.call.optimizers:  # the first step makes the optimizer's state, so the second is the steady one
                del result
                results.mark_lasting(recorder)
                self._retape(account, ())
                recorder.tape.start_unit()
                recorder.forget_modules()
                self.values.assumptions.clear()
                first = len(recorder.tape.units) - 1
                result = record()
            results.mark_lasting(recorder)
            returned = [cell.version for cell in results.cells_to_return(recorder, result, escaped=True)]
            request = Request(returned, deliver=True, everything=True, close=True)
            with collector_paused():
                self._retape(account, returned)
                work = split(recorder.tape, request, account.planner, first)
            notes, on_meta = list(self.values.assumptions), bool(self._from_meta)
            yield Rehearsal(recorder, account, work, self.values.syncs, notes, on_meta, self._job)

    def _retape(self, account: Account, needed: Sequence[Version]) -> None:
        if self._job is not None:
            with private.unrecorded():
                self._retaped.append(self._job.retape(account, needed))
                self._retaped[-1].code_state(None)

    @contextlib.contextmanager
    def _undone(self, absent: bool) -> Iterator[None]:
        recorder = self.recorder
        start = recorder.tape.tick()
        states = [(g, g.get_state()) for g in (torch.default_generator, recorder.stream.generator)]
        recorder.call.on_meta, native = self._leave_meta, recorder.kernels_of
        recorder.kernels_of = "cuda" if absent else native
        try:
            yield
        finally:
            recorder.call.on_meta, recorder.kernels_of = None, native
            self.values.forget()
            while self._retaped:
                self._retaped.pop().undo()
            recovery.cancel_from(recorder, start)
            for generator, state in states:
                generator.set_state(state)
            with private.unrecorded():
                for tensor, layout in self._from_meta:
                    exchange(tensor, meta_tensor(layout))

    def _leave_meta(self, item: Any) -> None:
        with private.unrecorded():
            for tensor in [item] if isinstance(item, torch.Tensor) else [*item.parameters(), *item.buffers()]:
                if tensor.is_meta:
                    layout = TensorLayout.of(tensor)
                    value = Value(layout.end_bytes, layout.dtype, weight=isinstance(tensor, torch.nn.Parameter))
                    exchange(tensor, wrap(Cell(self.recorder.keeper, value), layout))
                    self._from_meta.append((tensor, layout))
