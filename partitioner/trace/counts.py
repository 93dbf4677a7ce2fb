"""Optimizers' step counts. Our kernels take them as numbers, but `fused` and `capturable` keep them on the device."""

from __future__ import annotations

import weakref

import torch

from partitioner.passes.ir.op_info import aten
from partitioner.runtime import private
from partitioner.trace.journal import Journal
from partitioner.trace.tape import Tape
from partitioner.trace.tensors.ownership import Ownership
from partitioner.trace.tensors.storage import Version
from partitioner.trace.tensors.tensor import Managed


class Counts:
    """Remembers what each version of such a count holds, so that reading it is no sync."""

    def __init__(self, tape: Tape, journal: Journal, ownership: Ownership) -> None:
        self._tape, self._journal, self._ownership = tape, journal, ownership
        self._known: weakref.WeakKeyDictionary[Version, float] = weakref.WeakKeyDictionary()

    def advance(self, steps: list[torch.Tensor]) -> list[float]:
        """Add one to each, and return what they then hold."""
        with private.unrecorded():
            if all(type(t) is torch.Tensor and t.is_cpu and self._ownership.lent_cell(t) is None for t in steps):
                self._journal.save_scalars(steps)
                return [step.add_(1).item() for step in steps]
        versions = list(map(_own_version, steps))
        if not all(version in self._known for version in filter(None, versions)):
            zeros = (record for record in self._tape.waiting() if record.signature.target is aten.zeros.default)
            self._known.update((record.makes[0], 0.0) for record in zeros)
        before = [self._known[v] if v and v in self._known else float(t) for t, v in zip(steps, versions, strict=True)]
        private.foreach("add_")(steps, 1)
        after = [count + 1 for count in before]
        self._known.update((v, count) for v, count in zip(map(_own_version, steps), after, strict=True) if v)
        return after


def _own_version(step: torch.Tensor) -> Version | None:
    """None if it could be written without a new version, or its storage holds other numbers too."""
    if not isinstance(step, Managed) or step._cell.loan is not None or step._cell.mirrored:
        return None
    version = step._cell.version
    return version if version.nbytes == step._layout.dtype.itemsize else None
