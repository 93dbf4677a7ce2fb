"""Run a schedule's generated code: first with every result checked, and after that as straight calls."""

from __future__ import annotations

import hashlib
import itertools
import linecache
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

from partitioner.passes.compile import Compiled
from partitioner.passes.ir.resizing import RecordedCall, Resizing
from partitioner.passes.resize import Resized, Resizer
from partitioner.passes.schedule.emit import Code
from partitioner.passes.schedule.instructions import Action, Move
from partitioner.passes.schedule.straight import StraightCode, emit_straight, geometry
from partitioner.passes.schedule.usage import Footprint
from partitioner.passes.solver.variants import Forms
from partitioner.runtime.backends.device import Device
from partitioner.runtime.machine.machine import Machine
from partitioner.runtime.machine.straight import StraightMachine
from partitioner.runtime.memory.buffers import Slot
from partitioner.runtime.spec.first_run import FirstRun
from partitioner.runtime.spec.joined import same_number

COMPILED_LINES = 500  # at a time: Python's compiler takes some 10 KiB of RAM for each line of a function

SlotFor = Callable[[int, int], Slot]  # takes a value's name and its bytes


class Stretches:
    """Generated code, compiled by Python."""

    def __init__(self, code: Code) -> None:
        source = code.source
        name = f"<partitioner schedule {hashlib.sha256(source.encode()).hexdigest()[:8]} {id(self):x}>"
        lines = source.splitlines(keepends=True)
        linecache.cache[name] = len(source), None, lines, name  # for tracebacks
        weakref.finalize(self, linecache.cache.pop, name, None)
        first = next(i for i, line in enumerate(lines) if line.startswith("def run(")) + 1
        outside = [i for i in range(first, len(lines)) if lines[i][4:5].strip()]  # of any loop
        edges = itertools.pairwise([first, *outside[COMPILED_LINES::COMPILED_LINES], len(lines)])
        parts = ((at, "".join(lines[at:end])) for at, end in edges)
        self._compiled = [compile("\n" * (at - 1) + f"if True:\n{part}    pass", name, "exec") for at, part in parts]

    def run(self, machine: Machine, scope: dict[str, Any], variables: Mapping[str, int] | None = None) -> None:
        """`scope` has the code's constants and its arguments."""
        slots = machine.slots = scope["slots"]
        scope["rt"] = machine
        try:
            for stretch in self._compiled:
                exec(stretch, scope)
        except BaseException:
            if variables and isinstance(machine, StraightMachine):
                for name in variables.keys() & scope.keys():
                    machine.rescue(slots[variables[name]], scope[name])
            raise
        finally:
            machine.slots = ()
            slots.clear()
            scope.clear()  # a traceback must not keep the values


class _Straight:
    """Straight code for one schedule, which serves all of its sizes."""

    def __init__(self, written: StraightCode) -> None:
        self.written, self.stretches = written, Stretches(written.code)

    def allows(self, inputs: Sequence[Sequence[Any]]) -> bool:
        """Whether the ops that it launches as one still have the same run-time numbers."""
        return all(
            all(map(same_number, inputs[first], inputs[other]))
            for first, *others in self.written.joined
            for other in others
        )

    def constants(self, device: Device, resized: Resized | None) -> dict[str, Any]:
        written = self.written
        named = {name: resized.resizing.layouts[old] if resized else old for name, old in written.layouts.items()}
        scope = {**written.code.constants, **named}
        scope.update({geometry(name): scope[name][1:4] for name in written.viewed})
        for name, (target, results) in written.kernels.items():
            layouts = [scope[result] if result else None for result in results]
            scope[name] = device.kernel(target, layouts, sum([one.end_bytes for one in layouts if one]))
        return scope


