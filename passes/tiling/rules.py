"""The axes along which an op can be cut into pieces that give the same result, up to rounding."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from partitioner.passes.ir.graph import Op, Ref
from partitioner.passes.ir.op_info import CAST, LOOKUP, LOOKUP_BACKWARD, NLL, aten
from partitioner.passes.ir.op_table import Tiles
from partitioner.runtime.spec.arguments import ShapeOf
from partitioner.runtime.spec.coding import block_for
from partitioner.runtime.spec.ops import gradient_of_rows, lookup_rows
from partitioner.runtime.spec.tensor_layout import TensorLayout

_TAKE_A_FORMAT = (CAST, aten.clone.default)


class Along(NamedTuple):
    """An operand or a result, of which each piece gets a stretch of one dimension."""

    ref: Any  # a Ref, or a ShapeOf
    dim: int
    unit: int = 1  # of its indices to one of the axis, where that counts blocks

    def stretch(self, start: int, stop: int) -> TensorLayout:
        layout: TensorLayout = self.ref.layout
        return layout.narrow(self.dim, start * self.unit, min(stop * self.unit, layout.shape[self.dim]))

    @property
    def is_outermost(self) -> bool:
        """Whether each stretch of the dimension is a range of bytes that no other stretch shares."""
        layout = self.ref.layout
        return bool(layout.stride[self.dim] >= layout.narrow(self.dim, 0, 1).span)

    @property
    def is_in_boxes(self) -> bool:
        """Whether its elements can be moved run by run, since no two of them are the same bytes."""
        dims = sorted((step, size) for size, step in zip(*self.ref.layout[1:3], strict=True) if size > 1)
        apart = all(outer >= step * size for (step, size), (outer, _) in itertools.pairwise(dims))
        return apart and all(step > 0 for step, _ in dims)


class PieceArgument(enum.Enum):
    """An argument that says which stretch a piece has."""

    START = 0
    COUNT = 1


@dataclass(frozen=True, eq=False)
class Axis:
    """One way to cut an op: the op that each piece runs, and how the pieces' results make up the whole."""

    op: Op
    size: int
    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    output: Along | Ref | None  # a Ref is the sum of the pieces' results or, with `norm`, the norm of their norms
    norm: Any = None  # the order
    others: tuple[Along | Ref | None, ...] = ()  # the results after the first
    states_layout: bool = False  # its arguments are the whole op's, and may give the result's sizes or strides

    @property
    def results(self) -> tuple[Along | Ref | None, ...]:
        return (self.output, *self.others) if self.output is not None or self.others else ()

    def leaves(self) -> list[Any]:
        items = [*self.args, *self.kwargs.values()]
        return [leaf for item in items for leaf in (item if type(item) is list else [item])]

    def bind(self, start: int, stop: int, view: Callable[[Along], Ref]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """One piece's arguments. `view` gives its part of each operand that is cut."""

        def piece(leaf: Any) -> Any:
            if type(leaf) is PieceArgument:
                return start if leaf is PieceArgument.START else stop - start
            if type(leaf) is not Along:
                return leaf
            return view(leaf) if type(leaf.ref) is Ref else ShapeOf(leaf.stretch(start, stop)._replace(offset=0))

        return _mapped(piece, self.args, self.kwargs)


def _mapped(
    function: Callable[[Any], Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def apply(item: Any) -> Any:
        return [function(leaf) for leaf in item] if type(item) is list else function(item)

    return tuple(map(apply, args)), {name: apply(item) for name, item in kwargs.items()}


def axes(op: Op) -> list[Axis]:
    results = [ref for ref in op.outputs if ref is not None]
    if op.random or len(results) > 1 or any(not ref.layout.numel for ref in (*op.refs, *results)):
        return []
    result = results[0] if results else None
    rule = op.facts.tiles
    if rule is Tiles.BLOCKS or (op.facts.update and any(ref.layout.dtype == torch.uint8 for ref in op.refs)):
        return list(_by_blocks(op, result))
    if op.facts.elementwise:
        return list(_elementwise(op, result))
    if rule is Tiles.MATMUL:
        return list(_matmul(op, result))
    if rule is Tiles.ADDED_ROWS and op.args[3] == 0:
        return [_axis(op, (Along(op.args[0], 0), *op.args[1:3], PieceArgument.START, op.args[4]), None)]
    known = rule in _RULES and (op.refs or rule is Tiles.ZEROS)
    return list(_RULES[rule](op, result)) if known and result is not None else []


def _axis(op: Op, args: Sequence[Any], output: Along | Ref | None, target: Any = None, **fields: Any) -> Axis:
    leaves = [output, *(leaf for arg in args for leaf in (arg if type(arg) is list else [arg]))]
    along = next(leaf for leaf in leaves if type(leaf) is Along)
    size = along.ref.layout.shape[along.dim]
    return Axis(op, size, target or op.target, tuple(args), {} if target else op.kwargs, output, **fields)


def _merged(layout: TensorLayout, dims: Sequence[int], count: int) -> TensorLayout | None:
    """The view of `dims` alone, in that order, with the first `count` as one. None if no view is that."""
    shape, stride = [layout.shape[d] for d in dims], [layout.stride[d] for d in dims]
    steps = [(size, step) for size, step in zip(shape[:count], stride[:count], strict=True) if size != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(steps)):
        return None
    first = steps[-1][1] if steps else layout.span
    return layout._replace(shape=(math.prod(shape[:count]), *shape[count:]), stride=(first, *stride[count:]))


def as_rows(ref: Ref) -> Ref | None:
    """The same elements as a matrix, with every dimension but the last merged."""
    rank = len(ref.layout.shape)
    layout = _merged(ref.layout, range(rank), rank - 1) if rank > 1 else None
    return layout and Ref(ref.value, layout)


def expanded(layout: TensorLayout, shape: tuple[int, ...]) -> TensorLayout | None:
    missing = len(shape) - len(layout.shape)
    own = zip((1,) * missing + layout.shape, (0,) * missing + layout.stride, shape, strict=False)
    steps = [step if size == wanted else 0 if size == 1 else None for size, step, wanted in own]
    return None if missing < 0 or None in steps else layout._replace(shape=shape, stride=tuple(steps))  # type: ignore[arg-type]


def _aligned(main: TensorLayout, layouts: Sequence[TensorLayout]) -> dict[TensorLayout, TensorLayout] | None:
    """Each layout broadcast to `main`, in the order of its memory, with as many leading dimensions merged as can be."""
    dims = sorted((d for d, size in enumerate(main.shape) if size != 1), key=lambda d: -main.stride[d])
    broadcast = {layout: expanded(layout, main.shape) for layout in (main, *layouts)}
    for count in range(max(len(dims) - 1, 1), 0, -1) if dims else ():
        merged = {layout: full and _merged(full, dims, count) for layout, full in broadcast.items()}
        if all(merged.values()):
            return merged  # type: ignore[return-value]
    return None


def _elementwise(op: Op, result: Ref | None) -> Iterator[Axis]:
    written = {old for old, _ in op.writes}
    main = result or next((ref for ref in op.refs if ref.value in written), None)
    shaped: list[Ref | ShapeOf] = [*op.refs, *(arg for arg in op.args if type(arg) is ShapeOf)]
    views = main and _aligned(main.layout, [item.layout for item in shaped if item.layout.numel > 1])
    if main is None or not views:
        return

    def cut(leaf: Any) -> Any:
        if type(leaf) not in (Ref, ShapeOf) or not leaf.layout.shape:  # a scalar promotes dtypes differently
            return leaf
        if leaf.layout.numel == 1:
            return leaf._replace(layout=leaf.layout._replace(shape=(1,), stride=(1,)))
        return Along(leaf._replace(layout=views[leaf.layout]), 0)

    args, kwargs = _mapped(cut, op.args, op.kwargs)
    if op.target in _TAKE_A_FORMAT or op.facts.like:
        kwargs["memory_format"] = torch.contiguous_format
    yield Axis(op, views[main.layout].shape[0], op.target, args, kwargs, result and cut(result))


def _by_blocks(op: Op, result: Ref | None) -> Iterator[Axis]:
    """An op between coded tensors, with a row to a block, and dense ones."""
    rows = next(ref.layout for ref in op.refs if ref.layout.dtype == torch.uint8)
    plain = [ref.layout for ref in op.refs if ref.layout.dtype != torch.uint8 and ref.layout.numel > 1]
    numel = result.layout.numel if result else plain[0].numel
    block = block_for(rows, numel)

    def cut(leaf: Any) -> Any:
        if type(leaf) not in (Ref, ShapeOf) or leaf.layout.numel == 1:
            return leaf
        if leaf.layout.dtype == torch.uint8:
            return Along(leaf, 0)
        return Along(leaf._replace(layout=leaf.layout._replace(shape=(numel,), stride=(1,))), 0, block)

    if all(layout.dense and layout.same_order(plain[0]) for layout in plain):
        yield Axis(op, rows.shape[0], op.target, *_mapped(cut, op.args, op.kwargs), result and cut(result))


def _matmul(op: Op, result: Ref | None) -> Iterator[Axis]:
    *added, left, right = op.args
    if op.kwargs or any(type(arg) is not Ref for arg in op.args):
        return
    shape = left.layout.shape[0], right.layout.shape[1]
    full = [Ref(ref.value, expanded(ref.layout, shape) or ref.layout) for ref in added]
    yield _axis(op, [*(Along(ref, 0) for ref in full), Along(left, 0), right], result and Along(result, 0))
    yield _axis(op, [*(Along(ref, 1) for ref in full), left, Along(right, 1)], result and Along(result, 1))
    if result is not None:
        yield _axis(op, [*added, Along(left, 1), Along(right, 0)], result)


def _named_dims(op: Op, position: int) -> set[int]:
    given = op.args[position] if position < len(op.args) else None
    rank = max(len(op.refs[0].layout.shape), 1)
    return {dim % rank for dim in (given if type(given) is list else [] if given is None else [given])}


def _by_rows(op: Op, result: Ref) -> Iterator[Axis]:
    """It works on each row alone if its `dim` names the last dimension."""
    position = op.facts.arguments.index("dim")
    if len(op.refs) != position or _named_dims(op, position) == {0}:
        return
    *operands, output = [as_rows(ref) for ref in (*op.refs, result)]
    if _named_dims(op, position) == {len(result.layout.shape) - 1} and all(operands) and output:
        yield _axis(op, [*(Along(ref, 0) for ref in operands), 1, *op.args[position + 1 :]], Along(output, 0))
    else:
        yield _axis(op, [*(Along(ref, 0) for ref in op.refs), *op.args[position:]], Along(result, 0))


def _reduction(op: Op, result: Ref) -> Iterator[Axis]:
    if len(op.refs) != 1:
        return
    (source,), flat = op.refs, Ref(result.value, TensorLayout.contiguous(result.layout.dtype, (result.layout.numel,)))
    rank, rows = len(source.layout.shape), as_rows(source)
    if op.facts.tiles is Tiles.REDUCTION and rows and result.layout.is_contiguous:
        dims, last = _named_dims(op, 1), [1] if type(op.args[1:] and op.args[1]) is list else 1
        if dims == {rank - 1}:
            yield _axis(op, [Along(rows, 0), last], Along(flat, 0))
        elif dims == set(range(rank - 1)) and op.target is aten.sum.dim_IntList:
            yield _axis(op, [Along(rows, 0), [0]], flat)
    whole = result.layout.shape == () and op.facts.tiles is Tiles.TOTAL
    if whole and (views := _aligned(source.layout, ())):
        along = Along(Ref(source.value, views[source.layout]), 0)
        if not op.facts.norm:
            yield _axis(op, [along], result)
        elif op.target is aten._foreach_norm.Scalar or op.args[2:3] in ((), (None,)):
            order = op.args[1] if len(op.args) > 1 else 2
            yield _axis(op, [[along] if type(op.args[0]) is list else along, *op.args[1:]], result, norm=order)


def _loss(op: Op, result: Ref) -> Iterator[Axis]:
    if op.target is NLL and len(result.layout.shape) == 1 and type(op.args[1]) is Ref:
        yield _axis(op, [Along(op.args[0], 0), Along(op.args[1], 0), *op.args[2:]], Along(result, 0))
    elif op.target is aten.nll_loss_backward.default and len(result.layout.shape) == 2 and type(op.args[2]) is Ref:
        grad, scores, labels, *rest = op.args
        grad = Along(grad, 0) if op.args[4] == 0 else grad  # without a reduction there is one for each row
        yield _axis(op, [grad, Along(scores, 0), Along(labels, 0), *rest], Along(result, 0))


def _table(op: Op, result: Ref) -> Iterator[Axis]:
    if op.target is LOOKUP and type(op.args[1]) is Ref and result.layout.dtype.is_floating_point:
        table, indices = op.args[:2]
        yield _axis(op, [Along(table, 0), indices, PieceArgument.START, table.layout.shape[0]], result, lookup_rows)
    elif op.target is LOOKUP_BACKWARD and len(op.refs) == 2 and not op.args[4]:
        yield _axis(
            op, [*op.refs, PieceArgument.START, PieceArgument.COUNT, op.args[3]], Along(result, 0), gradient_of_rows
        )


def _picks(op: Op, result: Ref) -> Iterator[Axis]:
    """`gather` along the last dimension, and its backward, if the index has a row for each row."""
    source, _, *others = op.args
    operands = [source, *(arg for arg in others if type(arg) is Ref)]
    if len(op.refs) != len(operands) or len(operands) < 2 or _named_dims(op, 1) != {len(result.layout.shape) - 1}:
        return
    rows = [as_rows(ref) for ref in (*operands, result)]
    if all(rows) and all(ref.layout.shape[:-1] == source.layout.shape[:-1] for ref in operands):
        first, *rest, output = (Along(ref, 0) for ref in rows)
        yield _axis(op, [first, 1, *rest], output)


def _zeros(op: Op, result: Ref) -> Iterator[Axis]:
    if output := as_rows(result):
        yield _axis(op, [op.args[0], [PieceArgument.COUNT, output.layout.shape[1]]], Along(output, 0))


def _padding(op: Op, result: Ref) -> Iterator[Axis]:
    """The backward of a slice of the last dimension."""
    source, output = as_rows(op.refs[0]), as_rows(result)
    if source and output and _named_dims(op, 2) == {len(result.layout.shape) - 1}:
        sizes = [PieceArgument.COUNT, output.layout.shape[1]]
        yield _axis(op, [Along(source, 0), sizes, 1, *op.args[3:]], Along(output, 0))


_RULES = {
    Tiles.PICKS: _picks,
    Tiles.ZEROS: _zeros,
    Tiles.PADDING: _padding,
    Tiles.ROWS: _by_rows,
    Tiles.REDUCTION: _reduction,
    Tiles.TOTAL: _reduction,
    Tiles.LOSS: _loss,
    Tiles.TABLE: _table,
}
