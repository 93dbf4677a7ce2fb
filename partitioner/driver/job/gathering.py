"""Read a stack of experts that the processes divide. It may be larger than the budget, so it is gathered in RAM."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from partitioner.passes.parallel.states import Bounds
from partitioner.runtime.backends.device import Device
from partitioner.runtime.constants import PART_BYTES
from partitioner.runtime.distributed.network import Network
from partitioner.runtime.spec.errors import PeerError
from partitioner.runtime.spec.mesh import Mesh
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.tensors import contents
from partitioner.trace.tensors.storage import Version

Holder = tuple[int, int, int]  # the first byte of a stretch, its end, and the first process that has it


def reading(mesh: Mesh) -> str:
    return f"a read of a tensor that ({mesh}) divides, as by state_dict(),"


def gather_stack(
    device: Device, network: Network, version: Version, layout: TensorLayout, may_map: bool
) -> torch.Tensor | None:
    """Every process calls it, and gets a CPU tensor. None if the value is no stack that they have in stretches."""
    if network.mesh.expert == 1 or version.spread is None or not (holders := _holders(network, version)):
        return None
    parts = _parts(device, network, version, holders)
    return contents.from_parts(device, parts, version.value.exact.nbytes, layout, may_map)


def _own_stretch(mesh: Mesh, version: Version) -> tuple[int, ...] | None:
    """In bytes, if this process has the true values of a part of a stack."""
    spread, whole = version.spread, version.value.exact
    if spread is None or type(spread.stack) is not Bounds or version.piece is None or not version.piece.present:
        return None
    others = spread.tensor, spread.pipeline and spread.pipeline.terms, spread.expert, spread.expert_data, spread.data
    if any(others) or any(state and type(state) is not Bounds for state in (spread.expert_shard, spread.shard)):
        return None
    return tuple(edge * whole.dtype.itemsize for edge in spread.stretch(mesh, whole.nbytes // whole.dtype.itemsize))


def _holders(network: Network, version: Version) -> list[Holder]:
    """In order, if they have all of it. The other stages of a pipeline cannot tell that by themselves."""
    whole, mesh = version.value.exact, network.mesh
    told = network.everyone("all", (whole.label, whole.nbytes, _own_stretch(mesh, version)), reading(mesh))
    labels, sizes, stretches = zip(*told, strict=True)
    if len(set(zip(labels, sizes, strict=True))) > 1:
        raise PeerError(f"the processes are reading different tensors: {sorted(set(labels))}. Read them in one order.")
    holders = [(start, stop, stretches.index((start, stop))) for start, stop in sorted(set(filter(None, stretches)))]
    return holders if sum(stop - start for start, stop, _ in holders) == whole.nbytes else []


def _parts(device: Device, network: Network, version: Version, holders: Sequence[Holder]) -> Iterator[torch.Tensor]:
    for start, stop, holder in holders:
        sent = contents.parts(device, version.piece) if version.piece and holder == network.mesh.rank else None
        for first in range(start, stop, PART_BYTES):
            part = torch.empty(min(PART_BYTES, stop - first), dtype=torch.uint8, device="cpu")
            network.broadcast(part if sent is None else part.copy_(next(sent)), reading(network.mesh), source=holder)
            yield part
