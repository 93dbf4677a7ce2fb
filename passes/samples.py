"""Ops that treat each sample of a batch on its own, and so can be cut along their first dimension."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from partitioner.passes.axes import Along, Axis, Span, as_rows
from partitioner.passes.ir import Op, Ref, map_refs
from partitioner.passes.ops import names

_SHARED = ("weight", "bias")  # the operands that every sample uses whole
_BACKWARD = "_backward"
_PADS = ("reflection_pad", "replication_pad")
_POOLS = ("avg_pool", "_adaptive_avg_pool", "adaptive_max_pool", "upsample_nearest", "_upsample_nearest_exact")
# Each name also stands for its backward.
_BY_SAMPLE = {f"{kind}{rank}d" for kind in (*_PADS, *_POOLS) for rank in (1, 2, 3)} | names(
    "convolution native_group_norm native_layer_norm max_pool2d_with_indices max_pool3d_with_indices upsample_linear1d "
    "upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d constant_pad_nd cat bmm"
)


def by_samples(op: Op) -> Iterator[Axis]:
    name, arguments = op.facts.name, op.facts.arguments
    results = [ref for ref in op.outputs if ref is not None]
    if name.removesuffix(_BACKWARD) not in _BY_SAMPLE or op.writes or not results:
        return
    given = dict(zip(arguments, op.args, strict=False)) | dict(op.kwargs)
    operands = [leaf for key, arg in given.items() if key not in _SHARED for leaf in _tensors(key, arg)]
    # After the input's gradient come those of the weight and the bias, which are sums over the samples.
    cut_results = op.outputs[:1] if name.endswith(_BACKWARD) else op.outputs
    if not all(type(leaf) is Ref for leaf in operands) or any(not ref.layout.numel for ref in (*op.refs, *results)):
        return
    views = {ref: ref for ref in (*operands, *filter(None, cut_results))}
    if len(given.get("normalized_shape", ())) == 1 and all(rows := [as_rows(ref) for ref in views]):
        views = dict(zip(views, rows, strict=True))
    if not _are_apart(given, list(views.values())):
        return

    def cut(key: str, arg: Any) -> Any:
        if key == "N":
            return Span.COUNT
        if key == "input_size":
            return [Span.COUNT, *arg[1:]]
        return arg if key in _SHARED else map_refs(lambda ref: Along(views[ref], 0), arg)

    args = tuple(map(cut, arguments, op.args))
    kwargs = {key: cut(key, arg) for key, arg in op.kwargs.items()}
    first, *others = [cut("", ref) for ref in cut_results] + list(op.outputs[len(cut_results) :])
    yield Axis(op, views[operands[0]].layout.shape[0], op.target, args, kwargs, first, others=tuple(others))


def _tensors(key: str, arg: Any) -> list[Any]:
    return list(arg) if key == "tensors" else [arg] if type(arg) is Ref else []


def _are_apart(given: dict[str, Any], refs: list[Ref]) -> bool:
    """Whether they share a first dimension that the op leaves alone."""
    rank = len(refs[0].layout.shape)
    if len({ref.layout.shape[:1] for ref in refs}) > 1 or rank < 2:
        return False
    if "tensors" in given:
        return bool(given.get("dim", 0) % rank)
    return max(len(given.get("normalized_shape", ())), len(given.get("pad", ())) // 2) < rank
