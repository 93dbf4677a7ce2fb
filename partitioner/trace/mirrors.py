"""Plain CPU copies that stay in step with our tensors, for whoever needs an address: numpy, or safetensors.

In eager those share the tensor's memory. Here an edit to a copy is carried over before the tensor is next
used, and the copy is refreshed after the tensor is written, for as long as someone holds it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from partitioner.runtime import private
from partitioner.runtime.buffers import Buffer
from partitioner.runtime.layout import Layout
from partitioner.runtime.staging import parts_of, stage
from partitioner.trace import contents
from partitioner.trace.storage import Cell, Keeper, Version
from partitioner.trace.tensor import Managed


@dataclass
class _Mirror:
    data: torch.Tensor  # the whole storage, as bytes
    shows: weakref.ref[Version]


class Mirrors:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._device = keeper, keeper.device
        self._mirrors: weakref.WeakKeyDictionary[Cell, _Mirror] = weakref.WeakKeyDictionary()

    def plain(self, tensor: Managed) -> torch.Tensor:
        cell = tensor._cell
        if cell.loan is not None:
            self._keeper.finish_all()
            with private.unrecorded():
                return self._device.user_tensor(cell.loan.view(tensor._layout).detach())
        self.refresh([cell])
        with private.unrecorded():
            if cell not in self._mirrors:
                layout = Layout.flat(torch.uint8, cell.latest.value.exact.nbytes)
                data = contents.download(self._device, cell.latest, layout, may_map=True)
                data.numpy()  # memory that numpy has seen is read and written at once, even inside a step
                self._mirrors[cell], cell.mirrored = _Mirror(data, weakref.ref(cell.latest)), True
            data = self._mirrors[cell].data
            return Buffer(private.storage(data), len(data)).view(tensor._layout).detach()

    def take_edits(self, cells: Iterable[Cell] | None = None) -> None:
        """Carry over what the user wrote to the copies, and forget the copies that nobody holds."""
        for cell, mirror in self._among(cells):
            with private.unrecorded():
                if mirror.shows() is cell.latest and self._ready(cell) and self._differs(cell, mirror):
                    edited = Version(cell, cell.version.value.exact)
                    stage(self._device, edited, mirror.data)
                    cell.version, cell.newer, mirror.shows = edited, None, weakref.ref(edited)
            if not private.aliases(mirror.data):
                del self._mirrors[cell]
                cell.mirrored = False

    def forget(self, cell: Cell) -> None:
        """Its copies keep the values that they have."""
        self._mirrors.pop(cell, None)
        cell.mirrored = False

    def refresh(self, cells: Iterable[Cell] | None = None) -> None:
        for cell, mirror in self._among(cells):
            if mirror.shows() is not cell.latest and (cell.latest.present or (cells and self._ready(cell))):
                with private.unrecorded():
                    contents.read_all(self._device, cell.latest, mirror.data)
                mirror.shows = weakref.ref(cell.latest)

    def _ready(self, cell: Cell) -> bool:
        self._keeper.sync([cell.latest])
        return cell.latest.present and cell.loan is None

    def _among(self, cells: Iterable[Cell] | None) -> list[tuple[Cell, _Mirror]]:
        chosen = list(self._mirrors) if cells is None else cells
        return [(cell, self._mirrors[cell]) for cell in chosen if cell.mirrored]

    def _differs(self, cell: Cell, mirror: _Mirror) -> bool:
        ours = contents.parts(self._device, cell.latest)
        return not all(map(torch.equal, parts_of(mirror.data), ours))
