"""Rewrites that shorten the lives of gradients: sums made in place, and updates made early."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from partitioner.passes.constants import MAX_PUT_OFF_OPS, MIN_SAVED_BYTES
from partitioner.passes.ir.graph import Graph, Op, Phase, Ref
from partitioner.passes.ir.op_info import ACCUMULATE, LOOKUP_BACKWARD, aten
from partitioner.runtime.spec.ops import LAUNCHES, add_to_rows


def accumulate_in_place(graph: Graph) -> Graph:
    """Add each new gradient to the sum so far as it is computed, where eager makes it whole and then adds."""
    replaced: dict[Op, Op | None] = {}
    overwritten: set[int] = set()  # so far
    for op in graph.ops:
        overwritten.update(old for old, _ in op.writes)
        if op.target not in (aten.add.Tensor, ACCUMULATE) or op.phase is not Phase.BACKWARD or op.done or op.kwargs:
            continue
        if len(op.refs) != 2 or len(op.reads) != 2 or graph.sizes[op.makes[0]] < MIN_SAVED_BYTES:
            continue
        in_place = op if op.writes else _in_place(graph, op)
        if in_place is not None:
            replaced[op] = in_place
            maker = graph.producer.get(in_place.refs[1].value)
            overwritten.add(in_place.reads[0])
            if maker and overwritten.isdisjoint(maker.reads) and (fused := _fused(graph, maker, op, in_place)):
                replaced[maker], replaced[op] = None, fused
    if all(op is new for op, new in replaced.items()):
        return graph
    gone = {op.fresh[0] for op, new in replaced.items() if new is None}
    values = {name: value for name, value in graph.values.items() if name not in gone}
    return replace(graph, values=values, ops=tuple(new for op in graph.ops if (new := replaced.get(op, op))))


def _ends_at(graph: Graph, name: int, op: Op) -> bool:
    """Whether backward has just made a value that nothing needs after `op`."""
    maker = graph.producer.get(graph.storage[name])
    fresh = maker is not None and not maker.done and maker.stage == op.stage and maker.phase is Phase.BACKWARD
    return fresh and name not in graph.live and graph.readers[name][-1] is op


def _in_place(graph: Graph, op: Op) -> Op | None:
    result = op.outputs[0]
    assert result is not None

    def birth(ref: Ref) -> int:
        return graph.position[graph.producer[ref.value]] if ref.value in graph.producer else -1

    earlier, later = sorted(op.refs, key=birth)
    for total, other in ((earlier, later), (later, earlier)):
        same = total.layout == result.layout and graph.values[total.value].nbytes == graph.values[result.value].nbytes
        if same and other.layout.dtype == total.layout.dtype and _ends_at(graph, total.value, op):
            writes = ((total.value, result.value),)
            return replace(op, target=ACCUMULATE, args=(total, other), outputs=(), writes=writes, covers=op.completes)
    return None


def _fused(graph: Graph, maker: Op, add: Op, in_place: Op) -> Op | None:
    total, addend = in_place.refs
    if maker.target not in (aten.mm.default, LOOKUP_BACKWARD) or len(maker.refs) != 2 or maker.outputs[0] is None:
        return None
    made, where = maker.outputs[0].layout, graph.position[add]
    alone = _ends_at(graph, addend.value, add) and len(graph.readers[addend.value]) == 1
    if not alone or where - graph.position[maker] > MAX_PUT_OFF_OPS:
        return None
    if total.layout[:2] != addend.layout[:2] or total.layout.conj or total.layout.neg:
        return None
    if addend.layout == made._replace(shape=made.shape[::-1], stride=made.stride[::-1]) != made:
        total = Ref(total.value, total.layout._replace(shape=made.shape, stride=total.layout.stride[::-1]))
    elif addend.layout != made:
        return None
    fused = replace(in_place, covers=maker.completes + add.completes, flags=maker.flags, movable=False)
    if maker.target is not LOOKUP_BACKWARD:
        return replace(fused, target=aten.addmm_.default, args=(total, *maker.refs))
    # In 16 bits, adding rows one by one to a large sum would round more than eager does.
    exact = made.dtype.itemsize >= 4 and not maker.args[4]
    return replace(fused, target=add_to_rows, args=(total, *maker.refs, 0, maker.args[3])) if exact else None


def update_early(graph: Graph) -> Graph:
    """Move each op of the update to just after the last op that it depends on.

    With clipping that is the end of backward, and nothing moves. No op moves past a sync, or past an op
    that might raise: someone else's, or one of the update's that does more than a pass over memory.
    """
    ops = graph.ops
    end = max((i for i, op in enumerate(ops) if op.phase is Phase.BACKWARD), default=-1)
    after: dict[Op, int] = {}  # the position that each moved op follows
    needs: dict[Op, set[Op]] = {}
    fed: set[Op] = set()  # they read a gradient, or what was made from one
    barrier = -1
    for i, op in enumerate(ops):
        foreign = op.random or op.facts.foreign or op.target in LAUNCHES
        if i and op.stage != ops[i - 1].stage:
            barrier = i - 1
        if op.phase is Phase.UPDATE and op.facts.streaming and not (foreign or op.done):
            makers = {graph.producer[name] for name in op.reads if name in graph.producer}
            needs[op] = makers | {reader for old, _ in op.writes for reader in graph.readers[old] if reader is not op}
            after[op] = max([barrier, *(after.get(other, graph.position[other]) for other in needs[op])])
            if any(maker in fed or maker.phase is Phase.BACKWARD for maker in makers):
                fed.add(op)
        elif foreign or op.done or op.phase is not Phase.BACKWARD:
            barrier = i
    # The others, such as weight decay or new state, go only as far forward as something needs them.
    latest: dict[Op, int] = {}
    for op in reversed(after):
        if op not in fed:
            after[op] = max(after[op], latest.get(op, graph.position[op]))
        for other in needs[op]:
            latest[other] = min(latest.get(other, after[op]), after[op])
    moved: defaultdict[int, list[Op]] = defaultdict(list)
    early = {op for op, position in after.items() if position < end and graph.position[op] > end}
    for op in filter(early.__contains__, ops):
        moved[after[op]].append(replace(op, phase=Phase.BACKWARD))
    weights = (old for op in early for old, _ in op.writes if graph.values[old].weight)
    if sum(graph.sizes[name] for name in weights) < MIN_SAVED_BYTES:
        return graph
    return replace(graph, ops=tuple(x for i, op in enumerate(ops) if op not in early for x in (op, *moved.get(i, ()))))
