"""Collectives, as the ops of a schedule.

Each takes the network, a channel, its operands and then the memory for its results, all as rows. It starts its work
and returns the way to end it, which the `arrive` op calls.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist

from partitioner.runtime.distributed.network import Network, Wait
from partitioner.runtime.spec import ops
from partitioner.runtime.spec.mesh import MAX, MEAN, SUM, Channel, Partial

Rows = Sequence[torch.Tensor]


def combine(terms: torch.Tensor, partial: Partial) -> torch.Tensor:
    """Along the first dimension. A NaN in any term reaches the result."""
    if partial.how == "norm":
        norm: torch.Tensor = torch.linalg.vector_norm(terms, partial.order, 0)
        return norm
    return terms.amax(0) if partial == MAX else terms.sum(0) if partial == SUM else terms.mean(0)


@ops.all_reduce.kernel
def all_reduce(
    network: Network, channel: Channel, partial: Partial, rows: Rows, bucket: torch.Tensor | None = None
) -> Wait:
    """In place. Several rows travel together in `bucket`."""
    data, sizes = rows[0] if bucket is None else bucket, [len(row) for row in rows]
    if partial == MEAN:  # divided first, so that a 16-bit sum cannot overflow
        for row, part in zip(rows, data.split(sizes), strict=True):
            torch.div(row, channel.size, out=part)
    elif partial != SUM:  # a few numbers: each process gets every term
        assert bucket is not None
        terms = bucket.zero_().view(channel.size, -1)
        torch.cat(list(rows), out=terms[channel.position])
    elif bucket is not None:
        torch.cat(list(rows), out=bucket)
    summed = network.all_reduce(channel, data, dist.ReduceOp.SUM)

    def wait() -> None:
        summed()
        if bucket is not None:
            result = bucket if partial in (SUM, MEAN) else combine(terms, partial)
            for row, part in zip(rows, result.split(sizes), strict=True):
                row.copy_(part)

    return wait


@ops.all_gather.kernel
def all_gather(
    network: Network, channel: Channel, bounds: Sequence[int], own: torch.Tensor, whole: torch.Tensor
) -> Wait:
    return network.all_gather(channel, whole, own, bounds)


@ops.reduce_scatter.kernel
def reduce_scatter(
    network: Network,
    channel: Channel,
    bounds: Sequence[int],
    whole: torch.Tensor,
    own: torch.Tensor,
    spare: torch.Tensor,
) -> Wait:
    """Each process gets its part of the mean."""
    summed = network.reduce_scatter(channel, own, whole, bounds, spare)

    def wait() -> None:
        summed()
        own.div_(channel.size)

    return wait


@ops.all_to_all.kernel
def all_to_all(
    network: Network, channel: Channel, sent: list[int], received: list[int], data: torch.Tensor, result: torch.Tensor
) -> Wait:
    return network.all_to_all(channel, result, data, received, sent)


@ops.send.kernel
def send(network: Network, channel: Channel, peer: int, rows: Rows) -> None:
    network.send(channel, peer, [row.view(torch.uint8) for row in rows])


@ops.receive.kernel
def receive(network: Network, channel: Channel, peer: int, *rows: torch.Tensor) -> Wait:
    """One row of any size, or several of a few bytes."""
    targets = [row.view(torch.uint8) for row in rows]
    if len(targets) == 1:
        return network.receive(channel, peer, targets[0])
    message = torch.cat(targets)
    arrived = network.receive(channel, peer, message)

    def wait() -> None:
        arrived()
        for target, part in zip(targets, message.split([len(target) for target in targets]), strict=True):
            target.copy_(part)

    return wait


@ops.arrive.kernel
def arrive(rows: Rows) -> None:
    raise NotImplementedError("`Machine.arrive` waits for the collective that works on these")


@ops.mark.kernel
def mark(grad: torch.Tensor, weight: torch.Tensor | None, due: bool) -> None:
    """Recorded when backward has added to a gradient, which is `due` if no later micro-batch is expected to.

    The passes of a layout replace it by collectives.
    """


@ops.mark_expert.kernel
def mark_expert(grad: torch.Tensor, weight: torch.Tensor | None, due: bool) -> None:
    """The same for an expert's gradient, which is averaged only over the replicas that have that expert."""
