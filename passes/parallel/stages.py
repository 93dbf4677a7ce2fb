"""The pipeline axis: which stages run each op, what they send each other, and the 1F1B order.

An op could run wherever all its operands are, and does run where its result is wanted. So each stage makes its own
masks and position tables, and only what depends on another stage's weights is sent.

A micro-batch has a head, its forward pass, and a tail, which is the rest. `Op.stage` numbers them.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from partitioner.passes.ir.graph import Graph, Op, Phase, Ref
from partitioner.passes.ir.op_info import ACCUMULATE, CAST, aten
from partitioner.passes.parallel.rewriting import Home, LocalGraph, ValueTable, beside, with_refs
from partitioner.passes.parallel.states import Stages, covers, deliver
from partitioner.runtime.spec.mesh import Mesh
from partitioner.runtime.spec.ops import mark, receive, send

SMALL_BYTES = 64  # such values share a message
_ADDS = (aten.add.Tensor, ACCUMULATE)


def add_terms() -> None:
    """Stands for an exchange, after which each stage of a tied weight has all of its gradient."""


@dataclass(eq=False)
class _Step:
    """An op, the stages that could and do run it, and the values that are sent for it."""

    op: Op
    possible: int  # stages, as bits
    on_terms: bool = False
    runs: int = 0
    messages: defaultdict[tuple[int, int], list[int]] = field(default_factory=lambda: defaultdict(list))


def _stages(mask: int) -> list[int]:
    return [stage for stage in range(mask.bit_length()) if mask >> stage & 1]


class StagePass(ValueTable):
    """Keeps this stage's ops, and adds the sends and receives between stages."""

    def __init__(self, graph: Graph, mesh: Mesh, given: Mapping[int, Stages | None], modules: Mapping[str, int]):
        """`modules` has the stages of the weights inside each module."""
        super().__init__(graph)
        self.graph, self.mesh, self.modules = graph, mesh, modules
        self.here, self.all = mesh.position("pipeline"), (1 << mesh.pipeline) - 1
        self.masks = dict.fromkeys(graph.values, self.all) | {n: s.mask for n, s in given.items() if s}
        self.terms = {name for name, stages in given.items() if stages and stages.terms}
        self._tied = {
            value.nbytes // value.dtype.itemsize
            for name, value in graph.values.items()
            if value.weight and name not in graph.producer and self.masks[name].bit_count() > 1
        }
        self._summed: dict[int, int] = {}
        self.talks = False

    def run(self) -> LocalGraph:
        steps = [step for op in self.graph.ops for step in self._place(op)]
        live = {name: self._summed.get(name, name) for name in self.graph.live}
        self._demand(steps, live)
        self._route(steps)
        self.masks.update(dict.fromkeys(steps[-1].op.reads, self.all))
        ops = tuple(op for stage, piece in self._in_order(steps) for step in piece for op in self._own(step, stage))
        homes = {}
        for name, local in live.items():
            stages = Stages(self.masks[local], local in self.terms)
            homes[name] = Home(
                local if stages.mask >> self.here & 1 else None, None if stages == (self.all, False) else stages
            )
        kept = frozenset(home.name for home in homes.values() if home.name is not None)
        return LocalGraph(Graph(self.values, ops, kept, frozenset()), homes)

    # Where each op can run

    def _place(self, op: Op) -> Iterator[_Step]:
        on_terms = self._keeps_terms(self._renamed(op))
        for name in () if on_terms else op.reads:
            if name in self.terms and name not in self._summed:
                total = self._summed[name] = self.add(self.values[name])
                self.masks[total] = self.masks[name]
                yield _Step(beside(op, add_terms, [self.flat(name)], [self.flat(total)]), self.masks[name])
        op = self._renamed(op)
        if on_terms:
            mask = functools.reduce(operator.or_, (self.masks[name] for name in self._addends(op)))
            self.terms.update(op.makes)
        else:
            mask = self._possible(op)
        self.masks.update(dict.fromkeys(op.makes, mask))
        yield _Step(op, mask, on_terms)

    def _renamed(self, op: Op) -> Op:
        summed = self._summed
        if summed.keys().isdisjoint(op.reads):
            return op
        refs = (Ref(summed.get(ref.value, ref.value), ref.layout) for ref in op.refs)
        return with_refs(op, refs, writes=tuple((summed.get(old, old), new) for old, new in op.writes))

    @staticmethod
    def _addends(op: Op) -> Sequence[int]:
        return op.reads[:1] if op.target is mark else op.reads[1:] if op.target is aten.copy_.default else op.reads

    def _keeps_terms(self, op: Op) -> bool:
        """The gradient of a tied weight is summed over micro-batches on each stage, and over stages once."""
        if op.target is mark:
            return op.reads[0] in self.terms
        if op.phase is not Phase.BACKWARD or not op.refs or op.refs[0].layout.numel not in self._tied:
            return False
        if not all(
            covers(r, self.values[r.value].nbytes) and r.layout.shape == op.refs[0].layout.shape for r in op.refs
        ):
            return False
        if op.target in (CAST, aten.clone.default, aten.copy_.default):
            return op.reads[-1] in self.terms and (len(op.reads) == 1 or self.masks[op.reads[0]] == self.all)
        if op.target not in _ADDS or len(op.reads) != 2 or op.kwargs or len({r.layout.dtype for r in op.refs}) > 1:
            return False
        first, second = (self.masks[name] for name in op.reads)
        alone = all(name in self.terms or self.masks[name].bit_count() == 1 for name in op.reads)
        return alone and (first != second or not self.terms.isdisjoint(op.reads))

    def _possible(self, op: Op) -> int:
        masks, values = self.masks, self.values
        if op.target is deliver or (op.random and not _draws_by_shape(op)):
            return self.all
        shared = functools.reduce(operator.and_, (masks[name] for name in op.reads), self.all)
        written = sorted((old for old, _ in op.writes), key=lambda name: -values[name].nbytes)
        if fixed := [masks[name] for name in written if values[name].lent or values[name].weight]:
            return functools.reduce(operator.or_, fixed)
        if written and op.phase is Phase.UPDATE and values[written[0]].nbytes > SMALL_BYTES:
            mask = masks[written[0]]  # each copy of a tied weight's gradient is clipped where it is
            if all(values[name].nbytes <= SMALL_BYTES for name in op.reads if mask & ~masks[name]):
                return mask
        if placed := [masks[name] for name in written if masks[name] != self.all]:
            return shared or placed[0]
        if shared != self.all and op.phase is not Phase.UPDATE and not op.facts.collective:
            module = op.module
            while module and module not in self.modules:
                module = module.rpartition(".")[0]
            if self.modules.get(module, 0).bit_count() == 1:
                return self.modules[module]
        if shared:
            return shared
        placed_reads = [name for name in op.reads if masks[name] != self.all]
        if op.phase is Phase.UPDATE or any(values[name].weight for name in placed_reads):
            return masks[max(placed_reads, key=lambda name: (values[name].weight, values[name].nbytes))]
        if op.phase is Phase.FORWARD:
            return 1 << max(_stages(masks[name])[0] for name in placed_reads)
        return 1 << min(_stages(masks[name])[-1] for name in placed_reads)

    # Where it does run

    def _source(self, name: int, stage: int) -> int:
        return min(_stages(self.masks[name]), key=lambda other: abs(other - stage))

    def _demand(self, steps: Sequence[_Step], live: Mapping[int, int]) -> None:
        wanted = defaultdict(int, {name: self.masks[name] for name in live.values()})
        for step in reversed(steps):
            op = step.op
            step.runs = functools.reduce(operator.or_, (wanted[name] for name in op.makes), 0)
            if not op.makes or (step.runs and (op.target is add_terms or step.on_terms)):
                step.runs = step.possible
            for name in op.reads:
                wanted[name] |= step.runs & self.masks[name]
                for stage in () if step.on_terms else _stages(step.runs & ~self.masks[name]):
                    wanted[name] |= 1 << self._source(name, stage)

    def _route(self, steps: Sequence[_Step]) -> None:
        sent: defaultdict[int, int] = defaultdict(int)
        for step in steps:
            for name in () if step.on_terms else step.op.reads:
                for stage in _stages(step.runs & ~self.masks[name] & ~sent[name]):
                    step.messages[self._source(name, stage), stage].append(name)
                sent[name] |= step.runs
            self.talks |= bool(step.messages) or (step.op.target is add_terms and bool(step.runs))

    # In what order

    def _in_order(self, steps: Sequence[_Step]) -> Iterator[tuple[int, Sequence[_Step]]]:
        """A stage runs as many heads ahead as there are stages after it, then a head and a tail in turn."""
        ahead = self.mesh.pipeline - 1 - self.here
        waiting: list[tuple[int, Sequence[_Step]]] = []
        late: set[int] = set()  # what tails make or bring
        read: set[int] = set()
        tails_draw = False
        for stage, group in itertools.groupby(steps, key=lambda step: step.op.stage):
            unit = list(group)
            end = next((i for i, step in enumerate(unit) if not _in_head(step)), len(unit))
            head, tail = [step.op for step in unit[:end]], unit[end:]
            if any(
                not late.isdisjoint(op.reads) or any(old in read for old, _ in op.writes) or (op.random and tails_draw)
                for op in head
            ):
                yield from waiting
                waiting, late, read, tails_draw = [], set(), set(), False
            yield stage, unit[:end]
            waiting.append((stage + 1, tail))
            while len(waiting) > ahead and (head or self.here):  # all the others wait for the first stage's next head
                yield waiting.pop(0)
            read.update(name for step in unit for name in step.op.reads)
            late.update(name for step in tail for name in itertools.chain(step.op.makes, *step.messages.values()))
            tails_draw |= any(step.op.random for step in tail)
        yield from waiting

    # This stage's ops

    def _own(self, step: _Step, stage: int) -> Iterator[Op]:
        op, here = replace(step.op, stage=stage), self.here
        for (source, target), names in step.messages.items():
            small = [name for name in names if self.values[name].nbytes <= SMALL_BYTES]
            for message in filter(None, (small, *([name] for name in names if name not in small))):
                if source == here:
                    yield self._send(op, target, message)
                elif target == here:
                    yield from self._receive(op, source, message, message)
        if not step.runs >> here & 1:
            if op.random:
                yield from self.only_draw(op)
        elif op.target is add_terms:
            yield from self._add_terms(op, _stages(step.runs))
        elif step.on_terms and len(own := [n for n in self._addends(op) if self.masks[n] >> here & 1]) < len(
            self._addends(op)
        ):
            term = next(ref for ref in op.refs if ref.value in own)
            yield beside(op, aten.clone.default, [term], [op.outputs[0] or Ref(op.makes[0], op.refs[0].layout)])
        else:
            yield op

    def _send(self, op: Op, peer: int, names: Sequence[int]) -> Op:
        channel = self.mesh.channel("pipeline", "pipeline" if op.stage % 2 else "forward")
        return beside(op, send, [channel, peer, [self.flat(name) for name in names]])

    def _receive(self, op: Op, peer: int, like: Sequence[int], names: Sequence[int]) -> Iterator[Op]:
        channel = self.mesh.channel("pipeline", "pipeline" if op.stage % 2 else "forward")
        start = beside(op, receive, [channel, peer], [self.flat(self.add(self.values[name])) for name in like])
        yield start
        yield replace(self.arrival(start, ())[0], writes=tuple(zip(start.fresh, names, strict=True)))

    def _add_terms(self, op: Op, stages: Sequence[int]) -> Iterator[Op]:
        """Each stage adds them in the same order, so that the copies of the weight stay equal.

        A GPU's send holds up its channel until it is received, so all the stages take the messages in one order too.
        """
        (own,), value = op.reads, self.values[op.reads[0]]
        terms = [own if stage == self.here else self.add(value) for stage in stages]
        for (source, term), (target, _) in itertools.permutations(zip(stages, terms, strict=True), 2):
            if source == self.here:
                yield self._send(op, target, [own])
            elif target == self.here:
                yield from self._receive(op, source, [own], [term])
        total = terms[0]
        for term in terms[1:]:
            new = op.fresh[0] if term == terms[-1] else self.add(value)
            yield beside(op, ACCUMULATE, [self.flat(total), self.flat(term)], writes=((total, new),))
            total = new


def _draws_by_shape(op: Op) -> bool:
    """Whether zeros would make it draw as many numbers. Someone else's op is taken to."""
    dropout = op.target is aten.native_dropout.default or op.facts.dropout is not None
    return dropout or op.facts.foreign or (len(op.reads) == 1 and bool(op.writes))


def _in_head(step: _Step) -> bool:
    forwards = all(source < target for source, target in step.messages)
    return step.op.phase is Phase.FORWARD and step.op.target not in (deliver, add_terms) and forwards
