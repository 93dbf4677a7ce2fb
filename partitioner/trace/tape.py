"""The tape: ops that Python has called and the device has not run, in micro-batches."""

from __future__ import annotations

import array
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from partitioner.passes.ir.graph import Phase, Value
from partitioner.passes.ir.op_info import facts
from partitioner.runtime.spec.draws import Draw
from partitioner.trace.origins import Origin
from partitioner.trace.signatures import Signature
from partitioner.trace.tensors.storage import Version

MIN_RECOGNISED = 16  # records, to tell which earlier unit one resembles
_UNIT_NUMBERS = itertools.count()


class Precedent(NamedTuple):
    """What a record has in common with those of the same op on other tensors of the same layouts."""

    signature: Signature
    written: tuple[int, ...]
    random: bool


class Taped:
    """One op. `versions` lists its operands, then its results, then what its writes made."""

    __slots__ = ("operands", "origin", "phase", "random", "signature", "time", "versions", "written")

    time: int
    signature: Signature
    versions: tuple[Version, ...]  # emptied once it has run, unless it is a recipe
    operands: int
    written: tuple[int, ...]  # positions among the operands
    phase: Phase
    origin: Origin
    random: bool

    def blame(self) -> str:
        """A note for an error, which surfaces far from the line that caused it."""
        where = ", ".join(filter(None, self.origin[:2]))
        return f"partitioner: raised by {facts(self.signature.target).name}, recorded at {where}"

    @property
    def as_precedent(self) -> Precedent:
        return Precedent(self.signature, self.written, self.random)

    @property
    def reads(self) -> tuple[Version, ...]:
        return self.versions[: self.operands]

    @property
    def makes(self) -> tuple[Version, ...]:
        return self.versions[self.operands :]

    @property
    def writes(self) -> list[tuple[Version, Version]]:
        after = self.versions[len(self.versions) - len(self.written) :]
        return [(self.versions[i], new) for i, new in zip(self.written, after, strict=True)]


class Record(Taped):
    """An op for this device to run."""

    __slots__ = ("index", "key", "names", "stage")

    def __init__(
        self,
        unit: Unit,
        time: int,
        signature: Signature,
        versions: tuple[Version, ...],
        operands: int,
        written: tuple[int, ...],
        origin: Origin,
        random: bool,
        phase: Phase,
    ) -> None:
        self.time, self.signature, self.versions, self.operands = time, signature, versions, operands
        self.written, self.origin, self.random, self.phase = written, origin, random, phase
        self.index = len(unit.records)
        names, number = [], unit.number
        for version in versions:
            if version.unit != number:
                version.unit, version.name = number, len(unit.values)
                unit.values.append(version.value)
                unit.versions.append(weakref.ref(version))
            names.append(version.name)
        self.names = tuple(names)
        self.stage = -1  # which run of its unit ran it
        self.key = self.index, signature, self.names, phase


class Staged(Taped):
    """Under a layout: an op on whole tensors, which the driver turns into this process's records."""

    __slots__ = ("draw", "inputs")

    def __init__(
        self,
        unit: Unit,
        time: int,
        signature: Signature,
        versions: tuple[Version, ...],
        operands: int,
        written: tuple[int, ...],
        origin: Origin,
        draw: Draw | None,
        inputs: Sequence[Any],
    ) -> None:
        self.time, self.signature, self.versions, self.operands = time, signature, versions, operands
        self.written, self.origin, self.random, self.phase = written, origin, draw is not None, unit.phase
        self.draw, self.inputs = draw, inputs
        for version in versions:
            version.staged = unit.number


