"""A backward pass through replayed calls, in the order of autograd's engine: the latest call first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from partitioner.passes.ir.graph import Phase
from partitioner.passes.ir.op_info import aten
from partitioner.runtime import private, private_autograd
from partitioner.trace.replay import gradients, player
from partitioner.trace.replay.gradients import PassedGradient, users_code
from partitioner.trace.replay.graph import DeferredGraph
from partitioner.trace.replay.library import Library
from partitioner.trace.replay.nodes import CallNode, DeferredNode, Watched, behind
from partitioner.trace.replay.observer import Observer
from partitioner.trace.replay.redo import anchor, redoing
from partitioner.trace.replay.scripts import Backward, Script, Use
from partitioner.trace.tensors.attachments import after_hooks
from partitioner.trace.tensors.tensor import Managed

_BACKWARD = Phase.BACKWARD
Passed = Sequence[tuple[int, PassedGradient]]  # each with the slot that it is for


class _Inside(torch.autograd.Function):
    """Runs a function as a backward pass, so that hooks and the recorder find themselves in one."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, work: Callable[[], None]) -> torch.Tensor:
        ctx.work = work
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[None, None]:
        vars(ctx).pop("work")()
        return None, None


def root_that_runs(work: Callable[[], None]) -> torch.Tensor:
    with private_autograd.building_a_graph():
        return _Inside.apply(anchor(), work)  # type: ignore[no-any-return, no-untyped-call]


