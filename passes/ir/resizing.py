"""The difference between two recordings that have the same ops, on tensors of other sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from partitioner.passes.ir.graph import Graph, Op, Ref, Value
from partitioner.runtime.spec.arguments import Framed
from partitioner.runtime.spec.tensor_layout import TensorLayout


class RecordedCall(Protocol):
    """An op's arguments as they are on the tape, where a `Ref` names an operand by position."""

    @property
    def args(self) -> tuple[Any, ...]: ...

    @property
    def kwargs(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True, eq=False)
class Resizing:
    """What a later recording has in place of an earlier one's sizes. Layouts that were equal still are."""

    layouts: Mapping[TensorLayout, TensorLayout]  # for every operand and result of a recorded op
    nbytes: Mapping[int, int]  # of the values whose size is another
    calls: Mapping[int, RecordedCall]  # every op, by its index. Ops that are alike share one.
    changed: frozenset[int]  # the ops that have another layout or argument

    def touches(self, op: Op) -> bool:
        """Whether anything that went into an op, which a pass may have made of several, is different now."""
        same_sizes = self.nbytes.keys().isdisjoint(op.reads) and self.nbytes.keys().isdisjoint(op.makes)
        return not (same_sizes and self.changed.isdisjoint(op.sources))

    def op(self, op: Op) -> Op:
        """One that is as it was recorded, or that this does not touch."""
        if op.index not in self.changed:
            return op
        call = self.calls[op.index]
        args = tuple(map(with_names, op.args, call.args))
        kwargs = {name: with_names(arg, call.kwargs[name]) for name, arg in op.kwargs.items()}
        outputs = tuple(ref and Ref(ref.value, self.layouts[ref.layout]) for ref in op.outputs)
        return replace(op, args=args, kwargs=kwargs, outputs=outputs, recorded=(op.target, args, kwargs, outputs))

    def graph(self, graph: Graph) -> Graph:
        """One that has only such ops."""
        return replace(graph, values=resized_values(graph.values, self.nbytes), ops=tuple(map(self.op, graph.ops)))


def resized_values(values: Mapping[int, Value], nbytes: Mapping[int, int]) -> dict[int, Value]:
    return {
        name: Value(nbytes[name], v.dtype, v.label, v.lent, v.weight, v.coding) if name in nbytes else v
        for name, v in values.items()
    }


def with_names(named: Any, sized: Any) -> Any:
    """An argument with the values of one, and the layouts and numbers of the other."""
    if type(named) is list:
        return list(map(with_names, named, sized))
    return named._replace(layout=sized.layout) if type(named) in (Ref, Framed) else sized
