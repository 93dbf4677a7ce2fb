"""Plan what a dry run has recorded, under its own budget or any other."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from partitioner.driver.account import Account, Work, check_floor
from partitioner.driver.job import Job
from partitioner.passes.cost import Costs
from partitioner.passes.forms import PLAIN, Forms
from partitioner.passes.ir import Phase
from partitioner.passes.pipeline import Compiled, compile_form
from partitioner.passes.precision import with_changes
from partitioner.passes.solve import steady_places
from partitioner.plan import Plan
from partitioner.report.parts import Part, Setting, Sync
from partitioner.runtime import private
from partitioner.runtime.cuda import SCRATCH_SHARE
from partitioner.runtime.memory import collector_paused
from partitioner.runtime.pool import size_class
from partitioner.trace.recorder import Recorder
from partitioner.trace.storage import Cell


class _Held(NamedTuple):
    device: int
    host: int


class Rehearsal:
    """It is valid only until its dry run is undone."""

    def __init__(
        self,
        recorder: Recorder,
        account: Account,
        work: list[Work],
        syncs: Mapping[int, Collection[Sync]],
        notes: Sequence[str],
        on_meta: bool,
        job: Job | None,
    ) -> None:
        self.budget, self._job = account.budget, job
        self.on_meta = on_meta  # some of its tensors have no values
        self.extra_micro_batches = 0  # to count beside those recorded: more of the second of three
        self._recorder, self._account, self._work, self._syncs, self._notes = recorder, account, work, syncs, notes
        self._outside = recorder.device.outside_bytes()

    @property
    def least_bytes(self) -> int:
        return self._outside + max(entry.floor_bytes for _, entry, _ in self._work)

    def reserve_bytes(self, budget: int) -> int:
        return int(budget * SCRATCH_SHARE) if self._account.absent else self._recorder.device.reserve_bytes(budget)

    def plan(self, budget: int | None = None) -> Plan:
        account = replace(self._account, budget=budget or self._account.budget)
        check_floor(account, self._work, self._outside, 0, self._recorder.ownership.notes.values())
        with private.unrecorded(), collector_paused():
            taken = {cell: set(options) for cell, options in account.precision.choices.options.items()}
            parts = self._parts(account, taken, self.extra_micro_batches)
            lossy = account.precision.listed(taken)
        hardware = account.planner.hardware
        device = hardware.name if account.absent else self._recorder.device.name
        setting = Setting(account.budget, device, hardware, tuple(self._notes), lossy)
        return Plan(parts, self._job.described(setting) if self._job else setting)

    def _parts(self, account: Account, taken: dict[Cell, set[str]], extra: int) -> list[Part]:
        """The last micro-batch goes first: it has the update, and so decides where state lives."""
        planner, parts = account.planner, []
        costs, budget = Costs(planner.hardware), account.budget
        priced: weakref.WeakKeyDictionary[Cell, dict[str, int]] = weakref.WeakKeyDictionary()
        held: dict[Cell | None, _Held] = {}
        trained = [work for work in self._work if any(op.phase is Phase.BACKWARD for op in work.entry.graph.ops)]
        middle = trained[len(trained) // 3 : 2 * len(trained) // 3]
        done: dict[object, Compiled] = {}
        for work in reversed(self._work):
            segment, entry, _ = work
            graph = entry.graph  # every form has the same inputs
            cells = {name: segment.versions[name].cell() for name in graph.values if name not in graph.producer}
            used = {version.cell() for version in segment.versions.values()}
            idle, idle_host = (sum(h[side] for cell, h in held.items() if cell not in used) for side in (0, 1))
            room = max(entry.floor_bytes, budget - self._outside - self.reserve_bytes(budget))
            share, forms = entry.share(room, idle), entry.forms
            if (entry, share) not in done:
                if changes := account.precision.decide(graph, cells, share, len(self._work) + extra, taken, priced):
                    forms = Forms(with_changes(graph, changes), planner.host_room)
                policy = planner.solver.policy(forms, share)
                places = steady_places(forms.graphs[policy.form or PLAIN], policy, planner.host_room)
                done[entry, share] = compile_form(forms, places, policy, share, costs, planner.host_room, whole=True)
            compiled = done[entry, share]
            values, places = compiled.schedule.program.values, compiled.schedule.places
            for name, cell in cells.items():
                if cell is not None and cell not in held:
                    held[cell] = _Held(
                        values[name].size * places[name].device, size_class(values[name].nbytes) * places[name].host
                    )
            staying = min(idle, max(0, room - compiled.footprint.peak_bytes))
            idle_host = min(idle_host + idle - staying, max(0, planner.host_room - compiled.footprint.host_peak_bytes))
            unit, repeats = segment.unit, 1 + extra * any(work is other for other in middle)
            syncs = tuple(self._syncs.get(unit.number, ()))
            parts.append(Part(compiled, self._outside + staying, idle_host, unit.number, unit.seen, syncs, repeats))
        return parts[::-1]
