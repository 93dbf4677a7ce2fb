"""The expert axis. Every process records all the experts, each on the rows of the whole group, and keeps its own."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import torch

from partitioner.passes.ir.graph import Graph, Op, Phase, Ref, Value
from partitioner.passes.ir.op_info import ACCUMULATE, aten
from partitioner.passes.parallel.rewriting import Home, Rewriter, checks_one_gradient
from partitioner.passes.parallel.states import Owned, State, row
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.mesh import MAX, SUM, Channel, owner_of_expert
from partitioner.runtime.spec.ops import all_reduce, all_to_all, from_experts, mark, mark_expert, send, to_experts


class ExpertPass(Rewriter):
    """Keeps the ops of this process's experts, and turns each end of an exchange into an all-to-all."""

    def __init__(self, graph: Graph, channel: Channel, given: Mapping[int, State]) -> None:
        super().__init__(graph, channel, given)
        for name, state in given.items():
            if type(state) is Owned:
                self._give(name, state)

    def piece_of(self, value: Value, state: State) -> Value:
        return value

    def join(self, name: int, at: int) -> int:
        value = self.graph.values[name]
        data = self.temporary(row(torch.uint8, value.nbytes))
        self.values[data.value] = Value(value.nbytes, value.dtype, value.label)
        if self._is_here(self.state(name)):
            self.add_op(at, aten.clone.default, [Ref(self.local(name), data.layout)], [data])
        else:
            self.zeros(data)
        return self.collective(at, all_reduce, [SUM, [data]], [], [data.value])[0]

    def divide(self, op: Op) -> bool:
        if op.target in (to_experts, from_experts):
            self._exchange(op)
            return True
        if op.target is mark:
            return self._mark(op)
        owned = {name: state for name in op.reads if type(state := self.state(name)) is Owned}
        positions = {state.position for state in owned.values()}
        if len(positions) != 1 or op.target is send:  # each replica's next stage is waiting for it
            return False
        state = Owned(positions.pop(), any(state.routed for state in owned.values()))
        if checks_one_gradient(op):
            return self._check(op, state)
        if not self._may_stay(op, owned, state.routed):
            return False
        self.settle(op.reads)
        self._run_at(op, state)
        return True

    def _is_here(self, state: Owned) -> bool:
        return state.position == self.channel.position

    def _give(self, name: int, state: Owned) -> None:
        if self._is_here(state):
            self.homes[name] = Home(self.local(name), state)
        else:
            self._unmade.pop(name, None)
            self.homes[name] = Home(None, state)

    def _may_stay(self, op: Op, owned: Mapping[int, Owned], routed: bool) -> bool:
        """Whether the owner's own copies of the other operands will do. Each replica's activations are its own."""
        values = self.graph.values
        if any(values[old].lent or values[old].weight for old, _ in op.writes if old not in owned):
            return False
        others = [ref for ref in op.refs if ref.value not in owned]
        if op.phase is not Phase.FORWARD:  # a number there, such as the clip scale, is the same for all
            others = [ref for ref in others if any(ref.layout.stride) and ref.layout.shape != (1,)]
        if not others or op.facts.update:
            return True
        if op.phase is Phase.BACKWARD:
            return routed and op.target not in (ACCUMULATE, aten.add.Tensor)
        shapes = {ref.layout.shape for ref in op.refs if ref.value in owned}
        return routed or (bool(op.writes) and all(ref.layout.shape in shapes for ref in others))

    def _run_at(self, op: Op, state: Owned) -> None:
        """A number such as a norm goes to everyone, as a sum in which the others have zeros."""
        numbers = op.phase is not Phase.BACKWARD and not op.writes
        states = [
            ref and (SUM if numbers and not ref.layout.shape and ref.layout.dtype.is_floating_point else state)
            for ref in op.outputs
        ]
        for old, _ in op.writes:
            self._give(old, state)
        if self._is_here(state):
            refs = [Ref(self.local(ref.value), ref.layout) for ref in op.refs]
            self.emit_divided(op, refs, [r and (r.layout, s) for r, s in zip(op.outputs, states, strict=True)])
            return
        for drawing in self.only_draw(op) if op.random else ():
            self.emit(drawing)
        self.homes.update(dict.fromkeys(op.makes, Home(None, state)))
        for ref, result in zip(op.outputs, states, strict=True):
            if ref is not None and result is SUM:
                self.zeros(ref)
                self.homes[ref.value] = Home(ref.value, SUM)

    def _check(self, op: Op, state: Owned) -> bool:
        grad, flag, *scale = op.refs
        if self._is_here(state):
            return self.check_for_infinities(op, Ref(self.local(grad.value), grad.layout))
        if self.state(flag.value) not in (None, MAX) or self.values[flag.value].lent:
            return False
        self.settle(ref.value for ref in scale)
        after = dict(op.writes)
        self.homes[after[grad.value]] = Home(None, self.state(grad.value))
        self.homes[after[flag.value]] = Home(self.local(flag.value), MAX)
        return True

    def _mark(self, op: Op) -> bool:
        (old, new), weight = op.writes[0], op.args[1]
        states = self.state(old), self.state(weight.value)
        positions = {state.position if type(state) is Owned else None for state in states}
        if positions == {None}:
            return False
        if len(positions) > 1:
            raise UnsupportedError(
                f"{self.graph.values[weight.value].label or 'a weight'} gets gradients from an expert and from "
                "elsewhere, which the expert axis cannot add up. Use an expert's weights in that expert alone."
            )
        state = states[0]._replace(routed=False)
        self._give(old, state)
        self.homes[new] = Home(None, state)
        if self._is_here(state):
            self.emit_divided(op, [Ref(self.local(r.value), r.layout) for r in op.refs], [None], target=mark_expert)
        return True

    def _exchange(self, op: Op) -> None:
        """One message to each process. What an owner has is in order of source, and then of expert."""
        table, size, here = op.args[1], self.channel.size, self.channel.position
        owners = [Owned(owner_of_expert(expert, len(table[0]), size), True) for expert in range(len(table[0]))]
        own = [expert for expert, state in enumerate(owners) if self._is_here(state)]
        like = op.refs[0].layout
        width = like.shape[1]
        asked = [0] * size
        for state, count in zip(owners, table[here], strict=True):
            asked[state.position] += count * width
        served = [width * sum(counts[expert] for expert in own) for counts in table]
        middle = self.temporary(row(like.dtype, sum(served)), "routed tokens")

        def rows(name: int, first: int, count: int) -> Ref:
            return Ref(name, row(like.dtype, count * width, first))

        if op.target is to_experts:
            source = rows(self.whole(op.reads[0]), like.offset, like.shape[0])
            (arrived,) = self.collective(self.now, all_to_all, [asked, served, source], [middle])
            pairs = list(itertools.product(range(size), own))
            starts = dict(zip(pairs, _starts([table[s][e] * width for s, e in pairs]), strict=False))
            for expert, (result, state) in enumerate(zip(op.fresh, owners, strict=True)):
                self.homes[result] = Home(result if expert in own else None, state)
                if expert in own:
                    parts = [rows(arrived, starts[s, expert], table[s][expert]) for s in range(size)]
                    self.add_op(self.now, aten.cat.default, [parts], [self.flat(result)])
            return
        pieces = []
        for expert, (ref, state) in enumerate(zip(op.refs, owners, strict=True)):
            stays = type(self.state(ref.value)) is Owned and self.state(ref.value).position == state.position
            name = self.homes[ref.value].name if stays else self.whole(ref.value)
            if name is not None and expert in own:
                counts = [counts[expert] for counts in table]
                firsts = _starts([count * width for count in counts])
                pieces.append([rows(name, ref.layout.offset + f, c) for f, c in zip(firsts, counts, strict=False)])
        if pieces:
            self.add_op(self.now, aten.cat.default, [list(itertools.chain(*zip(*pieces, strict=True)))], [middle])
        else:
            self.zeros(middle)
        back = self.flat(self.add(self.values[op.fresh[0]]))
        self.homes[op.fresh[0]] = Home(self.collective(self.now, all_to_all, [served, asked, middle], [back])[0], None)


def _starts(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(sizes, initial=0))
