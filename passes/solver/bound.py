"""A time that no schedule of a micro-batch can beat, as a small linear programme. `docs/bound.md` derives it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from ortools.linear_solver import pywraplp

from partitioner.passes.constants import MAX_BOUND_CUTS
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Graph, Op, Phase
from partitioner.passes.ir.op_info import CAST, LOOKUP
from partitioner.passes.solver.mincut import SINK, SOURCE, FlowNetwork
from partitioner.runtime.spec.ops import hand_over
from partitioner.runtime.spec.updates import GRAD, SCALE


class _Item(NamedTuple):
    """An input of the graph, or several in the same proportions. Bytes are in seconds of the link."""

    whole: float = 0.0  # of a weight
    forward: float = 0.0  # the least of it that each pass needs on the device
    backward: float = 0.0
    state: float = 0.0  # what its job, an update or a sum of gradients, writes
    gradient: float = 0.0
    on_device: float = 0.0  # the job's time on each side
    on_cpu: float = 0.0


def lower_bound_seconds(graph: Graph, room: int, host_room: int, costs: Costs, packing: int = 1) -> float:
    """`packing` is the factor by which a saved float may shrink."""
    hardware = costs.hardware
    fixed = [op for op in graph.ops if not op.movable and not op.done]
    turn = next((i for i, op in enumerate(fixed) if op.phase is not Phase.FORWARD), len(fixed))
    items, barrier = _items(graph, fixed, turn, costs)
    forward, backward, rest = (
        sum(_least_seconds(op, costs) for op in ops) for ops in (fixed[:turn], fixed[turn:barrier], fixed[barrier:])
    )
    tangents = list(_tangents(graph, fixed[:turn], fixed[turn:barrier], costs, packing))
    queues = _solve(items, tangents, forward, backward, rest, room / hardware.link_bytes_per_second)
    read = {graph.storage[name] for op in graph.ops if op.facts.update for name in op.reads}
    read = {name for name in read if name not in graph.producer}
    on_disk = sum(graph.sizes[name] for name in read) - room - host_room
    issued = sum(not ((hardware.fuses or op.compiled) and op.fusible) for op in fixed)
    return max(queues, issued * hardware.issue_seconds, on_disk / hardware.disk_bytes_per_second)


def _least_seconds(op: Op, costs: Costs) -> float:
    if op.inner:
        return sum(_least_seconds(inner, costs) for inner in op.inner)
    return 0.0 if op.movable or ((costs.hardware.fuses or op.compiled) and op.fusible) else costs.kernel(op)


def _items(graph: Graph, fixed: list[Op], turn: int, costs: Costs) -> tuple[list[tuple[_Item, bool]], int]:
    """Each with whether its update is urgent, and how many of `fixed` the urgent ones wait for."""
    link, storage = costs.hardware.link_bytes_per_second, graph.storage
    needs: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for i, op in enumerate(fixed):
        for name, layout in op.refs if op.phase is not Phase.UPDATE and op.target is not LOOKUP else ():
            cast = graph.producer.get(name)
            source = cast.reads[0] if cast and cast.movable and cast.target is CAST else name
            if source not in graph.producer:
                need = min(layout.touched_bytes, graph.sizes[source]) / link
                needs[source][i >= turn] = max(needs[source][i >= turn], need)
    position = {op: i + 1 for i, op in enumerate(fixed)}
    waits: dict[int, int] = {}
    for op in graph.ops:
        waits.update(dict.fromkeys(op.makes, position.get(op) or max((waits.get(n, 0) for n in op.reads), default=0)))
    used = {name for op in graph.ops if op.phase is Phase.FORWARD and not op.done for name in op.reads}
    found: list[tuple[_Item, bool]] = []
    barrier = len(fixed)
    seen: set[int] = set()
    for op in graph.ops:
        written = [old for old, new in op.writes if old not in graph.producer and new in graph.live]
        if op.done or not op.movable or not written or op.target is hand_over or not seen.isdisjoint(written):
            continue
        seen.update(written)
        weight = next((name for name in written if name in used), None)
        scale = op.args[SCALE] if op.facts.update else None
        urgent = weight is not None and scale is not None and waits.get(scale.value, 0) > turn
        touched = {ref.value: min(ref.layout.touched_bytes, graph.sizes[ref.value]) / link for ref in op.refs}
        job = _Item(state=sum(touched[name] for name in written), on_device=costs.kernel(op), on_cpu=costs.cpu(op))
        if urgent and weight is not None and scale is not None:
            barrier, (forward, backward) = min(barrier, waits[scale.value]), needs.pop(weight, (0.0, 0.0))
            gradient = min(touched[op.args[GRAD].value], forward)
            job = job._replace(whole=touched[weight], forward=forward, backward=backward, gradient=gradient)
        elif weight is not None:  # it is counted as a weight that the passes need
            job = job._replace(state=job.state - touched[weight])
        found.append((job, urgent))
    found += [(_Item(graph.sizes[storage[name]] / link, *need), False) for name, need in needs.items()]
    return _merged(found), barrier


def _merged(items: list[tuple[_Item, bool]]) -> list[tuple[_Item, bool]]:
    """Adding items up can only lower the bound if their bytes are in one proportion, and their times are cut to it."""
    kinds: defaultdict[tuple[Any, ...], list[_Item]] = defaultdict(list)
    for item, urgent in items:
        if scale := item.whole + item.state:
            kinds[urgent, *(round(x / scale, 2) for x in item[:5]), scale.hex().partition("p")[2]].append(item)
    merged = []
    for (urgent, *_), group in kinds.items():
        total = sum(item.whole + item.state for item in group)
        least = [total * min(item[i] / (item.whole + item.state) for item in group) for i in range(len(_Item._fields))]
        merged.append((_Item._make(least), urgent))
    return merged


def _tangents(
    graph: Graph, forward: list[Op], backward: list[Op], costs: Costs, packing: int
) -> Iterator[tuple[float, float]]:
    """(price, cost): whatever is saved at the turn, recomputation's seconds + price x saved bytes >= cost."""
    network, link = FlowNetwork(), costs.hardware.link_bytes_per_second
    made = {name for op in forward for name in op.makes}
    for number, op in enumerate(forward):
        network.add(SOURCE, ("op", number), _least_seconds(op, costs))
        for name in op.makes:
            dtype = graph.values[name].dtype
            network.add(("op", number), name, nbytes=graph.sizes[name] // (8 if dtype is torch.bool else packing))
        for name in made.intersection(op.reads):
            network.tie(name, ("op", number))
    for name in made.intersection(name for op in backward for name in op.reads):
        network.tie(name, SINK)
    for roomy, tight in itertools.pairwise(network.sweep(MAX_BOUND_CUTS)):
        price = max(0.0, tight.seconds - roomy.seconds) / (roomy.nbytes - tight.nbytes)
        yield price * link, network.cut(price).cost(price)


def _solve(
    items: list[tuple[_Item, bool]],
    tangents: list[tuple[float, float]],
    forward: float,
    backward: float,
    rest: float,
    room: float,
) -> float:
    unit = forward + backward + rest + sum(item.whole + item.state + item.on_device for item, _ in items)
    if not unit:
        return 0.0
    solver = pywraplp.Solver.CreateSolver("GLOP")

    def amount(*limits: Any) -> Any:
        variable = solver.NumVar(0, solver.infinity(), "")
        for limit in limits:
            solver.Add(variable <= limit)
        return variable

    # The step is three spans: the device's urgent updates, forward, and backward as far as the clip scale.
    updating, first, second, step, kept, swapped, again = (amount() for _ in range(7))
    loads: defaultdict[str, Any] = defaultdict(lambda: 0 * step)
    for given, urgent in items:
        item, share = _Item._make(number / unit for number in given), amount(1)  # of the job that the CPU does
        state = (1 - share) * item.state
        at_turn, copy_at_turn, fetched = amount(state), amount(), amount()
        loads["turn"] += at_turn + copy_at_turn
        loads["in second"] += fetched
        if urgent:
            early, gradient_here = amount(), amount((1 - share) * item.gradient)
            at_barrier, gradient_leaving = amount(state, at_turn + early), amount(share * item.gradient)
            serving = amount((1 - share) * item.backward, (at_turn + early) * (item.backward / item.whole))
            solver.Add(copy_at_turn + fetched + serving >= item.backward)
            loads["barrier"] += at_barrier + gradient_here + gradient_leaving
            loads["in second"] += early
            loads["in updating"] += state + (1 - share) * item.gradient - at_barrier - gradient_here
            loads["in first"] += share * item.forward
            loads["out first"] += state - at_turn + gradient_leaving
            loads["out second"] += item.gradient - gradient_here - gradient_leaving
        else:
            copy_at_barrier = amount(item.forward)
            solver.Add(copy_at_turn + fetched >= item.backward)
            loads["barrier"] += copy_at_barrier
            loads["in first"] += item.forward - copy_at_barrier
            loads["either way"] += state - at_turn
        loads["urgent device" if urgent else "device"] += (1 - share) * item.on_device
        loads["urgent cpu" if urgent else "cpu"] += share * item.on_cpu
    for price, cost in tangents:
        solver.Add(again + price * (kept + swapped) >= cost / unit)
    in_first, in_second = loads["in updating"] + loads["in first"], loads["in second"] + swapped
    out_first = loads["out first"] + swapped
    most = min(room / unit, 1e6)
    for limit, load in (
        (most, loads["turn"] + kept),
        (most, loads["barrier"]),
        (updating, loads["urgent device"]),
        (updating, loads["in updating"]),
        (first, updating + forward / unit),
        (first, loads["urgent cpu"]),
        (first, in_first),
        (first, out_first),
        (second, backward / unit + again),
        (second, in_second),
        (second, loads["out second"]),
        (step, first + second),
        (step, (forward + backward + rest) / unit + again + loads["urgent device"] + loads["device"]),
        (step, loads["urgent cpu"] + loads["cpu"]),
        (step, in_first + in_second + loads["either way"]),
        (step, out_first + loads["out second"] + loads["either way"]),
    ):
        solver.Add(load <= limit)
    solver.Minimize(step)
    solved = solver.Solve() == solver.OPTIMAL
    return max(forward + backward + rest, step.solution_value() * unit if solved else 0.0)
