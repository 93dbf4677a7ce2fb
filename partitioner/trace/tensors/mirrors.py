"""Plain CPU copies that stay in step with our tensors, for whoever needs an address: numpy, or safetensors.

In eager those share the tensor's memory. Here an edit to a copy is carried over before the tensor is next
used, and the copy is refreshed after the tensor is written, for as long as someone holds it.

Under a layout a refresh involves every process. So only a copy with a viewer, such as a numpy array, is refreshed
unasked there. One that a state dict holds lets a single process read what all of them have gathered.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from partitioner.runtime import private
from partitioner.runtime.machine.staging import parts_of, stage
from partitioner.runtime.memory.buffers import Buffer
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.tensors import contents
from partitioner.trace.tensors.storage import Cell, Keeper, Version
from partitioner.trace.tensors.tensor import Managed


@dataclass
class _Mirror:
    """A plain copy of one storage, and the version that it shows."""

    data: torch.Tensor  # the whole storage, as bytes
    shows: weakref.ref[Version]
    exposed: bool = False  # its address is known outside, so it may be edited
    checksum: int | None = None  # of what it was given, where this process may come to have only a piece of that
    viewers: list[weakref.ref[object]] = field(default_factory=list)


class Mirrors:
    """The mirrors of one device's tensors. Edits to them are taken in, and writes to the tensors are copied out."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._device = keeper, keeper.device
        self._mirrors: weakref.WeakKeyDictionary[Cell, _Mirror] = weakref.WeakKeyDictionary()
        self.under_layout = False

    def plain(self, tensor: Managed, exposed: bool, gather: bool) -> torch.Tensor:
        """With `gather`, one that is spread is read even if this process has it, since another may not."""
        cell = tensor._cell
        if cell.loan is not None:
            self._keeper.finish_all()
            with private.unrecorded():
                return self._device.user_tensor(cell.loan.view(tensor._layout).detach())
        mirror = self._mirrors.get(cell)
        if mirror is None or mirror.shows() is not cell.latest or (gather and self._keeper.stays_spread(cell)):
            mirror = self._read(cell)
        with private.unrecorded():
            if exposed and not mirror.exposed:
                mirror.exposed = True
                self._seal(mirror)
            return Buffer(private.storage(mirror.data), len(mirror.data)).view(tensor._layout).detach()

    def add_viewer(self, cell: Cell, viewer: object) -> None:
        if (mirror := self._mirrors.get(cell)) is not None:
            mirror.viewers = [*(ref for ref in mirror.viewers if ref() is not None), weakref.ref(viewer)]

    def take_edits(self, cells: Iterable[Cell] | None = None) -> None:
        """Carry over what the user wrote to the copies, and forget the copies that nobody holds."""
        for cell, mirror in self._among(cells):
            with private.unrecorded():
                if mirror.exposed and mirror.shows() is cell.latest and self._differs(cell, mirror):
                    edited = Version(cell, cell.version.value.exact)
                    stage(self._device, edited, mirror.data)
                    cell.version, cell.newer, mirror.shows = edited, None, weakref.ref(edited)
                    self._seal(mirror)
            if not private.aliases(mirror.data):
                self.forget(cell)

    def forget(self, cell: Cell) -> None:
        """Its copies keep the values that they have."""
        self._mirrors.pop(cell, None)
        cell.mirrored = False

    def refresh(self, cells: Iterable[Cell] | None = None) -> None:
        """Without `cells`, all those that need no work and no other process."""
        for cell, mirror in self._among(cells):
            if mirror.exposed and mirror.shows() is not cell.latest and (cell.latest.present or cells):
                self._read(cell)

    def refresh_viewed(self) -> None:
        for cell, mirror in self._among(None):
            if mirror.shows() is not cell.latest and any(viewer() is not None for viewer in mirror.viewers):
                self._read(cell)

    def read_again(self, cells: Iterable[Cell]) -> None:
        """Of weights that a layout has just made alike, and is about to divide."""
        for cell, _ in self._among(cells):
            if cell.latest.present:
                self._read(cell)

    def seal(self, cell: Cell) -> None:
        """Before this process is left with a piece, which is not enough to tell whether the copy has been edited."""
        if (mirror := self._mirrors.get(cell)) is not None and mirror.checksum is None:
            self._seal(mirror)

    def _read(self, cell: Cell) -> _Mirror:
        layout = TensorLayout.flat(torch.uint8, cell.latest.value.exact.nbytes)
        data = None
        if self._keeper.stays_spread(cell):
            data = self._keeper.read(cell, layout, may_map=True)
        else:
            self._keeper.sync([cell.latest])
        with private.unrecorded():
            if (mirror := self._mirrors.get(cell)) is None:
                data = contents.download(self._device, cell.latest, layout, may_map=True) if data is None else data
                data.numpy()  # memory that numpy has seen is read and written at once, even inside a step
                self._mirrors[cell] = mirror = _Mirror(data, weakref.ref(cell.latest))
            elif data is None:
                contents.read_all(self._device, cell.latest, mirror.data)
            else:
                mirror.data.copy_(data)
            mirror.shows, cell.mirrored = weakref.ref(cell.latest), True
            self._seal(mirror)
        return mirror

    def _seal(self, mirror: _Mirror) -> None:
        mirror.checksum = _checksum(mirror) if mirror.exposed and self.under_layout else None

    def _among(self, cells: Iterable[Cell] | None) -> list[tuple[Cell, _Mirror]]:
        chosen = list(self._mirrors) if cells is None else cells
        return [(cell, self._mirrors[cell]) for cell in chosen if cell.mirrored]

    def _differs(self, cell: Cell, mirror: _Mirror) -> bool:
        if mirror.checksum is not None:
            return cell.loan is None and _checksum(mirror) != mirror.checksum
        self._keeper.sync([cell.latest])
        if not cell.latest.present or cell.loan is not None:
            return False
        return not all(map(torch.equal, parts_of(mirror.data), contents.parts(self._device, cell.latest)))


def _checksum(mirror: _Mirror) -> int:
    return zlib.crc32(mirror.data.numpy().data)
