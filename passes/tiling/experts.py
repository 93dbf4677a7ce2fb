"""Run a grouped product an expert at a time, with its stacks off the device.

It is a frame with no windows of its own. The op inside moves the matrices that have rows, which only it can know.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from partitioner.passes.constants import EXPERT_DEPTH, TILE_SHARE
from partitioner.passes.ir.graph import Op, Value
from partitioner.passes.ir.grouped import Grouped, Stack
from partitioner.passes.ir.program import ByExpert
from partitioner.passes.tiling.builder import Builder
from partitioner.passes.tiling.frames import Frames
from partitioner.runtime.spec.arguments import Framed, ShapeOf
from partitioner.runtime.spec.ops import expert_gradients, expert_products
from partitioner.runtime.spec.tensor_layout import TensorLayout, rounded


def own_call(
    group: Grouped, stacks: list[Any], result: TensorLayout | None = None, depth: int = 0, scratch: int = 0
) -> tuple[Any, list[Any]]:
    """The target and the arguments of our own op that does the same, given these in the place of its stacks."""
    scratch += group.conversion_bytes
    if group.gradients:
        return expert_gradients, [*group.factors, group.ends, stacks, group.filled, depth, scratch]
    codes = [stack.coded and [stack.coded, stack.book] for stack in group.stacks]
    assert result is not None
    return expert_products, [*group.factors, group.ends, stacks, codes, ShapeOf(result), group.filled, depth, scratch]


def result_of(op: Op) -> TensorLayout | None:
    return next((ref.layout for ref in op.outputs if ref is not None), None)


class ExpertCutter:
    """The ways to run one grouped op."""

    def __init__(self, op: Op, group: Grouped, values: Mapping[int, Value]) -> None:
        self.op, self.group, self.values = op, group, values
        others = {ref.value for ref in (*group.factors, group.ends)}
        self._movable = [
            place
            for place, (ref, *_) in enumerate(group.stacks)
            if not values[ref.value].lent and ref.value not in others
        ]

    @property
    def least(self) -> int:
        return self._need(self._movable, 1)

    def choose(self, room: int, away: Collection[int]) -> ByExpert | None:
        """None to leave the op whole. A stack that is `away` is not on the device between its uses anyway.

        With many rows, every expert has some. Such a stack is better fetched whole, since that can start earlier.
        """
        group, whole = self.group, self._need([], 0) + self.op.scratch
        places = [place for place in self._movable if group.stacks[place].ref.value in away and not group.gradients]
        if whole <= room and not (places and (group.has_few_rows or 2 * whole > room)):
            return None
        if not places or self._need(places, 2) > room:
            places = self._movable
        if not places or self._need(places, 1) >= whole:
            return None
        spare, each = room - self._need(places, 1), self._matrix_bytes(places)
        return ByExpert(tuple(places), min(EXPERT_DEPTH, 1 + max(spare >= each, spare // TILE_SHARE // each)))

    def write(self, builder: Builder, choice: ByExpert) -> list[Op]:
        op, group = self.op, self.group
        names = [group.stacks[place].ref.value for place in choice.places]
        frames = Frames(builder, op, [] if group.gradients else set(names))

        def given(stack: Stack) -> Any:
            name, layout = stack.ref
            if name not in names:
                return stack.ref
            return (
                Framed(frames.fill(name), layout) if group.gradients else Framed(name, layout, self.values[name].weight)
            )

        with frames.frame():
            in_transit = choice.depth * self._matrix_bytes(choice.places)
            target, args = own_call(group, list(map(given, group.stacks)), result_of(op), choice.depth, in_transit)
            builder.add(op, target, args, outputs=() if group.gradients else op.outputs)
        frames.finish(names if group.gradients else ())
        return builder.take(op.completes)

    def _matrix_bytes(self, places: Collection[int]) -> int:
        return max((rounded(self.group.stacks[place].matrix.nbytes) for place in places), default=0)

    def _need(self, places: Collection[int], depth: int) -> int:
        op, group = self.op, self.group
        staying = {*op.reads, *op.fresh} - {group.stacks[place].ref.value for place in places}
        scratch = depth and depth * self._matrix_bytes(places) + group.conversion_bytes
        return sum(self.values[name].size for name in staying) + scratch
