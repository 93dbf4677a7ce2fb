"""After an error: leave tensors, optimizers, schedulers, loss scalers and generators as eager would have left them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from partitioner.driver.plans.segments import obtainable, replay_reads
from partitioner.passes.ir.op_info import facts
from partitioner.runtime import private
from partitioner.trace.recorder import Recorder
from partitioner.trace.tape import Record, Taped, Unit
from partitioner.trace.tensors.storage import Version
from partitioner.trace.tensors.tensor import version_of

NO_VALUE = "has no value: an error stopped its step before it was computed"


def cancel_from(recorder: Recorder, time: int) -> None:
    """Drop the ops recorded at or after `time` that have not run, and undo what Python did since."""
    tape = recorder.tape
    reverted: dict[Version, Version] = {}
    cancelled: list[Taped] = []
    for unit in tape.units:
        cancelled += [record for record in unit.pending if record.time >= time]
        unit.pending = [record for record in unit.pending if record.time < time]
        cancelled += [op for op in unit.staged if op.time >= time]
        unit.staged = [op for op in unit.staged if op.time < time]
        unit.broken = True
    for record in reversed(cancelled):
        for old, new in record.writes:
            reverted[new] = old
            cell = new.cell()
            if cell is not None and cell.version is new:
                cell.version = old
    with private.unrecorded(), recorder.ownership.watch.opened():
        recorder.journal.roll_back(time, reverted)
        possible = {version for op in tape.staged() for version in op.makes}
        for unit in tape.units:
            _drop_impossible(unit, possible)
        for param in recorder.parameters.values():
            grad = param.grad if param.is_leaf else None
            version = None if grad is None else version_of(grad)
            own = version and (version.piece if version.spread else version)
            if own and not (own in possible or obtainable(own)):
                param.grad = None
    for record in cancelled:
        record.versions = ()
    tape.start_unit()


def _drop_impossible(unit: Unit, possible: set[Version]) -> None:
    """A schedule frees what only cancelled ops would have kept alive. Forget the ops that needed it."""
    for record in sorted(unit.recipes + unit.pending, key=lambda record: record.index):
        ran = record.stage >= 0
        reads = replay_reads(record) if ran else record.reads
        known = facts(record.signature.target)
        if (known.replayable or not ran) and all(v in possible or obtainable(v) for v in reads):
            count = len(record.makes) - (len(record.written) if ran and known.batch_norm else 0)
            possible.update(record.makes[:count])
        else:
            (unit.recipes if ran else unit.pending).remove(record)
            record.versions = ()


def drop_folded(recorder: Recorder, unit: Unit, scheduled: Collection[int], records: Sequence[Record]) -> None:
    """Forget the ops that a rewrite folded into an update, if that update has run."""
    folded = {record for record in records if record.index not in scheduled}
    read: set[Version] = set()
    for record in reversed(list(recorder.tape.pending())):
        if record in folded and read.isdisjoint(record.makes):
            unit.pending.remove(record)
            record.versions, unit.broken = (), True  # it has no place in the order in which the unit ran
        read.update(record.reads)


def update_around(recorder: Recorder, time: int) -> tuple[int, bool] | None:
    """If `time` is inside an optimizer's step: when that began, and whether any of its writes has run."""
    for start, end in recorder.journal.updates:
        if start <= time <= end:
            records = (record for unit in recorder.tape.units for record in unit.records)
            return start, any(r.stage >= 0 and r.written and start <= r.time <= end for r in records)
    return None
