"""Staged ops as one graph, and this process's part of that graph as records on the tape."""

from __future__ import annotations

import hashlib
import itertools
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch

from partitioner.passes.cost.model import sent_bytes
from partitioner.passes.ir.graph import Graph, Op, Phase, Ref, Value, map_refs
from partitioner.passes.ir.grouped import parts_of
from partitioner.passes.ir.op_info import facts
from partitioner.passes.parallel.deadlock import talks_of
from partitioner.passes.parallel.localize import Local
from partitioner.passes.parallel.rewriting import with_refs
from partitioner.passes.parallel.states import Spread, deliver
from partitioner.runtime.backends.device import Device
from partitioner.runtime.spec.mesh import Mesh
from partitioner.runtime.spec.ops import STARTS, all_reduce, all_to_all, from_owners, send, to_owners
from partitioner.runtime.spec.tensor_layout import TensorLayout, rounded
from partitioner.trace.origins import Origin
from partitioner.trace.recorder import Recorder
from partitioner.trace.shapes import MAX_SIGNATURES
from partitioner.trace.signatures import Result, Signature
from partitioner.trace.tape import Record, Staged, Tape, Unit
from partitioner.trace.tensors import contents
from partitioner.trace.tensors.storage import Cell, Version

WHOLE = Spread()
_SIGNATURES: dict[Hashable, Signature] = {}  # equal ops share one, since a plan is keyed by their identity


def digest_of(items: Iterable[object]) -> int:
    """62 bits that are the same in each process, as `hash` is not."""
    return int.from_bytes(hashlib.sha256("\n".join(map(str, items)).encode()).digest()[:8]) >> 2


class Whole:
    """Everything that is staged, but for the ops that are `left` for a later sync."""

    def __init__(self, tape: Tape, needed: Sequence[Version], left: Set[Staged] = frozenset()) -> None:
        self.units, self.ops, self.left = list(tape.units), [op for op in tape.staged() if op not in left], left
        self.stages = [2 * i for i, unit in enumerate(self.units) for op in unit.staged if op not in left]
        numbers: dict[Version, int] = {}
        self.names = [tuple([numbers.setdefault(v, len(numbers)) for v in op.versions]) for op in self.ops]
        self.needed = tuple([numbers.setdefault(version, len(numbers)) for version in needed])
        self.versions = list(numbers)
        made = {name for op, names in zip(self.ops, self.names, strict=True) for name in names[op.operands :]}
        self.inputs = {name: version for name, version in enumerate(self.versions) if name not in made}
        current = (name for name, v in enumerate(self.versions) if (cell := v.cell()) and cell.version is v)
        awaited = (numbers[version] for op in left for version in op.reads if version in numbers)
        self.live = frozenset([*current, *self.needed, *awaited])

    def key(self) -> Hashable:
        ops = tuple([(op.signature, op.phase, op.random, op.origin) for op in self.ops])
        inputs = tuple([version.value for version in self.inputs.values()])
        ending = len(self.units), self.units[-1].phase, self.live, self.needed, bool(self.left)
        return ops, tuple(self.names), tuple(self.stages), inputs, ending

    def graph(self) -> Graph:
        values = {name: version.value for name, version in enumerate(self.versions)}
        ops = [self._op(i, op) for i, op in enumerate(self.ops)]
        needed = [Ref(name, TensorLayout.flat(values[name].dtype, values[name].nbytes)) for name in self.needed]
        last = Op(-1, deliver, (needed,), {}, (), phase=self.units[-1].phase, stage=2 * len(self.units) - 2)
        return Graph(values, (*ops, last), self.live, frozenset())

    def grouped_rows(self) -> dict[int, int]:
        """By the index of each grouped op."""
        ops = (self._op(i, op) for i, op in enumerate(self.ops) if facts(op.signature.target).groups)
        return {op.index: group.rows for op in ops if (group := parts_of(op))}

    def _op(self, index: int, op: Staged) -> Op:
        signature, names = op.signature, self.names[index]

        def named(arg: Any) -> Any:
            return map_refs(lambda ref: Ref(names[ref.value], ref.layout), arg)

        made = iter(names[op.operands :])
        outputs = tuple([Ref(next(made), result.layout) if result else None for result in signature.results])
        writes = tuple((names[i], new) for i, new in zip(op.written, made, strict=True))
        args, kwargs = tuple(map(named, signature.args)), {key: named(arg) for key, arg in signature.kwargs.items()}
        details = op.phase, *op.origin[:2], signature.flags, op.random, self.stages[index]
        return Op(index, signature.target, args, kwargs, outputs, writes, *details, compiled=op.origin[2])


