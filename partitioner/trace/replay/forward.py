"""Run one call from its script, or watch it and write the script, and give its results their node."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from partitioner.passes.ir.graph import Phase
from partitioner.passes.ir.op_info import CAST
from partitioner.runtime import private, private_autograd
from partitioner.trace.replay import safe
from partitioner.trace.replay.graph import DeferredGraph
from partitioner.trace.replay.keys import Arguments
from partitioner.trace.replay.learning import Lesson
from partitioner.trace.replay.library import Library, Switches
from partitioner.trace.replay.nodes import CallNode, Frame
from partitioner.trace.replay.observer import Observer
from partitioner.trace.replay.placeholders import Placeholder, placeholder, versioned
from partitioner.trace.replay.player import play, tensor_of
from partitioner.trace.replay.scripts import Call, ScriptOp, Use
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import Managed, wrap

_FORWARD = Phase.FORWARD


class Forward:
    """Its caller holds the lock, and has set the recorder's origin."""

    def __init__(self, graph: DeferredGraph, library: Library) -> None:
        self._graph, self._library, self._recorder = graph, library, graph.recorder

    def play(self, call: Call, tensors: list[Any], setting: Switches, frame: Frame | None) -> Any:
        recorder, casts, cast = self._recorder, list[Placeholder](), None
        registers = [t._cell if type(t) is Placeholder or type(t) is Managed else t for t in tensors]
        if setting.cached_dtype:
            cast = functools.partial(self._play_cast, setting, tensors, casts)
        # An op leaves either of these phases as it is. In any other case the recorder decides.
        phase = _FORWARD if setting.grad or recorder.tape.units[-1].phase is _FORWARD else Phase.UPDATE
        play(recorder, call.script, registers, phase, tensors, cast)
        return self._results(call, registers, tensors, casts, frame)

    def learn_constant(self, key: Hashable, function: Any, args: Any, kwargs: Any, found: Arguments) -> Any:
        """For a call that makes no node."""
        call, result = Lesson(self._recorder, found.tensors).without_gradients(function, args, kwargs)
        self._library.keep(key, call, call.script)
        return result

    def learn(
        self, key: Hashable, function: Any, args: Any, kwargs: Any, found: Arguments, setting: Switches, frame: Any
    ) -> Any:
        casts: list[Placeholder] = []

        def cast(weight: Any, options: dict[str, Any]) -> torch.Tensor | None:
            is_weight = weight.dtype is torch.float32 and any(weight is leaf for leaf in found.leaves)
            if not is_weight or options.get("dtype") is not setting.cached_dtype:
                return None
            casts.append(self._cached_cast(setting, weight, options))
            return wrap(casts[-1]._cell, casts[-1]._layout)

        keeps = setting.cached_dtype and not found.casts and function not in safe.CASTING
        lesson = Lesson(self._recorder, found.tensors, cast if keeps else None)
        call = lesson.with_gradients(function, args, kwargs)
        if call.script.reusable:
            call = self._library.keep(key, call, call.script)
        return self._results(call, lesson.registers(), found.tensors, casts, frame, lesson.results)

    def _play_cast(self, setting: Switches, tensors: Sequence[Any], casts: list[Placeholder], step: ScriptOp) -> Cell:
        casts.append(self._cached_cast(setting, tensors[step.args[0].number], step.kwargs))
        return casts[-1]._cell

    def _cached_cast(self, setting: Switches, weight: Managed, options: dict[str, Any]) -> Placeholder:
        cache, recorder = self._graph.casts.ours, self._recorder
        if id(weight) not in cache:
            key, registers = (setting, CAST, weight._layout), [weight._cell]
            if (call := self._library.find(key)) is not None:
                play(recorder, call.script, registers, _FORWARD, [weight])
            else:
                call, cell = self._learn_cast(weight, options)
                call = self._library.keep(key, call, call.script)
                registers.append(cell)
            cache[id(weight)] = self._results(call, registers, [weight], [], None)
        return cache[id(weight)]

    def _learn_cast(self, weight: Managed, options: dict[str, Any]) -> tuple[Call, Cell]:
        """This may be inside another op, where autograd is out of reach. What it does with a cast is known."""
        observer = Observer(self._recorder, [weight])
        with private.below_autograd(), private_autograd.no_autocast():
            result = observer.__torch_dispatch__(CAST, (), (weight,), options)
        script, (source, use) = observer.script, observer.uses.values()
        script.results, script.steps[0].tracked = [use], True
        return Call(script, None, (use,), ("ToCopyBackward0",), (source,), (0,)), result._cell

    def _results(
        self,
        call: Call,
        registers: list[Any],
        tensors: list[Any],
        casts: list[Placeholder],
        frame: Frame | None,
        watched_results: Sequence[Any] = (),
    ) -> Any:
        """What the call returns, with a node if it has gradients. A call that was watched has made the rest itself."""
        made: dict[int, Any] = dict(enumerate(tensors))  # by number
        if call.outputs:
            graph, sources = self._graph, tensors + casts
            edges = [source._edge if type(source := sources[i]) is Placeholder else source for i in call.sources]
            node = CallNode(graph, edges, [], self._recorder.origins.replayed)
            node.call = call
            for i, use in enumerate(call.outputs):
                cell = registers[use.register]
                node.made.append(cell.version.cell)
                if use.number in made:  # it was written in place
                    made[use.number]._edge = node, i
                else:
                    made[use.number] = placeholder(cell, use.layout, (node, i), graph.pending)  # type: ignore[arg-type]
                    if use.root < len(tensors) and (viewed := versioned(tensors[use.root])) is not None:
                        made[use.number]._viewed = viewed
        results = []
        for place, use in enumerate(call.script.results):
            if type(use) is Use and use.number not in made:
                own = watched_results[place] if watched_results else tensor_of(registers[use.register], use.layout)
                made[use.number] = own
            results.append(made[use.number] if type(use) is Use else use)
        if call.retained or call.saves:
            node.held = [registers[i] for i in call.retained]
            node.watched = [
                (number if real is made[number] else None, real, private.version(real))
                for number in call.watched
                if (real := versioned(made[number])) is not None
            ]
            if frame is not None:
                graph.saves_in(frame, node, call.saves)
        return results[0] if call.container is None else call.container(results)
