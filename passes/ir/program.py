"""A program: a graph's ops as one straight line of steps, each with the side that runs it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from partitioner.passes.ir.graph import Graph, Op, Value
from partitioner.passes.ir.op_info import CAST


class Step(NamedTuple):
    """One run of an op, on the device or on the host."""

    op: Op
    host: bool = False
    again: bool = False  # a recomputation
    reuse: bool = False  # a cast whose result the last CPU update wrote
    copy: torch.dtype | None = None  # an update or a cast that leaves the host a copy of a weight in this dtype
    swaps: tuple[int, ...] = ()  # values that leave the device afterwards
    joined: bool = False  # it is launched together with the next step

    @property
    def scratch(self) -> int:
        return 0 if self.host else self.op.scratch


class ByExpert(NamedTuple):
    """For a grouped op: the stacks that stay off the device, and how many of their matrices it has at once."""

    places: tuple[int, ...]
    depth: int


# A number of chunks, an axis with a number of tiles, an expert at a time, or to leave an op whole.
Choice = int | tuple[int, int] | ByExpert | None
IN_LOOPS: Choice = 0  # that other sizes cannot repeat


class Expansion(NamedTuple):
    """An op that runs in pieces, with each choice that was made in cutting it."""

    op: Op
    choices: tuple[Choice, ...]
    pieces: tuple[Op, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """Steps in the order in which they run, recomputations included, before any transfer is planned."""

    values: Mapping[int, Value]
    steps: tuple[Step, ...]
    live: frozenset[int]  # what must exist at the end, the inputs of recipes included
    deliver: frozenset[int]
    recipes: tuple[int, ...]  # the ops to remember, because a live value is still dropped
    away: frozenset[int]
    stretches: tuple[tuple[Step, ...], ...] = ()  # the steps that each stands for
    formulas: tuple[Op, ...] = ()  # the ops of the masks that are made a block at a time
    reordered: frozenset[int] = frozenset()  # temporaries that are not laid out as they were recorded
    expansions: tuple[Expansion, ...] = ()
    lingering: frozenset[int] = frozenset()  # inputs that leave the device at once
    written_back: frozenset[int] = frozenset()  # values that are copied to the host as soon as they are made
    visiting: frozenset[int] = frozenset()  # inputs that will not stay on the device, whether or not they are `away`
    resident: frozenset[int] = frozenset()  # weights that will, and so need no copy on the host

    @property
    def in_windows(self) -> list[Op]:
        """The ops that have pieces among the steps, and no expansion of their own."""
        return [*(step.op for stretch in self.stretches for step in stretch), *self.formulas]


def without_unread(steps: Sequence[Step], live: Collection[int], optional: Callable[[Step], bool]) -> tuple[Step, ...]:
    """Leave out the `optional` steps whose results nothing reads."""
    wanted, kept = set(live), []
    for step in reversed(steps):
        if not (wanted.isdisjoint(step.op.makes) and optional(step)):
            wanted.difference_update(step.op.makes)
            wanted.update(step.op.reads)
            kept.append(step)
    return tuple(reversed(kept))


def copy_dtype(graph: Graph, op: Op) -> torch.dtype | None:
    """If `op` rounds a whole float32 storage to 16 bits, element for element, the dtype it makes."""
    if op.target is not CAST or not op.refs or op.outputs[0] is None:
        return None
    source, result = op.refs[0].layout, op.outputs[0].layout
    whole = source.offset == 0 and source.dense and source.end_bytes == graph.values[op.reads[0]].nbytes
    narrows = source.dtype == torch.float32 and result.dtype in (torch.bfloat16, torch.float16)
    return result.dtype if whole and narrows and source.same_order(result) else None