class _Row(NamedTuple):
    """One of this process's ops in a template, from which a record is made on each call."""

    source: int  # among the staged ops, or -1
    signature: Signature
    names: tuple[int, ...]
    operands: int
    written: tuple[int, ...]
    origin: Origin
    random: bool
    phase: Phase


class Template:
    """What a `Whole` comes to in this process. It refers to no memory."""

    def __init__(self, whole: Whole, graph: Graph, local: Local, mesh: Mesh) -> None:
        self.values, self.homes, self.to_code = local.values, local.homes, local.to_code
        self.pieces: dict[int, list[_Row]] = {}  # by `Op.stage`, in the order in which they run
        self.outgoing: dict[int, int] = {}  # the bytes of each one's sends
        for stage, group in itertools.groupby(local.ops, key=lambda op: op.stage):
            ops = [op for op in group if op.target is not deliver]
            self.pieces[stage] = [self._row(whole, op) for op in ops]
            self.outgoing[stage] = sum(rounded(sent_bytes(op)) for op in ops if op.target is send)
        begun = itertools.accumulate(-1 if stage % 2 else 1 for stage in self.pieces if stage ^ 1 in self.pieces)
        self.in_flight = mesh.pipeline - mesh.position("pipeline") if whole.left else max(begun, default=1)
        # What the processes of one model must have in common, and what the replicas of one part must.
        self.model = [f"{op.describe()}: {op}" for op in graph.ops] + [str(sorted(graph.live))] if local.talks else []
        shared = (op for op in local.ops if op.target in STARTS and op.args[0].name in ("shard", "data", "expert"))
        self.replicas = [_collective(op, local.values) for op in shared]
        self.digests = digest_of(self.model), digest_of(self.replicas)
        self.talks = list(talks_of(local.ops, mesh)) if mesh.pipeline > 1 and local.talks else None

    def _row(self, whole: Whole, op: Op) -> _Row:
        reads = [ref.value for ref in op.refs]
        bare = with_refs(op, (Ref(i, ref.layout) for i, ref in enumerate(op.refs)))
        results = tuple(
            ref and Result(ref.layout, Value(self.values[ref.value].nbytes, ref.layout.dtype)) for ref in op.outputs
        )
        key = op.target, _frozen(bare.args), _frozen(list(bare.kwargs.items())), op.flags, results
        signature = whole.ops[op.index].signature if op.index >= 0 else None
        if signature is None or (signature.target, signature.args, signature.kwargs, signature.results) != (
            op.target, bare.args, bare.kwargs, results
        ):  # fmt: skip
            if len(_SIGNATURES) >= MAX_SIGNATURES:
                _SIGNATURES.clear()
            structure = hash((op.target, *(ref.layout.dtype for ref in op.refs)))
            new = Signature(op.target, bare.args, dict(bare.kwargs), op.flags, None, results, structure)
            signature = _SIGNATURES.setdefault(key, new)
        written = tuple(reads.index(old) for old, _ in op.writes)
        origin = op.module, op.source, op.compiled
        return _Row(op.index, signature, (*reads, *op.makes), len(reads), written, origin, op.random, op.phase)


def _collective(op: Op, values: Mapping[int, Value]) -> str:
    sizes = [ref.layout.numel for ref in op.refs] if op.target is all_reduce else op.args[1]
    sizes = () if op.target in (all_to_all, to_owners, from_owners) else sizes  # these are agreed on by other means
    return f"{op.facts.name} over {op.args[0].name} of {values[op.reads[0]].dtype} {list(sizes)}"


def _frozen(item: Any) -> Any:
    if type(item) in (list, tuple):
        return tuple(map(_frozen, item))
    return type(item), repr(item) if type(item) is float else item


class Marks(NamedTuple):
    """Checksums of what processes must share, besides their graph: those of one model all, and replicas the last."""

    inputs: int = 0
    generator: int = 0
    update: int = 0  # the numbers that go into changing the weights. Zero if none changes.


class Piece(NamedTuple):
    """The records that a pipeline's stage runs in one turn, and the bytes that they send."""

    stage: int
    unit: Unit
    records: list[Record]
    outgoing_bytes: int


