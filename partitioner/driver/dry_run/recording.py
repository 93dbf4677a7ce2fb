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
from partitioner.report.bindings import Ends
from partitioner.runtime import private
from partitioner.runtime.system import collector_paused
from partitioner.trace.hooks.as_cuda import as_cuda
from partitioner.trace.recorder import Recorder
from partitioner.trace.tensors.storage import Version


class DryRun:
    """One dry run. While it lasts, its `values` answer the tracer in place of the device."""

    def __init__(self, recorder: Recorder, account: Account, job: Job | None) -> None:
        self.recorder, self._account = recorder, account
        self._conduct = DryConduct(recorder, "cuda" if account.absent else recorder.conduct.kernels_of)
        self._first = 0  # the unit at which the step that is to be planned begins
        self._steps = 1
        self.values = AssumedValues(recorder)
        self._job = DryJob(job) if job else None
        self._retaped: list[Retaped] = []
        self._arguments: Any = ()

    def on_the_card(self) -> contextlib.AbstractContextManager[None]:
        """For recording: if the GPU is not here, PyTorch chooses its kernels all the same."""
        account = self._account
        return as_cuda(account.planner.hardware.capability) if account.absent else contextlib.nullcontext()

    def record(self, step: Callable[[], Any], arguments: Any) -> Any:
        self._arguments = arguments
        for tensor in private.tree_tensors(arguments):
            self._conduct.on_sight(tensor)
        with self.on_the_card():
            result = step()
        if not self.recorder.call.optimizers:
            return result
        del result  # the first step makes the optimizer's state, so the second is the steady one
        self.next_step()
        with self.on_the_card():
            return step()

    def next_step(self) -> None:
        """What has been recorded so far is left out of the plan."""
        recorder = self.recorder
        results.mark_lasting(recorder)
        self._retape(())
        recorder.tape.start_unit()
        recorder.forget_modules()
        self.values.assumptions.clear()
        self._first, self._steps = len(recorder.tape.units) - 1, self._steps + 1

    def rehearsal(self, result: Any) -> Rehearsal:
        recorder, account = self.recorder, self._account
        results.mark_lasting(recorder)
        account.ends = Ends(undone=self._steps)
        results.note_ends(recorder, account.ends, self._arguments, result)
        returned = [cell.version for cell in results.cells_to_return(recorder, result, escaped=True)]
        request = Request(returned, deliver=True, everything=True, close=True)
        with collector_paused():
            self._retape(returned)
            work = split(recorder.tape, request, account.planner, self._first)
        notes, on_meta = list(self.values.assumptions), bool(self._conduct.from_meta)
        rehearsal = Rehearsal(recorder, account, work, self.values.syncs, notes, on_meta, self._job)
        if self._retaped:
            rehearsal.recorded, rehearsal.held_up = self._retaped[-1].recorded, self.values.held_up
        return rehearsal

    def _retape(self, needed: Sequence[Version]) -> None:
        if self._job is not None:
            with private.unrecorded():
                self._retaped.append(retaped := self._job.retape(self._account, needed))
                retaped.code_state(None)
            for unit, sources in retaped.sources.items():  # syncs were noted by their places among the staged ops
                syncs = self.values.syncs[unit]
                ends = ([i + 1 for i, source in enumerate(sources) if 0 <= source < (s.before_op or 0)] for s in syncs)
                moved = [sync._replace(before_op=max(end, default=0)) for sync, end in zip(syncs, ends, strict=True)]
                self.values.syncs[unit] = dict.fromkeys(moved)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        recorder, conduct = self.recorder, self._conduct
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
