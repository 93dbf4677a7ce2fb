"""The dimensions along which an op treats each index on its own, whatever its operands' layouts are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from partitioner.passes.ir.graph import Op, Ref, map_refs
from partitioner.passes.ir.op_info import LOOKUP, LOOKUP_BACKWARD, NLL, aten
from partitioner.passes.ir.op_table import Shards, Tiles
from partitioner.passes.tiling.rules import Along, Axis
from partitioner.runtime.spec.arguments import ShapeOf
from partitioner.runtime.spec.ops import add_to_rows
from partitioner.runtime.spec.tensor_layout import TensorLayout

Dims = tuple[int | None, ...]
SUMS_IN_PLACE = (aten.addmm_.default, add_to_rows)  # each adds a sum over the line to its first operand
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default, aten.addmm_.default)
# Pointwise losses. They have lines unless they are reduced, and their backward has unless that was to a mean.
TERMS, MEAN, TOTAL = range(3)
_POINTWISE = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy")
LOSSES = (*(getattr(aten, name).default for name in _POINTWISE), aten.binary_cross_entropy_with_logits.default)
LOSS_BACKWARDS = tuple(getattr(aten, f"{name}_backward").default for name in _POINTWISE)
_STATISTICS: tuple[Any, ...] = (aten.max.dim, aten.min.dim, aten.amin.default, aten.any.dim, aten.all.dim)
_STATISTICS += (aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.linalg_vector_norm.default)
_FILLS: tuple[Any, ...] = (
    aten.zeros,
    aten.ones,
    aten.full,
    aten.empty,
    aten.new_zeros,
    aten.new_ones,
    aten.new_full,
    aten.new_empty,
)
_FILLS += (aten.empty_strided, aten.new_empty_strided)


class FreeLine(NamedTuple):
    """For each operand and each result, the dimension that it is.

    An operand without one is used whole, and a result without one is the sum of the pieces' results.
    """

    operands: Dims
    results: Dims
    crosswise: bool = False  # it cuts a product's second factor or a table, which is more often a weight


def lines(op: Op) -> list[FreeLine]:
    known, results = op.facts, [ref for ref in op.outputs if ref is not None]
    if op.random or known.update or known.per_item or known.outs or known.foreign or len(op.writes) > 1:
        return []
    if op.writes and not (known.elementwise or op.target in SUMS_IN_PLACE):
        return []
    if any(not ref.layout.numel or not ref.layout.dense or ref.layout.offset for ref in results):
        return []
    if any(type(arg) is ShapeOf for arg in op.args[1:]) or not (results or op.writes):
        return []
    return list(_lines(op, results))


def views_of(op: Op) -> tuple[Ref, ...]:
    return (*op.refs, *filter(None, op.outputs))


def length_of(op: Op, line: FreeLine) -> int:
    views = zip(views_of(op), (*line.operands, *line.results), strict=True)
    return next((ref.layout.shape[dim] for ref, dim in views if dim is not None), 1)


def along_line(op: Op, line: FreeLine, count: int, inner: int = 1) -> Axis:
    """The line as an axis of so many rows, each of which has `inner` of its indices side by side."""
    dims = iter((*line.operands, *line.results))

    def cut(ref: Ref) -> Along | Ref:
        return ref if (dim := next(dims)) is None else Along(ref, dim, inner)

    args = tuple(map_refs(cut, arg) for arg in op.args)
    kwargs = {key: map_refs(cut, arg) for key, arg in op.kwargs.items()}
    if op.target in SUMS_IN_PLACE:
        return Axis(op, count, op.target, args[1:], {}, op.refs[0])
    first, *others = [ref and cut(ref) for ref in op.outputs] or [None]
    if op.target is LOOKUP_BACKWARD and type(first) is Ref:  # a window's gradient would be as large as the table
        return Axis(op, count, add_to_rows, (*args[:2], 0, args[3]), {}, first)
    return Axis(op, count, op.target, args, kwargs, first, None, tuple(others), bool(op.facts.arguments))


def for_result(op: Op, name: str, arg: Any, result: TensorLayout) -> Any:
    """An argument that may state the layout of the op's result, for a piece whose result has this one."""
    if type(arg) is ShapeOf and op.facts.elementwise:
        return ShapeOf(result._replace(dtype=arg.layout.dtype))
    return list(result.shape) if name in ("size", "input_sizes") else list(result.stride) if name == "stride" else arg


