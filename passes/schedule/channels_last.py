"""With `fuse`, on a CPU: keep the images between convolutions with their channels last.

Its convolutions otherwise reorder every operand and result. Only values that nobody else will see are changed.
"""

from __future__ import annotations

from dataclasses import replace

import networkx as nx

from partitioner.passes.ir.graph import Op, Ref, map_refs
from partitioner.passes.ir.op_table import Flops, Order
from partitioner.passes.ir.program import Program
from partitioner.runtime.spec.tensor_layout import TensorLayout


def channels_last(program: Program) -> Program:
    ops = [step.op for step in program.steps]
    if not any(op.facts.flops is Flops.CONVOLUTION for op in ops):
        return program
    made = [ref for op in ops for ref in op.outputs if ref is not None]
    shapes = {name: layout for name, layout in made if len(layout.shape) == 4 and layout.is_contiguous}
    for step in program.steps:  # a write keeps the layout
        shapes.update((new, shapes[old]) for old, new in step.op.writes if old in shapes)
    fixed = set(program.live)
    for step in program.steps:
        op = step.op
        able = not step.host and (op.fusible or op.facts.order is not Order.RECORDED)
        fixed.update(() if able else op.makes)
        fixed.update(n for n, layout in op.refs if n in shapes and not (able and _is_box(layout, shapes[n])))
    made_so_far: set[int] = set()
    for op in ops:  # a value from before this schedule is read as it was, even if it is then made again
        fixed.update(name for name in op.reads if name not in made_so_far)
        made_so_far.update(op.makes)
    ties: nx.Graph[int] = nx.Graph([pair for op in ops for pair in op.writes])
    for op in (op for op in ops if op.facts.order is Order.SAME):
        images = [ref for ref in (*op.refs, *op.outputs) if ref is not None and len(ref.layout.shape) > 2]
        nx.add_path(ties, [ref.value for ref in images])
        fixed.update(name for name, layout in images if shapes.get(name) != layout)
    fixed.update(*[tied for tied in nx.connected_components(ties) if not fixed.isdisjoint(tied)])
    moved = {name: layout for name, layout in shapes.items() if name not in fixed}

    def turned(ref: Ref) -> Ref:
        if ref.value not in moved:
            return ref
        _, channels, height, width = moved[ref.value].shape
        stride = channels * height * width, 1, width * channels, channels
        return Ref(ref.value, ref.layout._replace(stride=stride, offset=ref.layout.offset // (height * width)))

    def rewritten(op: Op) -> Op:
        if moved.keys().isdisjoint(op.reads + op.fresh):
            return op
        return replace(
            op,
            args=tuple(map_refs(turned, arg) for arg in op.args),
            kwargs={name: map_refs(turned, arg) for name, arg in op.kwargs.items()},
            outputs=tuple(ref and turned(ref) for ref in op.outputs),
            covers=op.completes,
        )

    steps = tuple(step._replace(op=rewritten(step.op)) for step in program.steps)
    return replace(program, steps=steps, reordered=frozenset(moved))


def _is_box(view: TensorLayout, whole: TensorLayout) -> bool:
    """Whether it is the whole, or a run of its channels."""
    same = view.dtype is whole.dtype and view.stride == whole.stride and not whole.offset and whole.numel > 0
    if not same or (view.shape[0], *view.shape[2:]) != (whole.shape[0], *whole.shape[2:]):
        return False
    first, rest = divmod(view.offset, whole.shape[2] * whole.shape[3])
    return not rest and first + view.shape[1] <= whole.shape[1]
