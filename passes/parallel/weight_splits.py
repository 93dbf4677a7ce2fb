"""Which weights the tensor axis splits.

Each matmul's weight is tried with its columns split. The split is followed through the forward pass, and is kept if
every path ends in a matmul that sums over it, whose weight is then split by rows, or in the loss.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Mapping

from partitioner.passes.constants import MAX_NARROWING
from partitioner.passes.ir.graph import Graph, Op, Phase, Ref
from partitioner.passes.ir.op_info import CAST, LOOKUP
from partitioner.passes.ir.op_table import Shards, Tiles
from partitioner.passes.parallel import sharding_rules
from partitioner.passes.parallel.sharding_rules import Sharding, cut_of
from partitioner.passes.parallel.states import covers
from partitioner.runtime.spec.mesh import Partial

MAX_TURNS = 16  # projections fused in one weight
MIN_ROWS = 8  # of a table, for each process


class _Blocked(Exception):
    """A split has reached an op that cannot take it."""

    def __init__(self, reason: str, position: int) -> None:
        self.reason, self.position = reason, position


def choose_splits(
    graph: Graph, count: int, new: Collection[int], known: Mapping[int, int | None]
) -> tuple[dict[int, int], dict[int, str]]:
    """The chunk of each `new` weight that is split, and why a matrix among them is not."""
    chunks, reasons = dict(known), {}
    ops = [op for op in graph.ops if op.phase is Phase.FORWARD]
    for op in ops:
        if not _is_linear(op) or len(op.refs) < 2:
            continue
        ref = op.refs[-1]
        weight, (inputs, columns) = _weight_of(graph, ref), ref.layout.shape
        if weight not in new or weight in chunks or columns * MAX_NARROWING < inputs:
            continue
        blocks = [_Blocked(f"its {columns} columns do not divide by {count}", -1)]
        for turns in (turns for turns in range(1, MAX_TURNS + 1) if not columns % (turns * count)):
            try:
                chunks |= _follow(graph, op, Sharding(1, columns // (turns * count)), count, new, chunks)
                break
            except _Blocked as blocked:
                blocks.append(blocked)
        else:
            reasons[weight] = max(blocks, key=lambda blocked: blocked.position).reason
    from_data = {name for name, value in graph.values.items() if name not in graph.producer and not value.weight}
    for op in ops:
        if not from_data.isdisjoint(op.reads):
            from_data.update(op.makes)
        if op.target is LOOKUP and len(op.refs) == 2 and op.refs[1].value in from_data:
            table = op.refs[0]
            weight, rows = _weight_of(graph, table), table.layout.shape[0]
            if weight in new and weight not in chunks and rows >= MIN_ROWS * count and table.layout.is_contiguous:
                if rows % count:
                    reasons[weight] = f"its {rows} rows do not divide by {count}"
                else:
                    chunks[weight] = table.layout.numel // count
    split = {name: chunk for name, chunk in chunks.items() if chunk and name in new}
    return split, {name: reason for name, reason in reasons.items() if name not in split}


def _weight_of(graph: Graph, ref: Ref) -> int:
    """The weight that it views, or views a cast of, or else -1."""
    if not covers(ref, graph.values[ref.value].nbytes):
        return -1
    maker = graph.producer.get(ref.value)
    if maker is not None and maker.target is CAST and maker.refs and maker.outputs[0] is not None:
        return _weight_of(graph, maker.refs[0]) if maker.refs[0].layout.same_order(maker.outputs[0].layout) else -1
    return graph.storage[ref.value] if graph.values[ref.value].weight else -1


def _follow(
    graph: Graph, first: Op, cut: Sharding, count: int, new: Collection[int], decided: Mapping[int, int | None]
) -> dict[int, int]:
    weights: dict[int, int] = {}
    chunks: dict[int, int] = {}
    todo, seen = [graph.position[first]], {first}
    ended = in_loss = False
    while todo:
        position = heapq.heappop(todo)
        op = graph.ops[position]
        given = {
            i: cut_of(ref.layout, chunks[ref.value], count) for i, ref in enumerate(op.refs) if ref.value in chunks
        }
        leader, own = next(iter(given.items())) if given else (len(op.refs) - 1, cut)
        division = own and sharding_rules.divide(op, leader, own, count)
        if not division or any(division.operands[i] != wanted or not wanted for i, wanted in given.items()):
            why = "draws random numbers for" if op.random else "needs"
            raise _Blocked(f"{op.describe()} {why} all of its result at once", position)
        in_loss |= op.target is sharding_rules.LOG_SOFTMAX
        for ref, wanted in zip(op.refs, division.operands, strict=True):
            if wanted and (weight := _weight_of(graph, ref)) >= 0:
                chunk = wanted.chunk(ref.layout)
                if weights.setdefault(weight, chunk) != chunk or decided.get(weight, chunk) != chunk:
                    raise _Blocked(f"{op.describe()} uses a weight that is divided another way", position)
        made = {}
        for result, how in zip(op.outputs, division.outputs, strict=True):
            if result is not None and type(how) is Sharding:
                made[result.value] = how.chunk(result.layout)
            elif type(how) is Partial:
                if not (in_loss or _is_linear(op)):
                    raise _Blocked(f"{op.describe()} sums over what would be split", position)
                ended = True
        for old, written in op.writes:
            ref, wanted = next(pair for pair in zip(op.refs, division.operands, strict=True) if pair[0].value == old)
            if wanted:
                made[written] = chunks.get(old) or wanted.chunk(ref.layout)
        chunks |= made
        for reader in (reader for name in made for reader in graph.readers[name]):
            if reader.phase is Phase.FORWARD and reader not in seen and reader is not graph.ops[-1]:
                seen.add(reader)
                heapq.heappush(todo, graph.position[reader])
    if not ended:
        raise _Blocked("its result leaves the step whole", len(graph.ops))
    return {name: chunk for name, chunk in weights.items() if name in new}


def _is_linear(op: Op) -> bool:
    """Whether it multiplies two matrices, and not two batches of them."""
    return op.facts.shards is Shards.MATMUL and op.facts.tiles is Tiles.MATMUL
