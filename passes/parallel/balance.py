"""Cut a forward pass into stages: as even in time as they can be, and then with the fewest bytes between them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from partitioner.passes.constants import STAGE_SLACK
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Graph, Op, Phase
from partitioner.passes.ir.op_info import CAST

T = TypeVar("T")


class Balance(NamedTuple):
    """A cut of a model into a pipeline's stages."""

    masks: dict[int, int]  # the stages that use each weight, as bits
    shares: list[float]  # of the time. With too few weights, the last stages get none and are left out.
    widest_bytes: int  # between two stages


def choose_stages(graph: Graph, count: int, weights: Collection[int], costs: Costs) -> Balance:
    ops, times, uses = _path(graph, weights, costs)
    crossing = _crossing_bytes(graph, ops)
    users = sorted({position for position, _ in uses})
    # Between two ops that use weights, only the narrowest place is worth a look.
    edges = [
        0,
        *(low + 1 + int(crossing[low + 1 : high + 1].argmin()) for low, high in itertools.pairwise(users)),
        len(ops),
    ]
    elapsed = np.cumsum([0.0, *times])[edges]
    seconds = elapsed[None, :] - elapsed[:, None]
    seconds[np.tril_indices(len(edges))] = np.inf
    count = min(count, len(users))
    slowest = seconds[0]
    for _ in range(count - 1):
        slowest = np.maximum(slowest[:, None], seconds).min(0)
    price = np.where(seconds <= slowest[-1] * STAGE_SLACK, crossing[edges][None, :] + seconds**2, np.inf)
    total, choices = price[0], []
    for _ in range(count - 1):
        options = total[:, None] + price
        total = options.min(0)
        choices.append(options.argmin(0))
    starts = [len(edges) - 1]
    for choice in reversed(choices):
        starts.insert(0, int(choice[starts[0]]))
    masks = dict.fromkeys(weights, 0)
    for position, name in uses:
        masks[name] |= 1 << sum(edges[start] <= position for start in starts[:-1])
    shares = (np.diff(elapsed[[0, *starts]]) / elapsed[-1]).tolist()
    widest = int(max((crossing[edges[start]] for start in starts[:-1]), default=0))
    return Balance({name: mask or 1 << (count - 1) for name, mask in masks.items()}, shares, widest)


def stages_by_size(layers: Sequence[Sequence[tuple[T, int]]], count: int) -> dict[T, int]:
    """Without a graph. Each layer, in order, lists its weights with a measure of their work. The stages are bits."""
    work = [sum(amount for _, amount in layer) for layer in layers]
    masks: dict[T, int] = {}
    for layer, own, done in zip(layers, work, itertools.accumulate(work), strict=True):
        stage = min(count - 1, int(count * (done - own / 2) / (sum(work) or 1)))
        masks |= {weight: masks.get(weight, 0) | 1 << stage for weight, _ in layer}
    return masks


def _path(graph: Graph, weights: Collection[int], costs: Costs) -> tuple[list[Op], list[float], list[tuple[int, int]]]:
    """The first forward pass's ops that depend on weights, their times, and where each weight is used.

    A weight's cast counts as part of the op that reads it, so that no cut parts a matmul from its operands.
    """
    first = next(op.stage for op in graph.ops if op.phase is Phase.FORWARD and any(n in weights for n in op.reads))
    from_weights = {name for name, value in graph.values.items() if value.weight}
    sources = {name: name for name in weights}
    ops, times, uses, casting = list[Op](), list[float](), list[tuple[int, int]](), 0.0
    for op in graph.ops:  # each stage makes the rest for itself
        if op.phase is Phase.FORWARD and op.stage == first and not from_weights.isdisjoint(op.reads):
            from_weights.update(op.makes)
            if op.target is CAST and op.reads[0] in sources:
                sources[op.makes[0]] = sources[op.reads[0]]
                casting += costs.device(op)
                continue
            uses += [(len(ops), sources[name]) for name in op.reads if name in sources]
            ops.append(op)
            times.append(casting + (0.0 if op.facts.collective else costs.device(op)))
            casting = 0.0
    return ops, times, uses


def _crossing_bytes(graph: Graph, ops: list[Op]) -> np.ndarray:
    """Before each op: what has been made, and is still to be read."""
    made: dict[int, int] = {}
    last_read: dict[int, int] = {}
    for position, op in enumerate(ops):
        last_read.update(dict.fromkeys(op.reads, position))
        made.update(dict.fromkeys(op.makes, position))
    changes = np.zeros(len(ops) + 2)
    for name, position in made.items():
        changes[position + 1] += graph.values[name].nbytes
        changes[last_read.get(name, position) + 1] -= graph.values[name].nbytes
    return changes.cumsum()
