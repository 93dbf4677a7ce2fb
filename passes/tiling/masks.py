"""An attention mask as a formula, so that each block of it is computed where it is used and none is ever whole.

A formula is the elementwise ops that made the mask, back to values that vary with the query or with the key, but not
with both. Every view here has attention's four dimensions, with a size of 1 for those along which it does not vary.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from partitioner.passes.constants import MAX_FORMULA_DEPTH
from partitioner.passes.ir.graph import Op, Ref, map_refs
from partitioner.passes.ir.op_info import aten
from partitioner.passes.ir.program import Program, Step, without_unread
from partitioner.passes.tiling.lines import lines
from partitioner.passes.tiling.rules import expanded
from partitioner.runtime.spec.ops import dequantize, quantize
from partitioner.runtime.spec.tensor_layout import TensorLayout

MASKS = ("attn_mask", "attn_bias")  # the kernels' names for it
_CARRIERS = (quantize, dequantize, aten.constant_pad_nd.default)  # they may stand between a formula's terms


class Term(NamedTuple):
    """An op of a formula. Its arguments hold other terms, and views of the values that the formula starts from."""

    op: Op
    args: tuple[Any, ...]
    layout: TensorLayout  # of its result


Mask = Term | Ref


def four_dimensions(view: TensorLayout) -> TensorLayout:
    missing = 4 - len(view.shape)
    stride = (0,) * missing + view.stride
    shape = (size if step else 1 for size, step in zip((1,) * missing + view.shape, stride, strict=True))
    return view._replace(shape=tuple(shape), stride=stride)


def mask_of(op: Op) -> Ref | None:
    given = next((arg for name in MASKS if type(arg := op.argument(name)) is Ref), None)
    return given and Ref(given.value, four_dimensions(given.layout))


def parts_of(mask: Mask) -> Iterator[Mask]:
    yield mask
    for arg in mask.args if isinstance(mask, Term) else ():
        if type(arg) in (Term, Ref):
            yield from parts_of(arg)


def find_formulas(steps: Sequence[Step], wanted: Collection[Op]) -> Iterator[tuple[Op, Mask]]:
    """For attention ops that have a mask. Each formula has only steps from before that op first runs."""
    waiting = {op: mask for op in wanted if (mask := mask_of(op))}
    steps = steps if waiting else ()
    finder = _Finder({old for step in steps for old, _ in step.op.writes})
    for step in steps:
        if step.op in waiting:
            yield step.op, finder.of(waiting.pop(step.op))
        if not step.host and step.op.target is not dequantize:
            finder.makers.update(dict.fromkeys(step.op.makes, step.op))


def with_formulas(program: Program, formulas: Mapping[Op, Mask]) -> tuple[Program, dict[Op, Mask]]:
    """Make these attention ops read what their formulas start from, and leave out the steps that are then needless.

    Such an op can only run in tiles, so it comes back with its formula.
    """
    terms = {part.op: None for mask in formulas.values() for part in parts_of(mask) if isinstance(part, Term)}
    restated = {op: _reading(op, mask) for op, mask in formulas.items()}
    steps = [step._replace(op=restated.get(step.op, step.op)) for step in program.steps]
    needed = without_unread(steps, program.live, lambda step: step.op in terms or step.op.target in _CARRIERS)
    program = replace(program, steps=needed, formulas=tuple(terms))
    return program, {restated[op]: mask for op, mask in formulas.items()}


def _reading(op: Op, mask: Mask) -> Op:
    leaves = [part for part in parts_of(mask) if isinstance(part, Ref)]
    args = tuple(leaves if name in MASKS else arg for name, arg in zip(op.facts.arguments, op.args, strict=False))
    return replace(op, args=args, kwargs={name: leaves if name in MASKS else arg for name, arg in op.kwargs.items()})


class _Finder:
    """Follows a mask back through the ops that have run so far."""

    def __init__(self, overwritten: Collection[int]) -> None:
        self.makers: dict[int, Op] = {}
        self._overwritten = overwritten

    def of(self, ref: Ref, depth: int = 0) -> Mask:
        """`ref` itself, where no op that made it can be run on a block."""
        view, op = ref.layout, self.makers.get(ref.value)
        if op is None or 1 in view.shape[2:] or view.offset or depth == MAX_FORMULA_DEPTH or len(op.makes) != 1:
            return ref
        made = (op.outputs[0] or ref).layout if op.fresh else op.refs[0].layout
        dims = [self._dim(made, size, step) for size, step in zip(view.shape, view.stride, strict=True)]
        named = [dim for dim, size in zip(dims, view.shape, strict=True) if size > 1]
        if None in named or len(set(named)) < len(named) or made.dtype != view.dtype or made.offset or not made.dense:
            return ref

        def operand(given: Ref) -> Mask:
            if not given.layout.shape:  # a scalar promotes dtypes differently
                return given
            full = expanded(given.layout, made.shape) or given.layout
            stride = tuple(0 if dim is None else full.stride[dim] for dim in dims)
            return self.of(Ref(given.value, four_dimensions(full._replace(shape=view.shape, stride=stride))), depth + 1)

        if op.target is aten.constant_pad_nd.default and _is_alignment(op, view, dims):
            found: Mask = operand(op.args[0])
        elif (
            lines(op) and (op.facts.elementwise or not op.refs) and all(map(_is_plain, [*op.args, *op.kwargs.values()]))
        ):
            found = Term(op, tuple(map_refs(operand, arg) for arg in op.args), view)
        else:
            return ref
        given = [part for part in parts_of(found) if isinstance(part, Ref)]
        usable = not any(type(arg) is Ref for arg in op.kwargs.values())
        return (
            found if usable and all(p.value not in self._overwritten and p.layout.offset >= 0 for p in given) else ref
        )

    @staticmethod
    def _dim(made: TensorLayout, size: int, step: int) -> int | None:
        fitting = (
            d for d, (n, own) in enumerate(zip(made.shape, made.stride, strict=True)) if own == step and n >= size
        )
        return next(fitting, None) if size > 1 else None


def _is_plain(arg: Any) -> bool:
    return type(arg) is not list or all(type(item) is int for item in arg)


def _is_alignment(op: Op, view: TensorLayout, dims: Sequence[int | None]) -> bool:
    """Whether it only lengthens the rows, and the view holds none of the padding. CUDA's kernels want aligned rows."""
    source, pad = op.args[0].layout, op.args[1]
    along_rows = len(pad) == 2 and pad[0] == 0 and dims[3] == len(source.shape) - 1
    return bool(along_rows and view.shape[3] <= source.shape[-1])
