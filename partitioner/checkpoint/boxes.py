"""This process's part of a tensor, as boxes in the whole tensor's own coordinates."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from partitioner.passes.parallel.sharding_rules import Sharding, cut_of, local_layout
from partitioner.passes.parallel.states import Bounds
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.mesh import Mesh
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.tensors import contents
from partitioner.trace.tensors.tensor import Managed, Wrapper, is_whole, read

Index = tuple[int, ...]


MAX_BOX_BYTES = 16 << 20  # so that saving and loading take little RAM, however large a tensor is


class Box(NamedTuple):
    """A rectangular part of a tensor, whose values are read only when they are asked for."""

    offsets: Index
    sizes: Index
    values: Callable[[], torch.Tensor]  # a new CPU tensor


def _small_boxes(offsets: Index, view: TensorLayout, fetch: Callable[[TensorLayout], torch.Tensor]) -> Iterator[Box]:
    """Cut along the dimension with the longest stride, so that each part is a short stretch of memory."""
    if view.numel * view.dtype.itemsize <= MAX_BOX_BYTES:
        yield Box(offsets, view.shape, functools.partial(fetch, view))
        return
    dim = max((d for d, size in enumerate(view.shape) if size > 1), key=view.stride.__getitem__)
    count = max(1, MAX_BOX_BYTES * view.shape[dim] // (view.numel * view.dtype.itemsize))
    for start in range(0, view.shape[dim], count):
        shape = _with(view.shape, dim, min(count, view.shape[dim] - start))
        part = view._replace(shape=shape, offset=view.offset + start * view.stride[dim])
        yield from _small_boxes(_with(offsets, dim, offsets[dim] + start), part, fetch)


def _with(index: Index, dim: int, item: int) -> Index:
    return *index[:dim], item, *index[dim + 1 :]


def _whole(tensor: torch.Tensor) -> list[Box]:
    def fetch(view: TensorLayout) -> torch.Tensor:
        part = tensor.detach().as_strided(view.shape, view.stride, view.offset)
        return part._values() if isinstance(part, Wrapper) else part.to("cpu", copy=True)

    return list(_small_boxes((0,) * tensor.dim(), TensorLayout.of(tensor), fetch))


def own_boxes(tensor: torch.Tensor, first: bool) -> list[Box]:
    """Between them the processes list each element once. The `first` has what all of them have whole."""
    if not isinstance(tensor, Managed) or (spread := tensor._cell.version.spread) is None:
        return _whole(tensor) * first
    version, layout, device = tensor._cell.version, tensor._layout, tensor._cell.keeper.device
    assert device.network is not None
    mesh = device.network.mesh
    cut = cut_of(layout, spread.tensor, mesh.tensor) if type(spread.tensor) is int else None
    boxed = is_whole(tensor) and layout.is_contiguous and layout.shape and (cut or spread.tensor is None)
    if not boxed or (spread.pipeline and spread.pipeline.terms):
        return _whole(read(tensor)) * first  # every process joins in
    data, shard = ("expert data", "expert shard") if spread.expert or spread.stack else ("data", "shard")
    bounds = spread.expert_shard or spread.shard
    if spread.data or spread.expert_data or (bounds and type(bounds) is not Bounds):
        raise UnsupportedError("a gradient that is still being accumulated cannot be saved. Save after the update.")
    stage = (spread.pipeline.mask & -spread.pipeline.mask).bit_length() - 1 if spread.pipeline else 0
    repeats = [mesh.position(axis) for axis, split in ((data, None), ("tensor", cut), (shard, bounds)) if not split]
    if any(repeats) or mesh.position("pipeline") != stage or version.piece is None:
        return []
    own = local_layout(layout, cut, mesh.tensor) if cut else layout
    low, high = spread.stretch(mesh, own.numel)
    boxes: list[Box] = []
    for corner, extent in boxes_of_stretch(own.shape, low, high):
        for start, offsets, sizes in _turns(corner, extent, cut, mesh):
            offset = sum(index * step for index, step in zip(start, own.stride, strict=True)) - low
            view = own._replace(shape=sizes, offset=offset)
            boxes += _small_boxes(offsets, view, functools.partial(contents.download, device, version.piece))
    return boxes


def boxes_of_stretch(shape: Index, low: int, high: int) -> Iterator[tuple[Index, Index]]:
    """The elements from `low` to `high` of a contiguous tensor: part of a row, whole rows, and part of a row."""
    inner = math.prod(shape[1:])
    while low < high:
        index, rest = divmod(low, inner)
        if rows := 0 if rest else (high - low) // inner:
            yield (index, *(0,) * (len(shape) - 1)), (rows, *shape[1:])
            low += rows * inner
        else:
            end = min(inner, rest + high - low)
            yield from (((index, *corner), (1, *sizes)) for corner, sizes in boxes_of_stretch(shape[1:], rest, end))
            low += end - rest


def _turns(corner: Index, sizes: Index, cut: Sharding | None, mesh: Mesh) -> Iterator[tuple[Index, Index, Index]]:
    """A box of the tensor axis's piece, parted where another process has a turn: corner here, corner there, sizes."""
    if cut is None:
        yield corner, corner, sizes
        return
    (dim, block), low = cut, corner[cut.dim]
    while low < corner[dim] + sizes[dim]:
        turn, rest = divmod(low, block)
        size = min(block - rest, corner[dim] + sizes[dim] - low)
        there = (turn * mesh.tensor + mesh.position("tensor")) * block + rest
        yield _with(corner, dim, low), _with(corner, dim, there), _with(sizes, dim, size)
        low += size
