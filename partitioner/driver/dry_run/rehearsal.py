"""Plan what a dry run has recorded, under its own budget or any other."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from partitioner.driver.dry_run.job import DryJob
from partitioner.driver.plans.account import Account, SegmentWork, check_floor
from partitioner.driver.plans.entries import PlanEntry
from partitioner.driver.plans.history import best_starts
from partitioner.driver.plans.planner import among, kept_bytes
from partitioner.driver.plans.segments import Segment
from partitioner.passes.compile import Compiled, compile_form
from partitioner.passes.cost.hardware import Hardware
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Graph, Phase
from partitioner.passes.solver.lossy import with_changes
from partitioner.passes.solver.occupancy import steady_places
from partitioner.passes.solver.search import Outlook
from partitioner.passes.solver.variants import PLAIN, Forms
from partitioner.plan import Plan
from partitioner.report.bindings import Bindings
from partitioner.report.parts import MicroBatch, Part, Setting, SyncPoint
from partitioner.runtime import private
from partitioner.runtime.backends.cuda_allocator import SLACK_BYTES, workspace_bytes
from partitioner.runtime.spec.mesh import Mesh
from partitioner.runtime.spec.sizes import pooled_bytes
from partitioner.runtime.system import collector_paused
from partitioner.trace.recorder import Recorder
from partitioner.trace.tensors.storage import Cell


class _Held(NamedTuple):
    """The bytes that a value takes on each side between micro-batches."""

    device: int
    host: int


class Rehearsal:
    """What a dry run has recorded, ready to be planned under any budget until that run is undone."""

    def __init__(
        self,
        recorder: Recorder,
        account: Account,
        work: list[SegmentWork],
        syncs: Mapping[int, Collection[SyncPoint]],
        notes: Sequence[str],
        on_meta: bool,
        job: DryJob | None,
    ) -> None:
        self.account = account  # another may be put here, to plan the same recording for another card
        self._job = job
        self.on_meta = on_meta  # some of its tensors have no values
        self.extra_micro_batches = 0  # to count beside those recorded: more of the second of three
        self.recorded: Mapping[int, int] = {}  # under a layout, by unit: its ops for all the processes together
        self.held_up: Collection[int] = ()  # likewise: the units in which Python waits for the whole model
        self._recorder, self._work, self._syncs, self._notes = recorder, work, syncs, notes
        self._others = recorder.device.others_bytes()
        self._holes = SLACK_BYTES if account.stands_for_card else recorder.device.allocator.holes_bytes()

    @property
    def _outside(self) -> int:
        return self._others + self.account.stands_for_card * workspace_bytes(self.hardware.capability)

    @property
    def budget(self) -> int:
        return self.account.budget

    @property
    def hardware(self) -> Hardware:
        return self.account.planner.hardware

    @property
    def forms(self) -> list[Forms]:
        """Of each micro-batch, in the order of a plan's parts."""
        return [entry.forms for _, entry, _ in self._work]

    @property
    def least_bytes(self) -> int:
        return self._outside + self._holes + max(entry.floor[0] for _, entry, _ in self._work)

    @property
    def room(self) -> int:
        return self.budget - self._outside - self.reserve_bytes(self.budget)

    def reserve_bytes(self, budget: int) -> int:
        return self.account.reserve_bytes(self._recorder.device, budget) + self._holes

    @property
    def ops(self) -> int:
        return sum(len(segment.records) for segment, _, _ in self._work)

    def _recorded(self, segment: Segment) -> int:
        return self.recorded.get(segment.unit.number, len(segment.records))

    def _check_floor(self, account: Account, work: list[SegmentWork]) -> None:
        for _, entry, _ in work:
            entry.lower()
        notes = self._recorder.ownership.notes.values()
        check_floor(account, self._recorder.device, work, self._outside + self._holes, 0, notes)

    def _room_for(self, entry: PlanEntry, budget: int) -> int:
        return entry.forms.at_least_floor(budget - self._outside - self.reserve_bytes(budget))

    def estimate(self, budget: int | None = None) -> tuple[Outlook, dict[str, list[str]]]:
        """By the solver's prices alone, with the lossy options that it takes. No schedule is built.

        A micro-batch with an update stands for the others too.
        """
        account = replace(self.account, budget=budget or self.account.budget)
        planner, hardware = account.planner, self.hardware
        trained = [work for work in self._work if work.segment.unit.phase is not Phase.FORWARD] or self._work
        chosen = [work for work in trained if work.segment.unit.phase is Phase.UPDATE] or trained[-1:]
        repeats, found = max(1, (len(trained) + self.extra_micro_batches) // len(chosen)), []
        self._check_floor(account, chosen)
        with private.unrecorded(), collector_paused():
            taken = {cell: set(options) for cell, options in account.precision.choices.options.items()}
            for segment, entry, _ in chosen:
                room = self._room_for(entry, account.budget)
                forms = _as_decided(account, segment, entry, room, repeats, taken, weakref.WeakKeyDictionary())
                each = planner.solver.estimate(forms, room, repeats)
                python = self._recorded(segment) * hardware.record_seconds  # a GPU works meanwhile
                if hardware.kind == "gpu":
                    python = max(0.0, python + len(segment.records) * hardware.issue_seconds - each.seconds / repeats)
                found.append(each._replace(seconds=each.seconds + repeats * python))
            lossy = account.precision.listed(taken)
        seconds, peaks, off_device = zip(*found, strict=True)
        return Outlook(sum(seconds), max(peaks) + self._outside, max(off_device)), lossy

    def plan(self, budget: int | None = None) -> Plan:
        account = replace(self.account, budget=budget or self.account.budget)
        self._check_floor(account, self._work)
        with private.unrecorded(), collector_paused():
            taken = {cell: set(options) for cell, options in account.precision.choices.options.items()}
            parts = self._parts(account, taken, self.extra_micro_batches)
            lossy = account.precision.listed(taken)
        hardware = self.hardware
        device = hardware.name if account.absent else self._recorder.device.name
        setting = Setting(
            account.budget,
            device,
            hardware,
            tuple(self._notes),
            lossy,
            reserve_bytes=self.reserve_bytes(account.budget),
            ends=account.ends,
            keeps=account.planner.options.keeps,
        )
        if self._job is not None:
            bubble = _bubble(parts, self._job.mesh, hardware, self.held_up)
            setting = self._job.described(setting)._replace(bubble_seconds=bubble)
        return Plan(parts, setting)

    def _parts(self, account: Account, taken: dict[Cell, set[str]], extra: int) -> list[Part]:
        """The last micro-batch goes first: it has the update, and so decides where state lives."""
        planner, parts = account.planner, []
        costs, budget, host_room = Costs(planner.hardware), account.budget, planner.conditions.host_room
        priced: weakref.WeakKeyDictionary[Cell, dict[str, int]] = weakref.WeakKeyDictionary()
        held: dict[Cell | None, _Held] = {}
        trained = [work for work in self._work if any(op.phase is Phase.BACKWARD for op in work.entry.graph.ops)]
        middle = trained[len(trained) // 3 : 2 * len(trained) // 3]
        mesh = self._job.mesh if self._job else Mesh()
        in_flight = min(len(trained) + extra, mesh.pipeline - mesh.position("pipeline"))
        done: dict[object, tuple[Compiled, bool]] = {}
        starts_early = self._job is None and (account.stands_for_card or self._recorder.device.runs_ahead)
        versions = (ref() for unit in self._recorder.tape.units for ref in unit.versions)
        found = {version.cell(): version.device for version in versions if version and version.device}
        for work in reversed(self._work):
            segment, entry, _ = work
            graph, cells = entry.graph, _inputs(segment, entry.graph)  # every form has the same
            used = {version.cell() for version in segment.versions.values()}
            idle, idle_host = (sum(h[side] for cell, h in held.items() if cell not in used) for side in (0, 1))
            room = self._room_for(entry, budget)
            share, forms, kept = entry.share(room, idle), entry.forms, 0
            if in_flight > 1:
                share = among(in_flight, share, kept := kept_bytes(forms))
            if (entry.planned, share) not in done:
                forms = _as_decided(account, segment, entry, share, len(self._work) + extra, taken, priced)
                policy = planner.solver.policy(forms, share, len(trained) + extra)
                as_recorded = forms is entry.forms
                if as_recorded and starts_early and costs.hardware.record_seconds:
                    _, forms = best_starts(segment.recording, planner.conditions, forms, policy, share, costs)
                places = steady_places(forms.graphs.get(policy.form or PLAIN, forms.graphs[PLAIN]), policy, host_room)
                done[entry.planned, share] = compile_form(forms, places, policy, share, costs, host_room), as_recorded
            compiled, as_recorded = done[entry.planned, share]
            values, places = compiled.schedule.program.values, compiled.schedule.places
            for name, cell in cells.items():
                if cell is not None and cell not in held:
                    stays = places[name].device and name not in compiled.policy.lingering
                    held[cell] = _Held(values[name].size * stays, pooled_bytes(values[name].nbytes) * places[name].host)
            idle += (flying := max(0, in_flight - 1) * max(0, compiled.footprint.peak_bytes - kept))
            staying = min(idle, max(0, room - compiled.footprint.peak_bytes))
            away = idle_host + idle - staying
            on_host = min(away, max(0, host_room - compiled.footprint.host_peak_bytes))
            unit, repeats = segment.unit, 1 + extra * any(work is other for other in middle)
            syncs = tuple(self._syncs.get(unit.number, ()))
            part = Part(
                compiled, self._outside + staying, on_host, unit.number, self._recorded(segment), syncs, repeats
            )
            bindings = Bindings.of(unit.inputs, segment.versions, [*cells, *graph.live], found)
            part = part._replace(other_disk_bytes=away - on_host, bindings=bindings if as_recorded else None)
            part = part._replace(idle_bytes=staying, in_flight_bytes=min(staying, flying), cells=bindings.cells)
            parts.append(
                part._replace(whole=MicroBatch(segment.recording, unit.inputs, self._outside, entry.forms.recorded))
            )
        return parts[::-1]


def _inputs(segment: Segment, graph: Graph) -> dict[int, Cell | None]:
    return {name: segment.versions[name].cell() for name in graph.values if name not in graph.producer}


def _as_decided(
    account: Account,
    segment: Segment,
    entry: PlanEntry,
    room: int,
    micro_batches: int,
    taken: dict[Cell, set[str]],
    priced: weakref.WeakKeyDictionary[Cell, dict[str, int]],
) -> Forms:
    """With the lossy options that a real call would come to."""
    changes = account.precision.decide(entry.graph, _inputs(segment, entry.graph), room, micro_batches, taken, priced)
    return Forms(with_changes(entry.graph, changes), entry.forms.host_room) if changes else entry.forms


def _bubble(parts: Sequence[Part], mesh: Mesh, hardware: Hardware, held_up: Collection[int]) -> float:
    """A stage waits while a micro-batch goes through the others, which are taken to be as slow as it is.

    So it does for each forward pass that Python waits for, but for one stage's time, which its backward pass fills.
    """
    if mesh.pipeline == 1 or not parts:
        return 0.0
    part, costs = max(parts, key=lambda part: part.repeats), Costs(hardware)
    times = dict.fromkeys(Phase, 0.0)
    for step in part.compiled.schedule.program.steps:
        times[step.op.phase] += costs.device(step.op)
    scale = part.compiled.seconds / (sum(times.values()) or 1)
    forward, backward = scale * times[Phase.FORWARD], scale * times[Phase.BACKWARD]
    waits = sum(part.repeats for part in parts[:-1] if part.unit in held_up)
    return (mesh.pipeline - 1) * (forward + backward) + waits * (mesh.pipeline - 2) * forward
