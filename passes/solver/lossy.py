"""The lossy options that outlast a step: which tensors could take each, and for which of them it pays.

Nothing here runs. A choice is priced on the graph that the tracer would record once it is made.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from partitioner.passes.constants import LOSSY_TOLERANCE, MIN_LOSSY_GAIN
from partitioner.passes.ir.graph import Graph, Op, Ref, Value, map_refs
from partitioner.passes.ir.op_info import LOOKUP
from partitioner.runtime.spec.arguments import ShapeOf
from partitioner.runtime.spec.coding import (
    MIN_CODED_NUMEL,
    SPLIT_BLOCK,
    STATE_BLOCK,
    Coding,
    block_of,
    linear,
    split_coding,
)
from partitioner.runtime.spec.ops import decode, hand_over
from partitioner.runtime.spec.updates import BOOKS, FIRST, GRAD, SECOND, SHOWN, THIRD

STATE8, ACTIVATIONS8, WEIGHTS8, WEIGHTS4, DELAYED = "state8", "activations8", "weights8", "weights4", "delayed_update"
MASTER8 = "master8"
LASTING = (WEIGHTS8, STATE8, MASTER8, WEIGHTS4, DELAYED)  # in the order in which they are tried: the mildest first
WEIGHT_FORMATS = {WEIGHTS8: (8, 256), WEIGHTS4: (4, 64)}  # bits, and values per block
CODED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_SHARES = (1, 3 / 4, 1 / 2, 1 / 4, 1 / 8)  # of an option's bytes, largest tensors first


class Change(NamedTuple):
    """A lossy option for one parameter."""

    option: str
    name: int  # the parameter's first version


class Outcome(NamedTuple):
    """What the solver makes of a graph with some changes."""

    seconds: float
    resident: bool  # nothing is moved or recomputed


def _updates(graph: Graph) -> dict[int, Op]:
    """By the parameter that the model sees."""
    ops = (op for op in graph.ops if op.facts.update and op.target is not hand_over)
    return {graph.storage[(op.args[SHOWN] or op.args[0]).value]: op for op in ops}


def _moments(op: Op) -> list[Ref]:
    return [ref for ref in op.args[FIRST : SECOND + 1] if ref is not None]


def _whole(graph: Graph, ref: Ref) -> bool:
    value = graph.values[ref.value]
    return not value.lent and ref.layout.dense and ref.layout.touched_bytes == value.nbytes


def _may_split(graph: Graph, name: int, op: Op) -> bool:
    """Whether an update's float32 weight, or its master copy of a bfloat16 one, could be kept in 24 bits."""
    param, shown, layout = op.args[0], op.args[SHOWN], op.args[0].layout
    if layout.dtype is not torch.float32 or layout.numel < MIN_CODED_NUMEL or not _whole(graph, param):
        return False
    if shown is not None:
        return bool(shown.layout.dtype is torch.bfloat16)
    alone = param.value == name and dict(op.writes)[name] not in graph.overwriter
    blocks = {block_of(ref.layout) for ref in _moments(op) if ref.layout.dtype is torch.uint8} <= {SPLIT_BLOCK}
    in_order = layout.is_contiguous and op.args[GRAD].layout.is_contiguous
    return alone and blocks and in_order and all(reader.target is not LOOKUP for reader in graph.readers[name])


def offers(graph: Graph) -> list[Change]:
    """What the graph has a place for, largest first."""
    found = []
    for name, op in _updates(graph).items():
        in_rows, moments = op.refs[0].layout.dtype is torch.uint8, _moments(op)
        layout = (
            op.args[GRAD].layout._replace(dtype=torch.float32)
            if op.refs[0].layout.dtype.itemsize == 1
            else op.refs[0].layout
        )
        alike = all(layout.same_order(ref.layout) for ref in (op.args[GRAD], *moments))
        private = all(_whole(graph, ref) and graph.readers[ref.value] == [op] for ref in moments)
        if moments and alike and private and layout.numel >= MIN_CODED_NUMEL and layout.dtype in CODED_DTYPES:
            found.append(Change(STATE8, name))
        if _may_split(graph, name, op):
            found.append(Change(MASTER8, name))
        if _whole(graph, visible := op.args[SHOWN] or op.args[0]) and visible.value == name and not in_rows:
            found.append(Change(DELAYED, name))
    for name, value in graph.values.items():
        constant = value.weight and not value.lent and name not in graph.producer and name not in graph.overwriter
        large = value.dtype in CODED_DTYPES and value.nbytes >= MIN_CODED_NUMEL * value.dtype.itemsize
        if constant and large and all(op.target is not LOOKUP for op in graph.readers[name]):
            found += [Change(option, name) for option in WEIGHT_FORMATS]
    return sorted(found, key=lambda change: -graph.sizes[change.name])


