"""Turn a graph and a policy into a straight line of steps, with recomputation and quantization written out.

A dropped value keeps its recipe until it is dead, and is computed before anything the recipe reads is
overwritten.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import replace

import torch

from partitioner.passes.constants import MAX_BLOCK_OPS
from partitioner.passes.ir.graph import TEMPORARY, Graph, Op, Phase, Ref, Value, packed
from partitioner.passes.ir.op_info import LOOKUP
from partitioner.passes.ir.op_table import Flops
from partitioner.passes.ir.policy import Leave, Places, Policy
from partitioner.passes.ir.program import Program, Step, copy_dtype
from partitioner.runtime.spec.coding import packed_bytes
from partitioner.runtime.spec.ops import dequantize, quantize
from partitioner.runtime.spec.tensor_layout import TensorLayout, rounded


def sequence(graph: Graph, places: Places, policy: Policy, room: int) -> Program:
    return _Sequencer(graph, places, policy, room).run()


def packer(name: int, values: MutableMapping[int, Value], module: str) -> Op:
    """The op that makes a value's packed twin, which it adds to `values`."""
    value = values[name]
    wide = TensorLayout.flat(value.dtype, value.nbytes)
    values[packed(name)] = Value(packed_bytes(wide.numel, wide.dtype), torch.uint8, value.label)
    small = Ref(packed(name), TensorLayout.flat(torch.uint8, values[packed(name)].nbytes))
    return Op(-1, quantize, (Ref(name, wide),), {}, (small,), module=module)


def unpacker(name: int, values: Mapping[int, Value]) -> Op:
    wide = TensorLayout.flat(values[name].dtype, values[name].nbytes)
    small = Ref(packed(name), TensorLayout.flat(torch.uint8, values[packed(name)].nbytes))
    return Op(-1, dequantize, (small, wide.numel, wide.dtype), {}, (Ref(name, wide),), phase=Phase.BACKWARD)


def decodings(graph: Graph) -> dict[int, Op]:
    """What forward makes from quantized weights alone, each with the last op of forward that reads it.

    They are several times the size of their codes and cheap to make again, so they are never moved off the device.
    """
    from_weights = {name for name, value in graph.values.items() if value.weight and name not in graph.producer}
    coded = {name for name in from_weights if graph.values[name].dtype.itemsize == 1}
    last_readers: dict[int, Op] = {}
    for op in graph.ops if coded else ():
        if op.phase is Phase.FORWARD:
            last_readers |= {name: op for name in op.reads if name in coded and name in graph.producer}
            if op.replay and not (op.random or op.writes) and from_weights.issuperset(op.reads):
                from_weights.update(op.makes)
                coded.update(() if coded.isdisjoint(op.reads) else op.makes)
    return last_readers


