"""Custom autograd `Function`s among replayed calls. Their Python runs once, as in eager, and the rest stays replayed.

`forward` is given a context that only takes notes. Autograd's own node is made from those when it is needed.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import Function
from torch.autograd.function import FunctionCtx

from partitioner.runtime import private, private_autograd
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.reach import names_in
from partitioner.trace.replay.calls import NO_FRAME, Replay, current_frame
from partitioner.trace.replay.keys import Arguments
from partitioner.trace.replay.nodes import DeferredNode
from partitioner.trace.replay.placeholders import Placeholder, placeholder, versioned
from partitioner.trace.replay.redo import Redo, anchor, as_they_were, stand_in
from partitioner.trace.replay.scripts import Saved
from partitioner.trace.tensors.tensor import Managed, point, wrap

_NOTES = (
    "to_save",
    "dirty_tensors",
    "non_differentiable",
    "materialize_grads",
    "needs_input_grad",
    "saved_for_forward",
)
_AGAIN = "_partitioner_again"  # the attribute of a `Function` that has its subclass with our forward pass
_NO_SETUP = Function.setup_context
_FILLS: list[Callable[[Any], Any]] = []


class _Context(FunctionCtx):
    """Its methods keep what they are told in attributes, as those of autograd's own do."""


def _with_real_context(function: Any, fill: Callable[[Any], Any], args: Sequence[Any]) -> Any:
    """Make a node that has the function's backward pass, with `fill` in place of its forward pass."""
    if _AGAIN not in vars(function):
        own = {"forward": staticmethod(lambda ctx, *_: _FILLS.pop()(ctx)), "apply": private_autograd.APPLY}
        own |= {"setup_context": staticmethod(_NO_SETUP), "__module__": function.__module__}
        setattr(function, _AGAIN, type(function)(function.__name__, (function,), own))
    _FILLS.append(fill)
    return getattr(function, _AGAIN).apply(*args)


def _setup_of(function: Any) -> Any:
    """Past the gate that takes this question for the start of a real call."""
    return type.__getattribute__(function, "setup_context")


@functools.lru_cache(maxsize=256)
def _needs_the_real_graph(function: Any) -> bool:
    methods = [function.forward, function.backward, _setup_of(function)]
    codes = [getattr(one, "__code__", None) for method in methods for one in (method, inspect.unwrap(method))]
    if None in codes or function.vjp is not Function.vjp or function is vars(function.__base__).get(_AGAIN):
        return True
    return any(not private_autograd.NAMES_OF_A_REAL_GRAPH.isdisjoint(names_in(code)) for code in codes)


def apply(replay: Replay, function: Any, args: tuple[Any, ...]) -> Any:
    """NotImplemented if autograd itself must make the call."""
    with private.no_function_modes():
        setting, found = replay.library.setting(), Arguments()
        usual = replay.follows_gradients and setting.ordinary and setting.grad and not setting.in_backward
        if not usual or _needs_the_real_graph(function):
            return NotImplemented
        if not _take(replay, found, args) or current_frame() is NO_FRAME:
            return NotImplemented
        if (setup := _setup_of(function)) is not _NO_SETUP and function.forward.__code__.co_argcount != len(args):
            return NotImplemented  # `setup_context` is owed the defaults too
        context: Any = _Context()
        context.needs_input_grad = tuple([isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args])
    with torch.no_grad():
        if setup is _NO_SETUP:
            result = function.forward(context, *args)
        else:
            setup(context, args, result := function.forward(*args))
    notes = {name: vars(context).pop(name) for name in _NOTES if name in vars(context)}
    with private.no_function_modes():
        if _take(replay, Arguments(), args) and (outputs := _outputs(replay, result, notes)) is not None:
            with replay.graph.lock:
                return _deferred(replay, function, args, context, notes, result, outputs)
    replay.graph.catch_up(function.__name__)

    def fill(real: Any) -> Any:
        real.__dict__ = vars(context)
        for name in notes.keys() - {"needs_input_grad"}:
            setattr(real, name, notes[name])
        return result

    return _with_real_context(function, fill, args)


