"""Measure the scratch of each kind of op as it first runs on a GPU, and correct the model that plans use."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import replace

import torch

from partitioner.passes.ir.graph import Op
from partitioner.passes.ir.op_table import Scratch
from partitioner.passes.ir.program import Program
from partitioner.passes.ir.scratch import OF_A_CARD, ScratchModel, trial_of
from partitioner.runtime.backends.device import Device
from partitioner.runtime.machine.machine import Watch
from partitioner.runtime.spec.ops import LAUNCHES

# A guess that is too high by less is not worth a new plan.
MIN_TOLERANCE_BYTES, TOLERANCE_SHARE = 1 << 20, 256


class KernelTrials:
    """A device's model of scratch memory, with the corrections that its ops' first runs have made."""

    def __init__(self, device: Device | None) -> None:
        """Without a device it is for a card that is not here."""
        self._device = device
        self.model = ScratchModel(one_pass=device.updates_in_one_pass) if device else OF_A_CARD
        if device and device.native.type == "cuda":
            card = torch.cuda.get_device_properties(device.native)
            threads = card.multi_processor_count * card.max_threads_per_multi_processor
            self.model = replace(self.model, cuda=True, threads=threads)
        self._tried: set[Hashable] = set()
        self._unlimited: weakref.WeakKeyDictionary[Program, dict[int, Watch]] = weakref.WeakKeyDictionary()

    def watches(self, program: Program) -> dict[int, Watch]:
        """What to launch some of a program's steps inside, by their positions."""
        device = self._device
        if device is None or not self.model.cuda:
            return {}
        if program in self._unlimited:
            return self._unlimited[program]
        steps = {t: step for t, step in enumerate(program.steps) if not step.host}
        unlimited: dict[int, Watch] = {t: device.allocator.unlimited for t, s in steps.items() if runs_once(s.op)}
        self._unlimited[program] = unlimited
        alone = {t: step.op for t, step in steps.items() if not (step.joined or (t and program.steps[t - 1].joined))}
        first = {trial_of(op): t for t, op in reversed(alone.items()) if op.facts.scratch is not Scratch.STATED}
        new = (t for trial, t in first.items() if trial not in self._tried)
        return unlimited | {t: functools.partial(self._trial, device, alone[t]) for t in new}

    @contextlib.contextmanager
    def _trial(self, device: Device, op: Op) -> Iterator[None]:
        taken: list[int] = []
        limit = device.allocator.unlimited() if runs_once(op) else contextlib.nullcontext()
        with limit, device.allocator.measuring(taken, exactly=op.facts.foreign):
            yield
        self._tried.add(trial_of(op))
        tolerance = max(MIN_TOLERANCE_BYTES, device.limits.budget // TOLERANCE_SHARE)
        self.model = self.model.corrected(op, taken[0], tolerance)


def runs_once(op: Op) -> bool:
    """It may write an operand and then allocate, so that running it again after an error would be wrong."""
    coded = op.facts.update and op.scratch and any(ref.layout.dtype.itemsize == 1 for ref in op.refs)
    return bool(coded or (op.writes and (op.facts.foreign or op.target in LAUNCHES)))
