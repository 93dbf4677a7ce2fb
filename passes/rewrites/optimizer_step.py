"""Rewrites that shorten the lives of gradients and optimizer state. None changes a result, or crosses a sync."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import torch

from partitioner.passes.ir.graph import Graph, Op, Phase, Ref
from partitioner.passes.ir.op_info import ACCUMULATE, CAST, SCALINGS
from partitioner.runtime.spec.ops import add_narrow, hand_over
from partitioner.runtime.spec.updates import GRAD, SCALE


def rewrite(graph: Graph) -> Graph:
    for step in (fold_sums, fold_gradients, hoist_reductions, sink_factories):
        graph = step(graph)
    return graph


def fold_sums(graph: Graph) -> Graph:
    """Add a 16-bit gradient straight to its float32 sum, which halves the bytes that either side passes over."""
    replaced: dict[Op, Op | None] = {}
    for op in graph.ops:
        if op.target is not ACCUMULATE or not op.movable or op.done or op.kwargs or len(op.reads) != 2:
            continue
        total, addend = op.refs
        cast = graph.producer.get(addend.value)
        if cast is None or cast.done or cast.stage != op.stage or not _upcasts(cast, addend):
            continue
        source = cast.refs[0]
        alone = graph.readers[addend.value] == [op] and addend.value not in graph.live
        same = total.layout.dtype is torch.float32 and total.layout.dense and total.layout.same_order(addend.layout)
        if alone and same and source.value not in graph.overwriter and not graph.values[source.value].lent:
            covers = cast.completes + op.completes
            replaced[cast], replaced[op] = None, replace(op, target=add_narrow, args=(total, source), covers=covers)
    return _replacing(graph, replaced)


def fold_gradients(graph: Graph) -> Graph:
    """Let each update read the gradient as backward made it, and apply the upcast and the clip scale itself.

    The gradient can then leave the device before the clip scale is known, and in 16 bits where it is a
    single upcast. A sum of upcasts is not folded.
    """
    replaced: dict[Op, Op | None] = {}
    overwritten = graph.overwriter

    def maker(ref: Ref, update: Op) -> Op | None:
        op = graph.producer.get(ref.value)
        return op if op and not op.done and op.stage == update.stage else None

    def unread(name: int, *besides: Op | None) -> bool:
        return name not in graph.live and all(op in besides for op in graph.readers[name])

    for update in graph.ops:
        if not update.facts.update or update.target is hand_over or update.done or update.args[SCALE] is not None:
            continue
        grad, scale = update.args[GRAD], None
        scaling = maker(grad, update)
        if scaling and _scales(scaling, grad) and unread(grad.value, update):
            before, factor = scaling.refs
            if factor.value not in overwritten:
                grad, scale, replaced[scaling] = before, factor, None
        scaling = scaling if scale else None
        cast = maker(grad, update)
        if cast and _upcasts(cast, grad) and cast.refs[0].value not in overwritten:
            source = cast.refs[0]
            if not graph.values[source.value].lent and overwritten.get(grad.value) is scaling:
                if unread(grad.value, update, scaling):
                    replaced[cast] = None
                if grad.value not in graph.live:
                    grad = source
        args = list(update.args)
        args[GRAD], args[SCALE] = grad, scale
        replaced[update] = replace(update, args=tuple(args))
    return _replacing(graph, replaced)


def _replacing(graph: Graph, replaced: dict[Op, Op | None]) -> Graph:
    if not replaced:
        return graph
    ops = (replaced.get(op, op) for op in graph.ops)
    gone = {name for op, kept in replaced.items() if kept is None for name in op.makes}
    values = {name: value for name, value in graph.values.items() if name not in gone}
    return replace(graph, values=values, ops=tuple(op for op in ops if op is not None))


def _scales(op: Op, grad: Ref) -> bool:
    if op.target not in SCALINGS or len(op.refs) != 2 or not op.movable:
        return False
    before, factor = (ref.layout for ref in op.refs)
    return before == grad.layout and factor.shape == () and factor.dtype == before.dtype


def _upcasts(op: Op, grad: Ref) -> bool:
    """Whether `grad` views an upcast whose source has each element in the same place."""
    if op.target is not CAST or not op.refs or op.outputs[0] is None or op.refs[0].layout.offset < 0:
        return False
    source, result = op.refs[0].layout, op.outputs[0].layout
    narrow = source.dtype in (torch.bfloat16, torch.float16) and result.dtype == torch.float32
    return narrow and source.same_order(result) and result == grad.layout


def hoist_reductions(graph: Graph) -> Graph:
    """Take each gradient's norm as soon as the gradient is made, while it is still on the device."""
    after: defaultdict[Op, list[Op]] = defaultdict(list)
    hoisted = set()
    for op in graph.ops:
        if op.phase is not Phase.UPDATE or not op.movable or op.writes or op.done or len(op.reads) != 1:
            continue
        maker = graph.producer.get(op.reads[0])
        shrinks = sum(graph.sizes[name] for name in op.fresh) < graph.sizes[op.reads[0]]
        if shrinks and maker and maker.phase is Phase.BACKWARD and maker.stage == op.stage and not maker.done:
            after[maker].append(replace(op, phase=Phase.BACKWARD))
            hoisted.add(op)
    return replace(graph, ops=tuple(x for op in graph.ops if op not in hoisted for x in (op, *after.get(op, ()))))


def sink_factories(graph: Graph) -> Graph:
    """Make new optimizer state just before its first use, not all at once."""
    before: defaultdict[Op, list[Op]] = defaultdict(list)
    sunk = set()
    for op in graph.ops:
        if op.phase is Phase.UPDATE and op.movable and not op.reads and not op.done and len(op.fresh) == 1:
            readers = graph.readers[op.fresh[0]]
            if readers and readers[0].stage == op.stage:
                before[readers[0]].append(op)
                sunk.add(op)
    return replace(graph, ops=tuple(x for op in graph.ops if op not in sunk for x in (*before.get(op, ()), op)))
