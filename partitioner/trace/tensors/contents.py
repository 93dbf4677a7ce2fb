"""Read a version's values whether or not it is coded, and code one. A large one passes through RAM in parts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from partitioner.runtime.backends.device import Device
from partitioner.runtime.constants import PART_BYTES
from partitioner.runtime.kernels import books
from partitioner.runtime.kernels.coded import HUGE, encode_twin
from partitioner.runtime.machine import staging
from partitioner.runtime.memory.buffers import Buffer
from partitioner.runtime.spec.coding import Coding
from partitioner.runtime.spec.ops import decode
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.tensors.storage import Cell, Version

ENCODED_AT_ONCE = 1 << 18  # values: the temporaries take several times their size
SAMPLES, SAMPLE_NUMEL = 64, 2048  # the stretches of a weight that its book is fitted to


def parts(device: Device, version: Version) -> Iterator[torch.Tensor]:
    """All its values as bytes, in the parts of `staging.parts_of`."""
    coding = version.value.coding
    if coding is None:
        yield from staging.read_parts(device, version, 0, version.nbytes)
        return
    step = PART_BYTES // coding.dtype.itemsize
    for start in range(0, coding.numel, step):
        blocks = start // coding.block, min((start + step) // coding.block, coding.rows.shape[0])
        rows = staging.download(device, version, coding.rows.narrow(0, *blocks))
        like = torch.empty(min(step, coding.numel - start), dtype=coding.dtype, device="meta")
        yield decode(rows, coding.book, like).view(torch.uint8)


def read_all(device: Device, version: Version, target: torch.Tensor) -> None:
    if version.value.coding is None:
        return staging.read_into(device, version, 0, target)
    for place, part in zip(staging.parts_of(target), parts(device, version), strict=True):
        place.copy_(part)


def download(device: Device, version: Version, layout: TensorLayout, may_map: bool = False) -> torch.Tensor:
    if version.value.coding is None:
        return staging.download(device, version, layout, may_map)
    return from_parts(device, parts(device, version), version.value.exact.nbytes, layout, may_map)


def from_parts(
    device: Device, rows: Iterable[torch.Tensor], nbytes: int, layout: TensorLayout, may_map: bool
) -> torch.Tensor:
    """A CPU tensor that holds a view of a value, given all of its bytes in order."""
    data = staging.in_a_file(device, rows, nbytes) if may_map else None
    if data is None:
        data, start = staging.in_ram(device, nbytes, counted=may_map), 0
        for row in rows:
            data[start : start + len(row)] = row
            start += len(row)
    values = Buffer(data.untyped_storage(), nbytes).view(layout)
    return values if layout.touched_bytes == nbytes else values.clone()


def fitted_coding(device: Device, version: Version, bits: int, block: int) -> Coding | None:
    """With the book that suits a weight best. None for one that is not finite."""
    dtype = version.value.dtype
    if not all(part.view(dtype).abs().max().item() <= HUGE for part in parts(device, version)):
        return None
    numel = version.nbytes // dtype.itemsize
    stretches = numel // SAMPLE_NUMEL
    starts = sorted({i * stretches // SAMPLES * SAMPLE_NUMEL for i in range(SAMPLES)})
    sample = torch.cat(
        [staging.download(device, version, TensorLayout(dtype, (SAMPLE_NUMEL,), (1,), s)) for s in starts]
    )
    return Coding(books.fit(bits, sample.float().view(-1, block).numpy()), block, numel, dtype)


def encoded(device: Device, cell: Cell, version: Version, coding: Coding) -> Version:
    """The codes for values that are present."""
    coded = Version(cell, version.value.coded(coding))
    pieces = (piece for part in parts(device, version) for piece in part.view(coding.dtype).split(ENCODED_AT_ONCE))
    staging.stage_parts(device, coded, (encode_twin(piece, coding.book, coding.block).flatten() for piece in pieces))
    return coded


def encode(device: Device, cell: Cell, coding: Coding) -> None:
    cell.version = encoded(device, cell, cell.version, coding)