def without_husks(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([arg._real if type(arg) is Placeholder and arg._edge is None else arg for arg in args])


def _take(replay: Replay, found: Arguments, args: tuple[Any, ...]) -> bool:
    taken = replay.keys.take(found, [arg for arg in args if isinstance(arg, torch.Tensor)])
    return taken and not found.odd and (found.placeholders or bool(found.leaves))


def _outputs(replay: Replay, result: Any, notes: dict[str, Any]) -> list[int] | None:
    """The places of the results that have gradients. None if only autograd knows what to make of them."""
    results, constant = result if type(result) is tuple else (result,), notes.get("non_differentiable", ())
    tensors = {i: item for i, item in enumerate(results) if isinstance(item, torch.Tensor)}
    places = [i for i, t in tensors.items() if t.is_floating_point() and not any(t is other for other in constant)]
    saved = [item for item in notes.get("to_save", ()) if item is not None]
    usual = all(
        type(t) in (Managed, Placeholder, torch.Tensor) and not t.is_complex() for t in (*tensors.values(), *saved)
    )
    if not usual or notes.get("dirty_tensors") or isinstance(result, tuple) != (type(result) is tuple):
        return None
    if any(t.is_inference() or t.layout is not torch.strided or t.is_nested for t in saved):
        return None
    if any(t.requires_grad for i, t in tensors.items() if i not in places) or len(set(map(id, tensors.values()))) < len(
        tensors
    ):
        return None
    keeper = replay.graph.recorder.keeper
    cells = [tensors[i]._cell if isinstance(tensors[i], Managed) else None for i in places]  # type: ignore[attr-defined]
    return places if cells and all(cell and cell.keeper is keeper and not cell.lasting for cell in cells) else None


class _Output(NamedTuple):
    """A result that has a gradient."""

    place: int  # among all results
    layout: TensorLayout
    slot: int | None  # whose storage it views


class FunctionNode(DeferredNode):
    """The node of a custom `Function`."""

    __slots__ = ("args", "context", "function", "layouts", "materializes", "outputs", "results", "saved")
    function: Any
    context: Any
    materializes: bool
    args: list[int | bool]  # a slot, or else whether it is a tensor
    layouts: list[TensorLayout]  # by slot
    results: list[Saved | None] | None  # those that are tensors. None for one that came without a tuple.
    outputs: list[_Output]
    saved: list[Any]  # each tensor itself, since a backward pass may look at its attributes, or an output's number

    def frees(self) -> bool:
        return bool(self.saved)

    def free(self) -> None:
        super().free()
        self.saved, self.context = [], None

    def tensors(self) -> list[torch.Tensor]:
        return super().tensors() + [item for item in self.saved if isinstance(item, torch.Tensor)]

    def described(self) -> list[tuple[TensorLayout, str]]:
        return [(output.layout, f"{self.function.__name__}Backward") for output in self.outputs]

    def stand_ins(self, redo: Redo) -> list[torch.Tensor]:
        return [stand_in(redo.empty_cell(layout), layout) for layout in self.layouts]

    def redo(self, redo: Redo, inputs: Sequence[torch.Tensor], lasting: bool) -> list[torch.Tensor]:
        def fill(real: Any) -> Any:
            outputs = []
            for (_, layout, slot), made in zip(self.outputs, self.made, strict=True):
                if lasting and slot is not None:
                    outputs.append(inputs[slot].as_strided(*layout[1:4]))
                else:
                    outputs.append(wrap(made() or redo.empty_cell(layout), layout))
            real.__dict__, real.materialize_grads = vars(self.context), self.materializes
            real.save_for_backward(*[outputs[item] if type(item) is int else item for item in self.saved])
            if self.results is None:
                return outputs[0]
            results: list[Any] = [one and private.make_wrapper(Managed, *one) for one in self.results]
            for one, result in zip(self.results, results, strict=True):
                if one:
                    point(result, redo.empty_cell(one.layout), one.layout)
            for (place, _, _), output in zip(self.outputs, outputs, strict=True):
                results[place] = output
            places = [output.place for output in self.outputs]
            real.mark_non_differentiable(*[t for i, t in enumerate(results) if t is not None and i not in places])
            return tuple(results)

        other = anchor().detach()
        args = [inputs[arg] if type(arg) is int else other if arg else None for arg in self.args]
        with as_they_were(self.watched):
            result = _with_real_context(self.function, fill, args)
        if lasting and not private.in_backward():
            redo.recorder.origins.assign(self.origin)
        return [result] if self.results is None else [result[output.place] for output in self.outputs]


def _deferred(
    replay: Replay,
    function: Any,
    args: tuple[Any, ...],
    context: Any,
    notes: dict[str, Any],
    result: Any,
    places: list[int],
) -> Any:
    graph, recorder = replay.graph, replay.graph.recorder
    results = list(result) if type(result) is tuple else [result]
    needs = notes["needs_input_grad"]
    slots = [arg for arg, needed in zip(args, needs, strict=True) if needed]
    edges = [t._edge if type(t) is Placeholder else t for t in slots]
    outputs = [results[place] for place in places]
    node = FunctionNode(graph, edges, [weakref.ref(t._cell) for t in outputs], recorder.origins.here())
    node.function, node.context, node.materializes = function, context, notes.get("materialize_grads", True)
    node.args = [sum(needs[:i]) if needs[i] else isinstance(arg, torch.Tensor) for i, arg in enumerate(args)]
    node.layouts = [tensor._layout for tensor in slots]
    node.results = [_described(item) for item in results] if type(result) is tuple else None
    node.outputs = [_Output(place, t._layout, _viewed(slots, t)) for place, t in zip(places, outputs, strict=True)]
    saved = notes.get("to_save", ())
    node.saved = [_role(tensor, args, outputs) for tensor in saved]
    node.held = [tensor._cell if isinstance(tensor, Managed) else None for tensor in saved]
    tensors = [(i, item, versioned(item)) for i, item in enumerate(node.saved) if isinstance(item, torch.Tensor)]
    watched = [(i if real is t else None, real) for i, t, real in tensors if real is not None]
    node.watched = [(i, real, private.version(real)) for i, real in watched]
    if saved and (frame := current_frame()) is not None:
        graph.saves_in(frame, node, list(filter(None, map(_described, saved))))
    for i, (place, tensor) in enumerate(zip(places, outputs, strict=True)):
        results[place] = placeholder(tensor._cell, tensor._layout, (node, i), graph.pending)
        if not any(tensor is arg for arg in args):
            vars(results[place]).update(
                {k: v for k, v in vars(tensor).items() if k not in Placeholder.WRAPPED_ATTRIBUTES}
            )
        if (slot := node.outputs[i].slot) is not None:
            results[place]._viewed = versioned(slots[slot])
        recorder.aliased.add(tensor._cell)
    return tuple(results) if type(result) is tuple else results[0]


def _described(item: Any) -> Saved | None:
    return Saved(TensorLayout.of(item), item.device) if isinstance(item, torch.Tensor) else None


def _viewed(slots: Sequence[Any], output: Managed) -> int | None:
    return next((i for i, t in enumerate(slots) if t._cell is output._cell and t.dtype is output.dtype), None)


def _role(tensor: Any, args: Sequence[Any], outputs: Sequence[Any]) -> Any:
    if any(tensor is arg for arg in args):
        return tensor
    return next((i for i, output in enumerate(outputs) if output is tensor), tensor)
