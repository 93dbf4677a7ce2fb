"""Replay's front: what becomes of each call that the step's Python makes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from partitioner.passes.ir.graph import Phase
from partitioner.runtime import private, private_autograd
from partitioner.trace.replay import safe
from partitioner.trace.replay.backward import BackwardPass
from partitioner.trace.replay.forward import Forward
from partitioner.trace.replay.graph import DeferredGraph
from partitioner.trace.replay.keys import Arguments, KeyReader
from partitioner.trace.replay.library import Library
from partitioner.trace.replay.nodes import CallNode, Frame
from partitioner.trace.replay.patience import Patience
from partitioner.trace.replay.placeholders import Placeholder, spread_the_net
from partitioner.trace.replay.safe import Effect
from partitioner.trace.tensors.tensor import Managed

_TO = torch.Tensor.to
_REQUIRING = torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__  # type: ignore[attr-defined]
_HARMLESS = Effect.DESCRIBES, Effect.READS, Effect.GRADIENT, Effect.DATA, Effect.HOOKS, Effect.LEAVES_GRAPHS_ALONE
NO_FRAME: Any = object()


class Terms(NamedTuple):
    """On which a compiled step has its calls replayed."""

    graph: DeferredGraph  # its device's
    patience: Patience
    verifies: bool


def current_frame() -> Frame | None:
    """The checkpoint that saves tensors now. It is `NO_FRAME` if someone else's hooks do."""
    if (hooks := private.saved_tensors_hooks()) is None:
        return None
    frame = getattr(hooks[0], "__self__", None)
    return frame if isinstance(frame, Frame) else NO_FRAME


