"""The private interfaces of autograd and the dispatcher that replay uses. `test_private.py` has a test for each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad

from partitioner.runtime import private

_C: Any = torch._C
# A key above autograd that PyTorch keeps for wrappers, and has no kernel on.
_NET = "TESTING_ONLY_GenericWrapper"
_NET_KEYS = _C.DispatchKeySet(_C._dispatch_key_parse(_NET))
NET_BITS: int = _NET_KEYS.raw_repr()
APPLY: Any = vars(torch.autograd.Function)["apply"]
# Since 2.14 it is written in C, so a caller who has kept `Some.apply` passes any patch. Before it looks at an argument,
# though, it asks the class for its `setup_context`.
APPLY_IS_BUILT_IN = not isinstance(APPLY, classmethod)
APPLY_ENTRY = torch.autograd.Function if APPLY_IS_BUILT_IN else torch.autograd.function._SingleLevelFunction, "apply"
# What a `Function` may find on its real `ctx`, or do in its backward pass, that depends on the real graph.
NAMES_OF_A_REAL_GRAPH = frozenset(
    [name for name in (*vars(_C._FunctionBase), *vars(torch.autograd.graph.Node)) if not name.startswith("__")]
) - {"apply", "name", "needs_input_grad", "saved_tensors", "materialize_grads", "to_save", "requires_grad"} | {
    "_forward_cls",
    "set_output_grad_dtype",
    "queue_callback",
    "_current_graph_task_id",
    "_will_engine_execute_node",
}

function_modes_on: Callable[[], contextlib.AbstractContextManager[None]] = _C._EnableTorchFunction
no_autocast: Callable[[], contextlib.AbstractContextManager[None]] = _C._DisableAutocast
past_the_net: Callable[[], contextlib.AbstractContextManager[None]] = functools.partial(
    _C._ExcludeDispatchKeyGuard, _NET_KEYS
)


def catch_in_the_net(handler: Callable[..., Any]) -> object:
    """Give `handler` each aten op on a tensor with `NET_BITS`, before autograd. That lasts as long as the result.

    Each op is registered by itself, because a fallback that is written in Python cannot run under a dispatch mode.
    """

    def caught(name: str, /, *args: Any, **kwargs: Any) -> Any:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        return handler(getattr(getattr(torch.ops.aten, packet), overload or "default"), *args, **kwargs)

    others, ours = torch.library.Library("_", "IMPL"), _C._dispatch_library("IMPL", "aten", "")
    others.fallback(torch.library.fallthrough_kernel, _NET)
    composite = set(_C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd"))
    for name in _C._dispatch_get_all_op_names():
        if name.startswith("aten::") and name not in composite:
            ours.impl(name, _NET, functools.partial(caught, name), False)
    return others, ours


def settings(device_type: str) -> tuple[Any, ...]:
    """All that decides which ops a call turns into, besides its arguments."""
    modes = _C._len_torch_dispatch_stack()
    return (
        torch.is_grad_enabled(),
        _C._dispatch_tls_local_include_set().raw_repr(),
        _C._dispatch_tls_local_exclude_set().raw_repr(),
        torch.get_autocast_dtype(device_type),
        torch.is_autocast_cache_enabled(),
        torch.is_anomaly_enabled(),
        modes == 1 and type(_C._get_dispatch_stack_at(0)),
        forward_ad._current_level,
        _C._current_graph_task_id() == -1,
        private.current_flags(),
    )


def is_ordinary() -> bool:
    """Whether the recorder alone would see an op, with no transform, tracer or check of autograd's in the way."""
    return private.recording() and not (private.other_modes() or is_transformed() or torch.is_anomaly_enabled())


def is_transformed() -> bool:
    """By `torch.func`, forward-mode autograd or a tracer."""
    return bool(_C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or private.being_traced())


def attention_settings() -> Hashable:
    """What decides the kernel of `scaled_dot_product_attention`."""
    return (
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_overrideable_sdp_enabled(),
        _C._get_math_sdp_allow_fp16_bf16_reduction(),
        *_C._get_sdp_priority_order(),
    )


def function_modes() -> list[Any]:
    """Those that would see a call made here, but for the one that sets a default device."""
    modes = [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]
    on = _C._is_torch_function_mode_enabled()
    return [mode for mode in modes if on and not isinstance(mode, torch.utils._device.DeviceContext)]


