"""Everything that is switched on while a step's Python runs: two modes, some hooks and some patches.

The hooks and patches are process-wide, so each does nothing on any thread but the recording one.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from partitioner.passes.ir import Phase
from partitioner.passes.ops import KNOWN, facts
from partitioner.runtime import fusion, private
from partitioner.runtime.cuda import CudaDevice
from partitioner.trace import foreign, patches, recurrent, sparse
from partitioner.trace.dispatch import dispatch, tensors_in, view
from partitioner.trace.guard import Guard
from partitioner.trace.immediate import settled
from partitioner.trace.recorder import Recorder
from partitioner.trace.tensor import Managed, is_delayed, read
from partitioner.trace.updates import record_adam, record_sgd

# These read a plain tensor's memory without an op.
_READERS = (
    "numpy", "tolist", "__repr__", "__deepcopy__", "__reduce_ex__", "__dlpack__", "data_ptr", "untyped_storage",
    "apply_", "map_",
)  # fmt: skip
_SET_DATA, _SET_GRAD = (getattr(torch.Tensor, name).__set__ for name in ("data", "grad"))
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)
# The fused kernels take pointers above the dispatcher, or return a workspace of unknown size.
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
# These read, or write, sizes straight in the memory of an index tensor.
_READ_SIZES = (
    torch.tensor_split, torch.Tensor.tensor_split, torch.ctc_loss, torch.nn.functional.ctc_loss,
    *private.PACKING, *_RECURRENT,
)  # fmt: skip
_EMPTY = torch.ops.aten.empty.memory_format
_SPECIAL = frozenset([_SET_DATA, _SET_GRAD, torch.nn.functional.embedding_bag, *_FROM_DATA, *_READ_SIZES])
_MISSING = object()
_OPEN: weakref.WeakSet[Gates] = weakref.WeakSet()


def _after_fork() -> None:
    for gates in _OPEN:
        gates.forked, gates._thread = True, -1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Ops(private.DispatchMode):
    supports_higher_order_operators = True  # so that we can refuse them by name

    def __init__(self, gates: Gates) -> None:
        super().__init__()
        self.gates, self.recorder, self.lock = gates, gates.recorder, gates.lock

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        gates = self.gates
        if gates.forked:
            return op(*args, **(kwargs or {}))
        known = KNOWN.get(id(op))
        if known is None:
            if not isinstance(op, private.OpOverload):
                foreign.refuse_higher_order(op.__name__)
            known = facts(op)
        if gates.real_indices and op is _EMPTY and kwargs["device"].type == "cpu":
            return op(*args, **kwargs)  # C++ is about to fill it through its pointer
        if known.composite_on and self.recorder.kernels_of in known.composite_on:
            with self:
                return private.decompose(op, args, kwargs or {})
        with private.no_function_modes():
            if known.view and type(args[0]) is Managed:  # it changes nothing that the lock guards
                return view(self.recorder, op, args, kwargs or {})
            with self.lock:
                unit = self.recorder.tape.units[-1]
                if len(unit.records) >= unit.start_at and unit.phase is Phase.BACKWARD and private.in_backward():
                    self.recorder.keeper.start_early()
                result = self.recorder.record_usual(op, known, args, kwargs)
                return dispatch(self.recorder, op, args, kwargs or {}) if result is NotImplemented else result


class _Functions(TorchFunctionMode):
    """Sees a weight before autograd does, which is the last moment at which it can be taken over."""

    def __init__(self, gates: Gates) -> None:
        super().__init__()
        self.gates, self.recorder = gates, gates.recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.gates.forked:
            return func(*args, **kwargs)
        self.recorder.device.leave_side_stream()
        for tensor in tensors_in(args, kwargs):
            if id(tensor) not in self.recorder.parameters and _is_parameter(tensor):
                self.gates.see_parameter(tensor)
        if func.__hash__ is None or func not in _SPECIAL:
            return func(*args, **kwargs)
        if func == _SET_GRAD:
            self.recorder.journal.save_gradient(args[0])
            if self.recorder.replicas is not None and args[1] is not None and _is_parameter(args[0]):
                func(*args)
                return self.recorder.replicas.mark_gradients([args[0]], due=False)
        elif func == _SET_DATA:
            return self.recorder.keeper.rebind(*args)
        elif func is torch.nn.functional.embedding_bag:
            return sparse.embedding_bag(*args, **kwargs)
        elif func in _FROM_DATA:
            args = tuple(self._with_values(arg) if isinstance(arg, list | tuple) else arg for arg in args)
        elif func in _READ_SIZES:
            return self._with_real_sizes(func, args, kwargs)
        return func(*args, **kwargs)

    def _with_real_sizes(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args = (*args[:1], *map(self._sizes, args[1:]))
        kwargs = {name: self._sizes(arg) for name, arg in kwargs.items()}
        flags = private.Flags(*private.current_flags())
        if func in _RECURRENT:
            private.set_flags(flags._replace(mkldnn=False, cudnn=False))
        self.gates.real_indices = True
        try:
            return func(*args, **kwargs)
        finally:
            self.gates.real_indices = False
            private.set_flags(flags)

    def _sizes(self, arg: Any) -> Any:
        is_index = isinstance(arg, torch.Tensor) and arg.is_cpu and not arg.is_floating_point()
        return self._with_values(arg) if is_index else arg

    def _with_values(self, data: Any) -> Any:
        """A list that a tensor is made from. PyTorch reads the tensors in it with every mode off."""
        if isinstance(data, list | tuple):
            return [self._with_values(item) for item in data]
        if isinstance(data, torch.Tensor):
            return read(data) if type(data) is Managed else settled(self.recorder, data)
        return data


def _is_parameter(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.nn.Parameter or private.PARAMETER_MARK in tensor.__dict__


class _SettledGenerator:
    """Stands in for the default CPU generator inside `torch.random`, however its functions were imported."""

    def __init__(self, settle: Callable[[], None]) -> None:
        self._settle = settle

    def __getattr__(self, name: str) -> Any:
        if name in ("get_state", "initial_seed"):
            self._settle()
        return getattr(torch.default_generator, name)


class Gates:
    def __init__(self, recorder: Recorder, lock: Guard) -> None:
        self.recorder, self.lock = recorder, lock
        self._thread = threading.get_ident()
        self.forked = False  # a DataLoader's worker inherits the gates, and must compute as usual
        self.real_indices = False  # inside one of `_READ_SIZES`
        _OPEN.add(self)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for register, hook in (
                (register_module_forward_pre_hook, self._enter_module),
                (register_optimizer_step_pre_hook, self.recorder.enter_optimizer),
                (register_optimizer_step_post_hook, self.recorder.leave_optimizer),
            ):
                stack.enter_context(register(self._ours_only(hook)))
            stack.enter_context(register_module_forward_hook(self._leave_module, always_call=True))
            for owner, name, replacement in self._patches():
                stack.callback(_restore, owner, name, vars(owner).get(name, _MISSING))
                setattr(owner, name, replacement)
            # A device's backward pass otherwise runs on a thread of its own.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(_Functions(self))
            stack.enter_context(_Ops(self))
            yield

    def see_parameter(self, param: torch.Tensor, label: str = "") -> None:
        with self.lock:
            self.recorder.parameters[id(param)] = param
            if self.recorder.on_meta is not None:
                self.recorder.on_meta(param)
            adopted = self.recorder.ownership.adopt(param, label, weight=True)
            self.recorder.lossy.watcher.on_parameter(param)
            if adopted and self.recorder.lossy.choices.allowed:
                with private.unrecorded():
                    self.recorder.lossy.choices.on_sight(param)

    def _ours_only(self, hook: Callable[..., None]) -> Callable[..., None]:
        def guarded(subject: Any, *_: Any) -> None:
            if threading.get_ident() == self._thread:
                with self.lock, private.no_function_modes():
                    hook(subject)

        return guarded

    def _enter_module(self, module: torch.nn.Module) -> None:
        recorder = self.recorder
        outermost = not recorder.origins.stack and not private.in_backward()
        if outermost and recorder.tape.units[-1].phase is not Phase.FORWARD:
            recorder.tape.start_unit()
        if recorder.origins.enter(module):
            foreign.refuse_wrappers(recorder.origins.modules)
            if recorder.on_meta is not None:
                recorder.on_meta(module)
            for part in module.modules():
                recurrent.unflatten(part)
            recorder.lossy.choices.on_sight(module)
            for name, param in module.named_parameters(prefix=recorder.origins.stack[-1]):
                if _is_parameter(param):
                    self.see_parameter(param, name)
        unit = recorder.tape.units[-1]
        if len(unit.records) >= unit.start_at and unit.phase is Phase.FORWARD and not private.in_backward():
            recorder.keeper.start_early()
        evaluating = outermost and not (module.training and torch.is_grad_enabled()) and recorder.lossy.delayed
        if evaluating and any(map(is_delayed, module.parameters())):
            recorder.lossy.drain()

    def _leave_module(self, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self.recorder.origins.leave()

    def _patches(self) -> Iterator[tuple[Any, str, Any]]:
        recorder = self.recorder

        def patch(owner: Any, name: str, gate: Callable[..., Any]) -> tuple[Any, str, Any]:
            original = patches.original(owner, name)

            @functools.wraps(original)
            def gated(*args: Any, **kwargs: Any) -> Any:
                if threading.get_ident() != self._thread:
                    return original(*args, **kwargs)
                return gate(original, *args, **kwargs)

            return owner, name, gated

        def reader(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if type(tensor) is Managed:
                tensor._refuse_pointer()
            if not private.recording():
                return original(tensor, *args, **kwargs)
            with self.lock:
                settled(recorder, tensor)
            with private.no_modes():
                return original(tensor, *args, **kwargs)

        def generator_reader(original: Any, *args: Any, **kwargs: Any) -> Any:
            self._settle_generator()
            with private.no_modes():
                return original(*args, **kwargs)

        def generator_writer(original: Any, state: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            state = read(state) if type(state) is Managed else state
            with private.no_modes():
                return original(state, *args, **kwargs)

        def scheduler_step(original: Any, scheduler: LRScheduler, *args: Any, **kwargs: Any) -> Any:
            recorder.journal.save_scheduler(scheduler)
            return original(scheduler, *args, **kwargs)

        def update(record: Callable[..., None], original: Any, *args: Any, **kwargs: Any) -> None:
            with self.lock:
                record(recorder, original, *args, **kwargs)

        def inline_checkpoint(original: Any, function: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
            """The solver decides what to recompute, unless running a module twice changes its state."""
            called = getattr(function, "func", function)
            called = getattr(called, "__self__", called)
            modules = [*recorder.origins.modules, *(called.modules() if isinstance(called, torch.nn.Module) else ())]
            if any(m.training and vars(m).get("track_running_stats") for m in modules):
                yield from original(function, *args, **kwargs)
                return
            recorder.inlined_checkpoints += 1
            try:
                yield
            finally:
                recorder.inlined_checkpoints = max(0, recorder.inlined_checkpoints - 1)

        yield from (patch(torch.Tensor, name, reader) for name in _READERS)
        patches.original(torch.random, "default_generator")
        yield torch.random, "default_generator", _SettledGenerator(self._settle_generator)
        for module in (torch.cuda, torch.cuda.random):
            yield from (patch(module, name, generator_reader) for name in ("get_rng_state", "initial_seed"))
        yield from (patch(m, "set_rng_state", generator_writer) for m in (torch, torch.cuda, torch.cuda.random))
        yield from (patch(kind, "step", scheduler_step) for kind in _family(LRScheduler) if "step" in vars(kind))
        for name, record in (("adam", record_adam), ("sgd", record_sgd)):
            yield patch(importlib.import_module(f"torch.optim.{name}"), name, functools.partial(update, record))
        yield patch(*private.checkpoint_generator(), inline_checkpoint)
        if isinstance(device := recorder.device, CudaDevice):
            yield patch(torch.cuda.Event, "record", functools.partial(_record_event, device))
            yield patch(torch.cuda.Event, "wait", functools.partial(_wait_for_event, device))
        yield from (patch(*gate) for gate in foreign.gates(recorder, self.lock))

    def _settle_generator(self) -> None:
        if self.recorder.stream.pending and not self.forked and not fusion.compiling():
            self.recorder.keeper.finish_draws()


def _record_event(device: CudaDevice, original: Any, event: Any, stream: Any = None) -> None:
    if private.recording():  # and not a schedule's own
        device.users_events[event] = None
        device.side_streams.add(stream or torch.cuda.current_stream())
    original(event, stream)


def _wait_for_event(device: CudaDevice, original: Any, event: Any, stream: Any = None) -> None:
    if private.recording():
        device.side_streams.add(stream or torch.cuda.current_stream())
    original(event, stream)


def _family(kind: type) -> set[type]:
    return {kind}.union(*map(_family, kind.__subclasses__()))


def _restore(owner: Any, name: str, original: Any) -> None:
    if original is _MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, original)
