"""A segment: the records of one micro-batch that run together, tied to the memory that they work on."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

import torch

from partitioner.passes.ir.graph import TEMPORARY, Value, packed
from partitioner.passes.ir.op_info import RUNNING_STATISTICS, facts
from partitioner.passes.ir.policy import Place
from partitioner.runtime.disk.borrowed import Borrowed
from partitioner.runtime.memory.buffers import Slot
from partitioner.trace.fx import Recording
from partitioner.trace.tape import Record, Unit
from partitioner.trace.tensors.storage import Version

_ON_DEVICE = Place(True, False, None, False)


def obtainable(version: Version) -> bool:
    return version.present or (version.packed is not None and version.packed.present)


def place_of(slot: Slot) -> Place:
    host = slot.host
    return Place(
        slot.device is not None, host is not None, host.copy[0] if host and host.copy else None, slot.disk is not None
    )


def replay_reads(record: Record) -> Sequence[Version]:
    """What a recomputation reads. It leaves running statistics alone."""
    if facts(record.signature.target).batch_norm and record.written:
        skipped = {record.signature.args[i].value for i in RUNNING_STATISTICS}
        return [version for i, version in enumerate(record.reads) if i not in skipped]
    return record.reads


def prune_recipes(unit: Unit, awaited: Collection[Version]) -> None:
    """Keep the recipes of values that are dropped and still wanted, by Python or by an op in `awaited`."""
    wanted: set[Version] = set()
    kept = []
    for record in reversed(unit.recipes):
        if any(not obtainable(v) and (v in wanted or v in awaited or v.alive) for v in record.makes):
            kept.append(record)
            wanted.update(replay_reads(record))
        else:
            record.versions = ()
    unit.recipes = kept[::-1]


class Segment:
    """Records that run as one schedule, and the versions that stand for their values."""

    def __init__(
        self,
        unit: Unit,
        records: list[Record],
        later: Collection[Version],
        earlier: Collection[Version],
        needed: Sequence[Version],
        deliver: bool,
        closing: bool,
    ) -> None:
        """`later` is what later ops will read, and `earlier` what earlier segments will have made.

        A `closing` segment ends its unit.
        """
        self.unit, self.records, self.closing = unit, records, closing
        self.started = False
        self.whole = closing and not unit.stages
        everything = unit.recipes + records
        slots: dict[int, Version] = {}
        made: set[int] = set()
        for record in everything:
            slots.update(zip(record.names, record.versions, strict=True))
            made.update(record.names[record.operands :])
        packed_only = [v for ref in unit.packed if (v := ref()) and not v.present and (v.alive or v in later)]
        names = {version: name for name, version in slots.items()} if packed_only or needed else {}
        for version in (*packed_only, *needed):
            if version not in names:
                names[version] = version.name if version.unit == unit.number else len(unit.values) + len(names)
                slots[names[version]] = version
        self.versions = slots
        values: dict[int, Value] = {}
        given: list[Hashable] = []
        wanted: list[int] = []
        lost: set[int] = set()
        for name, version in slots.items():  # one loop, since this runs for every value of every step
            value, cell = version.value, version.cell()
            if value.lent and cell and cell.loan:
                version.nbytes = cell.loan.nbytes
                value = replace(value, nbytes=version.nbytes)
            values[name] = value
            if name not in made:
                given += name, value.nbytes, value.lent, value.weight
                if version.device is None and not (obtainable(version) or version in earlier):
                    lost.add(name)
            if version.packed is not None and version.packed.present:
                values[packed(name)] = Value(version.packed.nbytes, torch.uint8)
                given += packed(name), version.packed.nbytes
            if (cell is not None and (cell.version.piece or cell.version) is version) or version in later:
                wanted.append(name)
        live = frozenset(wanted) - lost
        # The first record that reads what an earlier error left without a value.
        self.stranded = next((r for r in records if not lost.isdisjoint(r.names)), None) if lost else None
        asked = frozenset(names[version] for version in needed) & live
        self.recording = Recording(
            everything, len(unit.recipes), values, live, live if closing else asked, asked if deliver else frozenset()
        )
        ends = live, self.recording.needed, self.recording.deliver
        self.key: Hashable = tuple([record.key for record in everything]), len(unit.recipes), tuple(given), ends

    def slot(self, name: int, nbytes: int) -> Slot:
        if name >= TEMPORARY:
            return Slot(nbytes)
        if name >= 0:
            return self.versions[name]
        version = self.versions[packed(name)]
        if version.packed is None:
            version.packed = Slot(nbytes)
        return version.packed

    def places(self) -> dict[int, Place]:
        places, versions = {}, self.versions
        for name, value in self.recording.values.items():
            slot = versions[name] if name >= 0 else self.slot(name, value.nbytes)
            if slot.host is not None or slot.disk is not None:
                places[name] = place_of(slot)
            elif slot.device is not None:
                places[name] = _ON_DEVICE
        return places

    def borrowed_bytes(self) -> int:
        """Of the values that end here and are in a checkpoint's files, which leaves no room in a spill file."""
        ending = (version for name, version in self.versions.items() if name not in self.recording.live)
        return sum([version.nbytes for version in ending if isinstance(version.disk, Borrowed)])

    def whole_unit(self, later: Collection[Version]) -> Recording:
        """The finished unit as one recording, in the order in which its ops ran."""
        unit = self.unit
        versions = (ref() for ref in unit.versions)
        live = frozenset(name for name, v in enumerate(versions) if v is not None and (v.alive or v in later))
        records = sorted(unit.records, key=lambda record: record.stage)
        deliver = self.recording.deliver & live
        return Recording(records, 0, dict(enumerate(unit.values)), live, live, deliver, staged=True)