def _lines(op: Op, results: Sequence[Ref]) -> Iterator[FreeLine]:
    known, target, shapes = op.facts, op.target, [ref.layout.shape for ref in op.refs]
    shape = (results[0] if results else op.refs[0]).layout.shape
    rank = len(shape)
    if target in _PRODUCTS:
        yield from _products(op, shapes, shape)
    elif known.elementwise or target is aten.native_dropout_backward.default or _is_pointwise_loss(op):
        yield from _aligned(shapes, [ref.layout.shape for ref in results], shape, range(rank), broadcasts=True)
    elif known.tiles in (Tiles.ROWS, Tiles.PICKS, Tiles.PADDING) or target in (aten.cat.default, aten.cumsum.default):
        yield from _aligned(shapes, [shape], shape, set(range(rank)) - {op.argument("dim", 0) % max(rank, 1)})
    elif target is aten.constant_pad_nd.default:
        yield from _aligned(shapes, [shape], shape, range(rank - len(op.args[1]) // 2))
    elif getattr(target, "overloadpacket", None) in _FILLS and not op.refs:
        yield from (FreeLine((), (dim,)) for dim in range(rank))
    elif known.shards is Shards.NEW_DIMENSION and all(len(each) == rank - 1 for each in shapes):
        new = op.argument("dim", 0) % rank
        yield from (FreeLine((dim - (dim > new),) * len(shapes), (dim,)) for dim in range(rank) if dim != new)
    elif (known.tiles is Tiles.REDUCTION or target in _STATISTICS) and len(shapes) == 1:
        yield from _reductions(op, len(shapes[0]), rank, len(results))
    elif target is aten.sum.default and len(shapes) == 1:
        yield from (FreeLine((dim,), (None,)) for dim in range(len(shapes[0])))
    elif known.shards is Shards.LAYER_NORM and shapes:
        full = len(shapes[0])
        for dim in range(full - len(op.argument("normalized_shape"))):
            each = [dim if len(ref.layout.shape) == full else None for ref in (*op.refs, *results)]
            yield FreeLine(tuple(each[: len(shapes)]), tuple(each[len(shapes) :]))
    else:
        yield from _tables(op, shapes, len(results))


def _is_pointwise_loss(op: Op) -> bool:
    reductions = (TERMS,) if op.target in LOSSES else (TERMS, TOTAL) if op.target in LOSS_BACKWARDS else ()
    return bool(reductions) and op.argument("reduction", MEAN) in reductions


def _aligned(
    operands: Sequence[tuple[int, ...]],
    results: Sequence[tuple[int, ...]],
    shape: tuple[int, ...],
    dims: Sequence[int] | set[int],
    broadcasts: bool = False,
) -> Iterator[FreeLine]:
    """Dimensions that match from the right. An empty vector, which `cat` ignores, has none of them."""
    for dim in dims:
        back = dim - len(shape)
        sizes = [each[back] if len(each) >= -back and each != (0,) else None for each in operands]
        if all(size in (None, shape[dim]) or (broadcasts and size == 1) for size in sizes):
            own = (len(each) + back if size == shape[dim] else None for each, size in zip(operands, sizes, strict=True))
            yield from [FreeLine(tuple(own), (dim,) * len(results))] if all(each == shape for each in results) else ()


def _products(op: Op, shapes: Sequence[tuple[int, ...]], shape: tuple[int, ...]) -> Iterator[FreeLine]:
    if len(shapes) != len(op.args):
        return
    rank, added = len(shape), shapes[:-2]
    for dim in range(rank) if not op.writes else ():
        (bias,) = _aligned(added, [], shape, [dim], broadcasts=True)
        left, right = (None if dim == lacking else dim for lacking in (rank - 1, rank - 2))
        yield FreeLine((*bias.operands, left, right), (dim,), crosswise=left is None)
    if not op.kwargs and (op.writes or not added):
        yield FreeLine((*[None] * len(added), rank - 1, rank - 2), () if op.writes else (None,), crosswise=True)


def _reductions(op: Op, rank: int, left: int, results: int) -> Iterator[FreeLine]:
    given = op.argument("dim")
    gone = {dim % rank for dim in (given if type(given) is list else [] if given is None else [given])}
    for dim in range(rank) if gone else ():
        if dim not in gone:
            yield FreeLine((dim,), (dim if left == rank else dim - sum(other < dim for other in gone),) * results)
        elif op.target is aten.sum.dim_IntList:
            yield FreeLine((dim,), (None,))


def _tables(op: Op, shapes: Sequence[tuple[int, ...]], results: int) -> Iterator[FreeLine]:
    """Ops whose operands include indices."""
    target = op.target
    if target is LOOKUP and len(shapes) == 2:
        yield from (FreeLine((None, dim), (dim,)) for dim in range(len(shapes[1])))
        yield FreeLine((1, None), (len(shapes[1]),), crosswise=True)
    elif target is LOOKUP_BACKWARD and len(shapes) == 2 and not op.args[4]:
        yield from (FreeLine((dim, dim), (None,)) for dim in range(len(shapes[1])))
        yield FreeLine((len(shapes[1]), None), (1,), crosswise=True)
    elif target is add_to_rows and len(shapes) == 3 and shapes[1][:-1] == shapes[2]:
        yield from (FreeLine((None, dim, dim), ()) for dim in range(len(shapes[2])))
    elif target is NLL and results == 1 and len(shapes) > 1 and len(shapes[0]) == 2 and op.args[3] == 0:
        yield FreeLine((0, 0, *[None] * (len(shapes) - 2)), (0,))
    elif target is aten.nll_loss_backward.default and len(shapes) > 3 and len(shapes[1]) == 2:
        yield FreeLine((0 if op.args[4] == 0 else None, 0, 0, *[None] * (len(shapes) - 3)), (0,))