class BackwardPass:
    """One call of `backward`, from some outputs of replayed calls."""

    def __init__(self, graph: DeferredGraph, library: Library, roots: Sequence[Any], retain: bool) -> None:
        self._graph, self._library, self._recorder = graph, library, graph.recorder
        self._roots, self._retain = roots, retain
        self._nodes = behind([node for node, _ in roots])
        self._leaves: dict[int, Managed] = {}  # by id
        self._waiting: dict[int, int] = {}  # the slots that have yet to pass each of them a gradient
        for node in self._nodes:
            for edge in node.edges:
                if type(edge) is not tuple:
                    self._leaves[id(edge)] = edge
                    self._waiting[id(edge)] = self._waiting.get(id(edge), 0) + 1
        self._sums: dict[Any, PassedGradient] = {}  # by edge, or by a leaf's id
        self._setting: Hashable = None
        self._heard: DeferredNode | None = None  # whose hooks have made the graph catch up

    def obstacle(self) -> str:
        """Why only autograd itself can run it, if so."""
        if any(node.held is None for node in self._nodes):
            return "a second backward pass"
        if any(map(private_autograd.has_accumulator, self._leaves.values())):
            return "a weight that is part of another graph too"
        if frames := {node.frame for node in self._nodes if node.frame}:
            hooked = any(map(any, map(private_autograd.hooks_of, self._leaves.values())))
            if hooked or any(node.hooks or _written_since(node.watched) for node in self._nodes):
                return "a hook or a write, beside a checkpoint,"
            if not all(frame.is_repeatable() for frame in frames):
                return "a checkpointed function that must run again"
        return ""

    def run(self, gradient: torch.Tensor) -> None:
        with private.unrecorded():
            one = anchor().detach()
        roots, replicas = [root_that_runs(functools.partial(self.run_here, [gradient]))], self._recorder.replicas
        run = functools.partial(private_autograd.run_backward, roots, [one])
        replicas.backward(run, (), create_graph=False) if replicas else run()

    def run_here(self, given: Sequence[torch.Tensor | None]) -> None:
        """Inside a pass of autograd's engine, with a gradient for each root."""
        graph, nodes, origins = self._graph, self._nodes, self._recorder.origins
        with private.no_function_modes(), graph.lock:
            self._sums.update(
                {r: gradients.gradient_of(g) for r, g in zip(self._roots, given, strict=True) if g is not None}
            )
            for gradient in self._sums.values():
                gradient.held = True
            graph.served += sum([bool(node.held) for node in nodes])
            graph.due = nodes
            if self._recorder.replicas is not None:
                self._recorder.replicas.reach(self._leaves.values())
            try:
                while nodes and not graph.real_edges:
                    origins.replayed = nodes[-1].origin
                    if nodes[-1].hooks and self._hear(nodes[-1]):
                        break
                    self._through(nodes[-1])
                    nodes.pop()
                    self._recorder.keep_short()
                if graph.real_edges:
                    self._hand_over()
            finally:
                origins.replayed, graph.due, graph.real_edges = None, [], {}
                self._sums.clear()
                nodes.clear()

    def _hear(self, node: DeferredNode) -> bool:
        """Run the hooks on its outputs. Returns whether one of them has made the graph catch up."""
        hooks, node.hooks = node.hooks or {}, None  # autograd's node must not run them again in this pass
        try:
            for output, own in hooks.items():
                if (gradient := self._hooked(own, self._sums.pop((node, output), None))) is not None:
                    self._sums[node, output] = gradient
        finally:
            node.hooks = hooks
        if self._graph.real_edges:
            self._heard = node
        return self._heard is not None

    def _hand_over(self) -> None:
        """The user's code has needed autograd's own graph, and may have changed it. So autograd runs the rest."""
        edges, self._graph.due = self._graph.real_edges, []
        roots = [edges[key] if type(key) is tuple else self._leaves[key] for key in self._sums]
        with users_code(self._recorder, self._graph.lock):
            if roots:
                private_autograd.run_backward(roots, [one.tensor() for one in self._sums.values()], self._retain)
            for output, hooks in ((self._heard and self._heard.hooks) or {}).items():  # for a later pass
                edge = edges[self._heard, output]
                edge.node.register_prehook(functools.partial(_as_tensor_hooks, hooks, edge.output_nr))

    def _through(self, node: DeferredNode) -> None:
        sums, edges = self._sums, node.edges
        given = [sums.pop((node, i), None) for i in range(len(node.made))]
        scripted = type(node) is CallNode
        # What a `Function` has saved as it is, autograd checks if that is read.
        if node.watched and _written_since([item for item in node.watched if scripted or item[0] is None]):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor that {node.described()[0][1]} had saved, at {node.origin[1]}"
            )
        if type(node) is CallNode:
            passed = self._by_script(node, given) if any(given) else ()
        else:
            passed = self._by_the_user(node, given)
        if not self._retain and node.frees():
            node.free()
        for slot, gradient in passed:
            edge = edges[slot]
            key = edge if type(edge) is tuple else id(edge)
            sums[key] = self._add(sums[key], gradient) if key in sums else gradient
        slots = [slot for slot, edge in enumerate(edges) if type(edge) is not tuple]
        if len(slots) > 1:  # each arrives when the last of its gradients has
            order = {slot: place for place, (slot, _) in enumerate(passed)}
            slots.sort(key=lambda slot: order.get(slot, len(passed)))
        for slot in slots:
            key = id(edges[slot])
            self._waiting[key] -= 1
            if not self._waiting[key] and not self._graph.real_edges:
                self._arrive(edges[slot], sums.pop(key, None))

    def _hooked(self, hooks: Any, gradient: PassedGradient | None) -> PassedGradient | None:
        self._setting = None
        with users_code(self._recorder, self._graph.lock):
            return gradients.through_hooks(list(hooks.values()), gradient)

    def _arrive(self, leaf: Managed, gradient: PassedGradient | None) -> None:
        before, after = private_autograd.hooks_of(leaf)
        if before:
            gradient = self._hooked(before, gradient)
        if gradient is not None and leaf.requires_grad:
            shared = gradient.held or any(one is gradient or one.base is gradient for one in self._sums.values())
            gradients.accumulate(self._recorder, self._graph.lock, leaf, gradient, shared)
            self._setting = None if after else self._setting

    def _settings(self) -> Hashable:
        """Only the user's code can change them."""
        self._setting = self._setting or self._library.setting()
        return self._setting

    def _add(self, one: PassedGradient, other: PassedGradient) -> PassedGradient:
        key = self._settings(), one.layout, other.layout
        script = self._library.find(key)
        if script is None:
            with Observer(self._recorder, [one.tensor(), other.tensor()]) as observer:
                total = aten.add.Tensor(*observer.tensors)
            observer.script.results = [observer.uses[id(total)]]
            if one.layout and other.layout:
                self._library.keep(key, observer.script, observer.script)
            return gradients.gradient_of(total)
        registers = [one.register, other.register]
        player.play(self._recorder, script, registers, _BACKWARD)
        return PassedGradient(registers[-1], script.results[0].layout)

    def _by_script(self, node: CallNode, given: list[PassedGradient | None]) -> Passed:
        key = self._settings(), *[gradient and (gradient.layout or ()) for gradient in given]
        known = node.call.backwards.get(key)
        incoming = [gradient for gradient in given if gradient]
        if known is None or self._library.verifies:
            known, registers = self._learn(node, given, key)
        else:
            registers = [*(node.held or ()), *[gradient.register for gradient in incoming]]
            player.play(self._recorder, known.script, registers, _BACKWARD)
        made = dict(enumerate(incoming))  # by number
        for use in known.script.results:
            if use.number not in made:
                base = made.get(use.root)
                made[use.number] = PassedGradient(registers[use.register], use.layout, base and (base.base or base))
        return [(slot, made[use.number]) for slot, use in zip(known.slots, known.script.results, strict=True)]

    def _learn(self, node: CallNode, given: list[PassedGradient | None], key: Hashable) -> tuple[Backward, list[Any]]:
        """Let autograd run this one call's backward pass, and watch."""
        with redoing(self._recorder) as redo:
            real = _RealPass(node, redo)
        observer, retained = Observer(self._recorder), node.call.retained
        observer.registers = len(retained)
        tensors = [gradient.tensor() if gradient else None for gradient in given]
        for tensor in tensors:
            if tensor is not None:
                observer.know(tensor)
        for tensor, register in redo.registers.values():
            if register in retained:
                observer.know(tensor, retained.index(register))
        with observer:
            passed = real.run(tensors)
        script = observer.script
        script.reusable &= all(id(t) in observer.uses for _, t in passed) and all(g.layout for g in given if g)
        script.results = [observer.uses.get(id(tensor)) or observer.know(tensor) for _, tensor in passed]
        learned = Backward(script, tuple([slot for slot, _ in passed]))
        if (known := node.call.backwards.get(key)) is not None:
            self._library.compare(known.script, script, known.slots == learned.slots)
        elif script.reusable:
            node.call.backwards[key] = learned
        return learned, _registers(observer, script)

    def _by_the_user(self, node: DeferredNode, given: list[PassedGradient | None]) -> Passed:
        """A custom `Function`, whose own backward pass always runs."""
        with redoing(self._recorder) as redo:
            real = _RealPass(node, redo)
        ours = [gradient.tensor() if gradient else None for gradient in given]
        known = {id(t): gradient for t, gradient in zip(ours, given, strict=True) if gradient}
        self._setting = None
        with users_code(self._recorder, self._graph.lock):
            passed = real.run(ours)
        tensors = {id(t): t for t in (*ours, *(tensor for _, tensor in passed)) if t is not None}
        keys = [(slot, id(tensor)) for slot, tensor in passed]
        del real, ours, passed
        back = gradients.taken_back(tensors, known)
        return [(slot, back[key]) for slot, key in keys]


