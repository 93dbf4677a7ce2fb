"""Record a step without running it. Its Python runs, and everything that it did to tensors is then undone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from partitioner.driver.dry_run.conduct import DryConduct
from partitioner.driver.dry_run.job import DryJob
from partitioner.driver.dry_run.rehearsal import Rehearsal
from partitioner.driver.dry_run.values import AssumedValues
from partitioner.driver.execute import recovery, results
from partitioner.driver.job.process import Job
from partitioner.driver.job.retaping import Retaped, Whole
from partitioner.driver.plans.account import Account, Request, split
from partitioner.passes.cost.hardware import Hardware
from partitioner.passes.ir.graph import Graph
from partitioner.report.bindings import Ends
from partitioner.report.parts import SyncPoint
from partitioner.runtime import private
from partitioner.runtime.spec.mesh import Mesh
from partitioner.runtime.system import collector_paused
from partitioner.trace.hooks.as_cuda import as_cuda
from partitioner.trace.recorder import Recorder
from partitioner.trace.tape import Staged
from partitioner.trace.tensors.storage import Version


class DryRun:
    """One dry run. While it lasts, its `values` answer the tracer in place of the device."""

    def __init__(self, recorder: Recorder, account: Account, job: Job | None) -> None:
        self.recorder, self._account = recorder, account
        self._conduct = DryConduct(recorder, "cuda" if account.absent else recorder.conduct.kernels_of)
        self._starts = [0]  # the unit at which each step begins. The last is to be planned.
        self.values = AssumedValues(recorder)
        self._job = job
        self._retaped: list[Retaped] = []
        self._arguments: Any = ()

    def on_the_card(self) -> contextlib.AbstractContextManager[None]:
        """For recording: if the GPU is not here, PyTorch chooses its kernels all the same."""
        account = self._account
        return as_cuda(account.planner.hardware.capability) if account.absent else contextlib.nullcontext()

    def record(self, step: Callable[[], Any], arguments: Any, first: Callable[[], Any] | None = None) -> Any:
        """A shorter step may come `first`, if it leaves the same state."""
        self._arguments = arguments
        for tensor in private.tree_tensors(arguments):
            self._conduct.on_sight(tensor)
        with self.on_the_card():
            result = (first or step)()
        if not (self.recorder.call.optimizers or first):
            return result
        del result  # the first step makes the optimizer's state, so the second is the steady one
        self.next_step()
        with self.on_the_card():
            return step()

    def next_step(self) -> None:
        """What has been recorded so far is left out of the plan."""
        recorder = self.recorder
        results.mark_lasting(recorder)
        recorder.tape.start_unit()
        recorder.forget_modules()
        if recorder.replicas is not None and recorder.staging:
            recorder.replicas.expect_nothing()
        self.values.assumptions.clear()
        self._starts.append(len(recorder.tape.units) - 1)

    def outline(self) -> tuple[Graph, Hardware, int]:
        """Under a layout: the first step before it is divided, with what it is to run on and the room there."""
        empty = Rehearsal(self.recorder, self._account, [], {}, (), False, None)
        self._undo_layout()
        return Whole(self.recorder.tape, (), self._after(0)).graph(), empty.hardware, empty.room

    def rehearsal(self, result: Any, mesh: Mesh | None = None) -> Rehearsal:
        """A step that was recorded for replicas may be planned under one `mesh` after another."""
        recorder, account = self.recorder, self._account
        results.mark_lasting(recorder)
        account.ends = Ends(undone=len(self._starts))
        results.note_ends(recorder, account.ends, self._arguments, result)
        returned = [cell.version for cell in results.cells_to_return(recorder, result, escaped=True)]
        request = Request(returned, deliver=True, everything=True, close=True)
        job = DryJob(self._job, mesh) if self._job else None
        with collector_paused():
            syncs = self._lay_out(job, returned) if job else self.values.syncs
            work = split(recorder.tape, request, account.planner, self._starts[-1])
        notes, on_meta = list(self.values.assumptions), bool(self._conduct.from_meta)
        rehearsal = Rehearsal(recorder, account, work, syncs, notes, on_meta, job)
        if job is not None:
            rehearsal.recorded, rehearsal.held_up = self._retaped[-1].recorded, self.values.held_up
        return rehearsal

    def _after(self, step: int) -> set[Staged]:
        later = self._starts[step + 1 : step + 2]
        return {op for start in later for unit in self.recorder.tape.units[start:] for op in unit.staged}

    def _lay_out(self, job: DryJob, returned: Sequence[Version]) -> dict[int, Collection[SyncPoint]]:
        """A step at a time. It returns the last one's syncs, which were noted by their places among the staged ops."""
        self._undo_layout()
        with private.unrecorded():
            for step, start in enumerate(self._starts):
                needed = returned if start == self._starts[-1] else ()
                self._retaped.append(job.retape(self._account, needed, self._after(step)))
                self._retaped[-1].code_state(None)
        moved: dict[int, Collection[SyncPoint]] = {}
        for unit, sources in self._retaped[-1].sources.items():
            syncs = self.values.syncs[unit]
            ends = ([i + 1 for i, source in enumerate(sources) if 0 <= source < (s.before_op or 0)] for s in syncs)
            moved[unit] = dict.fromkeys(
                s._replace(before_op=max(e, default=0)) for s, e in zip(syncs, ends, strict=True)
            )
        return moved

    def _undo_layout(self) -> None:
        units = self.recorder.tape.units if self._retaped else []
        while self._retaped:
            self._retaped.pop().undo()
        for unit in units:
            unit.forget_records()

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
            self._undo_layout()
            recovery.cancel_from(recorder, start)
            for generator, state in states:
                generator.set_state(state)
            conduct.back_to_meta()