class Retaped:
    """Puts a template's records on the tape, in the place of the staged ops."""

    def __init__(
        self, recorder: Recorder, whole: Whole, template: Template, stand_ins: Mapping[int, Version], marks: Marks
    ) -> None:
        self.template, self.marks, self._recorder = template, marks, recorder
        self._staged, self._left = [(unit, unit.staged) for unit in whole.units], whole.left
        self.new_inputs = [weakref.ref(version) for version in whole.inputs.values() if version.unit < 0]
        self._before: list[tuple[Version, Spread | None, Version | None]] = []
        self._to_code = [(whole.versions[name], coding) for name, coding in template.to_code.items()]
        versions = self._bind(whole, template, stand_ins)
        nobody, time = Cell(recorder.keeper, Value(0, torch.uint8)), recorder.tape.tick()
        records: dict[int, list[Record]] = {}
        for stage in sorted(template.pieces):  # a unit at a time, since each names the versions afresh
            unit = whole.units[stage // 2]
            first = len(unit.records)
            if first and len(whole.units) > 1 and stage - stage % 2 not in records:
                unit.resume()
            for source, signature, names, operands, written, origin, random, phase in template.pieces[stage]:
                for name in names:
                    if name not in versions:
                        versions[name] = Version(nobody, template.values[name])
                op = whole.ops[source] if source >= 0 else None
                own = tuple([versions[name] for name in names])
                record = Record(unit, op.time if op else time, signature, own, operands, written, origin, random, phase)
                unit.append(record, op.inputs if op else (), op.draw if op and record.random else None)
            records[stage] = unit.records[first:]
        self.pieces = [Piece(s, whole.units[s // 2], records[s], template.outgoing[s]) for s in template.pieces]
        for unit in whole.units:
            unit.staged, unit.in_flight = [op for op in unit.staged if op in whole.left], template.in_flight

    @property
    def sources(self) -> dict[int, list[int]]:
        """By the number of each unit: the place that each of its records had among its staged ops, or less than 0."""
        firsts = [0, *itertools.accumulate(len(staged) for _, staged in self._staged)]
        found: dict[int, list[int]] = {unit.number: [] for unit, _ in self._staged}
        for stage, rows in sorted(self.template.pieces.items()):
            found[self._staged[stage // 2][0].number] += [row.source - firsts[stage // 2] for row in rows]
        return found

    def _bind(self, whole: Whole, template: Template, stand_ins: Mapping[int, Version]) -> dict[int, Version]:
        """A value that is whole is its own version. A piece gets one."""
        versions = {name: version for name, version in enumerate(whole.versions) if version.value.lent}
        for name, version in whole.inputs.items():
            if own := stand_ins.get(name) or (version.piece if version.spread else version):
                versions[name] = own
        for name, (local, spread) in template.homes.items():
            version = whole.versions[name]
            self._before.append((version, version.spread, version.piece))
            if spread == WHOLE:
                assert local is not None
                version.spread, version.piece, versions[local] = None, None, version
                continue
            cell = version.cell() or Cell(self._recorder.keeper, version.value)
            if local is not None and local not in versions:
                versions[local] = Version(cell, template.values[local])
            version.spread, version.piece = spread, None if local is None else versions[local]
            if cell.mirrored:
                self._recorder.mirrors.seal(cell)
        return versions

    @property
    def recorded(self) -> dict[int, int]:
        """By the number of each unit: how many ops Python recorded for it."""
        return {unit.number: len(staged) for unit, staged in self._staged}

    def commit(self) -> None:
        """The staged ops hold on to values that the records are done with."""
        self._staged.clear()
        self._before.clear()
        self._left = frozenset()

    def undo(self) -> None:
        """Before any record has run."""
        for version, spread, piece in self._before:
            version.spread, version.piece = spread, piece
        for piece_ in self.pieces:
            for record in piece_.records:
                record.versions = ()
        for unit, staged in self._staged:
            unit.staged = staged + [op for op in unit.staged if op not in self._left]
            unit.pending, unit.broken = [record for record in unit.pending if record.versions], True

    def code_state(self, device: Device | None) -> None:
        """After the records have run. A dry run has no device."""
        for version, coding in self._to_code:
            own, cell = version.piece or version, version.cell()
            if cell is not None:
                coded = (
                    contents.encoded(device, cell, own, coding) if device else Version(cell, own.value.coded(coding))
                )
                version.device = version.host = version.disk = None
                version.spread, version.piece = (version.spread or WHOLE)._replace(coding=coding), coded