class _RealPass:
    """Autograd's own nodes for one call, cut off from the rest."""

    def __init__(self, node: DeferredNode, redo: Any) -> None:
        inputs = node.stand_ins(redo)
        ends = {tensor.grad_fn: slot for slot, tensor in enumerate(inputs)}
        self._outputs = node.redo(redo, inputs, lasting=False)
        self._passed: list[tuple[int, torch.Tensor]] = []
        seen, due = set(ends), [tensor.grad_fn for tensor in self._outputs]
        while due:
            if (one := due.pop()) is not None and one not in seen:
                seen.add(one)
                following = [next_node for next_node, _ in one.next_functions]
                due += following
                if slots := {i: ends[other] for i, other in enumerate(following) if other in ends}:
                    one.register_hook(functools.partial(_take, self._passed, slots))

    def run(self, given: Sequence[Any]) -> list[tuple[int, torch.Tensor]]:
        pairs = [(output, tensor) for output, tensor in zip(self._outputs, given, strict=True) if tensor is not None]
        if not pairs:  # a `Function` is still called, with zeros
            with private_autograd.building_a_graph():
                pairs = [(_Nothing.apply(self._outputs[0]), anchor().detach())]  # type: ignore[no-untyped-call]
        private_autograd.run_backward(*zip(*pairs, strict=True))
        passed, self._passed[:] = list(self._passed), []  # autograd's nodes keep that list
        return passed


class _Nothing(torch.autograd.Function):
    """Leads to a tensor, and passes it no gradient."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor) -> torch.Tensor:
        return anchor().detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        return None


def _take(passed: list[Any], slots: dict[int, int], results: Sequence[Any], _: Any) -> tuple[Any, ...]:
    passed += [(slot, results[i]) for i, slot in slots.items() if results[i] is not None]
    return tuple([None if i in slots else result for i, result in enumerate(results)])


def _registers(observer: Observer, script: Script) -> Any:
    """Those of a script's results, as playing it would have left them."""
    tensors: dict[Use, Any] = {use: observer.tensors[use.number] for use in script.results}
    return {use.register: tensor if use.layout is None else tensor._cell for use, tensor in tensors.items()}


def _written_since(watched: Sequence[Watched]) -> bool:
    return any([private.version(tensor) != version for _, tensor, version in watched])


def _as_tensor_hooks(hooks: Any, output: int, grads: tuple[Any, ...]) -> tuple[Any, ...]:
    return *grads[:output], after_hooks(hooks.values(), grads[output]), *grads[output + 1 :]
