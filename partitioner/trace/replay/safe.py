"""The functions that replay knows. A call of any other goes to the recorder.

A function is listed only if the ops that it turns into follow from its arguments' layouts, its other arguments and
`private_autograd.settings`, and if it does nothing besides calling them.
"""

from __future__ import annotations

import enum
import types
from typing import Any

import torch
from torch.nn import functional


class Effect(enum.Enum):
    """What a function does with its tensors."""

    DESCRIBES = enum.auto()  # it reads only what a placeholder knows as well as the real tensor would
    READS = enum.auto()  # it may read values, and gives nothing that has a gradient
    PURE = enum.auto()  # it writes no argument, unless an option says so
    IN_PLACE = enum.auto()  # it writes its first argument
    BACKWARD = enum.auto()
    GRADIENT = enum.auto()  # it reads `.grad`
    DATA = enum.auto()  # it reads `.data`
    HOOKS = enum.auto()
    LEAVES_GRAPHS_ALONE = enum.auto()  # on a real tensor it neither makes a node nor changes what an earlier one saw
    CHANGES_A_LEAF = enum.auto()


_DESCRIBING = """
    shape dtype device ndim layout requires_grad is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_mps is_xpu
    itemsize nbytes size dim ndimension numel nelement stride storage_offset element_size is_contiguous get_device
    is_floating_point is_complex is_conj is_neg is_inference __len__
"""
_READING = """
    item tolist detach __bool__ __float__ __int__ __format__ equal allclose nonzero zeros_like ones_like empty_like
    full_like rand_like randn_like new_zeros new_ones new_empty new_full
"""
_PURE = """
    abs acos add addcdiv addcmul addmm addmv all amax amin any argmax argmin argsort asin atan atan2 baddbmm bfloat16
    bmm bool broadcast_to cat ceil chunk clamp clamp_max clamp_min clip clone concat concatenate contiguous cos cosh
    cumsum diag diag_embed diagonal div dot double einsum eq erf exp expand expand_as expm1 flatten flip float floor
    gather ge gt half index_add index_select int isfinite isinf isnan le lerp log log10 log1p log2 log_softmax
    logical_and logical_not logical_or logsumexp long lt masked_fill matmul max maximum mean min minimum mm movedim mul
    mv nan_to_num narrow ne neg norm outer permute pow reciprocal relu repeat repeat_interleave reshape reshape_as roll
    round rsqrt scatter scatter_add select sigmoid sign sin sinh softmax sort split split_with_sizes sqrt square squeeze
    stack std sub sum swapaxes t take_along_dim tan tanh to topk transpose tril triu true_divide type_as unbind
    unflatten unfold unsqueeze var var_mean view view_as where T mT __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__
    __truediv__ __rtruediv__ __rdiv__ __div__ __pow__ __rpow__ __neg__ __abs__ __matmul__ __rmatmul__ __eq__ __ne__
    __lt__ __le__ __gt__ __ge__ __and__ __or__ __invert__ __getitem__
"""
_LAYERS = """
    adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d avg_pool2d batch_norm binary_cross_entropy_with_logits conv1d
    conv2d conv3d conv_transpose1d conv_transpose2d cosine_similarity cross_entropy dropout dropout2d elu embedding gelu
    glu group_norm hardsigmoid hardswish hardtanh huber_loss interpolate kl_div l1_loss layer_norm leaky_relu linear
    log_softmax logsigmoid max_pool1d max_pool2d _max_pool1d _max_pool2d mish mse_loss multi_head_attention_forward
    nll_loss normalize pad pixel_shuffle relu relu6 rms_norm scaled_dot_product_attention silu smooth_l1_loss softmax
    softplus
"""
_IN_PLACE = """
    add_ sub_ mul_ div_ relu_ sigmoid_ tanh_ clamp_ masked_fill_ index_add_ scatter_add_ __iadd__ __isub__ __imul__
    __itruediv__ __idiv__
"""
_LEAVING = "is_leaf grad_fn grad_dtype _version _base register_post_accumulate_grad_hook __hash__"

# With any of these set, a call writes an argument, returns something else, or has a sparse gradient.
ODD_OPTIONS = ("out", "max_norm", "sparse", "sparse_grad")


def _functions(names: str, *owners: Any) -> list[Any]:
    """As a function mode sees them."""
    found = [getattr(owner, name, None) for name in names.split() for owner in owners]
    return [one.__get__ if type(one) is types.GetSetDescriptorType else one for one in found if _is_function(one)]


def _is_function(item: Any) -> bool:
    return type(item) is types.GetSetDescriptorType or (callable(item) and not isinstance(item, type))


_TENSOR: Any = torch.Tensor
_C_TENSOR = _TENSOR.__base__  # its operators, which `Tensor` wraps, are what the mode is told of
KINDS: dict[Any, Effect] = {
    function: kind
    for kind, functions in {
        Effect.DESCRIBES: _functions(_DESCRIBING, _TENSOR, torch),
        Effect.READS: _functions(_READING, _TENSOR, torch),
        Effect.PURE: [*_functions(_PURE, _TENSOR, _C_TENSOR, torch), *_functions(_LAYERS, functional)],
        Effect.IN_PLACE: _functions(_IN_PLACE, _TENSOR, torch),
        Effect.BACKWARD: [_TENSOR.backward, torch.autograd.backward],
        Effect.GRADIENT: [_TENSOR.grad.__get__],
        Effect.HOOKS: [_TENSOR.register_hook],
        Effect.LEAVES_GRAPHS_ALONE: [*_functions(_LEAVING, _C_TENSOR, _TENSOR), _TENSOR.grad.__set__],
        Effect.CHANGES_A_LEAF: [
            *_functions("requires_grad_ detach_", _TENSOR, torch),
            _TENSOR.requires_grad.__set__,
            _TENSOR.grad_dtype.__set__,
        ],
    }.items()
    for function in functions
}
KINDS[torch.linalg.vector_norm] = Effect.PURE
# These choose a kernel by `private_autograd.attention_settings` too.
ATTENTION = frozenset([functional.scaled_dot_product_attention, functional.multi_head_attention_forward])
# A cast that one of these makes is the caller's own, which autocast does not keep.
CASTING = frozenset(_functions("to type_as half bfloat16", _TENSOR))


def know_patched() -> None:
    """A mode is told of a property as it is found on the class, where we have replaced this one."""
    KINDS[_TENSOR.data.__get__] = Effect.DATA


def kind_of(function: Any, kwargs: dict[str, Any]) -> Effect | None:
    kind = KINDS.get(function) if function.__hash__ is not None else None
    if kwargs and (kind is Effect.PURE or kind is Effect.READS):
        for name in ODD_OPTIONS:
            if (value := kwargs.get(name)) is not None and value is not False:
                return None
        if kwargs.get("inplace"):
            return Effect.IN_PLACE
    return kind
