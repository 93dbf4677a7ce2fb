"""The way of a grouped product's rows to the processes that have their experts, and back.

`table[process]` has the ends of that process's groups of rows. Reading it waits for the device.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from partitioner.runtime.distributed.network import Network, Wait
from partitioner.runtime.spec import ops
from partitioner.runtime.spec.mesh import Channel, first_experts


class _Way(NamedTuple):
    """One process's part in an exchange."""

    asked: list[int]  # its own rows, by their owner
    served: list[int]  # the rows for its experts, by their source
    pieces: list[tuple[slice, slice]]  # of those: where they are in order of source, and in order of expert


def _way(table: torch.Tensor, position: int) -> _Way:
    ends = table.cpu().long()
    counts, firsts = ends.diff(prepend=ends.new_zeros(len(ends), 1)), first_experts(ends.shape[1], len(ends))
    asked = [int(part.sum()) for part in counts[position].tensor_split(firsts[1:-1])]
    own = counts[:, firsts[position] : firsts[position + 1]]
    by_source, by_expert = own.flatten().cumsum(0), own.T.flatten().cumsum(0).view(own.T.shape).T.flatten()
    stops = zip(own.flatten().tolist(), by_source.tolist(), by_expert.tolist(), strict=True)
    return _Way(asked, own.sum(1).tolist(), [(slice(a - n, a), slice(b - n, b)) for n, a, b in stops if n])


def _order(way: _Way, device: torch.device, by_source: bool) -> torch.Tensor:
    """For each row in one order, its place in the other."""
    pieces = sorted((pair if by_source else pair[::-1] for pair in way.pieces), key=lambda pair: pair[0].start)
    places = [torch.arange(other.start, other.stop, device="cpu") for _, other in pieces]
    return torch.cat([torch.empty(0, dtype=torch.long, device="cpu"), *places]).to(device)


def _exchange(
    network: Network, channel: Channel, data: torch.Tensor, sent: list[int], result: torch.Tensor, received: list[int]
) -> Wait:
    width = data.shape[1]
    flat = result[: sum(received)].view(-1), data[: sum(sent)].view(-1)
    return network.all_to_all(channel, *flat, [n * width for n in received], [n * width for n in sent])


@ops.own_ends.kernel
def own_ends(table: torch.Tensor, position: int) -> torch.Tensor:
    """Of the rows that come to this process, once they are in order of expert."""
    first, stop = first_experts(table.shape[1], len(table))[position : position + 2]
    ends = table.sum(0, dtype=table.dtype)
    return ends[first:stop] - (ends[first - 1] if first else 0)


@ops.to_owners.kernel
def to_owners(
    network: Network,
    channel: Channel,
    table: torch.Tensor,
    rows: torch.Tensor,
    result: torch.Tensor,
    spare: torch.Tensor,
) -> Wait:
    """The result has the rows for this process's experts, in order of expert, and then room that is not written."""
    way = _way(table, channel.position)
    arrived = _exchange(network, channel, rows, way.asked, spare, way.served)

    def wait() -> None:
        arrived()
        torch.index_select(spare, 0, _order(way, rows.device, by_source=False), out=result[: sum(way.served)])

    return wait


@ops.from_owners.kernel
def from_owners(
    network: Network,
    channel: Channel,
    table: torch.Tensor,
    rows: torch.Tensor,
    result: torch.Tensor,
    spare: torch.Tensor,
) -> Wait:
    """The reverse. Rows that went to no expert get zeros."""
    way = _way(table, channel.position)
    torch.index_select(rows, 0, _order(way, rows.device, by_source=True), out=spare[: sum(way.served)])
    result[sum(way.asked) :].zero_()
    return _exchange(network, channel, spare, way.served, result, way.asked)
