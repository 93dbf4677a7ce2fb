"""Run stretches of the tape inside the budget."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Collection, Sequence

import torch

from partitioner.driver.constants import MAX_STUCK, MIN_HOST_SHARE, RETRY_SHARE
from partitioner.driver.execute import recovery
from partitioner.driver.execute.eviction import evict, evict_from_host, evict_lingering, other_host_bytes
from partitioner.driver.execute.meter import Meter
from partitioner.driver.execute.reference import Reference
from partitioner.driver.plans.account import Account, Request, SegmentWork, check_floor, split
from partitioner.driver.plans.entries import PlanEntry
from partitioner.driver.plans.kernel_trials import runs_once
from partitioner.driver.plans.runnable import Runnable
from partitioner.driver.plans.segments import Segment
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Phase
from partitioner.passes.ir.op_info import facts
from partitioner.passes.ir.program import Program
from partitioner.passes.solver.variants import PLAIN
from partitioner.passes.tiling.frames import FRAMES, tears
from partitioner.report.bindings import Bindings
from partitioner.report.parts import MicroBatch, Part
from partitioner.runtime import private
from partitioner.runtime.machine.machine import Machine
from partitioner.runtime.machine.straight import StraightMachine
from partitioner.runtime.machine.timing import TimedMachine
from partitioner.runtime.spec.errors import BudgetError, UnsupportedError, format_bytes
from partitioner.runtime.spec.flags import Flags
from partitioner.trace.recorder import Recorder
from partitioner.trace.tape import Record, Unit
from partitioner.trace.tensors.storage import Version

_LOG = logging.getLogger(__name__)


class Executor:
    """Plans what a request needs of the tape, makes room for it, runs it, and recovers if that fails."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.tape, self.device = recorder, recorder.tape, recorder.device
        self._meter = Meter(self.device)
        self._stuck = 0

    def run(
        self,
        account: Account,
        needed: Sequence[Version] = (),
        *,
        deliver: bool = False,
        everything: bool = False,
        keep_open: bool = False,
        draws: bool = False,
        spare_bytes: int = 0,
        put_off: Sequence[Record] = (),
    ) -> None:
        """Run what `needed` depends on, or `everything`, which ends the last unit unless `keep_open`."""
        request = Request(needed, deliver, everything, everything and not keep_open, draws, spare_bytes, None, put_off)
        self.recorder.call.end_direct()
        with private.unrecorded(), self.recorder.ownership.watch.opened():
            self._check_workers()
            self._check_others()
            self._stuck, scratch, headroom = 0, account.trials.model, account.headroom
            try:
                while not self._attempt(account, request):
                    _LOG.info("the device ran out of memory inside the budget, so the rest is planned with more room")
                    headroom.for_now += max(account.budget // RETRY_SHARE, headroom.for_now)
                    if self._stuck == MAX_STUCK - 1:
                        headroom.for_now = account.budget
                        self._meter.empty(account)
                if headroom.for_now and account.trials.model is scratch:  # no kernel's scratch explains it
                    headroom.grow(account.budget)
            finally:
                headroom.for_now = 0
                self.recorder.ownership.fingerprints.after_run(self.tape)

    def _attempt(self, account: Account, request: Request) -> bool:
        """False if the device ran out of memory, and the rest is to be planned again with more room left free."""
        account.impose(self.device)
        try:
            self._run(account, request)
        except _Retry:
            return False
        finally:
            self.recorder.stream.settle()
        return True

    def before_direct(self, account: Account) -> None:
        """Ops are about to run with no schedule. The next run of the tape reads the peak that they reach."""
        with private.unrecorded():
            self._check_workers()
            self._meter.start(account, self.device.outside_bytes())

    def make_room(self, account: Account, nbytes: int) -> None:
        """Leave up to `nbytes` of the budget free, for the user's own code."""
        outside = self.device.outside_bytes()
        excess = self.device.own.nbytes + outside + nbytes - account.budget
        if excess > 0 and self.device.own.nbytes:
            with private.unrecorded():
                evict(self.device, account, excess, ())

    def _run(self, account: Account, request: Request) -> None:
        work = split(self.tape, request, account.planner)
        for record in (segment.stranded for segment, _, _ in work if segment.stranded):
            recovery.cancel_from(self.recorder, record.time)
            raise RuntimeError(f"{record.origin[1]} uses a tensor that {recovery.NO_VALUE}")
        try:
            self._check_floor(account, work, request.spare_bytes)
        except BudgetError:
            recovery.cancel_from(self.recorder, self.tape.last_sync)
            raise
        self._run_work(account, work, request.spare_bytes)
        if request.put_off:
            unit = self.tape.units[-1]
            self._mark_run(unit, list(request.put_off), range(len(unit.records)))
        self._end_run(request.close)

    def _check_floor(self, account: Account, work: list[SegmentWork], spare_bytes: int) -> None:
        self._meter.survey(account)
        notes = self.recorder.ownership.notes.values()
        try:
            check_floor(account, self.device, work, self.device.floor_bytes(), spare_bytes, notes)
        except BudgetError as error:
            if not account.grows:
                raise
            account.budget += error.minimum_bytes
            account.impose(self.device)

    def _run_work(self, account: Account, work: list[SegmentWork], spare_bytes: int, may_retry: bool = True) -> None:
        self.recorder.journal.release_gradients()
        while work:
            segment, entry, later = work.pop(0)
            try:
                self._run_segment(account, segment, entry, spare_bytes, may_retry)
                self._close(account, segment, entry, later)
            except BudgetError:
                if not segment.started:
                    recovery.cancel_from(self.recorder, self._first_pending())
                raise
            except OSError as error:
                if not segment.started:  # the disk failed while we made room
                    self._stop_at(self._first_pending(), error, interrupted=False)
                raise
            finally:
                del segment, entry, later  # a traceback must not keep their memory

    def _end_run(self, close: bool) -> None:
        tape = self.tape
        if close:
            tape.units[:] = [Unit(tape.units[-1].phase)]
        tape.last_sync = tape.tick()
        self.recorder.journal.forget_before(min((r.time for r in tape.waiting()), default=tape.last_sync))

    def _room(self, account: Account, entry: PlanEntry, taken: int) -> int:
        return entry.at_least_floor(account.budget - taken - account.reserve_bytes(self.device))

    def _make_ready(self, account: Account, segment: Segment, entry: PlanEntry, spare: int) -> tuple[Runnable, Part]:
        """Find or make a segment's schedule, and move out what is in its way."""
        device, planner, unit = self.device, account.planner, segment.unit
        outside = device.outside_bytes()
        self._meter.start(account, outside)
        room = self._room(account, entry, outside + spare)
        values, named = segment.recording.values, entry.planned.nearest.graphs[PLAIN].values
        places = {name: place for name, place in segment.places().items() if name in named}
        used = {segment.slot(name, 0) for name in places}
        if account.lingering and places:
            evict_lingering(device, account, used)
        idle = device.own.nbytes - device.experts.nbytes
        idle -= sum([values[name].size for name, place in places.items() if place.device])

        share = functools.partial(entry.share, room)
        policy = planner.policy(segment, entry, share, idle)
        host_room = max(device.host_room - other_host_bytes(device, used), device.host_room // MIN_HOST_SHARE)
        runnable = planner.runnable(entry, places, policy, share(idle), host_room)
        if runnable is None:  # it has been lowered now, and its floor is higher than its relative's had suggested
            self._check_floor(account, [SegmentWork(segment, entry, ())], spare)
            return self._make_ready(account, segment, entry, spare)
        account.highest_floor = max(account.highest_floor, entry.rough_floor)
        footprint = runnable.footprint
        device.experts.limit_to(room - footprint.peak_bytes - idle)
        device.experts.cpu_rows = Costs(planner.hardware).rows_for_cpu
        if (excess := idle - max(0, room - footprint.peak_bytes)) > 0:
            idle -= evict(device, account, excess, used)
        if (excess := other_host_bytes(device, used) + footprint.host_peak_bytes - device.host_room) > 0:
            evict_from_host(device, account, excess, used)
        if growth := footprint.disk_growth_bytes + (segment.borrowed_bytes() if runnable.spills else 0):
            device.disk.file.reserve(growth)
        busy = max(0, device.experts.nbytes - runnable.compiled.schedule.busy_bytes)
        others = idle + busy + outside - device.allocator.holes_bytes(), other_host_bytes(device, used)
        bindings = Bindings.of(unit.inputs, segment.versions, [*places, *segment.recording.live])
        part = Part(
            runnable.compiled, *others, unit.number, len(segment.records), resized=runnable.resized, bindings=bindings
        )
        return runnable, part._replace(idle_bytes=idle, cells=bindings.cells)

    def _run_segment(self, account: Account, segment: Segment, entry: PlanEntry, spare: int, may_retry: bool) -> None:
        device, options, unit = self.device, account.planner.options, segment.unit
        runnable, part = self._make_ready(account, segment, entry, spare)
        program = runnable.compiled.schedule.program
        machine = (TimedMachine if options.measure else StraightMachine)(device, lambda i: unit.records[i].blame())
        if len(runnable.compiled.schedule.instructions) > 1 or not account.parts:
            timed = isinstance(machine, TimedMachine) and part._replace(stamps=machine.stamps, issued=machine.issued)
            account.parts.append(timed or part)
        check = Reference(segment, device) if options.verify and not runnable.verified else None
        flags = Flags(*private.current_flags())
        others = part.other_bytes + runnable.compiled.schedule.busy_bytes + device.allocator.holes_bytes()
        compacts = device.allocator.compacts(others + runnable.footprint.peak_bytes)
        segment.started = self.recorder.call.running = True
        try:
            machine.watches, machine.may_retry = account.trials.watches(program), may_retry
            with device.allocator.limited():
                runnable.run(machine, segment.slot, unit.inputs, unit.draws, entry.planned.sizes.calls, compacts)
        except BaseException as error:
            self._recover(segment, program, machine, error)
            if isinstance(error, torch.OutOfMemoryError) and (short := device.allocator.shortfall(error)):
                raise _too_small(account, unit, machine.current, short) from error
            raise
        else:
            misled = _drawn_after(self._correct_strides(unit, program, machine), unit)
            self._mark_run(unit, segment.records, set(program.recipes))
            if unit.phase is Phase.UPDATE:
                account.lingering = [weakref.ref(segment.slot(name, 0)) for name in runnable.compiled.lingering]
        finally:
            self.recorder.call.running = False
            private.set_flags(flags)
            self._note_places(segment)
            self._meter.read(account)
        if misled is not None:
            raise UnsupportedError(
                f"{facts(misled.signature.target).name} ({misled.origin[1]}) returned other strides than its fake "
                "kernel gives, so a random op on its result drew in another order than eager's in this call. Correct "
                "the fake kernel, or pass pure=True to partitioner.describe_op."
            )
        if check is not None:
            runnable.verified = True
            check.compare(program, functools.partial(self.make_room, account), account.budget - device.outside_bytes())

    def _correct_strides(self, unit: Unit, program: Program, machine: Machine) -> list[Record]:
        """The ops whose kernels laid out a result in another order than a fake kernel, or a small trial, foretold."""
        wrong = []
        for step, position, layout in machine.strides:
            if (op := program.steps[step].op).covers is None and op.index >= 0:
                wrong.append(unit.records[op.index])
                self.recorder.shapes.correct(wrong[-1].signature, position, layout)
        return wrong

    def _mark_run(self, unit: Unit, ran: list[Record], recipes: Collection[int]) -> None:
        for record in ran:
            record.stage = unit.stages
        unit.stages += 1
        unit.pending = [record for record in unit.pending if record.stage < 0]
        candidates, unit.recipes = unit.recipes + ran, []
        for record in sorted(candidates, key=lambda record: record.index) if recipes else candidates:
            if record.index in recipes:
                unit.recipes.append(record)
            else:
                record.versions = ()

    def _note_places(self, segment: Segment) -> None:
        for version in segment.versions.values():
            present = version.device is not None or version.host is not None or version.disk is not None
            if present and not version.value.lent:
                self.device.note(version)
            if version.packed is not None and version.packed.present:
                segment.unit.packed.append(weakref.ref(version))
                self.device.note(version.packed)
        segment.unit.packed = list(dict.fromkeys(ref for ref in segment.unit.packed if ref() is not None))

    def _close(self, account: Account, segment: Segment, entry: PlanEntry, later: Collection[Version]) -> None:
        unit = segment.unit
        if not segment.closing:
            return
        expectation = entry.planned.expectation if segment.whole else None
        recording = segment.recording if segment.whole or unit.broken else segment.whole_unit(later)
        if account.parts and account.parts[-1].unit == unit.number and not unit.broken:
            whole = MicroBatch(recording, unit.inputs, self.device.others_bytes())
            account.parts[-1] = account.parts[-1]._replace(whole=whole)
        if not segment.whole and not unit.broken and unit.records:
            expectation = account.planner.expectations.remember(unit, recording)
            own = {version for ref in unit.versions if (version := ref())}
            for other in self.tape.units if unit.in_flight > 1 else ():  # the planner allows for what they have saved
                own.update(v for ref in other.versions if (v := ref()) and not ((cell := v.cell()) and cell.lasting))
            buffers = (version.device for version in own if not version.value.lent)
            used = sum(buffer.charged for buffer in buffers if buffer) + self.device.experts.nbytes
            expectation.idle_bytes = self.device.own.nbytes - used
        if expectation is not None and account.precision.choices.allowed:
            room = entry.share(self._room(account, entry, self.device.outside_bytes()), expectation.idle_bytes)
            account.precision.finished(expectation, unit, room)
        if unit.phase is not Phase.FORWARD:
            account.planner.micro_batches = 1 if unit.phase is Phase.UPDATE else account.planner.micro_batches + 1
        if unit is not self.tape.units[-1]:
            self.tape.units.remove(unit)

    def _recover(self, segment: Segment, program: Program, machine: Machine, error: BaseException) -> None:
        worker_error = machine.abandon(error)
        unit, ran, rest = segment.unit, program.steps[: machine.finished], program.steps[machine.finished :]
        finished = {index for step in ran for index in step.op.completes}
        # The parts of a rewritten op may have made some of its results. No other schedule can read what is reordered.
        partial = (version for record in segment.records if record.index not in finished for version in record.makes)
        for version in (*partial, *filter(None, map(segment.versions.get, program.reordered))):
            version.device = version.host = version.disk = None
        self._mark_run(unit, [r for r in segment.records if r.index in finished], range(len(unit.records)))
        scheduled = {index for step in program.steps for index in step.op.completes}
        recovery.drop_folded(self.recorder, unit, scheduled, segment.records)
        frame = next((step.op for step in reversed(ran) if step.op.target in FRAMES), None)
        if frame and tears(frame):
            error.add_note(_TORN.format(unit.records[frame.index].origin[1]))  # running it again would be wrong
        elif isinstance(error, torch.OutOfMemoryError) and machine.may_retry and not (rest and runs_once(rest[0].op)):
            self._stuck = 1 if any(record.index in finished for record in segment.records) else self._stuck + 1
            if self._stuck < MAX_STUCK:
                raise _Retry from error
        index = machine.current
        if index is not None and index >= 0:
            error.add_note(unit.records[index].blame())
        if index is None or index < 0 or index in finished or unit.records[index].stage >= 0:
            # No op is to blame, so stop at the next one that no rewrite has moved.
            ops = (step.op for step in rest if not step.again and step.op.index >= 0)
            index = next((op.index for op in ops if op.index not in finished and (op.writes or not op.movable)), None)
        if not rest and worker_error is None and any(r.phase is Phase.UPDATE and r.written for r in segment.records):
            error.add_note(_COMPLETE)
        time = self.tape.tick() if index is None else unit.records[index].time
        # An update that was made early, or is partly made in tiles, has begun whatever the tape says.
        parts = (unit.records[step.op.index] for step in ran if step.op.writes and step.op.index >= 0)
        begun = any(
            r.phase is Phase.UPDATE and r.time >= time and recovery.update_around(self.recorder, r.time) for r in parts
        )
        self._stop_at(time, error, begun or (worker_error is not None and not machine.blocking))

    def _stop_at(self, time: int, error: BaseException, interrupted: bool) -> None:
        start, begun = recovery.update_around(self.recorder, time) or (time, False)
        if begun or interrupted:
            error.add_note(_INTERRUPTED)
        recovery.cancel_from(self.recorder, time if begun else start)

    def _check_workers(self) -> None:
        if self.device.streams.workers.error is not None:
            error = self.device.streams.drain()
            assert error is not None
            self._stop_at(self._first_pending(), error, interrupted=True)
            raise error

    def _check_others(self) -> None:
        try:
            self.recorder.stream.check()
            self.recorder.ownership.watch.check_unwritten()
        except UnsupportedError:
            if any(self.tape.waiting()):
                recovery.cancel_from(self.recorder, self.tape.last_sync)
                raise
        try:
            self.recorder.ownership.fingerprints.check()
        except UnsupportedError:
            recovery.cancel_from(self.recorder, self.tape.last_sync)
            raise

    def _first_pending(self) -> int:
        return min((record.time for record in self.tape.pending()), default=self.tape.tick())


def _drawn_after(records: list[Record], unit: Unit) -> Record | None:
    """The first whose result a random op depends on. Such an op draws in the order of its operand's memory."""
    for record in records:
        derived, sizes = set(record.makes), {version.nbytes for version in record.makes}
        for later in unit.records[record.index + 1 :]:
            known = facts(later.signature.target)
            made_like = known.like and any(version.nbytes in sizes for version in later.makes)  # it has no operand
            if made_like or not derived.isdisjoint(later.reads):
                derived.update(later.makes)
                sizes.update(version.nbytes for version in later.makes)
                if later.random and not known.foreign:
                    return record
    return None


def _too_small(account: Account, unit: Unit, index: int | None, short: int) -> BudgetError:
    """An op took more than its plan allowed for, even with the device to itself."""
    cause = "an op" if index is None or index < 0 else unit.records[index].blame().partition("raised by ")[2] + ","
    return BudgetError(
        f"no plan fits a budget of {format_bytes(account.budget)}: {cause} allocates more while it runs than is "
        f"left. Use a smaller batch, or a budget of at least {account.budget + short:,} bytes. It may need more "
        "still: for a custom op, state all of its scratch with partitioner.describe_op.",
        account.budget + short,
    )


class _Retry(Exception):
    """The device ran out of memory that the budget allowed. Plan the rest again, with more in reserve."""


_TORN = "partitioner: this interrupted a write in tiles, recorded at {}, so that tensor may be only partly written."
_COMPLETE = "partitioner: the optimizer's update had ended by then, so every weight is a step ahead. None is lost."
_INTERRUPTED = (
    "partitioner: this interrupted an optimizer's update, so some weights may be a step ahead of the others. "
    "Resume from a checkpoint."
)
