"""Keep attention's operands and results by head while they wait off the device.

Models lay them out by token, so one head is a short run in each token, and CUDA would have the CPU gather those. Each
gets a twin that is laid out by head. The copies between the two join the stretches on either side of attention, so
they happen on the device, a window at a time, and only the twin is ever whole.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from partitioner.passes.ir.graph import Op, Phase, Ref
from partitioner.passes.ir.program import Program, Step, without_unread
from partitioner.passes.tiling.attention import ALONG, relayout, results_of
from partitioner.passes.tiling.builder import Builder
from partitioner.runtime.spec.tensor_layout import TensorLayout


class Twins:
    """The twin of each view that attention has of a value."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._of: dict[Ref, Ref] = {}

    def restated(self, op: Op) -> Op:
        """The same op, on twins. It can then run only in tiles, whose kernels lay out their results as they please."""
        names, results = op.facts.arguments, results_of(op)
        args = [self._twin(arg) if name in ALONG else arg for name, arg in zip(names, op.args, strict=False)]
        outputs = [self._twin(ref) if ref and ref in results and self._fills(ref) else ref for ref in op.outputs]
        return replace(op, args=tuple(args), outputs=tuple(outputs))

    def _fills(self, ref: Ref) -> bool:
        view = ref.layout
        return view.dense and not view.offset and view.end_bytes == self._builder.values[ref.value].nbytes

    def _twin(self, ref: Ref) -> Ref:
        view, value = ref.layout, self._builder.values[ref.value]
        by_token = 1 not in view.shape[1:3] and 0 not in view.stride and view.stride[1] < view.stride[2]
        if by_token and not (value.lent or value.weight) and ref not in self._of:
            self._of[ref] = self._builder.temporary(TensorLayout.contiguous(view.dtype, view.shape), value.label)
        return self._of.get(ref, ref)

    def copies(self, op: Op, restated: Op) -> tuple[list[Op], list[Op]]:
        """Those that make its operands' twins, and those that make its results from theirs."""
        given = zip(op.refs, restated.refs, strict=True)
        made = zip(filter(None, restated.outputs), filter(None, op.outputs), strict=True)
        before, after = ([_copy(op, *pair) for pair in pairs if pair[0] != pair[1]] for pairs in (given, made))
        return before, after


def _copy(like: Op, source: Ref, result: Ref) -> Op:
    return Op(-1, *relayout(source, result), (), like.phase, like.module, like.source, like.flags, covers=())


def with_twins(program: Program, twins: Twins, restated: Mapping[Op, Op]) -> Program:
    """A twin is made as soon as its value is. Backward makes a result again from its twin, so that one is saved."""
    steps: list[Step] = []
    added: defaultdict[int, list[Step]] = defaultdict(list)  # before each step
    made_at: dict[int, int] = {}  # the step after the latest that made it
    fresh_since: dict[int, int] = {}  # of a twin: the same, for the value that it has the bytes of
    remakes: dict[int, Op] = {}
    for step in program.steps:
        op, now = restated.get(step.op, step.op), len(steps)
        before, after = twins.copies(step.op, op) if step.op in restated else ([], [])
        for copy in before:
            (source,), (twin,) = copy.reads, copy.fresh
            if fresh_since.get(twin) != (since := made_at.get(source, -1)):
                added[now if since < 0 else since].append(Step(copy))
                fresh_since[twin] = since
        if step.again or op.phase is not Phase.FORWARD:
            added[now] += [Step(remakes.pop(name), again=True) for name in op.reads if name in remakes]
        steps.append(step._replace(op=op))
        made_at.update(dict.fromkeys(step.op.makes, now + 1))
        for name in step.op.makes:
            remakes.pop(name, None)
        for copy in after:
            added[now + 1].append(Step(copy))
            fresh_since[copy.reads[0]] = now + 1
            if op.phase is Phase.FORWARD and not step.again and copy.fresh[0] not in program.live:
                remakes[copy.fresh[0]] = copy
    merged = [step for at in range(len(steps) + 1) for step in (*added[at], *steps[at : at + 1])]
    copies = {step.op for some in added.values() for step in some}
    return replace(program, steps=without_unread(merged, program.live, lambda step: step.op in copies))