class Replay:
    """Serves one compiled call. Its methods give NotImplemented for what must go to PyTorch and the recorder."""

    def __init__(self, see_parameter: Callable[[Any], None], terms: Terms) -> None:
        spread_the_net()
        safe.know_patched()
        recorder, lock = terms.graph.recorder, terms.graph.lock
        self.graph, self.library = terms.graph, Library(recorder, terms.verifies)
        self.keys, self._forward = KeyReader(recorder, see_parameter), Forward(self.graph, self.library)
        self._recorder, self._lock, self._patience = recorder, lock, terms.patience
        self.follows_gradients = terms.patience.tries()

    def end(self, results: Sequence[torch.Tensor]) -> None:
        """Placeholders outlive only a forward pass that returns one. An update makes autocast's casts stale."""
        graph, recorder = self.graph, self._recorder
        forward = recorder.tape.units[-1].phase is Phase.FORWARD and not recorder.call.optimizers
        if forward and any(type(tensor) is Placeholder for tensor in results):
            graph.outlive_the_call()
        elif any(not tensor._joined for tensor in graph.live()) or (graph.casts.ours and recorder.call.optimizers):
            graph.catch_up("the end of the call")
        if self.follows_gradients:
            self._patience.learn(graph.served, graph.wasted)
        graph.served = graph.wasted = 0

    def call(self, function: Any, in_place: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A function that is pure, or writes its first argument. Function modes must be off."""
        if not self.follows_gradients and torch.is_grad_enabled():
            return NotImplemented
        setting = self.library.setting()
        found = Arguments(setting, function)
        if not setting.ordinary or setting.in_backward or not self.keys.take(found, args):
            return NotImplemented
        if kwargs:
            found.key += dict, *kwargs
            if not self.keys.take(found, kwargs.values()):
                return NotImplemented
        tracked = setting.grad and (found.placeholders or bool(found.leaves))
        frame = current_frame() if tracked else None
        if not found.ours or frame is NO_FRAME or (found.odd and setting.grad):
            return NotImplemented
        if (function is _TO and _moves(args, kwargs)) or (in_place and not (tracked and self._stands_alone(args))):
            return NotImplemented
        dtype = setting.cached_dtype
        if dtype and found.leaves and not (tracked and self.graph.casts.may_be_ours(found.leaves, dtype)):
            return NotImplemented
        if function in safe.ATTENTION:
            found.key.append(private_autograd.attention_settings())
        key, tensors = tuple(found.key), found.tensors
        call = self.library.find(key)
        if call is not None and call.views_an_argument:
            with private_autograd.past_the_net():
                return self._noted(function(*args, **kwargs), tensors)
        if call is not None and not call.script.steps and call.container is None:  # such as a cast that changes nothing
            return tensors[call.script.results[0].number]
        recorder = self._recorder
        with self._lock:
            recorder.origins.replayed = recorder.origins.here()
            try:
                if call is not None:
                    result = self._forward.play(call, tensors, setting, frame)
                elif tracked:
                    result = self._forward.learn(key, function, args, kwargs, found, setting, frame)
                else:
                    result = self._noted(self._forward.learn_constant(key, function, args, kwargs, found), tensors)
            finally:
                recorder.origins.replayed = None
            recorder.keep_short()
        return result

    def _noted(self, result: Any, tensors: Sequence[Any]) -> Any:
        for tensor in tensors:
            if type(tensor) is Placeholder and tensor._edge is not None:
                self.graph.note_aliases(tensor, result)
        return result

    def _stands_alone(self, args: tuple[Any, ...]) -> bool:
        """Whether writing the first only gives a placeholder a new history: it is no view, has none, and is unsaved."""
        tensor = args[0] if args else None
        if (
            type(tensor) is not Placeholder
            or type(node := tensor._edge[0]) is not CallNode
            or node.hooks
            or tensor._joined
        ):
            return False
        use = node.call.outputs[tensor._edge[1]]
        unshared = sys.getrefcount(tensor._cell) == 2 and not private.holders(tensor)
        return use.root == use.number and unshared and tensor._cell not in self._recorder.aliased

    def other(self, function: Any, kind: Effect, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A known function of any other kind."""
        if kind is Effect.BACKWARD:
            return self._backward(args, kwargs)
        if kind is Effect.HOOKS and len(args) == 2 and type(args[0]) is Placeholder and args[0]._edge is not None:
            return self.graph.add_hook(*args)
        if function in _REQUIRING and type(tensor := args[0]) in (Managed, Placeholder):
            wanted = (*args[1:], *kwargs.values(), True)[0]
            if function is _REQUIRING[0] and tensor.requires_grad is wanted:
                return tensor
            if wanted is True and type(tensor) is Managed and not self.graph.watches(tensor):
                return function(*args, **kwargs)  # no node knows of it
        if kind is Effect.DATA and isinstance(args[0], Managed):
            if type(args[0]) is Placeholder:
                self.graph.catch_up(".data")
            self._recorder.aliased.discard(args[0]._cell)  # autograd is not to hear of a write through it
        return NotImplemented

    def _backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`Tensor.backward` or `autograd.backward`, as their own Python hands them to a mode."""
        (root, *others), options = args, dict(kwargs)
        gradient = options.pop("gradient" if "gradient" in options else "grad_tensors", None)
        retain = bool(options.pop("retain_graph", None))
        if type(root) is tuple and len(root) == 1:
            root, gradient = (
                root[0],
                gradient[0] if type(gradient) in (tuple, list) and len(gradient) == 1 else gradient,
            )
        with private.no_function_modes():
            usual = not others and all(
                value is None or value is False or (type(value) is tuple and not value) for value in options.values()
            )
            usual &= self.may_run_backward()
            if not usual or type(root) is not Placeholder or root._edge is None or not _suits(gradient, root):
                return NotImplemented
            backward = BackwardPass(self.graph, self.library, [root._edge], retain)
            if obstacle := backward.obstacle():
                self.graph.catch_up(obstacle)
                return NotImplemented
            if gradient is None:
                with private_autograd.past_the_net():
                    gradient = torch.ones_like(root, memory_format=torch.preserve_format)
        backward.run(gradient)
        self.graph.live()
        return None

    def may_run_backward(self) -> bool:
        setting = self.library.setting()
        return setting.ordinary and not setting.in_backward and current_frame() is None

    def before_real(self, function: Any, kind: Effect | None, tensors: Sequence[torch.Tensor]) -> None:
        """A call is about to go to PyTorch. Autograd's nodes must be made in the order of the calls."""
        if kind in _HARMLESS or self.graph.due:  # in a backward pass that order no longer matters
            return
        graph, casting = self.graph, torch.is_autocast_enabled(self._recorder.device.reported.type)
        if not (casting or graph.pending or graph.joins):
            return
        with private.no_function_modes():
            tracked = [tensor for tensor in tensors if tensor.requires_grad]
            whole = (t for t in tracked if casting and type(t) is not Placeholder and not private_autograd.is_view(t))
            weights = {id(tensor) for tensor in whole if tensor.is_leaf}
        changes = kind is Effect.BACKWARD or kind is Effect.CHANGES_A_LEAF
        if changes or (tracked and torch.is_grad_enabled()) or not weights.isdisjoint(graph.casts.ours):
            graph.catch_up(getattr(function, "__name__", "a call"))
        graph.casts.theirs |= weights


def _moves(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call of `to` names a device in a way that keys do not check."""
    named = (*args[1:2], kwargs.get("device"))
    return any(type(item) in (str, int) or _is_plain(item) for item in named) or _is_plain(args[0])


def _is_plain(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and not isinstance(item, Managed)


def _suits(gradient: Any, root: Placeholder) -> bool:
    if gradient is None:
        return root.numel() == 1
    plain = (
        type(gradient) in (Managed, torch.Tensor) and gradient.layout is torch.strided and not gradient.requires_grad
    )
    return plain and (gradient.shape, gradient.dtype, gradient.device) == (root.shape, root.dtype, root.device)
