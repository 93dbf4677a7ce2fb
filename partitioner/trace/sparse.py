"""Tables with sparse gradients: ops that would need a whole table are recorded as ops on some of its rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from partitioner.passes.ir.op_info import ACCUMULATE, LOOKUP, aten
from partitioner.runtime import private
from partitioner.runtime.spec.ops import add_rows
from partitioner.trace.recorder import Recorder
from partitioner.trace.tensors.tensor import Managed

BAG_KNOWS = frozenset([
    "input", "weight", "offsets", "max_norm", "norm_type", "scale_grad_by_freq", "mode", "sparse", "per_sample_weights",
    "include_last_offset", "padding_idx",
])  # fmt: skip


def by_rows(recorder: Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[..., Any]) -> Any:
    """What sparse optimizers do to a table and its state. NotImplemented for anything else."""
    if op not in (ACCUMULATE, aten.sparse_mask.default) or not _are_rows_of(*args[:2]):
        return NotImplemented
    table, sparse = args[:2]
    with private.unrecorded():
        indices, values = private.sparse_parts(sparse)
        rows, coalesced = indices[0], sparse.is_coalesced()
    if op is ACCUMULATE:
        recorder.lossy.make_exact(table._cell)
        recorder.record_own(add_rows, table, rows, values, kwargs.get("alpha", 1))
        return table
    if not coalesced:
        return NotImplemented
    parts = 1, 1, list(table.shape), indices, run(recorder, LOOKUP, (table, rows, -1, False, True), {})
    options = {"dtype": table.dtype, "layout": torch.sparse_coo, "device": table.device, "is_coalesced": True}
    return run(recorder, private.SPARSE_FROM_PARTS, parts, options)


def _are_rows_of(table: Any, sparse: Any) -> bool:
    return (
        isinstance(table, Managed)
        and type(sparse) is torch.Tensor
        and sparse.is_sparse
        and (sparse.sparse_dim(), sparse.dense_dim()) == (1, 1)
        and (sparse.shape, sparse.dtype, sparse.device) == (table.shape, table.dtype, table.device)
    )


def embedding_bag(_: Any, original: Any, input: torch.Tensor, weight: torch.Tensor, *args: Any, **options: Any) -> Any:
    """With a sparse gradient it is a lookup, which may run on the CPU, and then a bag of the rows that were found."""
    usual = options.get("sparse") and options.get("mode") != "max" and not options.get("scale_grad_by_freq")
    if args or not usual or input.is_nested or weight.dim() != 2 or input.is_floating_point():
        return original(input, weight, *args, **options)
    lookup = {name: options.pop(name) for name in ("padding_idx", "max_norm", "norm_type", "sparse") if name in options}
    rows, padding = functional.embedding(input.reshape(-1), weight, **lookup), lookup.get("padding_idx")
    positions = torch.arange(len(rows), dtype=input.dtype, device=input.device).view(input.shape)
    if padding is not None:
        positions, options["padding_idx"] = positions.where(input != padding % len(weight), len(rows)), len(rows)
        rows = functional.pad(rows, (0, 0, 0, 1))
    return original(positions, rows, **options)