class Unit:
    """One micro-batch: forward, backward, and the update if one follows. Each is planned on its own."""

    def __init__(self, phase: Phase = Phase.FORWARD) -> None:
        self.number = next(_UNIT_NUMBERS)
        self.phase = phase
        self.records: list[Record] = []
        self.inputs: list[Sequence[Any]] = []  # by record
        self.draws: list[Draw | None] = []  # by record
        self.trail: list[int] = []  # by record: a hash of it that leaves sizes out
        self.values: list[Value] = []  # by name
        self.sizes = array.array("q")  # of as many values as the driver has looked at
        self.versions: list[weakref.ref[Version]] = []  # by name
        self.pending: list[Record] = []
        self.staged: list[Staged] = []
        self.recipes: list[Record] = []  # they have run, and a value that they made was dropped
        self.packed: list[weakref.ref[Version]] = []  # values that a sync left quantized
        self.stages = 0
        self.in_flight = 1  # micro-batches whose saved values a pipeline's stage holds at once
        self.start_at = MIN_RECOGNISED  # records, from which the driver may want to run them early
        self.shaped_by_data = False
        self.broken = False  # an error cut it short

    @property
    def last(self) -> Taped | None:
        return self.staged[-1] if self.staged else self.records[-1] if self.records else None

    @property
    def last_inputs(self) -> Sequence[Any]:
        return self.staged[-1].inputs if self.staged else self.inputs[-1]

    def forget_records(self) -> None:
        """It is left with its staged ops alone. A plan may go on using the lists that it had."""
        for version in filter(None, (reference() for reference in self.versions)):
            version.unit = -1
        vars(self).update(vars(Unit(self.phase)), number=self.number, staged=self.staged)

    def resume(self) -> None:
        """Give its versions their names in it again, after another unit has used some."""
        for name, reference in enumerate(self.versions):
            if (version := reference()) is not None:
                version.unit, version.name = self.number, name

    def append(self, record: Record, inputs: Sequence[Any], draw: Draw | None) -> None:
        self.records.append(record)
        self.pending.append(record)
        self.inputs.append(inputs)
        self.draws.append(draw)
        self.trail.append(hash((record.signature.structure, record.names, record.phase)))


class Tape:
    """The units that have ops still to run, in order. The last one is being recorded."""

    def __init__(self) -> None:
        self.units = [Unit()]
        self.time = 0  # orders records, and changes to Python state, among each other
        self.last_sync = 0  # the time at which it last ran, or a call began. A refusal cancels what came later.
        # A step may span calls: a model's forward, then backward, then the optimizer. Its unit stays open meanwhile.
        self.left_open = False

    def tick(self) -> int:
        self.time += 1
        return self.time

    def start_unit(self, phase: Phase = Phase.FORWARD) -> None:
        if self.units[-1].records or self.units[-1].staged:
            self.units.append(Unit(phase))
        self.units[-1].phase = phase

    def pending(self) -> Iterator[Record]:
        return (record for unit in self.units for record in unit.pending)

    def staged(self) -> Iterator[Staged]:
        return (op for unit in self.units for op in unit.staged)

    def waiting(self) -> Iterator[Taped]:
        return itertools.chain(self.pending(), self.staged())

    def select(self, wanted: Iterable[Version], draws: bool) -> list[tuple[Unit, list[Record]]]:
        """What must run for `wanted` to exist and, if `draws`, for every random op to have drawn.

        That is what they depend on, every earlier random op, and every earlier reader of what those
        overwrite. Before a write to an input or to state, it is all that came earlier, because an
        error there must find the state untouched. Units before the last one selected run to their end.
        """
        needed = {version for version in wanted if not version.present}
        clobbered: set[Version] = set()
        selection: list[tuple[Unit, list[Record]]] = []
        for unit in reversed(self.units):
            everything = bool(selection)
            made_here = {version for record in unit.pending for version in record.makes}
            chosen = []
            for record in reversed(unit.pending):
                reads = record.reads
                if (
                    everything
                    or (draws and record.random)
                    or not needed.isdisjoint(record.makes)
                    or not clobbered.isdisjoint(reads)
                ):
                    chosen.append(record)
                    needed.update(reads)
                    draws = True
                    for old, _ in record.writes:
                        clobbered.add(old)
                        everything |= old not in made_here
            if chosen or selection or any(not needed.isdisjoint(recipe.makes) for recipe in unit.recipes):
                selection.append((unit, chosen[::-1]))
        return selection[::-1]
