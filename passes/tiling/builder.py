"""Write out new ops, and the temporaries between them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from dataclasses import replace
from typing import Any

from partitioner.passes.ir.graph import TEMPORARY, Graph, Op, Ref, Value
from partitioner.runtime.spec.tensor_layout import TensorLayout

MAX_PIECES = 64
COUNTS = (2, 4, 8, 16, 32, MAX_PIECES)


def spans(size: int, count: int) -> list[tuple[int, int]]:
    """At most `count` stretches, of a round length."""
    step = -(-size // count)
    step += -step % _unit(step)
    return [(start, min(start + step, size)) for start in range(0, size, step)]


def round_length(most: int) -> int:
    return most - most % _unit(most)


def _unit(length: int) -> int:
    """Round lengths suit vector units and whole pages."""
    return 1024 if length >= 16384 else 16 if length >= 128 else 1


class Builder:
    """New ops, and the temporary values that they pass to each other."""

    def __init__(self, values: MutableMapping[int, Value], first_name: int | None = None) -> None:
        self.values = values
        self.ops: list[Op] = []
        self.trips = 1  # of the loop that is being written
        self._next = first_name or max(TEMPORARY, max(values, default=0) + 1)

    def trial(self) -> Builder:
        """A builder whose values this one never sees."""
        return Builder(ChainMap({}, self.values), self._next)

    def name(self, value: Value, in_loop: bool = True) -> int:
        trips = self.trips if in_loop else 1
        self.values[self._next] = value if value.trips == trips else replace(value, trips=trips)
        self._next += 1
        return self._next - 1

    def temporary(self, layout: TensorLayout, label: str) -> Ref:
        layout = layout._replace(offset=0)
        return Ref(self.name(Value(layout.end_bytes, layout.dtype, label)), layout)

    def add(
        self,
        like: Op,
        target: Any,
        args: Iterable[Any],
        kwargs: Mapping[str, Any] | None = None,
        outputs: Iterable[Ref | None] = (),
        writes: Iterable[tuple[int, int]] = (),
    ) -> None:
        """Add a part of the work of `like`, whose run-time numbers and source line it shares."""
        fields = like.phase, like.module, like.source, like.flags, False, like.stage
        more: dict[str, Any] = {"covers": (), "scratch_model": like.scratch_model, "compiled": like.compiled}
        more["trips"] = self.trips
        self.ops.append(
            Op(like.index, target, tuple(args), kwargs or {}, tuple(outputs), tuple(writes), *fields, **more)
        )

    def make(
        self, like: Op, target: Any, layout: TensorLayout, args: Iterable[Any], kwargs: Mapping[str, Any] | None = None
    ) -> Ref:
        """`add`, for an op whose one result is a new temporary."""
        self.add(like, target, args, kwargs, [made := self.temporary(layout, like.module)])
        return made

    def take(self, covers: tuple[int, ...]) -> list[Op]:
        """The ops added so far. The last one ends the recorded ops in `covers`."""
        (*ops, last), self.ops = self.ops, []
        return [*ops, replace(last, covers=covers)]

    def working_set(self, op: Op) -> int:
        return sum(self.values[name].size for name in op.reads + op.fresh) + op.scratch


def restate(graph: Graph, chosen: Collection[Op], write: Callable[[Builder, Op], None]) -> Graph:
    """Replace each chosen op by those that `write` adds for it."""
    if not chosen:
        return graph
    builder, ops = Builder(dict(graph.values)), list[Op]()
    for op in graph.ops:
        if op in chosen:
            write(builder, op)
        ops += builder.take(op.completes) if op in chosen else [op]
    return replace(graph, values=builder.values, ops=tuple(ops))