class Runnable:
    """A schedule that is ready to run, with the rooms that it was made for."""

    resized: Resized | None = None

    def __init__(self, compiled: Compiled, room: int, host_room: int) -> None:
        self.compiled, self.room, self.host_room = compiled, room, host_room
        self.verified = False
        self.seen: FirstRun | None = None  # once it has run to its end
        self._template = self
        self._straight: dict[Hashable, _Straight] = {}
        self._constants: dict[_Straight, dict[str, Any]] = {}
        self._resizer: Resizer | None = None

    @property
    def footprint(self) -> Footprint:
        return (self.resized or self.compiled).footprint

    @property
    def whole(self) -> Compiled:
        """The schedule with the sizes that it runs on. For a resized one that is slow to make."""
        return self.resized.compiled if self.resized else self.compiled

    @cached_property
    def moves(self) -> bool:
        """Whether it spends time to save memory."""
        schedule = self.compiled.schedule
        leaves = (type(one) is Move and one.action in (Action.OFFLOAD, Action.WRITE) for one in schedule.instructions)
        return any(leaves) or any(step.again for step in schedule.program.steps)

    @cached_property
    def spills(self) -> bool:
        actions = Action.WRITE, Action.SPILL
        return any(type(one) is Move and one.action in actions for one in self.compiled.schedule.instructions)

    def suits(self, room: int, host_room: int) -> bool:
        peak, host_peak, disk_peak, _ = self.footprint
        on_host = host_peak <= host_room and (host_room <= self.host_room * 1.05 or not disk_peak)
        unhindered = self.compiled.footprint.peak_bytes <= self.room // 2
        return on_host and peak <= room and (room <= self.room * 1.05 or unhindered)

    def on_other_sizes(self, resizing: Resizing, forms: Forms) -> Runnable | None:
        """The same schedule and code, if they are right for those. `forms` are what it was made from."""
        self._resizer = self._resizer or Resizer(self.compiled, forms)
        if (resized := self._resizer.resized(resizing)) is None:
            return None
        other = Runnable(self.compiled, self.room, self.host_room)
        other.resized, other._template = resized, self
        return other

    def slots(self, code: Code, slot: SlotFor) -> list[Slot]:
        values, nbytes = self.compiled.schedule.program.values, self.resized.nbytes if self.resized else {}
        return [slot(name, nbytes[name] if name in nbytes else values[name].nbytes) for name in code.slots]

    @cached_property
    def _checked(self) -> Stretches:
        return Stretches(self.whole.code)

    @cached_property
    def _scratch(self) -> Sequence[int]:
        return self.resized.scratch if self.resized else [step.scratch for step in self.compiled.schedule.program.steps]

    def run_checked(self, machine: Machine, slot: SlotFor, inputs: Sequence[Any], draws: Sequence[Any]) -> None:
        code = self.whole.code
        self._checked.run(machine, {**code.constants, "slots": self.slots(code, slot), "k": inputs, "draws": draws})
        self.seen = self.seen or machine.seen

    def run(
        self,
        machine: Machine,
        slot: SlotFor,
        inputs: Sequence[Any],
        draws: Sequence[Any],
        calls: Mapping[int, RecordedCall],
        compacts: bool,
    ) -> None:
        """As straight calls if it has run before and the machine is for those. `calls` are the ops on the tape."""
        straight = self._template._code(machine, self.resized.remade if self.resized else (), compacts)
        if straight is None or not straight.allows(inputs):
            return self.run_checked(machine, slot, inputs, draws)
        if straight not in self._constants:
            self._constants[straight] = straight.constants(machine.device, self.resized)
        scope = {**self._constants[straight], "k": inputs, "draws": draws, "a": calls, "s": self._scratch}
        scope.update(slots=self.slots(straight.written.code, slot), p=self.resized and self.resized.remade)
        return straight.stretches.run(machine, scope, straight.written.variables)

    def _code(self, machine: Machine, remade: Collection[int], compacts: bool) -> _Straight | None:
        if self.seen is None or not isinstance(machine, StraightMachine) or machine.insists:
            return None
        key = frozenset(remade), frozenset(machine.watches), compacts
        if key not in self._straight:
            self._straight[key] = _Straight(emit_straight(self.compiled.schedule, self.seen, key[1], key[0], compacts))
            vars(self).pop("_checked", None)
        return self._straight[key]
