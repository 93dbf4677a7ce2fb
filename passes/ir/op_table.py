"""The one table of what we know about ops, beyond what their schemas and tags say.

A row names the rule that an op follows. The rule itself is written in the pass that applies it, which each enum names.
An op without a row gets the defaults of `Traits`, which are the safe answers.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from partitioner.passes.ir import fake_kernels
from partitioner.runtime.spec import ops
from partitioner.runtime.spec.ops import (
    adam,
    add_narrow,
    add_rows,
    add_to_rows,
    decode,
    from_experts,
    gradient_of_rows,
    hand_over,
    log_sums,
    lookup_rows,
    raw_kernel,
    sgd,
    split_log_softmax,
    split_nll,
    to_experts,
)
from partitioner.runtime.spec.updates import Update

aten: Any = torch.ops.aten
Formula = Callable[..., float]  # a user's: it takes the op's arguments, with its tensors on `meta`

# cost/model.py: an op's arithmetic. PYTORCH is the formula of `torch.utils.flop_counter`, if that has one.
Flops = enum.Enum("Flops", "PYTORCH MATMUL GROUPED CONVOLUTION ATTENTION")
# cost/model.py: the bytes that it passes over.
Traffic = enum.Enum("Traffic", "ALL NONE RESULTS LOOKUP LABELS ADDED_ROWS SORTED GROUPED")
# scratch.py: what its CUDA kernel allocates while it runs. UNKNOWN is a guess, until the first run has been measured.
Scratch = enum.Enum(
    "Scratch",
    "UNKNOWN NONE COPIES MATMUL REDUCTION MASK PRODUCT SPLIT_KEYS ATTENTION KEY_SUMS SORTED_ROWS UPDATE STATED",
)
# tiling/rules.py, samples.py and attention.py: how it is cut into pieces that run one after another.
Tiles = enum.Enum(
    "Tiles", "WHOLE BLOCKS MATMUL ROWS REDUCTION TOTAL LOSS TABLE ADDED_ROWS SAMPLES PICKS ZEROS PADDING ATTENTION"
)
# grouped.py: where its arguments have the rows, the ends of their groups and the experts' matrices.
Groups = enum.Enum("Groups", "STACKED BOTH_GRADIENTS LISTED_PRODUCTS LISTED_GRADIENTS OWN_PRODUCTS OWN_GRADIENTS")
# parallel/sharding_rules.py: how it divides among processes when an operand is split.
Shards = enum.Enum(
    "Shards", "WHOLE BROADCAST MATMUL HEADS ALONG REDUCTION LAYER_NORM NEW_DIMENSION SLICE LOOKUP CLASSES SAMPLES"
)
# solver/fragile.py: which of its values backward would magnify the error of.
Fragile = enum.Enum("Fragile", "NONE ALL RESULTS COPY DIVISOR SCORES")
# schedule/channels_last.py: whether its images may have their channels last. With SAME, all of them must agree.
Order = enum.Enum("Order", "RECORDED ANY SAME")


@dataclass(frozen=True, slots=True)
class Traits:
    """One row of the table. Each default is the safe answer for an op that we know nothing of."""

    flops: Flops | Formula = Flops.PYTORCH
    traffic: Traffic = Traffic.ALL
    scratch: Scratch | Formula = Scratch.UNKNOWN
    tiles: Tiles = Tiles.WHOLE  # an elementwise op needs no rule here, or for `shards`
    groups: Groups | None = None
    shards: Shards = Shards.WHOLE
    shared: tuple[str, ...] = ("weight", "bias")  # for SAMPLES: the operands that every sample uses whole
    fragile: Fragile = Fragile.NONE
    order: Order = Order.RECORDED
    true_strides: bool = False  # its fake kernel gives the real one's strides, so `trace/strides.py` need not look
    fake: Callable[..., Any] | None = None  # its shape function, if PyTorch has none
    replayable: bool = False  # it may be run again. An aten op may unless its tags say otherwise.
    draws: bool = False  # from the device's generator, though its tags do not say so
    elementwise: bool = False  # each element of a result depends only on the same element of each operand
    streaming: bool = False  # one pass over memory, so it may run on the CPU as part of an update
    fusible: bool = False  # Inductor may merge it. None checks an index, since its kernels would let -1 through.
    per_item: bool = False  # it treats the items of its lists independently
    free_numbers: bool = False  # its numbers never change a result's shape or dtype, except by their type
    like: bool = False  # it reads its first argument's shape and never its values
    uninitialised: bool = False
    view: bool = False  # its schema may not say so
    batch_norm: bool = False  # in training it writes its running statistics, though its schema says not
    writes_statistics: bool = False  # the same, in any mode
    checks_values: bool = False  # it can raise for its operands' values, and on CUDA it waits for the device to do so
    bounds: tuple[int, ...] = ()  # its arguments for a range. If they give one, it looks at no value to find it.
    sizes_result: int | None = None  # a result that C++ reads through its pointer later, so it must be plain
    normalizes: bool = False
    norm: bool = False
    sums: bool = False  # in pieces, it adds up in another order
    update: bool = False  # one of the ops of `kernels/updates.py`
    collective: bool = False
    # These are read from the schema, for an op that has one.
    arguments: tuple[str, ...] = ()
    written: frozenset[str] = frozenset()  # arguments, by name
    scalars: frozenset[str] = frozenset()  # arguments whose numbers are run-time inputs


ROWS: dict[Any, dict[str, Any]] = {}  # by op, or by packet or name for what all its overloads share


def _row(*ops: Any, **traits: Any) -> None:
    assert ROWS.keys().isdisjoint(ops), "an op has one row"
    ROWS.update(dict.fromkeys(ops, traits))


def _in_place_too(*packets: Any) -> list[Any]:
    return [*packets, *(getattr(aten, f"{p.__name__}_") for p in packets if hasattr(aten, f"{p.__name__}_"))]


def _backward_too(*packets: Any) -> list[Any]:
    names = (f"{packet.__name__}_backward" for packet in packets)
    return [*packets, *(getattr(aten, name) for name in names if hasattr(aten, name))]


_BARE: dict[str, Any] = {"scratch": Scratch.NONE}
_COPIES: dict[str, Any] = {"scratch": Scratch.COPIES}
_PASS: dict[str, Any] = {"streaming": True, **_BARE}
_EACH: dict[str, Any] = {"elementwise": True, **_PASS}
# What PyTorch's `pointwise` tag stands for, and the name of a `_foreach` op.
POINTWISE: dict[str, Any] = {"free_numbers": True, "fusible": True, **_EACH}
FOREACH: dict[str, Any] = {"free_numbers": True, "per_item": True, **_EACH}
OWN: dict[str, Any] = {"true_strides": True, **_BARE}  # a function of ours

# Making and copying
_EMPTY: dict[str, Any] = {"uninitialised": True, "traffic": Traffic.NONE, "true_strides": True}
_row(aten.empty, aten.empty_strided, **_PASS, **_EMPTY)
_row(aten.new_empty, aten.new_empty_strided, like=True, **_PASS, **_EMPTY)
_row(aten.empty_permuted, **_BARE, **_EMPTY)
_row(aten.empty_like, like=True, **_EACH, **_EMPTY)
_row(aten.zeros, aten.ones, **_PASS)
_row(aten.full, aten.scalar_tensor, free_numbers=True, **_PASS)
_row(aten.zeros_like, aten.ones_like, like=True, **_EACH)
_row(aten.full_like, like=True, free_numbers=True, **_EACH)
_row(aten.rand_like, aten.randn_like, aten.randint_like, aten.new_zeros, aten.new_ones, like=True, **_PASS)
_row(aten.new_full, like=True, free_numbers=True, **_PASS)
_row(aten.arange, aten.rand, aten.randn, aten.randint, aten.eye, aten.tril, aten.triu, aten.repeat, aten.flip, **_BARE)
_row(aten.fill, aten.bernoulli_, aten.uniform_, aten.normal_, aten.native_dropout, free_numbers=True, **_BARE)
_row(aten.native_dropout_backward, free_numbers=True, fusible=True, shards=Shards.BROADCAST, **_BARE)
_row(aten._to_copy, aten.clone, fusible=True, fragile=Fragile.COPY, **_EACH)
_row(aten.copy_, aten.zero_, **_EACH)
_row(aten.fill_, free_numbers=True, **_EACH)
_row(aten.masked_fill, aten.masked_fill_, **POINTWISE)
_row(aten.cat, fusible=True, tiles=Tiles.SAMPLES, shards=Shards.BROADCAST, **_PASS)
_row(aten.stack, shards=Shards.NEW_DIMENSION, **_PASS)
_row(aten.select_backward, fusible=True, shards=Shards.NEW_DIMENSION, **_BARE)
_row(aten.slice_backward, fusible=True, shards=Shards.SLICE, **_BARE)
_row(aten.slice_backward.default, tiles=Tiles.PADDING)
_row(aten.new_zeros.default, tiles=Tiles.ZEROS)
_row(aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, view=True)

# Elementwise arithmetic, where it takes more than the tag says
_STEEP = aten.exp, aten.exp2, aten.expm1, aten.log, aten.log2, aten.log10, aten.log1p, aten.logit, aten.xlogy
_row(*_in_place_too(*_STEEP, aten.rsqrt, aten.sqrt, aten.reciprocal), fragile=Fragile.ALL)
_row(*_in_place_too(aten.div), fragile=Fragile.DIVISOR)
_row(aten.gelu, aten.gelu_backward, aten.silu_backward, aten.mse_loss_backward, fusible=True, **_BARE)
_row(aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_, aten._fused_adagrad_, **FOREACH)
_row(aten._amp_foreach_non_finite_check_and_unscale_, per_item=True, **_BARE)

# Products
_MATMUL: dict[str, Any] = {"flops": Flops.MATMUL, "scratch": Scratch.MATMUL, "true_strides": True}
_row(aten.mm, aten.addmm_, aten.bmm, aten._addmm_activation, **_MATMUL)
_row(aten.addmm, aten.baddbmm, free_numbers=True, **_MATMUL)
_row(aten.mm.default, aten.addmm.default, tiles=Tiles.MATMUL, shards=Shards.MATMUL, sums=True)
_row(aten.addmm_.default, tiles=Tiles.MATMUL, free_numbers=True)
_row(aten.bmm.default, tiles=Tiles.SAMPLES, shards=Shards.MATMUL)
_GROUPED: dict[str, Any] = {"flops": Flops.GROUPED, "traffic": Traffic.GROUPED, "true_strides": True}
_row(aten._grouped_mm, groups=Groups.STACKED, fake=fake_kernels.grouped_mm, **_GROUPED | _BARE)
_row(aten.linear.out, flops=lambda source, weight, *_, **__: 2.0 * source.numel() * len(weight))
_row(aten.baddbmm.default, shards=Shards.MATMUL)
_row(*_backward_too(aten.convolution), flops=Flops.CONVOLUTION, tiles=Tiles.SAMPLES, order=Order.ANY)

# Attention. Inductor asserts its strides on every call, and its kernels are not safe with made-up statistics.
_ATTENTION: dict[str, Any] = {"flops": Flops.ATTENTION, "shards": Shards.HEADS, "true_strides": True}
_row(aten._scaled_dot_product_flash_attention, fragile=Fragile.SCORES, scratch=Scratch.SPLIT_KEYS, **_ATTENTION)
_row(
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_efficient_attention, aten._scaled_dot_product_cudnn_attention,
    aten._scaled_dot_product_fused_attention_overrideable, fragile=Fragile.SCORES, **_BARE, **_ATTENTION,
)  # fmt: skip
_row(
    aten._scaled_dot_product_flash_attention_backward, aten._scaled_dot_product_flash_attention_for_cpu_backward,
    aten._scaled_dot_product_cudnn_attention_backward, aten._scaled_dot_product_fused_attention_overrideable_backward,
    scratch=Scratch.ATTENTION, **_ATTENTION,
)  # fmt: skip
_row(aten._scaled_dot_product_efficient_attention_backward, scratch=Scratch.KEY_SUMS, **_ATTENTION)
_IN_TILES = (
    aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_efficient_attention, aten._scaled_dot_product_cudnn_attention,
)  # fmt: skip
_row(*(packet.default for packet in _backward_too(*_IN_TILES)), tiles=Tiles.ATTENTION)
_row(aten._flash_attention_forward, aten._efficient_attention_forward, true_strides=True)
_row(aten._flash_attention_backward, aten._efficient_attention_backward, true_strides=True)

# Softmax and losses
_SOFTMAX: dict[str, Any] = {"tiles": Tiles.ROWS, "fusible": True, **_COPIES}
_row(aten._softmax.default, shards=Shards.ALONG, fragile=Fragile.ALL, **_SOFTMAX)
_row(aten._log_softmax.default, shards=Shards.BROADCAST, fragile=Fragile.ALL, **_SOFTMAX)
_row(aten._safe_softmax.default, tiles=Tiles.ROWS, shards=Shards.ALONG, fragile=Fragile.ALL, scratch=Scratch.MASK)
_row(aten._softmax_backward_data.default, shards=Shards.ALONG, tiles=Tiles.ROWS, fusible=True, scratch=Scratch.PRODUCT)
_row(aten._log_softmax_backward_data.default, shards=Shards.BROADCAST, **_SOFTMAX)
_row(
    aten._softmax, aten._log_softmax, aten.logsumexp, aten.logcumsumexp, aten.binary_cross_entropy, fragile=Fragile.ALL
)
_LOSS: dict[str, Any] = {"tiles": Tiles.LOSS, "shards": Shards.CLASSES, **_BARE}
_row(aten.nll_loss_forward.default, traffic=Traffic.LABELS, sums=True, **_LOSS)
_row(aten.nll_loss_backward.default, traffic=Traffic.RESULTS, fusible=True, **_LOSS)
_row(aten.mse_loss, fusible=True)

# Reductions
_STATISTIC: dict[str, Any] = {"fragile": Fragile.RESULTS, "streaming": True, "scratch": Scratch.REDUCTION}
_row(aten.sum, fusible=True, sums=True, **_STATISTIC)
_row(aten.mean, aten.amax, aten.amin, fusible=True, **_STATISTIC)
_row(aten.max, aten.min, aten.norm, **_STATISTIC)
_row(aten.var, aten.std, aten.var_mean, aten.std_mean, aten.prod, fragile=Fragile.RESULTS, scratch=Scratch.REDUCTION)
_row(aten.any, aten.all, streaming=True, scratch=Scratch.REDUCTION)
_ALONG_ROWS = aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.logsumexp.default
_row(*_ALONG_ROWS, tiles=Tiles.REDUCTION, shards=Shards.REDUCTION)
_row(aten.argmax.default, tiles=Tiles.REDUCTION, scratch=Scratch.REDUCTION)
_row(aten.sum.default, tiles=Tiles.TOTAL, shards=Shards.REDUCTION)
_row(aten.linalg_vector_norm, norm=True, sums=True, **_STATISTIC)
_REDUCES: dict[str, Any] = {"elementwise": False, "free_numbers": False}
_row(aten._foreach_norm, norm=True, sums=True, **_REDUCES)
_row(aten._foreach_max, aten._foreach_powsum, **_REDUCES)
_row(aten.linalg_vector_norm.default, aten._foreach_norm.Scalar, tiles=Tiles.TOTAL)

# Norms. Group norm's backward is not fused, because PyTorch's own kernel is quicker with channels last.
_LAYER_NORM: dict[str, Any] = {"tiles": Tiles.SAMPLES, "shards": Shards.LAYER_NORM, **_COPIES}
_row(aten.native_layer_norm, normalizes=True, fusible=True, **_LAYER_NORM)
_row(aten.native_layer_norm_backward, fusible=True, **_LAYER_NORM)
_row(aten._fused_rms_norm, normalizes=True, **_LAYER_NORM)
_row(aten._fused_rms_norm_backward, **_LAYER_NORM)
_row(aten.native_group_norm, normalizes=True, fusible=True, tiles=Tiles.SAMPLES, order=Order.SAME, **_COPIES)
_row(aten.native_group_norm_backward, tiles=Tiles.SAMPLES, order=Order.SAME, **_COPIES)
_row(aten.native_batch_norm, batch_norm=True, normalizes=True, free_numbers=True, order=Order.ANY, **_COPIES)
_row(aten.native_batch_norm_backward, order=Order.ANY, **_COPIES)
_row(aten.cudnn_batch_norm, batch_norm=True, free_numbers=True, **_COPIES)
_row(aten.cudnn_batch_norm_backward, **_COPIES)
_row(aten.miopen_batch_norm, batch_norm=True)
_GATHERS = aten.batch_norm_gather_stats, aten.batch_norm_gather_stats_with_counts
_row(aten.batch_norm_update_stats, *_GATHERS, writes_statistics=True)

# Images
_IMAGE: dict[str, Any] = {"tiles": Tiles.SAMPLES, **_COPIES}
_row(*_backward_too(aten.max_pool2d_with_indices, aten.avg_pool2d), order=Order.ANY, **_IMAGE)
_row(*_backward_too(aten.upsample_nearest2d), fusible=True, **_IMAGE)
_row(
    *_backward_too(
        aten.max_pool3d_with_indices, aten.avg_pool3d, aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d,
        aten.adaptive_max_pool2d, aten.adaptive_max_pool3d, aten.upsample_nearest1d, aten.upsample_nearest3d,
        aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d,
        aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_bicubic2d, aten.upsample_trilinear3d,
        aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d, aten.replication_pad1d,
        aten.replication_pad2d, aten.replication_pad3d,
    ),
    **_IMAGE,
)  # fmt: skip
_row(aten.constant_pad_nd, tiles=Tiles.SAMPLES, **_BARE)
_row(aten.cudnn_grid_sampler, fake=fake_kernels.grid_sampler, **_COPIES)
_row(aten.cudnn_grid_sampler_backward, fake=fake_kernels.grid_sampler_backward, **_COPIES)
_row(aten.cudnn_affine_grid_generator, fake=fake_kernels.affine_grid, **_COPIES)
_row(aten.cudnn_affine_grid_generator_backward, fake=fake_kernels.affine_grid_backward, **_COPIES)

# Recurrent cells
_row(aten._pack_padded_sequence, sizes_result=1)
_row(aten._thnn_fused_lstm_cell, aten._thnn_fused_lstm_cell_backward_impl, **_BARE)
_row(aten._thnn_fused_gru_cell, fake=fake_kernels.gru_cell, **_BARE)
_row(aten._thnn_fused_gru_cell_backward, fake=fake_kernels.gru_cell_backward, **_BARE)

# Sorting
_row(aten.sort, aten.topk, aten.kthvalue, aten.median, aten.nanmedian, aten.mode, aten.isin, traffic=Traffic.SORTED)


# Factorizations
def _cubic(times: float) -> Formula:
    """So many FLOPs for each element of the matrices and each of their rows or columns, whichever are fewer."""

    def formula(*args: Any, **_: Any) -> float:
        matrices = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.dim() > 1]
        return times * sum(matrix.numel() * min(matrix.shape[-2:]) for matrix in matrices)

    return formula


_row(aten.linalg_cholesky_ex, aten.linalg_lu_factor_ex, aten.linalg_lu, aten.linalg_ldl_factor_ex, flops=_cubic(2 / 3))
_row(aten._linalg_det, aten._linalg_slogdet, aten.geqrf, flops=_cubic(1))
_row(aten._linalg_solve_ex, aten.linalg_solve_triangular, aten.linalg_lu_solve, aten.cholesky_solve, flops=_cubic(1))
_row(aten.linalg_inv_ex, aten.linalg_qr, aten.linalg_householder_product, aten.ormqr, flops=_cubic(2))
_row(aten.linalg_matrix_exp, flops=_cubic(12))

# Checks that a script can catch where they happen. A factorization with `check_errors=True` is one too.
_row(aten.linalg_ldl_solve, aten.cholesky_inverse, aten.triangular_solve, flops=_cubic(1), checks_values=True)
_row(aten._linalg_eigh, flops=_cubic(9), checks_values=True)
_row(aten._linalg_svd, aten.linalg_eig, aten._linalg_eigvals, aten.linalg_pinv, flops=_cubic(24), checks_values=True)
_row(
    aten._linalg_check_errors, aten.normal.Tensor_Tensor, aten.normal.float_Tensor, aten.segment_reduce,
    aten.fake_quantize_per_channel_affine_cachemask, checks_values=True,
)  # fmt: skip
_row(aten.histc, checks_values=True, bounds=(2, 3))
if hasattr(aten, "cholesky"):  # until PyTorch 2.14
    _row(aten.cholesky, checks_values=True)

# Tables
_row(aten.embedding.default, traffic=Traffic.LOOKUP, tiles=Tiles.TABLE, shards=Shards.LOOKUP, **_COPIES)
_row(aten.embedding_dense_backward.default, tiles=Tiles.TABLE, scratch=Scratch.SORTED_ROWS, sums=True)
_row(aten.index, aten.index_select, aten.gather, aten.scatter, aten.scatter_add, aten.cumsum, **_COPIES)
_row(aten.gather.default, aten.scatter.src, aten.scatter_add.default, tiles=Tiles.PICKS)


# Our own kernels
def _to_merge(*args: torch.Tensor | None) -> float:
    """A few sets of statistics, a copy of the mask, and on a CPU a wide copy of a 16-bit result."""
    *_, out, lse, mask = args
    assert out is not None and lse is not None
    copies = 0 if mask is None else mask.untyped_storage().nbytes()
    return copies + lse.itemsize * (16 * lse.numel() + out.numel() * (out.dtype != lse.dtype))


_row(
    adam, sgd, hand_over, arguments=Update._fields, written=frozenset({"param", "first", "second", "shown", "third"}),
    scalars=frozenset({"h"}), streaming=True, elementwise=True, update=True, scratch=Scratch.UPDATE,
)  # fmt: skip
_row(add_narrow, arguments=("total", "addend"), written=frozenset({"total"}), **_EACH)
_row(
    add_rows, arguments=("table", "rows", "values", "alpha"), written=frozenset({"table"}),
    scalars=frozenset({"alpha"}), traffic=Traffic.ADDED_ROWS,
)  # fmt: skip
_row(add_to_rows, traffic=Traffic.ADDED_ROWS, tiles=Tiles.ADDED_ROWS, scratch=Scratch.SORTED_ROWS)
_row(gradient_of_rows, scratch=Scratch.SORTED_ROWS)
_row(lookup_rows, replayable=True, traffic=Traffic.LOOKUP)
_row(log_sums, split_log_softmax, split_nll, replayable=True, scratch=Scratch.UNKNOWN)
_row(decode, arguments=("rows", "book", "like"), scalars=frozenset({"book"}), replayable=True, tiles=Tiles.BLOCKS)
_row(ops.first_block, ops.next_block, scratch=_to_merge)
_MARK: dict[str, Any] = {"arguments": ("grad", "weight", "due"), "written": frozenset({"grad"})}
_row(ops.mark, ops.mark_expert, elementwise=True, **_MARK)
_BY_EXPERT: dict[str, Any] = {"scratch": Scratch.STATED, "replayable": True, **_GROUPED}
_row(
    ops.expert_products, arguments=("rows", "ends", "stacks", "codes", "like", "filled", "depth", "scratch"),
    groups=Groups.OWN_PRODUCTS, **_BY_EXPERT,
)  # fmt: skip
_row(
    ops.expert_gradients, arguments=("left", "right", "ends", "stacks", "filled", "depth", "scratch"),
    groups=Groups.OWN_GRADIENTS, **_BY_EXPERT,
)  # fmt: skip
_row(to_experts, arguments=("rows", "table"))
_row(from_experts, arguments=("parts", "table", "position"))
_row(*ops.STARTS, ops.arrive, collective=True, traffic=Traffic.NONE)
# Nothing says what a raw kernel writes, so it may write any of its tensors.
_row(raw_kernel, arguments=("launch", "tensors"), written=frozenset({"tensors"}), scalars=frozenset({"launch"}))
_row(
    ops.pure_kernel, arguments=("launch", "written", "read"), written=frozenset({"written"}),
    scalars=frozenset({"launch"}), replayable=True,
)  # fmt: skip


def _flex_flops(_: Any, tensors: list[torch.Tensor], *rest: Any) -> float:
    """As if half of the blocks were masked. Backward runs forward again."""
    query, key, value = tensors[:3]
    return float(query[..., 0].numel() * key.shape[2] * (key.shape[3] + value.shape[3])) * (3.5 if rest[1:] else 1)


_FLEX: dict[str, Any] = {"scalars": frozenset({"launch"}), "flops": _flex_flops, "scratch": Scratch.UNKNOWN}
_row(
    ops.flex_forward, arguments=("launch", "tensors", "statistics"), fake=fake_kernels.flex_forward, replayable=True,
    fragile=Fragile.ALL, **_FLEX,
)  # fmt: skip
_row(ops.flex_backward, arguments=("launch", "tensors", "grads", "wanted"), fake=fake_kernels.flex_backward, **_FLEX)


# Other libraries' ops, by name, since those libraries may not be imported
def _product_with_codes(left: torch.Tensor, _: Any, shape: list[int], *__: Any, **___: Any) -> float:
    return 2.0 * left.numel() * shape[0]


def _decoded_weight(left: torch.Tensor, _: Any, shape: list[int], *__: Any, **___: Any) -> float:
    return float(shape[0] * shape[1] * left.itemsize)


def _cast_operand(rows: torch.Tensor, _: Any, matrices: list[torch.Tensor], *__: Any) -> float:
    return matrices[0].numel() * rows.itemsize * (matrices[0].dtype != rows.dtype)


def _cast_result(left: torch.Tensor, right: torch.Tensor, _: Any, dtype: torch.dtype) -> float:
    return left.shape[1] * right.shape[1] * left.itemsize * (dtype != left.dtype)


def _named(library: str, names: str, **traits: Any) -> None:
    _row(*(f"{library}::{name}" for name in names.split()), replayable=True, **traits)


_named("bitsandbytes", "gemm_4bit", flops=_product_with_codes, scratch=_decoded_weight, true_strides=True)
_named(
    "bitsandbytes",
    "dequantize_4bit dequantize_blockwise quantize_4bit quantize_blockwise gemv_4bit int8_scaled_mm int8_linear_matmul "
    "int8_mm_dequant int8_vectorwise_dequant",
    true_strides=True,  # made-up codes and sizes would not be safe to run them on
)
_named(
    "bitsandbytes", "optimizer_update_32bit optimizer_update_8bit_blockwise", true_strides=True, free_numbers=True,
    scalars=frozenset({"step"}),
)  # fmt: skip
_named("transformers", "grouped_mm_fallback", groups=Groups.STACKED, **_GROUPED | _BARE)
_named("transformers", "grouped_mm_fallback_backward", groups=Groups.BOTH_GRADIENTS, **_GROUPED | _BARE)
_named("partitioner", "expert_products", groups=Groups.LISTED_PRODUCTS, scratch=_cast_operand, **_GROUPED)
_named("partitioner", "expert_gradients", groups=Groups.LISTED_GRADIENTS, scratch=_cast_result, **_GROUPED)
_named("flash_attn", "_flash_attn_forward _flash_attn_varlen_forward", draws=True, true_strides=True)
