"""Place each weight on every axis, once, from the graph that first uses it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from partitioner.passes.constants import RECOMPUTABLE
from partitioner.passes.cost.model import Costs, link_speed
from partitioner.passes.ir.graph import Graph, Phase, Value
from partitioner.passes.ir.op_info import CAST
from partitioner.passes.parallel.balance import choose_stages
from partitioner.passes.parallel.stacks import find_stacks
from partitioner.passes.parallel.states import SHARDS_GRADIENT, SHARDS_STATE, SHARDS_WEIGHT, Stages, WeightPlacement
from partitioner.passes.parallel.tensor import TensorPass
from partitioner.passes.parallel.weight_splits import choose_splits
from partitioner.passes.solver.lossy import CODED_DTYPES
from partitioner.runtime.spec.coding import MIN_CODED_NUMEL, STATE_BLOCK
from partitioner.runtime.spec.mesh import Mesh

MIN_SHARD_NUMEL = 2 * STATE_BLOCK
GATHERED_WEIGHTS = 2  # whole at a time, beside the shards
_PRICE_OF_STATE = 8  # bytes a parameter, as Adam's


class Wishes(NamedTuple):
    """What a placement must allow for: the weights that train, the lossy options, the room and the experts."""

    trained: Collection[int]
    may_code: Collection[int]  # their optimizer state
    must_code: Collection[int]
    room: int
    owners: Mapping[int, int]  # of experts' weights
    layers: Mapping[int, int]  # the mixture that each of those is in
    stages: Mapping[int, int] = {}  # of weights for which they are settled, as bits


def decide(
    graph: Graph, mesh: Mesh, new: Collection[int], known: Mapping[int, WeightPlacement], wishes: Wishes, costs: Costs
) -> dict[int, WeightPlacement]:
    placements = dict.fromkeys(new, WeightPlacement())
    if mesh.tensor > 1:
        settled = {name: p.chunk for name, p in known.items()} | dict.fromkeys(wishes.owners)
        chunks, reasons = choose_splits(graph, mesh.tensor, [n for n in new if n not in wishes.owners], settled)
        placements = {name: WeightPlacement(chunks.get(name), reason=reasons.get(name, "")) for name in new}
        given = {name: p.chunk for name, p in (placements | dict(known)).items()}
        graph = TensorPass(graph, mesh.channel("tensor"), given).run().graph
    if mesh.pipeline > 1:
        rest = [name for name in new if name not in wishes.stages]
        masks = choose_stages(graph, mesh.pipeline, rest, costs).masks if rest else {}
        masks = _whole_layers({**masks, **wishes.stages}, wishes.layers)
        everywhere = (1 << mesh.pipeline) - 1
        placements |= {n: p._replace(stages=Stages(masks[n])) for n, p in placements.items() if masks[n] != everywhere}
    unsplit = {name for name, placement in placements.items() if not placement.chunk and name not in wishes.owners}
    stacks = find_stacks(graph, unsplit, mesh.expert) if mesh.expert > 1 else {}
    placements = {n: p._replace(owner=wishes.owners.get(n), stack=stacks.get(n)) for n, p in placements.items()}
    saved = saved_bytes(graph) // mesh.pipeline
    first = min(op.stage for op in graph.ops if op.phase is Phase.FORWARD)
    forward = sum(costs.device(op) for op in graph.ops if op.phase is Phase.FORWARD and op.stage == first)
    if recomputes_first(mesh, sum(graph.values[name].nbytes for name in new), forward, costs):
        saved = round(saved * (1 - RECOMPUTABLE))
    for stage in range(mesh.pipeline):
        own = {n: p for n, p in placements.items() if p.stages is None or p.stages.mask >> stage & 1}
        room = wishes.room - saved * (mesh.pipeline - stage)
        placements |= with_levels(graph.values, own, mesh, wishes._replace(room=room))
    return placements


def _whole_layers(masks: Mapping[int, int], layers: Mapping[int, int]) -> dict[int, int]:
    """Tokens go to their experts and back inside one stage: the one that has most of the layer's weights."""
    votes: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for name, layer in layers.items():
        votes[layer][masks[name]] += 1
    return {**masks, **{name: votes[layer].most_common(1)[0][0] for name, layer in layers.items()}}


def recomputes_first(mesh: Mesh, weights: int, forward_seconds: float, costs: Costs) -> bool:
    """Whether a second forward pass is quicker than gathering so many bytes and scattering their gradients."""
    return (
        2 * weights * (1 - 1 / mesh.shard) / link_speed(mesh.channel("shard"), costs.hardware.links) > forward_seconds
    )


def saved_bytes(graph: Graph) -> int:
    """What the first micro-batch's forward pass leaves for its backward pass. A weight's cast is soon made again."""
    forward = [op for op in graph.ops if op.phase is Phase.FORWARD]
    ops = (op for op in forward if not (op.target is CAST and graph.values[op.reads[0]].weight))
    made = {name for op in ops if op.stage == forward[0].stage for name in op.makes}
    later = {name for op in graph.ops if op.phase is Phase.BACKWARD for name in op.reads}
    return sum(graph.sizes[name] for name in made & (later | graph.live))


def state_bytes(weight: Value, coded: bool = False) -> int:
    master = 4 * (weight.dtype.itemsize < 4)
    return weight.nbytes // weight.dtype.itemsize * (master + _PRICE_OF_STATE // (4 if coded else 1))


def with_levels(
    values: Mapping[int, Value], placements: dict[int, WeightPlacement], mesh: Mesh, wishes: Wishes
) -> dict[int, WeightPlacement]:
    """Sharded state costs no traffic, so all have it. Beyond that, the largest go first until the rest fits."""
    numel = {name: values[name].nbytes // values[name].dtype.itemsize for name in placements}
    largest = sorted(placements, key=lambda name: -values[name].nbytes)
    count = {name: mesh.size(placement.shard_axis) for name, placement in placements.items()}
    shardable = [n for n in largest if count[n] > 1 and numel[n] >= max(MIN_CODED_NUMEL, MIN_SHARD_NUMEL * count[n])]
    codable = [n for n in largest if numel[n] >= MIN_CODED_NUMEL and values[n].dtype in CODED_DTYPES]

    def held(name: int) -> int:
        placement, weight, trained = placements[name], values[name].nbytes, name in wishes.trained
        parts = state_bytes(values[name], placement.state8) * trained, weight * trained, weight
        own = sum(nbytes // (count[name] if placement.level > level else 1) for level, nbytes in enumerate(parts))
        return own // mesh.expert if placement.of_experts else own

    for name in shardable:
        placements[name] = placements[name]._replace(level=max(placements[name].level, SHARDS_STATE))
    for name in codable:
        placements[name] = placements[name]._replace(state8=placements[name].state8 or name in wishes.must_code)
    excess = sum(map(held, placements)) + GATHERED_WEIGHTS * sum(values[n].nbytes for n in largest[:1]) - wishes.room
    moves = [(name, {"state8": True}) for name in codable if name in wishes.may_code]
    moves += [(name, {"level": level}) for level in (SHARDS_GRADIENT, SHARDS_WEIGHT) for name in shardable]  # type: ignore[dict-item]
    for name, change in moves:
        if excess > 0 and change.get("level", SHARDS_WEIGHT) >= placements[name].level:
            excess -= held(name)
            placements[name] = placements[name]._replace(**change)  # type: ignore[arg-type]
            excess += held(name)
    return placements
