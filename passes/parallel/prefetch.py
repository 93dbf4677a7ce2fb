"""Let collectives run beside compute: start each gather of a weight early, and wait for everything late."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from partitioner.passes.constants import COLLECTIVES_IN_FLIGHT
from partitioner.passes.ir.graph import Graph, Op, Phase
from partitioner.passes.ir.op_info import CAST
from partitioner.passes.parallel.states import deliver
from partitioner.runtime.spec.ops import all_gather, arrive


def overlap(graph: Graph) -> Graph:
    pieces = (list(ops) for _, ops in itertools.groupby(graph.ops, key=lambda op: op.stage))
    return replace(graph, ops=tuple(op for ops in pieces for op in _wait_late(_gather_early(ops))))


def _gather_early(ops: Sequence[Op]) -> list[Op]:
    """A weight sets out when the one before it has arrived, with the cast of its shard."""
    makers = {name: op for op in ops for name in op.makes}
    before: dict[Op | None, list[Op]] = {}
    moved: set[Op] = set()
    previous = None
    for op, wait in itertools.pairwise(ops):
        if op.target is all_gather and op.args[0].name.endswith("shard") and op.phase is not Phase.UPDATE:
            maker = makers.get(op.reads[0])
            if maker is None or maker in moved:
                early = [op]
            elif maker.target is CAST and maker.phase is op.phase and makers.keys().isdisjoint(maker.reads):
                early = [maker, op]
            else:
                early = []
            before[previous] = early
            moved.update(early)
            previous = wait
    return [*before.get(None, ()), *(x for op in ops if op not in moved for x in (op, *before.get(op, ())))]


def _wait_late(ops: Sequence[Op]) -> Iterator[Op]:
    waits: list[Op] = []
    for op in ops:
        if op.target is arrive:
            waits.append(op)
            continue
        written = {old for old, _ in op.writes}
        due = [w for w in waits if not (set(w.makes).isdisjoint(op.reads) and written.isdisjoint(w.reads))]
        if op.target is deliver:
            due = waits
        elif op.facts.collective and not due and len(waits) >= COLLECTIVES_IN_FLIGHT:
            due = waits[:1]
        waits = [wait for wait in waits if wait not in due]
        yield from (replace(wait, phase=op.phase) for wait in due)
        yield op
    yield from (replace(wait, phase=ops[-1].phase) for wait in waits)
