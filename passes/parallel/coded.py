"""8-bit optimizer state under a layout. Each process codes its own piece, which the step's Python never sees."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from partitioner.passes.ir.graph import Graph, Op, Ref
from partitioner.passes.parallel.rewriting import Home, LocalGraph, ValueTable, beside, with_refs
from partitioner.passes.parallel.states import covers
from partitioner.runtime.spec.arguments import ShapeOf
from partitioner.runtime.spec.coding import STATE_BLOCK, Coding
from partitioner.runtime.spec.ops import decode
from partitioner.runtime.spec.updates import BOOKS, FIRST, SECOND


def use_codes(graph: Graph, given: Mapping[int, Coding]) -> LocalGraph:
    """An update takes the codes as they are. Anything else gives the value its full precision back."""
    values, codings = ValueTable(graph), dict(given)
    values.values |= {name: graph.values[name].coded(coding) for name, coding in given.items()}
    decoded: dict[int, int] = {}
    ops = []
    for op in graph.ops:
        moments = _moments(graph, op)
        rows = {ref: Ref(ref.value, codings[ref.value].rows) for ref in moments if ref.value in codings}
        rows = rows if len(rows) == len(moments) else {}
        for name in op.reads:
            if name in codings and all(ref.value != name for ref in rows):
                coding, decoded[name] = codings.pop(name), values.add(graph.values[name])
                args = Ref(name, coding.rows), coding.book, ShapeOf(coding.flat)
                ops.append(beside(op, decode, args, [Ref(decoded[name], coding.flat)]))
        for old, new in op.writes:
            if old in codings:
                codings[new], values.values[new] = codings[old], values.values[old]
        if rows or not decoded.keys().isdisjoint(op.reads):
            refs = (rows.get(ref) or Ref(decoded.get(ref.value, ref.value), ref.layout) for ref in op.refs)
            writes = tuple((decoded.get(old, old), new) for old, new in op.writes)
            op = with_refs(op, refs, writes=writes)
        ops.append(op)
    homes = {name: Home(decoded.get(name, name), codings.get(name)) for name in graph.live}
    return LocalGraph(replace(graph, values=values.values, ops=tuple(ops)), homes)


def to_code(graph: Graph, sources: Collection[int]) -> dict[int, Coding]:
    """The moments that the updates at `sources`, by `Op.index`, leave in full precision."""
    codings = {}
    for op in graph.ops:
        if op.index in sources:
            after = dict(op.writes)
            for ref, book in zip(_moments(graph, op), BOOKS, strict=False):
                codings[after[ref.value]] = Coding(book, STATE_BLOCK, ref.layout.numel, ref.layout.dtype)
    return codings


def _moments(graph: Graph, op: Op) -> list[Ref]:
    """Those of an update that could take them coded."""
    if not op.facts.update:
        return []
    moments = [ref for ref in (op.args[FIRST], op.args[SECOND]) if ref is not None]
    aligned = all(ref.layout.same_order(op.args[0].layout) for ref in (*moments, op.args[1]))
    return moments if aligned and all(covers(ref, graph.values[ref.value].nbytes) for ref in moments) else []
