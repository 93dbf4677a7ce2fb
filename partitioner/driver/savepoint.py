"""Run real steps, and then put back everything that they wrote.

A tensor is copied when it is first about to change. Ours go to the disk, so that they take none of either budget.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import torch

from partitioner.driver.owner import Owner
from partitioner.runtime import private
from partitioner.runtime.machine.staging import read_parts, stage_parts
from partitioner.runtime.memory.buffers import Buffer
from partitioner.trace.tensors.storage import Cell, Version, Watcher


class _Savepoint(Watcher):
    """Copies each tensor before its first change, so that it can be put back."""

    def __init__(self, owner: Owner) -> None:
        self.device = owner.device
        self.cells: dict[Cell, tuple[Version, bool]] = {}
        self.plain: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._new: weakref.WeakSet[Cell] = weakref.WeakSet()

    def before_change(self, cell: Cell) -> None:
        version = cell.version
        if cell in self._new or cell in self.cells or not version.present:
            return
        if cell.loan is not None:
            return self.before_write(cell.loan.storage)
        copy = Version(cell, version.value)
        with private.unrecorded():
            self.device.disk.file.reserve(version.nbytes)
            parts = read_parts(self.device, version, 0, version.nbytes) if version.nbytes else ()
            stage_parts(self.device, copy, parts, to_disk=True)
        self.cells[cell] = copy, cell.was_coded

    def before_write(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.plain:
            with private.unrecorded():
                data = Buffer(storage, storage.nbytes()).raw()
                self.plain[id(storage)] = data, data.to("cpu", copy=True)

    def on_parameter(self, param: torch.Tensor) -> None:
        if param.is_leaf:
            with private.unrecorded():
                self.gradients.setdefault(id(param), (param, param.grad))

    def on_result(self, cell: Cell) -> None:
        self._new.add(cell)

    def restore(self) -> None:
        for cell, (version, was_coded) in self.cells.items():
            cell.version, cell.was_coded = version, was_coded
        for data, saved in self.plain.values():
            data[: len(saved)].copy_(saved)
        for param, gradient in self.gradients.values():
            param.grad = gradient


@contextlib.contextmanager
def savepoint(owner: Owner) -> Iterator[None]:
    """Covers tensors, default generators, optimizers and schedulers. Other Python state stays as the steps left it."""
    recorder = owner.recorder
    owner.finish_all()
    owner.drain()
    states = [(g, g.get_state()) for g in (torch.default_generator, recorder.stream.generator)]
    saved = recorder.lossy.watcher = _Savepoint(owner)
    start = recorder.journal.kept_since = recorder.tape.tick()
    try:
        yield
    finally:
        recorder.lossy.watcher, recorder.journal.kept_since = Watcher(), None
        owner.device.streams.catch_up()
        with private.unrecorded():
            recorder.journal.roll_back(start, {})
            saved.restore()
        recorder.mirrors.refresh()
        for generator, state in states:
            generator.set_state(state)
