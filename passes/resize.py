"""Use a checked schedule again for the same ops on other sizes, as when each batch has its own length.

The order of the steps, the transfers and the events depend on no size for being right, so they stay. A step that is
an op as it was recorded takes its new sizes from the tape. One that a pass has rewritten or cut is made again by that
same pass, from just the ops that went into it, and must come out with the same operands. The peaks are then worked
out exactly, from the verifier's own list of what is allocated and freed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from partitioner.passes.compile import Compiled
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import TEMPORARY, Graph, Op, Ref, Value
from partitioner.passes.ir.program import Expansion, Step
from partitioner.passes.ir.resizing import Resizing, resized_values, with_names
from partitioner.passes.schedule.emit import emit
from partitioner.passes.schedule.linearize import packer, unpacker
from partitioner.passes.schedule.simulate import simulate
from partitioner.passes.schedule.usage import Footprint
from partitioner.passes.schedule.verify import usage
from partitioner.passes.solver.variants import PLAIN, Forms
from partitioner.passes.tiling.apply import Splitter
from partitioner.passes.tiling.frames import Window, open_windows
from partitioner.runtime.spec.arguments import Framed, ShapeOf
from partitioner.runtime.spec.ops import dequantize, quantize


@dataclass(frozen=True, eq=False)
class Resized:
    """A schedule on other sizes than it was made for."""

    template: Compiled
    resizing: Resizing
    nbytes: Mapping[int, int]  # of the values whose size is another, the passes' temporaries included
    remade: Mapping[int, Op]  # by position. They have the template's dataflow, but other names for its temporaries.
    scratch: Sequence[int]  # of each step
    footprint: Footprint

    @cached_property
    def compiled(self) -> Compiled:
        """All of it written out, for whoever wants to look at the plan or to check its run."""
        old, resizing = self.template, self.resizing
        program = old.schedule.program

        def resized(position: int, step: Step) -> Step:
            new = self.remade.get(position)
            return step._replace(op=resizing.op(step.op) if new is None else _renamed(step.op, new))

        steps = tuple(resized(*pair) for pair in enumerate(program.steps))
        program = replace(program, values=resized_values(program.values, self.nbytes), steps=steps, expansions=())
        rest = iter(steps)
        instructions = tuple(next(rest) if type(one) is Step else one for one in old.schedule.instructions)
        schedule = replace(old.schedule, program=program, instructions=instructions)
        graphs = tuple(Forms(resizing.graph(old.graphs[PLAIN]), old.host_room).graphs.values())
        seconds = simulate(schedule, Costs(old.hardware))
        return replace(
            old, schedule=schedule, code=emit(schedule), footprint=self.footprint, seconds=seconds, graphs=graphs
        )


class Resizer:
    """Resizes one schedule, and remembers what is the same for all sizes."""

    def __init__(self, compiled: Compiled, forms: Forms) -> None:
        self._compiled, self._program = compiled, compiled.schedule.program
        self._plain, self._form = forms.graphs[PLAIN], forms.graphs[compiled.level]
        self._usage = usage(compiled.schedule)
        steps = self._program.steps
        self._scratch = [step.scratch for step in steps]
        self._recorded = [(t, step.op) for t, step in enumerate(steps) if step.op.as_recorded and not step.host]
        self._indices = {op.index for op in self._plain.ops}
        # Nothing makes these again, so they must be as they were.
        self._fixed = [op for op in self._plain.ops if not op.as_recorded]
        self._fixed += [step.op for step in steps if step.reuse or step.copy]
        self._fixed += [step.op for t, step in enumerate(steps) if step.joined or (t and steps[t - 1].joined)]
        self._fixed += self._program.in_windows
        position = {step.op: t for t, step in enumerate(steps)}
        pieces = {op for expansion in self._program.expansions for op in expansion.pieces}
        self._derived = [(one, [position.get(op) for op in one.pieces]) for one in self._program.expansions]
        for t, step in enumerate(steps):
            if not step.op.as_recorded and step.op not in pieces:
                self._derived.append((Expansion(step.op, (None,), (step.op,)), [t]))
        self._replays = {op.replay: op for op in self._form.ops if op.facts.batch_norm}
        self._parts: dict[frozenset[Op], Graph] = {}

    def resized(self, resizing: Resizing) -> Resized | None:
        """None if the schedule would not be right for these sizes. Whether it fits is for the caller to judge."""
        if not resizing.changed <= self._indices or any(map(resizing.touches, self._fixed)):
            return None
        nbytes, remade = dict(resizing.nbytes), dict[int, Op]()
        touched = [pair for pair in self._derived if resizing.touches(pair[0].op)]
        if touched and not self._remake(touched, resizing, nbytes, remade):
            return None
        steps, scratch, known = self._program.steps, list(self._scratch), dict[int, int]()
        for position, op in self._recorded:
            if op.index in resizing.changed:
                if (alike := id(resizing.calls[op.index])) not in known:
                    known[alike] = resizing.op(op).scratch
                scratch[position] = known[alike]
        for position, op in remade.items():
            scratch[position] = 0 if steps[position].host else op.scratch
        return Resized(self._compiled, resizing, nbytes, remade, scratch, self._usage.footprint(nbytes, scratch))

    def _remake(
        self,
        touched: Sequence[tuple[Expansion, Sequence[int | None]]],
        resizing: Resizing,
        nbytes: dict[int, int],
        remade: dict[int, Op],
    ) -> bool:
        """Fill in `remade`, and the sizes of its values. False if a pass has done something else with these sizes."""
        sources = [self._replays.get(one.op, one.op) for one, _ in touched]
        rewritten = [op for op in sources if not op.as_recorded and op in self._form.position]
        values = resized_values(self._program.values, nbytes)
        again: dict[Op, Op] = {}
        if rewritten:
            forms = Forms(resizing.graph(self._part(frozenset(rewritten))))
            form = forms.graphs[max(level for level in forms.graphs if level <= self._compiled.level)]
            new = _by_origin(form.ops)
            again = {op: new[key] for key, op in _by_origin(self._form.ops).items() if key in new}
            values.update((name, value) for name, value in form.values.items() if name >= TEMPORARY)
        splitter, names = Splitter(values), _Names()
        for (expansion, positions), source in zip(touched, sources, strict=True):
            op = resizing.op(source) if source.as_recorded else again.get(source)
            op = op or _packing(source, splitter.builder.values)
            if op is not None and source is not expansion.op:
                op = op.replay
            pieces = splitter.repeat(op, iter(expansion.choices)) if op else None
            if pieces is None or len(pieces) != len(positions):
                return False
            for position, old, piece in zip(positions, expansion.pieces, pieces, strict=True):
                if position is None or not names.match_ops(old, piece):
                    return False
                remade[position] = piece
        for old_name, new_name in names.new.items():
            if (size := splitter.builder.values[new_name].nbytes) != self._program.values[old_name].nbytes:
                nbytes[old_name] = size
        others = (one.op for one, positions in self._derived if positions[0] not in remade)
        return all(nbytes.keys().isdisjoint(op.reads + op.makes) for op in others)

    def _part(self, rewritten: frozenset[Op]) -> Graph:
        """The recorded ops that went into these, and those that made their operands, as a graph of their own."""
        if rewritten not in self._parts:
            graph, indices = self._plain, {index for op in rewritten for index in op.sources}
            represented = {index for op in self._form.ops for index in op.sources}
            chosen = {op for op in graph.ops if op.index in indices or op.index not in represented}
            todo = [name for op in chosen for name in op.reads]
            while todo:
                if (maker := graph.producer.get(name := todo.pop())) is not None:
                    chosen.add(maker)
                    todo += [old for old, new in maker.writes if new == name]
            values = {name: graph.values[name] for op in chosen for name in op.reads + op.makes}
            later = {name for name in values if graph.readers[name] and graph.readers[name][-1] not in chosen}
            live, needed = (frozenset(later.union(ends & values.keys())) for ends in (graph.live, graph.needed))
            self._parts[rewritten] = Graph(values, tuple(op for op in graph.ops if op in chosen), live, needed)
        return self._parts[rewritten]


def _by_origin(ops: Iterable[Op]) -> dict[Hashable, Op]:
    counts: Counter[Hashable] = Counter()
    found: dict[Hashable, Op] = {}
    for op in ops:
        counts[key := (op.index, op.target)] += 1
        found[key, counts[key]] = op
    return found


def _packing(op: Op, values: MutableMapping[int, Value]) -> Op | None:
    """The same op of `linearize.py`'s, for the values' new sizes."""
    if op.target is quantize:
        return packer(op.reads[0], values, op.module)
    return unpacker(op.fresh[0], values) if op.target is dequantize else None


class _Names:
    """Finds out whether two lists of ops are the same but for their sizes and the names of their temporaries."""

    def __init__(self) -> None:
        self.new: dict[int, int] = {}
        self._old: dict[int, int] = {}

    def match_ops(self, old: Op, new: Op) -> bool:
        if old.target is not new.target or list(old.kwargs) != list(new.kwargs) or old.completes != new.completes:
            return False
        ends = [[name for pair in op.writes for name in pair] for op in (old, new)]
        if old.target is open_windows:
            ends = [[*written, *op.args[2]] for written, op in zip(ends, (old, new), strict=True)]
        trees = ([*op.args[: 2 if op.target is open_windows else None], *op.kwargs.values()] for op in (old, new))
        return self._all(*ends) and self._match(*trees) and self._match(old.outputs, new.outputs)

    def _all(self, old: Collection[int], new: Collection[int]) -> bool:
        return len(old) == len(new) and all(map(self._name, old, new))

    def _name(self, old: int, new: int) -> bool:
        kept = old == new or min(old, new) >= TEMPORARY
        return kept and self.new.setdefault(old, new) == new and self._old.setdefault(new, old) == old

    def _match(self, old: Any, new: Any) -> bool:
        kind = type(old)
        if kind is not type(new):
            return False
        if kind is Ref:
            return self._name(old.value, new.value)
        if kind is Framed:
            return old.layout == new.layout and self._name(old.value, new.value)
        if kind is Window:
            return self._all(old[:2], new[:2])
        if kind is list or (kind is tuple and any(type(item) in (Ref, Window) for item in (*old, *new))):
            return len(old) == len(new) and all(map(self._match, old, new))
        return kind in (int, float, tuple, ShapeOf) or bool(old == new)


def _renamed(old: Op, new: Op) -> Op:
    """The new op under the old one's names."""
    args = tuple(map(with_names, old.args, new.args))
    if old.target is open_windows:
        windows = tuple(
            mine._replace(start=theirs.start) for mine, theirs in zip(old.args[1], new.args[1], strict=True)
        )
        args = args[0], windows, *old.args[2:]
    kwargs = {name: with_names(arg, new.kwargs[name]) for name, arg in old.kwargs.items()}
    return replace(old, args=args, kwargs=kwargs, outputs=tuple(map(with_names, old.outputs, new.outputs)))
