"""What we know of each op. An op that no table names gets the safe answer."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch

from partitioner.runtime import private
from partitioner.runtime.kernels import collectives
from partitioner.runtime.kernels.experts import from_experts, to_experts
from partitioner.runtime.kernels.packing import decode
from partitioner.runtime.kernels.pieces import add_narrow, add_rows, lookup_rows
from partitioner.runtime.kernels.raw import raw_kernel
from partitioner.runtime.kernels.updates import adam, hand_over, sgd
from partitioner.runtime.kernels.vocabulary import log_sums, split_log_softmax, split_nll

aten: Any = torch.ops.aten
CAST = aten._to_copy.default
LOOKUP = aten.embedding.default
LOOKUP_BACKWARD = aten.embedding_dense_backward.default
NLL = aten.nll_loss_forward.default
ACCUMULATE = aten.add_.Tensor
NORMS = ("_foreach_norm", "linalg_vector_norm")
SCALINGS = (aten.mul_.Tensor, aten._foreach_mul_.Tensor)


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These read their first argument's shape and never its values.
_LIKE = names(
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like "
    "new_empty new_empty_strided new_zeros new_ones new_full"
)
_FACTORIES = names("empty empty_strided zeros ones full scalar_tensor")
# One pass over memory, with a CPU kernel, though not tagged pointwise.
_STREAMING = names(
    "_to_copy copy_ clone fill_ zero_ stack cat sum mean max min amax amin any all norm linalg_vector_norm "
    "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_"
)
# Each element of the result depends on the same element of each operand, though the op is not tagged pointwise.
_ELEMENTWISE = names(
    "_to_copy copy_ clone fill_ zero_ masked_fill masked_fill_ empty_like zeros_like ones_like full_like "
    "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_"
)
# Besides pointwise ops: their numbers never change an output's shape or dtype, except by their type.
_FREE_SCALARS = names(
    "fill_ fill full full_like new_full scalar_tensor masked_fill masked_fill_ addmm addmm_ baddbmm "
    "bernoulli_ uniform_ normal_ native_dropout native_dropout_backward native_batch_norm cudnn_batch_norm "
    "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_"
)
# In training mode (argument 5) these write their running statistics, though their schemas say not.
_BATCH_NORMS = names("native_batch_norm cudnn_batch_norm miopen_batch_norm")
RUNNING_STATISTICS, TRAINING = (3, 4), 5
_ALWAYS_WRITE_STATISTICS = names("batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts")
# Besides pointwise ops, Inductor fuses these. None checks an index, since its kernels would let -1 through.
# Group norm's backward is left out because PyTorch's own kernel is quicker with channels last.
_FUSIBLE = names(
    "_to_copy clone cat sum mean amax amin masked_fill masked_fill_ slice_backward select_backward _softmax "
    "_softmax_backward_data _log_softmax _log_softmax_backward_data nll_loss_backward native_layer_norm "
    "native_layer_norm_backward native_group_norm upsample_nearest2d_backward native_dropout_backward gelu "
    "gelu_backward silu_backward mse_loss mse_loss_backward upsample_nearest2d"
)
_NORMALIZERS = names("native_layer_norm native_group_norm native_batch_norm")
_UNDECLARED_VIEWS = names("_unsafe_view unsafe_split unsafe_split_with_sizes")
_LIST_REDUCTIONS = names("_foreach_norm _foreach_max _foreach_powsum")
_LIST_PREFIXES = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")


@dataclass(frozen=True, slots=True)
class Facts:
    name: str
    arguments: tuple[str, ...] = ()
    written: frozenset[str] = frozenset()  # arguments, by name
    scalars: frozenset[str] = frozenset()  # arguments whose numbers are run-time inputs
    returned: tuple[str | None, ...] = ()  # for each result, the written argument that it is
    view: bool = False
    reshapes_in_place: bool = False
    like: bool = False
    streaming: bool = False  # may run on the CPU as part of an update
    elementwise: bool = False
    fusible: bool = False
    per_item: bool = False  # treats the items of its lists independently
    random: bool = False
    dropout: int | None = None  # the argument that, at zero, means nothing is drawn
    needs_values: bool = False  # its result, or that result's shape, depends on data
    replayable: bool = False
    batch_norm: bool = False
    normalizes: bool = False
    update: bool = False  # one of the ops of `kernels/updates.py`. Any result is scratch.
    composite: bool = False
    collective: bool = False
    usual: bool = False  # recording it takes nothing special


_OWN_OPS: dict[Any, Facts] = {
    **{
        update: Facts(
            update.__name__,
            arguments=("param", "grad", "first", "second", "scale", "h", "shown"),
            written=frozenset({"param", "first", "second", "shown"}),
            scalars=frozenset({"h"}),
            streaming=True,
            elementwise=True,
            update=True,
        )
        for update in (adam, sgd, hand_over)
    },
    add_narrow: Facts("add_narrow", ("total", "addend"), frozenset({"total"}), streaming=True, elementwise=True),
    add_rows: Facts("add_rows", ("table", "rows", "values", "alpha"), frozenset({"table"}), frozenset({"alpha"})),
    decode: Facts("decode", arguments=("rows", "book", "like"), scalars=frozenset({"book"}), replayable=True),
    **{
        marker: Facts(marker.__name__, ("grad", "weight", "due"), frozenset({"grad"}), elementwise=True)
        for marker in (collectives.mark, collectives.mark_expert)
    },
    to_experts: Facts("to_experts", ("rows", "table")),
    from_experts: Facts("from_experts", ("parts", "table", "position")),
    **{op: Facts(op.__name__, collective=True) for op in (*collectives.STARTS, collectives.arrive)},
    **{op: Facts(op.__name__, replayable=True) for op in (lookup_rows, log_sums, split_log_softmax, split_nll)},
    # Nothing says what a raw kernel writes, so it may write any of its tensors.
    raw_kernel: Facts(
        "raw_kernel", arguments=("launch", "tensors"), written=frozenset({"tensors"}), scalars=frozenset({"launch"})
    ),
}


@functools.cache
def facts(target: Any) -> Facts:
    if not isinstance(target, private.OpOverload):
        return _OWN_OPS.get(target) or Facts(target.__name__)
    schema, tags, name = private.schema(target), set(target.tags), target.overloadpacket.__name__
    builtin = target.namespace == "aten"
    name = name if builtin else f"{target.namespace}.{name}"
    arguments = tuple(argument.name for argument in schema.arguments)
    written = {a.name: a.alias_info.before_set for a in schema.arguments if a.alias_info and a.alias_info.is_write}
    per_item = name.startswith(_LIST_PREFIXES)
    pointwise = builtin and (torch.Tag.pointwise in tags or name.startswith("_foreach_"))
    reduces = name in _LIST_REDUCTIONS
    numeric = ("Tensor", "number", "float", "Optional[number]", "Optional[float]", "List[number]")
    free = (pointwise and not reduces) or name in _FREE_SCALARS
    aliasing = [result.alias_info for result in schema.returns]
    known = Facts(
        name=name,
        arguments=arguments,
        written=frozenset(["running_mean", "running_var"] if name in _ALWAYS_WRITE_STATISTICS else written),
        scalars=frozenset(a.name for a in schema.arguments if free and str(a.type) in numeric),
        returned=tuple(
            next((n for n, aliases in written.items() if info and aliases == info.before_set), None)
            for info in aliasing
        ),
        view=any(info and not info.is_write for info in aliasing) or name in _UNDECLARED_VIEWS,
        reshapes_in_place=torch.Tag.inplace_view in tags or name == "set_",
        like=name in _LIKE and not written,
        streaming=pointwise or name in _STREAMING or name in _LIKE or name in _FACTORIES,
        elementwise=(pointwise and not reduces) or name in _ELEMENTWISE,
        fusible=((pointwise and not per_item) or name in _FUSIBLE) and set(written) <= set(arguments[:1]),
        per_item=per_item,
        # Someone else's op may draw without saying so.
        random=torch.Tag.nondeterministic_seeded in tags
        or target.namespace not in ("aten", "prim", "prims", "profiler"),
        dropout=arguments.index("dropout_p") if "dropout_p" in arguments else None,
        needs_values=bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}),
        replayable=builtin and torch.Tag.nondeterministic_bitwise not in tags,
        batch_norm=name in _BATCH_NORMS,
        normalizes=name in _NORMALIZERS,
        collective="c10d" in target.namespace,
        composite=private.is_composite(target),
    )
    special = known.view, known.reshapes_in_place, known.like, known.per_item, known.needs_values, known.batch_norm
    return replace(known, usual=builtin and not any(special))
