"""Run a tape that may hold staged ops."""

from __future__ import annotations

import gc

from partitioner.driver.execute import recovery
from partitioner.driver.execute.executor import Executor
from partitioner.driver.job import agreement
from partitioner.driver.job.gathering import reading
from partitioner.driver.job.process import Job
from partitioner.driver.job.retaping import Piece, Retaped
from partitioner.driver.plans.account import Account, Request, SegmentWork, split
from partitioner.passes.parallel.deadlock import sent_by_now
from partitioner.runtime.spec.errors import BudgetError, PeerError
from partitioner.trace.recorder import Recorder
from partitioner.trace.tape import Record, Staged, Unit
from partitioner.trace.tensors.storage import Version


def _most_outgoing(pieces: list[Piece]) -> int:
    """The most bytes that are ever on their way. They cannot be moved, so they add to the floor."""
    waiting, most = dict[int, int](), 0
    for piece in pieces:
        waiting[piece.stage] = piece.outgoing_bytes
        most = max(most, sum(waiting.values()))
        for stage in sent_by_now(piece.stage):
            waiting.pop(stage, None)
    return most


class JobExecutor(Executor):
    """The executor under a layout. It first turns the staged ops, which are on whole tensors, into this process's."""

    def __init__(self, recorder: Recorder, job: Job) -> None:
        super().__init__(recorder)
        self.job = job

    def _run(self, account: Account, request: Request) -> None:
        job = self.job
        if not (any(self.tape.staged()) or any(version.spread for version in request.needed)):
            return super()._run(account, request)
        partial = not (request.everything or request.draws)
        if partial and (alone := self._from_inputs_alone(request)) is not None:
            return self._run_alone(account, request, alone)
        request = request._replace(everything=True)
        retaped, work = self._prepare(job, account, request, partial)
        try:
            if job.mesh.pipeline > 1:
                work.clear()
                self._run_pieces(job, account, request, retaped.pieces)
            else:
                self._run_work(account, work, request.spare_bytes, may_retry=False)
            if request.needed and not request.deliver:  # they are about to be read
                job.network.confirm()
        except BaseException:
            job.broken = True
            raise
        retaped.code_state(self.device)
        if job.shares_a_model:  # a traceback that only this process has made would keep the step's frames
            gc.collect(1)
        return self._end_run(request.close)

    def _prepare(
        self, job: Job, account: Account, request: Request, partial: bool
    ) -> tuple[Retaped, list[SegmentWork]]:
        """If this raises, nothing has run. Nothing is lost either, unless an earlier sync left a backward pass."""
        retaped = refusal = None
        try:
            if job.broken:
                raise PeerError(
                    "an earlier error stopped this process in the middle of a step, so it is out of step with the "
                    "others. Restart the job from its last checkpoint."
                )
            retaped = job.retape(account, request.needed, job.can_wait(request.needed) if partial else frozenset())
            spare_bytes = request.spare_bytes + _most_outgoing(retaped.pieces)
            work = split(self.tape, request, account.planner)
            for record in (segment.stranded for segment, _, _ in work if segment.stranded):
                raise RuntimeError(f"{record.origin[1]} uses a tensor that {recovery.NO_VALUE}")
            try:
                self._check_floor(account, work, spare_bytes)
            except BudgetError as error:
                refusal = error
            job.network.confirm()
            what = reading(job.mesh) if self.recorder.call.thread is None else "the start of a step"
            agreement.shake_hands(job.network, retaped.template, retaped.marks, refusal, what)
            job.prove(retaped.template)
        except BaseException:
            if retaped is not None:
                retaped.undo()
            job.broken |= job.midway
            recovery.cancel_from(self.recorder, min([self.tape.last_sync, *(op.time for op in self.tape.staged())]))
            raise
        retaped.commit()
        job.compared.update(filter(None, (reference() for reference in retaped.new_inputs)))
        job.midway = any(self.tape.staged())
        return retaped, work

    def _run_pieces(self, job: Job, account: Account, request: Request, pieces: list[Piece]) -> None:
        network, last = job.network, {piece.unit: piece for piece in pieces}
        idle = [Piece(-1, unit, [], 0) for unit in self.tape.units if unit not in last and not unit.staged]
        for piece in (*idle, *pieces):
            ends = piece is last.get(piece.unit, piece) and not piece.unit.staged
            part = request if piece is pieces[-1] else Request(close=ends)
            network.batch = piece.stage
            work = split(self.tape, part._replace(only=(piece.unit, piece.records)), account.planner)
            self._run_work(account, work, part.spare_bytes + piece.outgoing_bytes, may_retry=False)
            if piece.stage % 2:
                network.flush(*sent_by_now(piece.stage))
        network.flush()

    def _from_inputs_alone(self, request: Request) -> list[Staged] | None:
        """The ops that a request needs, if no weight or other process has a part in them, as in a mask's check."""
        wanted, chosen = set(request.needed), []
        others_read: set[Version] = set()
        for op in reversed(list(self.tape.staged())):
            if wanted.isdisjoint(op.makes):
                others_read.update(op.reads)
            elif op.random or any(version.value.weight for version in op.reads):
                return None
            else:
                wanted.difference_update(op.makes)
                wanted.update(op.reads)
                chosen.append(op)
        overwritten = (old for op in chosen for old, _ in op.writes)
        safe = others_read.isdisjoint(overwritten) and all(version.present for version in wanted)
        return chosen[::-1] if safe else None

    def _run_alone(self, account: Account, request: Request, ops: list[Staged]) -> None:
        """They get a unit of their own, so that the micro-batch that asked is still whole when its turn comes."""
        unit, chosen = Unit(), set(ops)
        named = [(version, version.unit, version.name) for op in ops for version in op.reads if version.unit >= 0]
        for op in ops:
            fields = op.versions, op.operands, op.written, op.origin, False, op.phase
            unit.append(Record(unit, op.time, op.signature, *fields), op.inputs, None)
        for other in self.tape.units:
            other.staged = [op for op in other.staged if op not in chosen]
        self.tape.units.insert(0, unit)
        work = split(self.tape, request._replace(close=True, only=(unit, list(unit.pending))), account.planner)
        for version, number, name in named:
            version.unit, version.name = number, name
        try:
            self._check_floor(account, work, request.spare_bytes)
        except BudgetError:
            recovery.cancel_from(self.recorder, self.tape.last_sync)
            raise
        self._run_work(account, work, request.spare_bytes, may_retry=False)
