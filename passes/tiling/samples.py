"""Ops that treat each sample of a batch on its own, and so can be cut along their first dimension."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from partitioner.passes.ir.graph import Op, Ref, map_refs
from partitioner.passes.ir.op_table import Tiles
from partitioner.passes.tiling.rules import Along, Axis, PieceArgument, as_rows


def by_samples(op: Op) -> Iterator[Axis]:
    arguments, shared = op.facts.arguments, op.facts.shared
    results = [ref for ref in op.outputs if ref is not None]
    if op.facts.tiles is not Tiles.SAMPLES or op.writes or not results:
        return
    given = dict(zip(arguments, op.args, strict=False)) | dict(op.kwargs)
    operands = [leaf for key, arg in given.items() if key not in shared for leaf in _tensors(key, arg)]
    # After the input's gradient come those of the weight and the bias, which are sums over the samples.
    cut_results = op.outputs[:1] if op.facts.backward and not op.facts.foreign else op.outputs
    if {type(leaf) for leaf in operands} != {Ref} or any(not ref.layout.numel for ref in (*op.refs, *results)):
        return
    views = {ref: ref for ref in (*operands, *filter(None, cut_results))}
    named = {} if op.facts.foreign else given  # the names of someone else's arguments mean nothing to us
    if len(named.get("normalized_shape", ())) == 1 and all(rows := [as_rows(ref) for ref in views]):
        views = dict(zip(views, rows, strict=True))
    if not _are_apart(named, list(views.values())):
        return

    def cut(key: str, arg: Any) -> Any:
        if key == "N" and named:
            return PieceArgument.COUNT
        if key == "input_size" and named:
            return [PieceArgument.COUNT, *arg[1:]]
        return arg if key in shared else map_refs(lambda ref: Along(views[ref], 0), arg)

    args = tuple(map(cut, arguments, op.args))
    kwargs = {key: cut(key, arg) for key, arg in op.kwargs.items()}
    first, *others = [cut("", ref) for ref in cut_results] + list(op.outputs[len(cut_results) :])
    yield Axis(op, views[operands[0]].layout.shape[0], op.target, args, kwargs, first, others=tuple(others))


def _tensors(key: str, arg: Any) -> list[Any]:
    return (
        list(arg)
        if key == "tensors" or (type(arg) is list and Ref in map(type, arg))
        else [arg]
        if type(arg) is Ref
        else []
    )


def _are_apart(given: dict[str, Any], refs: list[Ref]) -> bool:
    """Whether they share a first dimension that the op leaves alone."""
    rank = len(refs[0].layout.shape)
    if len({ref.layout.shape[:1] for ref in refs}) > 1 or rank < 2:
        return False
    if "tensors" in given:
        return bool(given.get("dim", 0) % rank)
    return max(len(given.get("normalized_shape", ())), len(given.get("pad", ())) // 2) < rank