def inside_autocast() -> bool:
    """Whether some `autocast` block is open, even one that turns it off. The casts' cache lasts that long."""
    torch.autocast_increment_nesting()
    return bool(torch.autocast_decrement_nesting())


@contextlib.contextmanager
def building_a_graph() -> Iterator[None]:
    """Autograd follows each op, and nothing else sees it, whatever state the caller is in."""
    autograd = _C._autograd
    with contextlib.ExitStack() as stack:
        if _C._are_functorch_transforms_active():
            stack.enter_context(pyfunctorch.temporarily_clear_interpreter_stack())
        if (refusal := autograd._saved_tensors_hooks_get_disabled_error_message()) is not None:
            autograd._saved_tensors_hooks_enable()
            stack.callback(autograd._saved_tensors_hooks_disable, refusal)
        while (pair := private.saved_tensors_hooks()) is not None:
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *pair)
        with private.unrecorded(), _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False):
            _C._set_grad_enabled(True)
            yield


def only_recorded() -> bool:
    """While recording: whether ops reach no other mode, and their tensors are wrapped by no `torch.func` transform."""
    return bool(_C._len_torch_dispatch_stack() == 1 and not _C._are_functorch_transforms_active())


def as_the_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call it as a dispatch mode's own handler is called, with that mode off the stack."""
    mode = _C._pop_torch_dispatch_stack(None)
    try:
        return function(*args, **kwargs)
    finally:
        _C._push_on_torch_dispatch_stack(mode)


def run_backward(roots: Sequence[Any], grads: Sequence[torch.Tensor], retain: bool = False) -> None:
    """The engine itself, past every patch and check in Python."""
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward(tuple(roots), tuple(grads), retain, False, (), allow_unreachable=True, accumulate_grad=True)


def set_version(tensor: torch.Tensor, version: int) -> None:
    _C._autograd._unsafe_set_version_counter((tensor,), (version,))


@functools.cache
def can_save(kind: type) -> bool:
    """Whether one of autograd's classes of nodes has room for a saved tensor."""
    return any(name.startswith("_raw_saved_") for name in dir(kind))


def has_accumulator(leaf: torch.Tensor) -> bool:
    """Whether some graph, or some holder of a hook, keeps the node that adds to its `.grad`. That node holds it."""
    if not (before := private.holders(leaf)):
        return False
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    return node is not None and private.holders(leaf) == before


def is_view(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_view())


def hooks_of(leaf: torch.Tensor) -> tuple[Any, Any]:
    """Its hooks on the gradient, and those that run once that is accumulated. Each is a dict or None."""
    return leaf._backward_hooks, leaf._post_accumulate_grad_hooks


def give_hooks(tensor: Any, hooks: Any) -> None:
    """As `register_hook` does, with a dict whose handles exist already."""
    tensor._backward_hooks = hooks
    tensor.grad_fn._register_hook_dict(tensor)


def divert_hooks(function: Any, follow: Callable[[Any, Any], bool], other_node: Callable[[Any], Any]) -> None:
    """Have the hooks that are meant for a `Function`'s nodes, or for its results, put somewhere else.

    `follow` gets a node and its result's dict of hooks, and says whether it has taken them. `other_node` gives the node
    that is to take a node's own hooks, or None.
    """
    kind, base = function._backward_cls, _C._FunctionBase

    def register_dict(node: Any, tensor: torch.Tensor) -> None:
        if not follow(node, tensor._backward_hooks):
            base._register_hook_dict(node, tensor)

    def register(name: str, node: Any, hook: Any) -> Any:
        other = other_node(node)
        return getattr(base, name)(node, hook) if other is None else getattr(other, name)(hook)

    kind._register_hook_dict = register_dict
    kind.register_hook = lambda node, hook: register("register_hook", node, hook)
    kind.register_prehook = lambda node, hook: register("register_prehook", node, hook)


def function_of(node: Any) -> Any:
    """The custom `Function` that a node is for, or None."""
    return getattr(type(node), "_forward_cls", None)


def renumber(node: Any, number: int) -> None:
    """Of the nodes that are ready to run, the engine takes the one with the highest number first."""
    node._set_sequence_nr(number)


def name_nodes(function: Any, name: str) -> None:
    """What the `grad_fn` of a `Function`'s results is to be called."""
    function._backward_cls.__name__ = name
