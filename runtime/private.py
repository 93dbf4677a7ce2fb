"""Our uses of PyTorch's private interfaces. `tests/runtime/test_private.py` has a test for each function."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.utils._foreach_utils
import torch.utils._pytree
import torch.utils.checkpoint
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.optim.optimizer import _default_to_fused_or_foreach, _foreach_supported_types
from torch.utils._python_dispatch import TorchDispatchMode as _TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode, _push_mode

from partitioner.runtime import internals
from partitioner.runtime.spec.errors import UnsupportedError, unknown_version
from partitioner.runtime.spec.flags import Flags
from partitioner.runtime.spec.schemas import OpOverload
from partitioner.runtime.spec.tensor_layout import TensorLayout

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C
# How PyTorch's refusals begin, when C++ asks for the memory of a tensor that has none.
NO_POINTER = ("Cannot access data pointer", "The tensor has a non-zero number of elements, but its data")
_make_wrapper: Any = torch.Tensor._make_wrapper_subclass
_DENORMAL = sys.float_info.min / 2
_UNSHARED = torch.empty(1, device="cpu")
PARAMETER_MARK = "_is_param"
NO_TORCH_FUNCTION = _C._disabled_torch_function_impl


class DispatchMode(_TorchDispatchMode):
    """PyTorch's dispatch mode, without its guard against `torch.compile`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default wraps every op in a guard against torch.compile, which imports it


class RecordingMode(DispatchMode):
    """The one kind of mode that `recording` looks for."""


def make_wrapper(cls: type, layout: TensorLayout, device: torch.device, requires_grad: bool = False) -> Any:
    """A tensor of class `cls` without storage. Asking for its pointer raises instead of giving null."""
    dtype, shape, stride, offset, conj, neg = layout
    wrapper = _make_wrapper(cls, shape, stride, offset, None, dtype, torch.strided, device, False, requires_grad)
    internals.forbid_pointers(wrapper)
    return set_view_bits(wrapper, layout) if conj or neg else wrapper


def set_view_bits(tensor: torch.Tensor, layout: TensorLayout) -> torch.Tensor:
    _C._set_conj(tensor, layout.conj)
    _C._set_neg(tensor, layout.neg)
    return tensor


