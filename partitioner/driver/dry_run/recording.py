"""Record a step without running it. Its Python runs, and everything that it did to tensors is then undone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from partitioner.driver.dry_run.conduct import DryConduct
from partitioner.driver.dry_run.job import DryJob
from partitioner.driver.dry_run.rehearsal import Rehearsal
from partitioner.driver.dry_run.values import AssumedValues
from partitioner.driver.execute import recovery, results
from partitioner.driver.job.process import Job
from partitioner.driver.job.retaping import Retaped
from partitioner.driver.plans.account import Account, Request, split
from partitioner.runtime import private
from partitioner.runtime.system import collector_paused
from partitioner.trace.hooks.as_cuda import as_cuda
from partitioner.trace.recorder import Recorder
from partitioner.trace.tensors.storage import Version


class DryRun:
    """One dry run. While it lasts, its `values` answer the tracer in place of the device."""

    def __init__(self, recorder: Recorder, job: Job | None) -> None:
        self.recorder = recorder
        self.values = AssumedValues(recorder)
        self._job = DryJob(job) if job else None
        self._retaped: list[Retaped] = []

    @contextlib.contextmanager
    def rehearsal(self, account: Account, record: Callable[[], Any], arguments: Any) -> Iterator[Rehearsal]:
        recorder, first = self.recorder, 0
        if account.absent:
            record = as_cuda(account.planner.hardware.capability)(record)
        conduct = DryConduct(recorder, "cuda" if account.absent else recorder.conduct.kernels_of)
        with recorder.ownership.on_trial(), self._undone(conduct):
            for tensor in private.tree_tensors(arguments):
                conduct.on_sight(tensor)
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
            notes, on_meta = list(self.values.assumptions), bool(conduct.from_meta)
            yield Rehearsal(recorder, account, work, self.values.syncs, notes, on_meta, self._job)

    def _retape(self, account: Account, needed: Sequence[Version]) -> None:
        if self._job is not None:
            with private.unrecorded():
                self._retaped.append(self._job.retape(account, needed))
                self._retaped[-1].code_state(None)

    @contextlib.contextmanager
    def _undone(self, conduct: DryConduct) -> Iterator[None]:
        recorder = self.recorder
        start = recorder.tape.tick()
        states = [(g, g.get_state()) for g in (torch.default_generator, recorder.stream.generator)]
        real, recorder.conduct = recorder.conduct, conduct
        try:
            yield
        finally:
            recorder.conduct = real
            self.values.forget()
            while self._retaped:
                self._retaped.pop().undo()
            recovery.cancel_from(recorder, start)
            for generator, state in states:
                generator.set_state(state)
            conduct.back_to_meta()
