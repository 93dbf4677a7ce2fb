"""Keep a pipeline's stages busy across a sync that needs only a forward pass.

Python cannot record the next micro-batch until it has its value, so the forward passes go through the stages one at a
time. The backward passes need not. At each micro-batch's sync every stage runs its own stretch of an earlier one: the
last stage that of the latest, and the first stage that of the oldest. The rest stays staged. So each run is still one
graph that all the processes agree on, and no message is on its way between runs.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from partitioner.passes.ir.graph import Phase
from partitioner.trace.tape import Staged, Tape
from partitioner.trace.tensors.storage import Version


def left_for_later(tape: Tape, needed: Sequence[Version], modules: Mapping[str, int], stages: int) -> set[Staged]:
    """`modules` has the stages of the weights inside each module, as bits. A wrong one costs only time."""

    @functools.cache
    def last_stage(module: str) -> int:
        while module and module not in modules:
            module = module.rpartition(".")[0]
        return modules[module].bit_length() - 1 if modules.get(module) else stages - 1

    left: set[Staged] = set()
    unmade: set[Version] = set()
    unread: set[Version] = set()
    for age, unit in zip(range(len(tape.units) - 1, -1, -1), tape.units, strict=True):
        for op in unit.staged:
            overwritten = [old for old, _ in op.writes]
            early = op.phase is Phase.BACKWARD and last_stage(op.origin[0]) < stages - age
            if early or not (unmade.isdisjoint(op.reads) and unread.isdisjoint(overwritten)):
                if op.random or any(old.value.weight or old.value.lent for old in overwritten):
                    return set()  # others could see that it has not run
                left.add(op)
                unmade.update(op.makes)
                unread.update(op.reads)
    return left if unmade.isdisjoint(needed) else set()
