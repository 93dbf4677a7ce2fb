"""Give a tensor on `meta` a value on disk, a part at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from partitioner.driver.owner import Owner
from partitioner.driver.weights.in_place import Stored
from partitioner.passes.ir.graph import Value
from partitioner.runtime import private, system
from partitioner.runtime.constants import PART_BYTES
from partitioner.runtime.machine.staging import stage_parts
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import Managed, wrap
from partitioner.trace.tensors.turning import exchange

SWEEP_BYTES = 4 * PART_BYTES


def by_key(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A tied weight is there under each of its keys."""
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


class Filler:
    """Gives tensors on `meta` their values, and puts them all back on `meta` if that fails."""

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self._mapped_before = system.file_mappings()
        self._unswept = 0
        self._originals: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._stored: Stored | None = None

    def read_from(self, files: Callable[[], Iterable[Path]]) -> None:
        """Values that these files have, byte for byte, will be left there."""
        self._stored = Stored(files, self.owner.device.disk.file.directory, self._passed)

    def _cell(self, like: torch.Tensor, dtype: torch.dtype) -> tuple[Cell, TensorLayout]:
        layout = TensorLayout.of(like)._replace(dtype=dtype, offset=0, conj=False, neg=False)
        layout = layout if layout.dense else TensorLayout.contiguous(dtype, layout.shape)
        return Cell(self.owner, Value(layout.end_bytes, dtype, weight=isinstance(like, torch.nn.Parameter))), layout

    def blank(self, like: torch.Tensor) -> Managed:
        """A tensor whose values are whatever the disk holds."""
        cell, layout = self._cell(like, like.dtype)
        stage_parts(self.owner.device, cell.version, (), to_disk=True)
        return wrap(cell, layout)

    def copy(self, like: torch.Tensor, values: torch.Tensor) -> Managed:
        """`values` with the dtype and the strides of `like`. They may be a view of a mapped file."""
        cell, layout = self._cell(like, like.dtype)
        with private.unrecorded():
            order = sorted(range(values.dim()), key=lambda dim: -layout.stride[dim])
            flat = values.detach().permute(order).reshape(-1)
            as_it_is = flat.is_cpu and flat.dtype == layout.dtype and flat.stride() == (1,)
            if self._stored and as_it_is and (sources := self._stored.find(flat.view(torch.uint8))):
                cell.version.disk = self.owner.device.disk.borrow(sources)
            else:
                stage_parts(self.owner.device, cell.version, self._parts(flat, layout.dtype), to_disk=True)
        return wrap(cell, layout)

    def _parts(self, flat: torch.Tensor, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        for part in flat.split(PART_BYTES // dtype.itemsize) if len(flat) else ():
            yield part.to(dtype).as_strided(part.shape, (1,)).view(torch.uint8)
            self._passed(part.nbytes)

    def _passed(self, nbytes: int) -> None:
        self._unswept += nbytes
        if self._unswept >= SWEEP_BYTES:  # what has been read of a checkpoint counts as the process's memory
            self._unswept = 0
            system.trim_heap()
            for start, length in system.file_mappings() - self._mapped_before:
                system.advise(start, length, system.MADV_PAGEOUT)

    def put(self, tensor: torch.Tensor, filled: Managed, name: str) -> None:
        """Make one of the model's tensors stand for `filled`."""
        with private.unrecorded():
            exchange(tensor, filled, name)
        self._originals.append((tensor, filled))  # which now stands for what `tensor` did

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with private.unrecorded():
                for tensor, original in reversed(self._originals):
                    exchange(tensor, original)
            raise
        finally:
            self._originals.clear()
            self._stored = None
