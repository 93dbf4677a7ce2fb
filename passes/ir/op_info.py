"""All that we know of an op: its schema, its tags, and its row in `op_table.py`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from partitioner.passes.ir.op_table import FOREACH, OWN, POINTWISE, ROWS, Traits
from partitioner.runtime.spec import schemas

aten: Any = torch.ops.aten
CAST = aten._to_copy.default
LOOKUP = aten.embedding.default
LOOKUP_BACKWARD = aten.embedding_dense_backward.default
NLL = aten.nll_loss_forward.default
ACCUMULATE = aten.add_.Tensor
SCALINGS = (aten.mul_.Tensor, aten._foreach_mul_.Tensor)
RUNNING_STATISTICS, TRAINING = (3, 4), 5  # a batch norm's arguments
_NUMERIC = ("Tensor", "number", "float", "Optional[number]", "Optional[float]", "List[number]")


@dataclass(frozen=True, slots=True)
class Facts(Traits):
    """An op's row in the table, with what its schema and its tags add."""

    name: str = ""
    target: Any = None
    returned: tuple[str | None, ...] = ()  # for each result, the written argument that it is
    outs: tuple[str, ...] = ()  # its `out=` arguments
    reshapes_in_place: bool = False
    foreign: bool = False  # it is neither PyTorch's nor ours
    random: bool = False
    dropout: int | None = None  # the argument that, at zero, means nothing is drawn
    needs_values: bool = False  # its result, or that result's shape, depends on data
    may_resize: bool = False  # it writes state besides its first argument, which it may size on first use
    composite_on: frozenset[str] = frozenset()  # the kinds of device on which it is written in terms of other ops
    usual: bool = False  # recording it takes nothing special

    @property
    def backward(self) -> bool:
        return self.name.endswith("_backward")


KNOWN: dict[int, Facts] = {}  # by id, since an op's hash is written in Python. Each entry keeps its op alive.


def facts(target: Any) -> Facts:
    known = KNOWN.get(id(target))
    if known is None:
        own = not isinstance(target, schemas.OpOverload)
        known = Facts(name=target.__name__, target=target, **OWN | ROWS.get(target, {})) if own else _of_op(target)
        KNOWN[id(target)] = known
    return known


def add_row(op: Any, traits: dict[str, Any]) -> None:
    """For an op, or for every overload of a packet."""
    ROWS[op] = traits
    KNOWN.clear()


def _of_op(target: Any) -> Facts:
    schema, tags, name = schemas.schema(target), set(target.tags), target.overloadpacket.__name__
    builtin = target.namespace == "aten"
    name = name if builtin else f"{target.namespace}.{name}"
    row = FOREACH if name.startswith("_foreach_") else POINTWISE if builtin and torch.Tag.pointwise in tags else {}
    row = row | ROWS.get(schema.name, {})
    known = Facts(name=name, target=target, **row | ROWS.get(target.overloadpacket, {}) | ROWS.get(target, {}))
    arguments = tuple(argument.name for argument in schema.arguments)
    written = {a.name: a.alias_info.before_set for a in schema.arguments if a.alias_info and a.alias_info.is_write}
    aliasing = [result.alias_info for result in schema.returns]
    foreign = target.namespace not in ("aten", "prim", "prims", "profiler", "partitioner")
    known = replace(
        known,
        arguments=arguments,
        outs=tuple(argument.name for argument in schema.arguments if argument.is_out),
        written=frozenset(["running_mean", "running_var"] if known.writes_statistics else written),
        scalars=known.scalars.union(a.name for a in schema.arguments if known.free_numbers and str(a.type) in _NUMERIC),
        returned=tuple(
            next((n for n, aliases in written.items() if info and aliases == info.before_set), None)
            for info in aliasing
        ),
        view=known.view or any(info and not info.is_write for info in aliasing),
        reshapes_in_place=torch.Tag.inplace_view in tags or name == "set_",
        like=known.like and not written,
        fusible=known.fusible and set(written) <= set(arguments[:1]),
        foreign=foreign,
        may_resize=not known.streaming and any(a.name in written and not a.is_out for a in schema.arguments[builtin:]),
        # Someone else's op may draw without saying so, unless they have said that it can be run again.
        random=torch.Tag.nondeterministic_seeded in tags or known.draws or (foreign and not known.replayable),
        dropout=arguments.index("dropout_p") if "dropout_p" in arguments else None,
        needs_values=bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}),
        replayable=known.replayable or (builtin and torch.Tag.nondeterministic_bitwise not in tags),
        collective="c10d" in target.namespace,
        composite_on=schemas.composite_on(target),
    )
    special = known.view, known.reshapes_in_place, known.like, known.per_item, known.needs_values, known.batch_norm
    immediate = known.checks_values, known.may_resize, "check_errors" in arguments
    return replace(known, usual=builtin and not any((*special, *immediate)))
