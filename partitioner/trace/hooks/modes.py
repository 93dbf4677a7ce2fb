"""Everything that is switched on while a step's Python runs: two modes, some hooks, and the table of patches.

The hooks and patches are process-wide, so each does nothing on any thread but the recording one.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from partitioner.passes.ir.graph import Phase
from partitioner.passes.ir.op_info import KNOWN, facts
from partitioner.runtime import private, private_autograd
from partitioner.runtime.spec import schemas
from partitioner.trace.direct import DirectRun
from partitioner.trace.dispatch import dispatch, tensors_in, view
from partitioner.trace.guard import Guard
from partitioner.trace.hooks import foreign, recurrent
from partitioner.trace.hooks.patches import PatchTable
from partitioner.trace.recorder import Recorder
from partitioner.trace.replay import safe
from partitioner.trace.replay.calls import Replay, Terms
from partitioner.trace.replay.placeholders import Placeholder
from partitioner.trace.replay.safe import Effect
from partitioner.trace.tensors import entries
from partitioner.trace.tensors.entries import StateEntry
from partitioner.trace.tensors.tensor import Managed, is_delayed
from partitioner.trace.tensors.wrappers import may_have_wrappers, wrapped_weights

_EMPTY = torch.ops.aten.empty.memory_format
_DESCRIBES, _GRADIENT, _PURE, _IN_PLACE = Effect.DESCRIBES, Effect.GRADIENT, Effect.PURE, Effect.IN_PLACE
_DESCRIBED = Managed, Placeholder, torch.Tensor
_computes_inside = functools.cache(private.is_flattenable)
_OPEN: weakref.WeakSet[Gates] = weakref.WeakSet()


def _after_fork() -> None:
    for gates in _OPEN:
        gates.forked, gates._thread = True, -1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Ops(private.RecordingMode):
    """Sees each aten op below autograd, and hands it to the recorder."""

    supports_higher_order_operators = True  # so that we can refuse them by name

    def __init__(self, gates: Gates) -> None:
        super().__init__()
        self.gates, self.recorder, self.lock, self.direct = gates, gates.recorder, gates.lock, gates.direct

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        gates = self.gates
        if gates.forked:
            return op(*args, **(kwargs or {}))
        known = KNOWN.get(id(op))
        if known is None:
            if not isinstance(op, schemas.OpOverload):
                foreign.refuse_higher_order(op.__name__)
            known = facts(op)
        if types and any(map(_computes_inside, types)):
            return NotImplemented  # it does the op on the tensors inside it, and those ops come here
        if StateEntry in types:
            with self:
                return entries.run(op, args, kwargs or {})
        if gates.real_indices and op is _EMPTY and kwargs["device"].type == "cpu":
            return op(*args, **kwargs)  # C++ is about to fill it through its pointer
        if known.composite_on and self.recorder.conduct.kernels_of in known.composite_on:
            with self:
                return private.decompose(op, args, kwargs or {})
        with private.no_function_modes():
            if known.view and isinstance(args[0], Managed):  # it changes nothing that the lock guards
                return view(self.recorder, op, args, kwargs or {})
            with self.lock:
                if self.direct.on and not known.view:
                    result = self.direct.op(op, known, args, kwargs or {})
                    if result is not NotImplemented:
                        return result
                self.recorder.before_backward_op()
                result = self.recorder.record_usual(op, known, args, kwargs)
                return dispatch(self.recorder, op, args, kwargs or {}) if result is NotImplemented else result


class _Functions(TorchFunctionMode):
    """Sees a weight before autograd does, which is the last moment at which it can be taken over."""

    def __init__(self, gates: Gates) -> None:
        super().__init__()
        self.gates, self.recorder, self.patched = gates, gates.recorder, gates.table.functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, gates = kwargs or {}, self.gates
        if gates.forked:
            return func(*args, **kwargs)
        kind, replay = safe.kind_of(func, kwargs), gates.replay
        if kind is _DESCRIBES and args and type(args[0]) in _DESCRIBED:
            with private.no_function_modes():
                return func(*args, **kwargs)
        if kind is _GRADIENT and id(args[0]) in self.recorder.parameters:
            return func(*args)
        self.recorder.device.streams.leave_side_stream()
        if replay is not None and kind is not None:
            if kind is _PURE or kind is _IN_PLACE:
                with private.no_function_modes():
                    result = gates.direct.call(func, args, kwargs) if gates.direct.on else NotImplemented
                    if result is NotImplemented and not gates.direct.on:
                        result = replay.call(func, kind is _IN_PLACE, args, kwargs)
            else:
                result = replay.other(func, kind, args, kwargs)
            if result is not NotImplemented:
                return result
        if private.being_traced():
            foreign.refuse_tracing()
        tensors = tensors_in(args, kwargs)
        for tensor in tensors:
            if id(tensor) not in self.recorder.parameters and is_parameter(tensor):
                gates.see_parameter(tensor)
        if replay is not None:
            replay.before_real(func, kind, tensors)
        if func.__hash__ is None or func not in self.patched:
            return func(*args, **kwargs)
        return gates.table.call(self.patched[func], func, args, kwargs)


def is_parameter(tensor: torch.Tensor) -> bool:
    """`isinstance` would ask in Python. A lazy one is not a parameter yet."""
    real = torch.nn.Parameter in type(tensor).__mro__ and not is_lazy(tensor)
    return real or private.PARAMETER_MARK in tensor.__dict__


class Gates:
    """The modes, hooks and patches of one call, which are switched on while its Python runs."""

    table: ClassVar[PatchTable]

    def __init__(self, recorder: Recorder, lock: Guard, terms: Terms | None = None) -> None:
        self.recorder, self.lock = recorder, lock
        # Someone else's function mode, once it is below ours, would not hear of a replayed call.
        replays = terms is not None and not private_autograd.function_modes()
        self.replay = Replay(self.see_parameter, terms) if terms and replays else None
        self.direct = DirectRun(recorder, lock)
        self._runs_directly = self.replay is not None and terms is not None and not (terms.verifies or recorder.staging)
        self._thread = threading.get_ident()
        self.forked = False  # a DataLoader's worker inherits the gates, and must compute as usual
        self.real_indices = False  # inside `readers.real_sizes`
        _OPEN.add(self)

    def on_this_thread(self) -> bool:
        return threading.get_ident() == self._thread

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
            stack.enter_context(self.table.in_call(self))
            # TorchScript's fused kernels take pointers.
            stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
            # A device's backward pass otherwise runs on a thread of its own.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            self.recorder.call.end_direct = self.direct.end
            stack.callback(self.direct.end)
            stack.enter_context(_Functions(self))
            stack.enter_context(private.underneath(_Ops(self)))
            yield

    def hears_calls(self) -> bool:
        """Whether a call made here would reach our function mode, as one in the step's own Python does."""
        return any(type(mode) is _Functions for mode in private_autograd.function_modes())

    def see_parameter(self, param: torch.Tensor, label: str = "") -> None:
        with self.lock:
            self.recorder.parameters[id(param)] = param
            self.recorder.conduct.on_sight(param)
            adopted = self.recorder.ownership.adopt(param, label, weight=True)
            self.recorder.lossy.watcher.on_parameter(param)
            if adopted and self.recorder.lossy.choices.allowed:
                with private.unrecorded():
                    self.recorder.lossy.choices.on_sight(param)

    def _in_the_step(self) -> bool:
        """A kernel that a schedule runs may call modules too."""
        return threading.get_ident() == self._thread and not self.recorder.call.running

    def _ours_only(self, hook: Callable[..., None]) -> Callable[..., None]:
        def guarded(subject: Any, *_: Any) -> None:
            if self._in_the_step():
                with self.lock, private.no_function_modes():
                    hook(subject)

        return guarded

    def _enter_module(self, module: torch.nn.Module) -> None:
        recorder = self.recorder
        if private.being_traced():
            foreign.refuse_tracing()
        recorder.conduct.before_module(module)
        outermost = not recorder.origins.stack and not private.in_backward()
        if outermost and recorder.tape.units[-1].phase is not Phase.FORWARD:
            recorder.tape.start_unit()
        if outermost and recorder.call.stepped and recorder.call.updating is None:
            recorder.call.stepped = recorder.call.torn = False
        for region in recorder.call.regions:
            region.on_module(module)
        if recorder.origins.enter(module):
            foreign.refuse_wrappers(recorder.origins.modules)
            recorder.conduct.on_sight(module)
            for part in module.modules():
                recurrent.unflatten(part)
                if may_have_wrappers(part):
                    for name, weight in wrapped_weights(part, recorder.origins.modules[part], recorder.device.reported):
                        recorder.ownership.adopt(weight, name, weight=True)
            recorder.lossy.choices.on_sight(module)
            for name, param in module.named_parameters(prefix=recorder.origins.stack[-1]):
                if is_parameter(param):
                    self.see_parameter(param, name)
        unit = recorder.tape.units[-1]
        if len(unit.records) >= unit.start_at and unit.phase is Phase.FORWARD and not private.in_backward():
            recorder.keeper.start_early()
        evaluating = outermost and not (module.training and torch.is_grad_enabled()) and recorder.lossy.delayed
        if evaluating and any(map(is_delayed, module.parameters())):
            recorder.lossy.drain()
        if outermost and self._runs_directly and not torch.is_grad_enabled():
            self.direct.begin(module.parameters())

    def _leave_module(self, *_: Any) -> None:
        if self._in_the_step():
            self.recorder.origins.leave()