class _Sequencer:
    """Walks a graph, and makes each operand exist just before the step that reads it."""

    def __init__(self, graph: Graph, places: Places, policy: Policy, room: int) -> None:
        self.graph, self.places, self.policy, self.room = graph, places, policy, room
        self.values = dict(graph.values)
        self.have = set(places)  # whether or not anyone still needs them
        self.ran = {op for op in graph.ops if op.done}
        self.missing = {name for op in self.ran for name in op.makes} - self.have
        self.position = graph.position
        self.last_read = {name: i for i, op in enumerate(graph.ops) if not op.done for name in op.reads}
        self.on_host = {name for name, place in places.items() if not place.device}
        self.decodings = decodings(graph)
        self.steps: list[Step] = []
        self.early: list[Step] = []
        self.recomputed: list[int] = []
        self.now = 0

    def run(self) -> Program:
        graph = self.graph
        for self.now, op in enumerate(graph.ops):
            if not op.done:
                self._ensure(op.reads)
                self._emit(op, again=False)
                self.ran.add(op)
                self._leave(op)
                if self.policy.windows and op.facts.flops is Flops.ATTENTION and op.facts.backward:
                    self._forget_recomputed()
        self.now = len(graph.ops)
        self._ensure(sorted(graph.needed))
        # A pass's temporary does not outlast its schedule, so no recipe may start from one.
        lasting = {name for name in self.have if name < TEMPORARY}
        if len(lasting) < len(self.have) and (dropped := sorted(graph.live - self.have)):
            self._ensure([name for name in dropped if self._recipe([name], set(), lasting) is None])
            lasting = {name for name in self.have if name < TEMPORARY}
        live = set(graph.live & self.have)
        recipe = self._recipe(graph.live - self.have, live, lasting)
        assert recipe is not None, "a live value has no recipe"
        recipes = tuple(index for op in recipe if op.index >= 0 for index in op.completes or (op.index,))
        steps = (*self.early, *self.steps)
        begins = bool(self.steps) and self.steps[0].op.phase is Phase.FORWARD
        program = Program(self.values, steps, frozenset(live), graph.deliver, recipes, self.policy.away)
        lingering = self.policy.lingering if begins else frozenset()
        program = replace(program, visiting=self._visiting(), resident=self._resident(live))
        return replace(program, lingering=lingering, written_back=self.policy.written_back & live)

    def _crowded(self) -> bool:
        return sum([self.graph.sizes.get(name, 0) for name in self.places]) > self.room

    def _visiting(self) -> frozenset[int]:
        """Without a plan for them, inputs that are off the device are taken to stay so, if not all of them fit."""
        policy = self.policy
        if policy.solved or policy.placed or not self._crowded():
            return policy.evicted
        return frozenset(name for name, place in self.places.items() if not place.device)

    def _resident(self, live: set[int]) -> frozenset[int]:
        policy = self.policy
        hosted = {name for name, place in self.places.items() if place.host and not place.disk and name in live}
        if not hosted or not (policy.solved or policy.placed):
            return frozenset()
        leaving = {name for leaves in policy.leaves.values() for name, _ in leaves}
        hosted -= leaving | policy.away | policy.evicted | policy.lingering
        return frozenset(name for name in hosted if name >= 0 and self.values[name].weight)

    def _emit(self, op: Op, again: bool) -> None:
        assert not op.folded, "a value that runs in chunks is needed whole"
        for old, _ in op.writes:
            self._protect(old)
        host = self._on_host(op)
        copy = self.policy.copies.get(op.index)
        step = Step(op, host, again, copy=copy if host and op.facts.update else None)
        given = all(name in self.places and name not in self.graph.producer for name in op.reads)
        if host and given and op.phase is Phase.FORWARD and op.target is not LOOKUP and not again:
            # A cast of a weight goes first, so that its transfer can be early too.
            dtype = copy_dtype(self.graph, op)
            had = self.places[op.reads[0]].copy if dtype else None
            keeps = dtype is not None and had is None and copy is dtype
            self.early.append(step._replace(reuse=had is not None and had is dtype, copy=copy if keeps else None))
        else:
            self.steps.append(step)
        for old, _ in op.writes:
            self.have -= {old, packed(old)}
            self.missing.add(old)
        self.have.update(op.makes)
        self.recomputed += op.makes if again else ()
        self.missing.difference_update(op.makes)
        if host:
            self.on_host.update(op.makes)
        else:
            self.on_host.difference_update(op.reads)

    def _on_host(self, op: Op) -> bool:
        if not op.movable:
            return False
        if op.index in self.policy.host_ops or self.graph.working_set(op) > self.room:
            return True
        if op.on_few_rows and op.reads[0] in self.on_host and not self.policy.solved:
            return True
        # Without a solver, an update or a norm goes to its data rather than the reverse.
        state = [old for old, _ in op.writes[op.facts.update :]]
        if not state and op.phase is Phase.UPDATE and op.facts.norm:
            state = list(op.reads)
        return not (self.policy.solved or self.policy.placed) and bool(state) and self.on_host.issuperset(state)

    def _leave(self, op: Op) -> None:
        swaps = []
        leaves = self.policy.leaves.get(op.index, ())
        if self.decodings and not self.policy.solved:
            leaves += tuple((name, Leave.DROP) for name in op.reads if self.decodings.get(name) is op)
        for name, how in leaves:
            if name not in self.have or self.values[name].lent:
                continue
            if how is Leave.SWAP and name not in self.decodings:
                swaps.append(name)
            elif name in self.graph.needed and self.last_read.get(name, -1) <= self.now:
                continue
            elif how is Leave.PACK:
                self._pack(name, op)
            else:
                self._drop(name)
        for name in swaps:  # after the step that has just read it, made it, or made something from it again
            for t in range(len(self.steps) - 1, max(len(self.steps) - MAX_BLOCK_OPS, 0) - 1, -1):
                if name in (step := self.steps[t]).op.reads or name in step.op.makes:
                    self.steps[t] = step._replace(swaps=(*step.swaps, name))
                    break

    def _drop(self, name: int) -> None:
        self.have.discard(name)
        if self._recipe([name], set()) is None:
            self.have.add(name)
        else:
            self.missing.add(name)

    def _forget_recomputed(self) -> None:
        """Attention parts two stretches, so what the first has recomputed would have to wait whole for the second."""
        for name in self.recomputed:
            if name in self.have and name not in self.graph.needed:
                self._drop(name)
        self.recomputed = []

    def _pack(self, name: int, after: Op) -> None:
        value = self.values[name]
        nbytes = packed_bytes(value.nbytes // value.dtype.itemsize, value.dtype)
        if name >= TEMPORARY or name in self.graph.needed or value.size + rounded(nbytes) > self.room:
            return
        self._emit(packer(name, self.values, after.module), again=False)
        self.have.discard(name)

    def _recipe(self, names: Iterable[int], inputs: set[int], have: set[int] | None = None) -> list[Op] | None:
        """The ops that would remake `names`, in order, or None. What they start from is added to `inputs`."""
        found: dict[Op, Op] = {}
        unpackers, have = [], self.have if have is None else have
        todo, seen = list(names), set()
        while todo:
            name = todo.pop()
            if name in seen:
                continue
            seen.add(name)
            op = self.graph.producer.get(name)
            if name in have:
                inputs.add(name)
            elif packed(name) in have:
                inputs.add(packed(name))
                unpackers.append(unpacker(name, self.values))
            elif op in self.ran and op.replay and name in op.replay.makes and not self.values[name].lent:
                found[op] = op.replay
                todo += op.replay.reads
            else:
                return None
        return unpackers + [found[op] for op in sorted(found, key=self.position.__getitem__)]

    def _ensure(self, names: Iterable[int]) -> None:
        absent = [name for name in names if name not in self.have]
        if absent:
            recipe = self._recipe(absent, set())
            assert recipe is not None, "a needed value has no recipe"
            for op in recipe:
                self._emit(op, again=True)

    def _protect(self, old: int) -> None:
        """Compute whatever could not be recomputed once `old` is overwritten."""
        dependents: set[int] = set()
        todo = [old]
        while todo:
            for reader in self.graph.readers.get(todo.pop(), ()):
                if reader.replay and reader in self.ran:
                    found = self.missing.intersection(reader.replay.makes) - dependents
                    dependents |= found
                    todo += found
        wanted = [n for n in sorted(dependents) if n in self.graph.live or self.last_read.get(n, -1) > self.now]
        if wanted:
            self.have.discard(old)
            stranded = [name for name in wanted if self._recipe([name], set()) is None]
            self.have.add(old)
            self._ensure(stranded)
