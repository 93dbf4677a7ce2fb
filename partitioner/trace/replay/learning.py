"""The first call with some key goes through autograd and the recorder. This makes a `Call` of what they did."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from partitioner.runtime import private_autograd
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.origins import user_line
from partitioner.trace.recorder import Recorder
from partitioner.trace.replay.observer import CachedCast, Observer
from partitioner.trace.replay.placeholders import Placeholder
from partitioner.trace.replay.redo import stand_in
from partitioner.trace.replay.scripts import Call, Saved, Use
from partitioner.trace.shapes import flatten, map_leaves
from partitioner.trace.tensors.tensor import Managed


class Lesson:
    """One call that was watched."""

    def __init__(self, recorder: Recorder, tensors: Sequence[torch.Tensor], cast: CachedCast | None = None) -> None:
        self._count = len(tensors)
        self._given = list(tensors)
        self._recorder, self._cast = recorder, cast
        self._saved: list[torch.Tensor] = []
        self.results: list[Any] = []

    def without_gradients(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Call, Any]:
        """With the call's own result."""
        self._observer = Observer(self._recorder, self._given)
        with self._observer, private_autograd.past_the_net():
            result = function(*args, **kwargs)
        return self._call(result, ()), result

    def with_gradients(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Call:
        """Stand-ins take the placeholders' places, and the graph that autograd builds on them is thrown away."""
        with private_autograd.building_a_graph():
            others = {id(t): stand_in(t._cell, t._layout) for t in self._given if type(t) is Placeholder}
        inputs = [others.get(id(tensor), tensor) for tensor in self._given]
        histories = [tensor.grad_fn for tensor in inputs]

        def substitute(leaf: Any) -> Any:
            return others.get(id(leaf), leaf)

        args, kwargs = map_leaves(substitute, args), {k: map_leaves(substitute, v) for k, v in kwargs.items()}
        self._observer, caches = Observer(self._recorder, inputs, self._cast), torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        saved: list[torch.Tensor] = []
        try:
            with self._observer, torch.autograd.graph.saved_tensors_hooks(saved.append, _never):
                result = function(*args, **kwargs)
        finally:
            torch.set_autocast_cache_enabled(caches)
            self._saved, saved[:] = list(saved), []  # the graph keeps that list, which would keep the graph
        changed = [t for t, history in zip(inputs, histories, strict=True) if t.grad_fn is not history]
        return self._call(result, changed)

    def registers(self) -> list[Any]:
        """As playing the script would have left them."""
        found: dict[int, Any] = {}
        for tensor in self._observer.tensors:
            use = self._observer.uses[id(tensor)]
            found.setdefault(use.register, tensor if use.layout is None else tensor._cell)  # type: ignore[attr-defined]
        return [found[register] for register in range(len(found))]

    def _call(self, result: Any, changed: Sequence[torch.Tensor]) -> Call:
        observer, script, count = self._observer, self._observer.script, self._count
        several = isinstance(result, tuple | list)
        self.results = list(result) if several else [result]
        call = Call(script, type(result) if several else None)
        # Anything else that it returns, such as None, is a constant of the script.
        script.results = [observer.uses.get(id(leaf), leaf) for leaf in self.results]
        script.reusable &= all(leaf is None or type(leaf) is Use for leaf in script.results)
        uses = list(dict.fromkeys(leaf for leaf in script.results if type(leaf) is Use))
        new = [use for use in uses if use.number >= count or any(observer.tensors[use.number] is t for t in changed)]
        call.outputs = tuple([use for use in new if observer.tensors[use.number].grad_fn is not None])
        constants = [use for use in new if use not in call.outputs]
        if any(use.root < count for use in constants):
            call.views_an_argument = True
            script.reusable &= not call.outputs
        script.reusable &= all([other.root for other in new].count(use.root) == 1 for use in constants)
        if call.outputs:
            self._describe_graph(call, constants)
        return call

    def _describe_graph(self, call: Call, constants: Sequence[Use]) -> None:
        observer, steps = self._observer, call.script.steps
        tensors = observer.tensors
        if any(use.layout is None for use in call.outputs):
            raise UnsupportedError(f"{user_line()} gives a result that replay cannot follow. Pass replay=False.")
        call.names = tuple([type(tensors[use.number].grad_fn).__name__ for use in call.outputs])
        for step in steps:
            results = (tensors[leaf.number] for leaf in flatten(step.results) if type(leaf) is Use)
            step.tracked = not step.cached and any(tensor.grad_fn is not None for tensor in results)
        read = {
            leaf for s in steps if s.tracked for leaf in flatten([*s.args, *s.kwargs.values()]) if type(leaf) is Use
        }
        sources = [observer.uses[id(tensor)] for tensor in tensors[: self._count]]
        sources += [step.results for step in steps if step.cached]
        call.sources = tuple([i for i, use in enumerate(sources) if use in read and tensors[use.number].requires_grad])
        call.slots = tuple([sources[i] for i in call.sources])
        nodes: set[Any] = {type(tensor.grad_fn) for tensor in tensors[self._count :]}
        nodes.update(type(tensors[use.number].grad_fn) for use in call.outputs)
        call.frees = bool(self._saved) or any(map(private_autograd.can_save, nodes))  # hooks do not hear of numbers
        call.saves = tuple([Saved(_layout(tensor), tensor.device) for tensor in self._saved])
        saved = [observer.uses[id(tensor)] for tensor in self._saved if id(tensor) in observer.uses]
        plain = [use for use in read if use.layout is None]
        call.retained = tuple(sorted({use.register for use in (*saved, *plain)}))
        roots = {use.root for use in saved}
        given = [i for i in range(self._count) if i in roots]
        call.watched = (*given, *[use.number for use in constants if use.root in roots])


def _layout(tensor: torch.Tensor) -> TensorLayout:
    return tensor._layout if isinstance(tensor, Managed) else TensorLayout.of(tensor)


def _never(_: Any) -> torch.Tensor:
    raise AssertionError("the graph of a call that was watched is never run")
