"""State dicts: plain CPU tensors that stay in step with the weights, as eager's do.

Eager's state dict shares the weights' memory. Ours holds a copy, which safetensors and `torch.save` can read.
While someone holds it, edits to it are carried over before the weight is used, and it is refreshed afterwards.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from partitioner.runtime import private
from partitioner.runtime.buffers import Buffer
from partitioner.runtime.device import Device
from partitioner.runtime.layout import Layout
from partitioner.trace.storage import Cell, Version
from partitioner.trace.tensor import Managed


@dataclass
class _Mirror:
    data: torch.Tensor  # the whole storage, as bytes
    shows: weakref.ref[Version]


class Mirrors:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._mirrors: weakref.WeakKeyDictionary[Cell, _Mirror] = weakref.WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._mirrors)

    def plain(self, tensor: Managed) -> torch.Tensor:
        cell = tensor._cell
        with private.unrecorded():
            if cell.loan is not None:
                return self._device.user_tensor(cell.loan.view(tensor._layout))
            if cell not in self._mirrors:
                self._mirrors[cell] = _Mirror(self._bytes(cell), weakref.ref(cell.version))
            data = self._mirrors[cell].data
            return Buffer(private.storage(data), len(data)).view(tensor._layout)

    def edited(self, cells: Iterable[Cell] | None = None) -> list[tuple[Cell, torch.Tensor]]:
        """The cells whose copies the user has written to, with the new bytes. Forgets copies that nobody holds."""
        found = []
        with private.unrecorded():
            for cell, mirror in self._among(cells):
                if mirror.shows() is cell.version and not torch.equal(mirror.data, self._bytes(cell)):
                    found.append((cell, mirror.data))
                if not private.aliases(mirror.data):
                    del self._mirrors[cell]
        return found

    def refresh(self, cells: Iterable[Cell] | None = None) -> None:
        with private.unrecorded():
            for cell, mirror in self._among(cells):
                if mirror.shows() is not cell.version and cell.version.present:
                    mirror.data.copy_(self._bytes(cell))
                    mirror.shows = weakref.ref(cell.version)

    def _among(self, cells: Iterable[Cell] | None) -> list[tuple[Cell, _Mirror]]:
        chosen = list(self._mirrors) if cells is None else set(cells)
        return [(cell, self._mirrors[cell]) for cell in chosen if cell in self._mirrors]

    def _bytes(self, cell: Cell) -> torch.Tensor:
        return self._device.download(cell.version, Layout.flat(torch.uint8, cell.version.nbytes))
