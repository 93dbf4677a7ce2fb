"""PyTorch's higher-order ops, recorded as the plain ops that they stand for.

Unless `flex_kernel.py` takes it, `flex_attention` runs a stretch of queries at a time, so that its scores are never
whole and the solver can recompute them. Autograd differentiates those ops, and whatever the score function captures.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from partitioner.runtime import private_dynamo
from partitioner.runtime.kernels.flex import FlexCall
from partitioner.trace.hooks import flex_kernel
from partitioner.trace.origins import INDUCTOR

SCORES_SHARE = 16  # of the budget, that the scores of one stretch may take
MIN_QUERIES, MAX_STRETCHES = 16, 64
_STATISTICS = "partitioner_statistics"  # our own keys among the kernel's options
_GIVEN = "partitioner_given"


def cond(_: Any, __: Any, op: Any, test: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    """Reading the test is a sync."""
    return (if_true if test else if_false)(*operands)


def while_loop(_: Any, __: Any, op: Any, test: Any, body: Any, carried: Any, others: Any, **___: Any) -> Any:
    carried = tuple(item.clone() if isinstance(item, torch.Tensor) else item for item in carried)
    while test(*carried, *others):
        carried = tuple(body(*carried, *others))
    return carried


def flex_options(
    _: Any, original: Any, query: Any, key: Any, value: Any, return_lse: bool, options: Any, return_aux: Any = None
) -> Any:
    wanted = bool(return_lse or (return_aux and return_aux.lse)), bool(return_aux and return_aux.max_scores)
    ours = {_STATISTICS: wanted, _GIVEN: tuple((options or {}).items())}
    return original(query, key, value, return_lse, options, return_aux) | ours


def flex_attention(
    gates: Any, _: Any, op: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, score_mod: Any,
    block_mask: tuple[Any, ...], scale: float, options: dict[str, Any], for_scores: Any = (), for_mask: Any = (),
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:  # fmt: skip
    (batch, heads, length, _), device, keys = query.shape, query.device, key.shape[2]
    room = gates.recorder.device.limits.budget // SCORES_SHARE // max(1, batch * heads * keys * 4)
    rows = max(MIN_QUERIES, -(-length // MAX_STRETCHES), 1 << max(room, 1).bit_length() - 1)
    wanted, unit = options.get(_STATISTICS, (True, True)), 1 if options.get("BACKEND") == "FLASH" else math.log(2)
    statistics = any(wanted)
    if INDUCTOR.depth and _GIVEN in options:
        call = FlexCall(scale, block_mask[-3:-1], options[_GIVEN], wanted)
        if made := flex_kernel.attend(gates, [query, key, value], score_mod, block_mask, call):
            total, largest = (
                made[i] / unit if asked else query.new_empty(0) for i, asked in zip((1, -1), wanted, strict=True)
            )
            return made[0], total, largest
    with torch.autocast(device.type, enabled=False):
        group = heads // key.shape[1]
        key, value = (
            (t.repeat_interleave(group, 1) if group > 1 else t).expand(batch, -1, -1, -1) for t in (key, value)
        )
        b, h, n = (torch.arange(count, device=device) for count in (batch, heads, keys))
        allowed, parts = _mask(block_mask, b, h, n, for_mask), []
        plain = private_dynamo.leaves_scores(score_mod) and not statistics and query.dtype == key.dtype
        wide = torch.promote_types(query.dtype, torch.float32)
        key = key if plain else key.to(wide).mT
        for i, queries in enumerate(query.split(rows, 2)):
            m = torch.arange(i * rows, i * rows + queries.shape[2], device=device)
            if plain:
                parts.append([functional.scaled_dot_product_attention(queries, key, value, allowed(m), scale=scale)])
                continue
            scores = private_dynamo.over_positions(
                score_mod, True, queries.to(wide) @ key * scale, b, h, m, n, *for_scores
            )
            scores = scores.to(wide).masked_fill(~allowed(m), -math.inf)
            parts.append([private_dynamo.safe_softmax(scores).to(query.dtype) @ value.to(query.dtype)])
            parts[-1] += _statistics(scores, unit) if statistics else ()
        # The result is laid out as the queries are, which a script's `view` may count on.
        order = [*sorted(range(3), key=lambda dim: -query.stride()[dim]), 3]
        out = torch.cat([part[0].permute(order) for part in parts], order.index(2)).contiguous()
        rest = [torch.cat([part[i] for part in parts], 2) if statistics else out.new_empty(0) for i in (1, 2)]
    return out.permute([order.index(dim) for dim in range(4)]), rest[0], rest[1]


def _statistics(scores: torch.Tensor, unit: float) -> list[torch.Tensor]:
    """Each row's logsumexp and its largest score. A row that is all masked passes no gradient."""
    largest = scores.detach().amax(-1)
    empty = largest == -math.inf
    total = scores.masked_fill(empty.unsqueeze(-1), 0).logsumexp(-1).masked_fill(empty, -math.inf)
    return [total / unit, largest / unit]


def _mask(
    block_mask: tuple[Any, ...], b: torch.Tensor, h: torch.Tensor, n: torch.Tensor, captured: Any
) -> Callable[[torch.Tensor], torch.Tensor]:
    """From some queries' positions to the keys that they may see.

    Eager asks only the mask function. Inductor's kernel visits only the listed blocks, and asks it in the partial ones.
    """
    *_, height, width, mask_mod = block_mask
    listed = [_blocks(block_mask[i], block_mask[i + 1], -(-len(n) // width)) for i in (2, 4)] if INDUCTOR.depth else []

    def allowed(m: torch.Tensor) -> torch.Tensor:
        mask = private_dynamo.over_positions(mask_mod, False, b, h, m, n, *captured)
        mask = mask[tuple(slice(None if step else 1) for step in mask.stride()[:2])]  # once for all batches, or heads
        if not listed:
            return mask
        partial, full = (one if one is None else one[:, :, m // height][..., n // width] for one in listed)
        return mask & partial if full is None else (mask & partial) | full  # type: ignore[operator]

    return allowed


def _blocks(counts: torch.Tensor | None, columns: torch.Tensor, across: int) -> torch.Tensor | None:
    """Whether each block is among the first `counts` of its row's `columns`."""
    if counts is None:
        return None
    used = torch.arange(columns.shape[-1], device=columns.device) < counts.unsqueeze(-1)
    dense = torch.zeros(*counts.shape, across + 1, dtype=torch.bool, device=columns.device)
    return dense.scatter(-1, columns.long().where(used, across), True)[..., :across]