def with_changes(graph: Graph, changes: Collection[Change]) -> Graph:
    """The steady graph: its optimizer state exists already, and every change has taken effect."""
    values, names = dict(graph.values), itertools.count(max(graph.values, default=0) + 1)
    before: dict[Op, list[Op]] = {op: [] for op in graph.ops}
    now: dict[Op, Op | None] = {op: op for op in graph.ops}
    added, coded = set(), dict[int, Coding]()

    def new(value: Value) -> int:
        values[name := next(names)] = value
        return name

    updates = _updates(graph)
    for name, recorded in updates.items():
        op = recorded
        for ref in filter(None, (*_moments(op), op.args[THIRD])):
            if (maker := graph.producer.get(ref.value)) and not maker.reads:
                now[maker] = None
        if Change(STATE8, name) in changes:
            op = _with_coded_state(op, values)
        if Change(MASTER8, name) in changes:
            param, versions = op.args[0], (op.args[0].value, dict(op.writes)[op.args[0].value])
            if op.args[SHOWN] is None:
                coded.update(dict.fromkeys(versions, coding := split_coding(param.layout.numel)))
                op = replace(op, args=(Ref(name, coding.rows), *op.args[1:]))
            else:
                now.update(dict.fromkeys(filter(None, [graph.producer.get(param.value)])))
                values.update(dict.fromkeys(versions, Value(param.layout.numel, torch.int8)))
                op = replace(op, args=(Ref(param.value, param.layout._replace(dtype=torch.int8)), *op.args[1:]))
        if Change(DELAYED, name) in changes:
            args, writes, position = list(op.args), dict(op.writes), SHOWN if op.args[SHOWN] else 0
            newer = args[position]._replace(value=new(replace(values[name], weight=False)))
            handed: tuple[Any, ...] = args[position], newer, *[None] * (len(args) - 2)
            first = next(other for other in updates.values() if other.stage == op.stage)
            before[first].append(replace(op, target=hand_over, args=handed, outputs=(), writes=((name, writes[name]),)))
            args[position] = newer
            added.add(after := new(values[newer.value]))
            pairs = ((newer.value, after) if old == name else (old, made) for old, made in op.writes)
            op = replace(op, args=tuple(args), writes=tuple(pairs))
        now[recorded] = op
    for name, option in {c.name: c.option for o in WEIGHT_FORMATS for c in changes if c.option == o}.items():
        exact, (bits, block) = graph.values[name], WEIGHT_FORMATS[option]
        coded[name] = Coding(linear(bits), block, exact.nbytes // exact.dtype.itemsize, exact.dtype)
    for name, coding in coded.items():
        exact = graph.values[name]
        values[name] = exact.coded(coding)
        for reader in (reader for reader in graph.readers[name] if reader is not graph.overwriter.get(name)):
            op, result = now[reader] or reader, Ref(new(Value(exact.nbytes, exact.dtype)), coding.flat)
            operands = Ref(name, coding.rows), None, ShapeOf(coding.flat)
            before[reader].append(Op(0, decode, operands, {}, (result,), (), op.phase, op.module, stage=op.stage))
            now[reader] = _reading(op, name, result.value)
    ops = (x for op in graph.ops for x in (*before[op], now[op]) if x is not None)
    numbered = tuple(replace(op, index=index) for index, op in enumerate(ops))
    return Graph(values, numbered, graph.live | added, graph.needed | added, graph.deliver)


def _with_coded_state(op: Op, values: dict[int, Value]) -> Op:
    args = list(op.args)
    for position, (ref, book) in enumerate(zip(_moments(op), BOOKS, strict=False), start=FIRST):
        coding = Coding(book, STATE_BLOCK, ref.layout.numel, ref.layout.dtype)
        values[ref.value] = values[dict(op.writes)[ref.value]] = values[ref.value].coded(coding)
        args[position] = Ref(ref.value, coding.rows)
    return replace(op, args=tuple(args))


def _reading(op: Op, old: int, new: int) -> Op:
    def renamed(ref: Ref) -> Ref:
        return ref._replace(value=new) if ref.value == old else ref

    kwargs = {key: map_refs(renamed, arg) for key, arg in op.kwargs.items()}
    return replace(op, args=tuple(map_refs(renamed, arg) for arg in op.args), kwargs=kwargs, movable=False)


def choose_changes(
    graph: Graph, settled: set[Change], offered: list[Change], price: Callable[[Graph], Outcome], micro_batches: int
) -> set[Change]:
    """`settled`, and as few of `offered` as gain all that they can. None is taken for a graph that fits whole."""
    chosen, best = settled, price(with_changes(graph, settled))
    for option in LASTING:
        candidates = [change for change in offered if change.option == option]
        if best.resident or not candidates:
            continue
        totals = list(itertools.accumulate(graph.sizes[change.name] for change in candidates))
        # Weights that are a step apart are no algorithm that anyone has tested, so a delay is for all or none.
        shares = _SHARES[: 1 if option == DELAYED else None]
        tried: list[tuple[set[Change], Outcome]] = []
        # What touches only the update is gained once in a step, however many micro-batches that has.
        enough = best.seconds * (1 - MIN_LOSSY_GAIN * (1 if option in WEIGHT_FORMATS else micro_batches))
        for count in dict.fromkeys(1 + sum(total < share * totals[-1] for total in totals) for share in shares):
            changes = chosen.union(candidates[:count])
            tried.append((changes, price(with_changes(graph, changes))))
            latest = [outcome.seconds for _, outcome in tried[-2:]]
            if len(latest) > 1 and (latest[1] > latest[0] * (1 + LOSSY_TOLERANCE) or min(latest) > enough):
                break
        limit = min(enough, (1 + LOSSY_TOLERANCE) * min(outcome.seconds for _, outcome in tried))
        chosen, best = next((pair for pair in reversed(tried) if pair[1].seconds <= limit), (chosen, best))
    return chosen