def set_data(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """`tensor.data = source`, past any override of the property."""
    _C.TensorBase.data.__set__(tensor, source)


def can_set_data(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    """It can between the CPU and CUDA, but not between all kinds of device."""
    with no_modes(), _C._DisableTorchDispatch():
        return tensor.device.type == source.device.type or torch._has_compatible_shallow_copy_type(tensor, source)


def dispatches(kind: type[torch.Tensor]) -> bool:
    """Whether a class has a `__torch_dispatch__` of its own."""
    return kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def is_flattenable(tensor: Any) -> bool:
    """Whether it is a subclass that computes on plain tensors inside it, and on this process's alone."""
    kind = tensor if isinstance(tensor, type) else type(tensor)
    elsewhere = kind.__module__.startswith(("torch.distributed", "torch.nested"))
    return hasattr(kind, "__tensor_flatten__") and dispatches(kind) and not elsewhere


def flattened(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors inside such a subclass, or else the tensor itself."""
    if not is_flattenable(tensor):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])  # type: ignore[attr-defined]
    return [part for item in inner if isinstance(item, torch.Tensor) for part in flattened(item)]


def convert_own(module: torch.nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """What `Module.to` does, but not to its children."""
    module._apply(function, recurse=False)


def swap(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Exchange what two Python objects stand for. `tensor` keeps its attributes and its hooks."""
    hooks, accumulate_hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    _C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    if hooks is not None:
        tensor._backward_hooks = hooks
    if accumulate_hooks is not None:
        tensor._post_accumulate_grad_hooks = accumulate_hooks


def mark_parameter(tensor: torch.Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true of a tensor subclass."""
    tensor.__dict__[PARAMETER_MARK] = True


def holders(tensor: torch.Tensor) -> int:
    """References to a tensor from C++: autograd's graph, views of it, a `.grad` slot."""
    return int(_C.TensorBase._use_count(tensor)) - 1


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def version_watcher(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that shares its version counter, and no memory."""
    with unrecorded(), _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False):
        watcher = tensor.detach()
        set_data(watcher, tensor.new_empty(0))
    return watcher


def shares_version(tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    """Whether any of them has its version counter."""
    before = tensor._version
    alike = [other for other in others if not other.is_inference() and other._version == before]
    with torch.autograd._unsafe_preserve_version_counter(tensor):  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(tensor)
        return any(other._version != before for other in alike)


def has_module_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


# `tensor.untyped_storage()`, past any override of the method.
storage: Callable[[torch.Tensor], torch.UntypedStorage] = _C.TensorBase.untyped_storage


def tensor_over(memory: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    """A flat one, made past any override of `set_`."""
    return _C.TensorBase.set_(torch.empty(0, dtype=dtype, device=memory.device), memory)  # type: ignore[no-any-return]


def aliases(tensor: torch.Tensor) -> int:
    """How many other tensors share this one's storage."""
    return views_of(storage(tensor)) - 1


def has_storage(tensor: torch.Tensor) -> bool:
    return bool(_C._has_storage(tensor))


def storage_address(tensor: torch.Tensor) -> int:
    """Of the storage object, not of its memory."""
    return int(_C._storage_address(tensor))


def storage_is_held(tensor: torch.Tensor) -> bool:
    """Whether some Python code keeps its storage object."""
    return sys.getrefcount(storage(tensor)) > sys.getrefcount(storage(_UNSHARED))


def held_by_python(tensors: Mapping[int, torch.Tensor], key: int) -> bool:
    """Whether any Python object but `tensors` refers to one of them. C++ that holds it takes one reference too."""
    return sys.getrefcount(tensors[key]) > 2 + bool(holders(tensors[key]))


def shared_between_processes(tensor: torch.Tensor) -> bool:
    """After `share_memory_`, in this process or another. A private mapping of a file, as of a checkpoint, is not."""
    memory: Any = storage(tensor)
    if not (tensor.is_cpu and memory.is_shared()):
        return False
    if memory.filename is not None:
        return True
    try:
        return bool(memory._get_shared_fd() >= 0)
    except RuntimeError:  # the "file_system" strategy keeps no descriptor
        return True


def storage_at(address: int, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    """One that does not own its memory."""
    return _C._construct_storage_from_data_pointer(address, device, nbytes)  # type: ignore[no-any-return]


def views_of(storage: torch.UntypedStorage) -> int:
    """How many tensors use a storage."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def register_foreach_type(cls: type) -> None:
    """Let optimizers and clipping choose for `cls` the kernels that they choose for plain tensors."""
    registries: list[Any] = [_foreach_supported_types, torch.utils._foreach_utils._foreach_supported_types]
    for registry in registries:
        if cls not in registry:
            registry.append(cls)


def defaults_to_foreach(params: list[torch.Tensor]) -> bool:
    return _default_to_fused_or_foreach(params, False, use_fused=False)[1]


def foreach(name: str) -> Callable[..., Any]:
    return getattr(torch, f"_foreach_{name}")  # type: ignore[no-any-return]


def fused_optimizer(name: str) -> Callable[..., Any]:
    return getattr(torch, f"_fused_{name}_")  # type: ignore[no-any-return]


def allocator_settings() -> str:
    """The CUDA allocator's, as the environment or the program last gave them."""
    return str(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def set_allocator_settings(settings: str) -> None:
    _C._accelerator_setAllocatorSettings(settings)


def ignored_by_ddp(module: torch.nn.Module) -> Any:
    return getattr(module, "_ddp_params_and_buffers_to_ignore", None)


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """Its own table, which also takes tensors that are not parameters."""
    return module._parameters


def once_cuda_starts(action: Callable[[], None]) -> None:
    """At once if it has. Otherwise before the call that starts it goes on."""
    torch.cuda._lazy_call(action)


def current_raw_stream(index: int) -> int:
    """`torch.cuda.current_stream(index).cuda_stream`, in a twentieth of the time."""
    return int(_C._cuda_getCurrentRawStream(index))


class no_modes:
    """Inside, no dispatch mode or function mode sees anything. It is a class because it is entered so often."""

    __slots__ = ("_guards", "_modes")

    def __enter__(self) -> None:
        self._modes = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
        self._guards = [_C.DisableTorchFunction()]
        self._guards[0].__enter__()

    def __exit__(self, *error: object) -> None:
        while self._guards:
            self._guards.pop().__exit__(*error)
        for mode in reversed(self._modes):
            _C._push_on_torch_dispatch_stack(mode)


def _dispatch_modes() -> list[Any]:
    return [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())]


def recording() -> bool:
    """Whether an op called here would be recorded."""
    if not _C._len_torch_dispatch_stack():
        return False
    lowest = _C._get_dispatch_stack_at(0)
    return isinstance(lowest, RecordingMode) or any(isinstance(mode, RecordingMode) for mode in _dispatch_modes())


def other_modes() -> bool:
    """While recording: whether a dispatch mode of someone else's would see an op first."""
    return bool(_C._len_torch_dispatch_stack() > 1)


def being_traced() -> bool:
    """By TorchScript, `torch.export`, `make_fx` or fake tensors, none of which trains."""
    keys = _C._TorchDispatchModeKey.PROXY, _C._TorchDispatchModeKey.FAKE
    return bool(_C._is_tracing() or torch.compiler.is_exporting() or any(map(_C._get_dispatch_mode, keys)))


def hidden_from_dynamo(function: F) -> F:
    """`torch.compile` breaks its graph there, and leaves alone all that the function calls. This does not import it."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


@contextlib.contextmanager
def underneath(mode: DispatchMode) -> Iterator[None]:
    """Enter a mode below those that are active, so that they go on seeing each op as it is called."""
    with _disable_current_modes() as outer, mode, contextlib.ExitStack() as stack:
        for other in reversed(outer):
            _push_mode(other)
            stack.callback(_pop_mode, getattr(other, "_mode_key", None))
        yield


class unrecorded(no_modes):
    """Run real ops as written: no mode, autograd, autocast, inference mode or `torch.func` transform."""

    __slots__ = ()

    def __enter__(self) -> None:
        super().__enter__()
        for guard in (_C._InferenceMode(False), _C._DisableAutocast(), _C._DisableFuncTorch()):
            guard.__enter__()
            self._guards.append(guard)
        _C._set_grad_enabled(False)  # the first of those puts it back


def with_modes_of_its_own(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Inside `unrecorded`: call someone else's kernel, which may use `vmap` or function modes as it would in eager."""
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    try:
        with _C._EnableTorchFunction(), contextlib.ExitStack() as stack:
            keys = _C.DispatchKey.FuncTorchDynamicLayerFrontMode, _C.DispatchKey.FuncTorchDynamicLayerBackMode
            for key in () if _C._functorch.peek_interpreter_stack() else keys:  # the step's own must not reach it
                stack.enter_context(_C._SetExcludeDispatchKeyGuard(key, False))
            return kernel(*args, **kwargs)
    finally:
        for mode in reversed(modes):
            _C._push_on_torch_function_stack(mode)


def saved_tensors_hooks() -> Any:
    """The innermost pair that packs and unpacks, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def script_module_savers() -> list[tuple[Any, str]]:
    """The methods with which C++ writes a TorchScript module, tensors included."""
    names = "save", "save_to_buffer", "_save_for_mobile", "_save_to_buffer_for_mobile"
    return [(_C.ScriptModule, name) for name in names if hasattr(_C.ScriptModule, name)]


SUBCLASS_ENTRY = torch.Tensor, "_make_subclass"
FREEZE_ENTRY = _C, "_freeze_module"  # behind `torch.jit.freeze`


def script_tensors(module: Any) -> list[torch.Tensor]:
    """All that a TorchScript module's C++ object holds, with its submodules."""
    values = [
        module.getattr(name) for name, _ in _C.ConcreteModuleType.from_jit_type(module._type()).get_attributes().items()
    ]
    own = [*values, *(t for _, t in (*_C.ParameterDict(module).items(), *_C.BufferDict(module).items()))]
    return [*tree_tensors(own), *(t for _, part in _C.ModuleDict(module).items() for t in script_tensors(part))]


def scaler_state(scaler: Any) -> Callable[[], None]:
    """A function that puts back what a `GradScaler` now believes of each optimizer. Its tensors are not copied."""
    attributes = dict(vars(scaler))
    states = {key: dict(state) for key, state in getattr(scaler, "_per_optimizer_states", {}).items()}

    def restore() -> None:
        vars(scaler).update(attributes)
        if "_per_optimizer_states" in attributes:
            scaler._per_optimizer_states.clear()
            scaler._per_optimizer_states.update(states)

    return restore


def below_autograd() -> contextlib.AbstractContextManager[None]:
    return _C._AutoDispatchBelowADInplaceOrView()  # type: ignore[no-any-return]


no_function_modes: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunction
no_subclass_functions: Callable[[], contextlib.AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass


def decompose(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def fake_mode() -> FakeTensorMode:
    mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    mode.cache_enabled = False  # that cache is never emptied, and we keep our own
    return mode


def fake_tensor(mode: FakeTensorMode, meta: torch.Tensor, device: torch.device) -> torch.Tensor:
    return FakeTensor(mode, meta, device)


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def will_accumulate(node: Any) -> bool:
    """Whether the backward pass that is running adds to a leaf's `.grad`, as `autograd.grad` does not."""
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # which is how it answers for a leaf inside `autograd.grad`
        return False


def wrap_value_clipping(gate: Callable[..., Any]) -> None:
    """Replace the body of `clip_grad_value_`, which reaches callers who have imported it by name."""
    function: Any = torch.nn.utils.clip_grad_value_
    if "func" not in function.__code__.co_freevars:
        raise unknown_version("the body of clip_grad_value_ cannot be found")
    body = function.__closure__[function.__code__.co_freevars.index("func")]
    body.cell_contents = functools.partial(gate, body.cell_contents)


def backward_number() -> int:
    """Which backward pass is running, or -1."""
    return int(_C._current_graph_task_id())


def autograd_number() -> int:
    """The number of the node that backward is running, else of the node that forward made last."""
    node = _C._current_autograd_node()
    return int(_C._autograd._get_sequence_nr() - 1 if node is None else node._sequence_nr())


def tree_map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, tree)


def tree_leaves(tree: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(tree)


def tree_tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def checkpoint_generator() -> tuple[Any, str]:
    """Where `torch.utils.checkpoint` looks up its non-reentrant implementation on each call."""
    name = "_checkpoint_without_reentrant_generator"  # since 2.14 that only leads to the one with `_impl`
    return torch.utils.checkpoint, f"{name}_impl" if hasattr(torch.utils.checkpoint, f"{name}_impl") else name


def callers_of(owner: Any, name: str) -> list[Callable[..., Any]]:
    """The public functions that must look up a function that we replace, for that to have any effect."""
    optim = torch.optim
    callers: dict[str, list[Callable[..., Any]]] = {
        checkpoint_generator()[1]: [torch.utils.checkpoint.checkpoint],
        backward_entry()[1]: [torch.autograd.backward, torch.autograd.grad],
        state_dict_entry()[1]: [torch.nn.Module.state_dict],
        conversion_entry()[1]: [torch.nn.Module.to, torch.nn.Module.double],
        "adam": [optim.Adam.step],
        "sgd": [optim.SGD.step],
    }
    return [owner.flex_attention] if name == "_apply_kernel_options" else callers.get(name, [])


def current_flags() -> tuple[Any, ...]:
    """The fields of `Flags`, as a bare tuple because this runs once per op."""
    precision = _C._get_fp32_precision_getter
    return (
        torch.get_default_dtype(),
        _C._get_mkldnn_enabled(),
        _C._get_cudnn_enabled(),
        _C._get_cudnn_benchmark(),
        _C._get_cudnn_deterministic(),
        (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        precision("cuda", "matmul"),
        precision("cuda", "conv"),
        precision("mkldnn", "matmul"),
        flushes_denormals(),
    )


def flushes_denormals() -> bool:
    """PyTorch has no getter. The flag is the processor's, so Python's floats obey it too."""
    return _DENORMAL * 1.0 == 0.0


def set_flags(flags: Flags) -> None:
    """Set the flags that differ from the current ones."""
    precision = _C._set_fp32_precision_setter
    setters: tuple[Callable[[Any], object], ...] = (
        torch.set_default_dtype,
        _C._set_mkldnn_enabled,
        _C._set_cudnn_enabled,
        _C._set_cudnn_benchmark,
        _C._set_cudnn_deterministic,
        lambda value: _C._set_deterministic_algorithms(value[0], warn_only=value[1]),
        _set_cuda_matmul,
        lambda value: precision("cuda", "conv", value),
        lambda value: precision("mkldnn", "matmul", value),
        torch.set_flush_denormal,
    )
    for setter, wanted, current in zip(setters, flags, current_flags(), strict=True):
        if wanted != current:
            setter(wanted)


def _set_cuda_matmul(value: str) -> None:
    # PyTorch keeps this setting twice, and cuBLAS calls raise when the two disagree.
    _C._set_cublas_allow_tf32(value == "tf32")
    _C._set_fp32_precision_setter("cuda", "matmul", value)


def same_generator(one: Any, other: Any) -> bool:
    """The dispatcher hands a mode a new Python object for a generator."""
    return bool(one._cdata == other._cdata)


SPARSE_FROM_PARTS = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor._indices(), tensor._values()


def cpu_has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 in hardware. Elsewhere autocast is slower than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def nccl_error(group: Any, device: torch.device) -> str | None:
    """What the group's watchdog has found, if anything."""
    name: str = group._get_backend(device).get_error().name
    return None if name == "SUCCESS" else name


def wait_for(work: Any) -> None:
    """The last result of a `c10d` op, which is None for one that has ended already.

    For one that NCCL has run on the current stream it is a box with nothing in it, whose own `wait` would crash.
    """
    if isinstance(work, torch.ScriptObject) and (inner := torch.distributed.Work.unbox(work)) is not None:
        inner.wait()


def backward_entry() -> tuple[Any, str]:
    """The one function that `backward` and `autograd.grad` both look up and call."""
    return torch.autograd, "_engine_run_backward"


def state_dict_entry() -> tuple[Any, str]:
    """The method that puts a module's own tensors into a state dict."""
    return torch.nn.Module, "_save_to_state_dict"


def conversion_entry() -> tuple[Any, str]:
    """The method behind a module's `to`, `half` and their kind."""
    return torch.nn.Module, "_apply"


# What `torch.distributed.checkpoint.async_save` copies each tensor with.
STAGER_ENTRY = "torch.distributed.checkpoint._state_dict_stager:StateDictStager", "_offload_tensor"


def wrap_optimizer_steps(kind: type, wrap: Callable[[Any], Any]) -> None:
    """Replace the body of an optimizer class's `step`, inside the wrapper that runs its hooks.

    That reaches callers who hold the old `step`, as schedulers do, and even a call whose pre-hooks are running.
    """
    for owner in kind.__mro__:
        step = vars(owner).get("step")
        if getattr(step, "hooked", False) and step is not None:
            while "func" not in step.__code__.co_freevars and hasattr(step, "__wrapped__"):  # someone has wrapped it
                step = step.__wrapped__
            if "func" not in step.__code__.co_freevars:
                raise UnsupportedError(
                    f"partitioner cannot find the body of {owner.__name__}.step under PyTorch {torch.__version__}. "
                    "Call the optimizer inside a compiled step."
                )
            body = step.__closure__[step.__code__.co_freevars.index("func")]
            body.cell_contents = wrap(body.cell_contents)


CALL_OVERRIDE = "_compiled_call_impl"  # a module calls this attribute if it is set, and never pickles it


def override_call(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """TorchScript is told to pass over the attribute, whose type it could not infer."""
    ignored = {*getattr(module, "__jit_ignored_attributes__", ()), CALL_OVERRIDE}
    vars(module).update({CALL_OVERRIDE: call, "__jit_ignored_attributes__": sorted(ignored)})


def call_module(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run a module's hooks and forward, past `CALL_OVERRIDE`."""
    return module._call_impl(*args, **kwargs)


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    return torch.utils._pytree.tree_map(function, tree)


PACKING = "_pack_padded_sequence _pad_packed_sequence"  # in `torch`, behind `torch.nn.utils.rnn`
assert_later = torch._assert_async


class takes_loss_scale:
    """Marks an optimizer's method that says whether a GradScaler should leave unscaling and skipping to `step`."""

    def __init__(self, method: Any) -> None:
        self._method = method

    def __set_name__(self, owner: Any, name: str) -> None:
        owner._step_supports_amp_scaling = property(self._method)


_SPARE_KEY = _C.DispatchKey.AutocastIPU  # it is above the CPU's autocast, and PyTorch has no kernel on it


def autocast_ops(device: str) -> set[OpOverload]:
    """The aten ops that autocast covers on "CUDA" or "CPU". Every build knows both."""
    found = (n for n in _C._dispatch_get_all_op_names() if n.startswith("aten::"))
    covered = (n for n in found if _C._dispatch_has_kernel_for_dispatch_key(n, f"Autocast{device}"))
    parts = (name.removeprefix("aten::").partition(".") for name in covered)
    return {getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts}


def intercept(kernels: Mapping[OpOverload, Callable[..., Any]]) -> object:
    """Register kernels that run inside `interception`, for as long as the result lives.

    Each is first given a function that goes on with its op, past autocast.
    """
    _let_others_through()
    library = torch.library.Library("aten", "IMPL")
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.AutocastCPU)

    def run(op: OpOverload, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return kernels[op](functools.partial(op.redispatch, keys & below), *args, **kwargs)

    for op in kernels:
        library.impl(op, functools.partial(run, op), _SPARE_KEY.name, with_keyset=True)
    return library


@functools.cache
def _let_others_through() -> object:
    library = torch.library.Library("_", "IMPL")
    library.fallback(torch.library.fallthrough_kernel, _SPARE_KEY.name)
    return library


def interception() -> contextlib.AbstractContextManager[None]:
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return _C._ForceDispatchKeyGuard(included.add(_SPARE_KEY), excluded.remove(_SPARE_KEY))  # type: ignore[no-any-return]


flash_attention: Any = torch.ops.aten._scaled_dot_product_flash_attention.default
efficient_attention: Any = torch.ops.aten._scaled_dot_product_efficient_attention.default
cudnn_attention: Any = torch.ops.aten._scaled_dot_product_cudnn_attention.default
fused_rms_norm: Any = torch.ops.aten._fused_rms_norm.default
fused_rms_norm_backward: Any = torch.ops.aten._fused_rms_norm_backward.default
math_attention: Any = torch.ops.aten._scaled_dot_product_attention_math.default


def widening_softmax(source: torch.Tensor, dim: int, log: bool) -> torch.Tensor:
    return (torch._log_softmax if log else torch._softmax)(source, dim, True)


# The methods in which Hugging Face's `Trainer` reads a checkpoint.
DDP_STATIC_GRAPH, MODULE_APPLY = "_set_static_graph", "_apply"
LIGHTNINGS_BROADCAST, LIGHTNINGS_HOOK = "_sync_module_states", "_ddp_comm_hook"
TRAINERS_TOKEN_COUNTER = "_track_num_input_tokens"
TRAINERS_SAMPLERS = "get_train_dataloader", "_get_train_sampler", "_get_dataloader", "get_batch_samples"
TRAINERS_LOADERS = "_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_best_model"


def model_from_config(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    """What the `from_config` of transformers' auto classes does, for a class that is already known."""
    return kind._from_config(config, dtype=dtype)


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        return bool(cpp_builder.get_cpp_compiler())
    except exc.InvalidCxxCompiler:
        return False


def inductor(
    function: Callable[..., Any],
    inputs: Sequence[tuple[TensorLayout, torch.device]],
    threads: int,
    empty: Callable[..., Any],
) -> tuple[Callable[..., Any], str]:
    """Compile a function of tensors. Returns it, and the source of the Python that launches its kernels.

    That takes its CPU memory from `empty(shape, stride, dtype)`.
    """
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    sources = []

    def inner(*args: Any, **kwargs: Any) -> Any:
        compiled: Any = compile_fx_inner(*args, **kwargs)
        sources.append(compiled.source_code)
        scope = getattr(compiled.current_callable, "__globals__", {})
        scope.update({"empty_strided_cpu": empty} if "empty_strided_cpu" in scope else {})
        return compiled

    options = {
        "emulate_precision_casts": True,  # round where eager does
        "comprehensive_padding": False,
        "compile_threads": 1,  # no pool of processes
        "cpp.threads": threads,
        "triton.autotune_pointwise": False,
        "triton.cudagraphs": False,
    }
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with mode:
        fakes = [
            torch.empty(layout.offset + layout.span, dtype=layout.dtype, device=device)
            .as_strided(*layout[1:4])
            .detach()
            for layout, device in inputs
        ]
    context = torch._guards.tracing(torch._guards.TracingContext(mode))
    with torch.no_grad(), context, config.patch(enable_autograd_cache=False):
        graph = make_fx(function, tracing_mode="fake")(*fakes)
        compiled: Any = compile_fx(graph, fakes, inner_compile=inner, config_patches=options)
    return compiled, "\n".join(sources)


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, torch.memory_format | None]:
    """The arguments of `Module.to`."""
    device, dtype, _, memory_format = _C._nn._parse_to(*args, **kwargs)
    return device, dtype, memory_format


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    """The names of those that were registered with `persistent=False`."""
    return module._non_persistent_buffers_set


def prepared_optimizers(accelerator: Any) -> list[Any]:
    return list(accelerator._optimizers)


def prepared_models(accelerator: Any) -> list[torch.nn.Module]:
    return list(accelerator._models)
