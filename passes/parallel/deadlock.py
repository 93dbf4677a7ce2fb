"""Prove that the processes of one model cannot wait for each other for ever, under NCCL's rules.

Each channel of a process runs its calls one after another, and a send does not end until its receive has begun. The
process itself is taken to stand still from the start of a receive or a collective until its end. A schedule may wait
later than that, and waiting later can never cause a deadlock.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from partitioner.passes.ir.graph import Op
from partitioner.passes.schedule.verify import ScheduleError
from partitioner.runtime.spec.mesh import Mesh
from partitioner.runtime.spec.ops import STARTS, receive, send

SEND, RECEIVE, COLLECTIVE, FLUSH = "sends to", "receives from", "joins", "waits for its sends"


class Talk(NamedTuple):
    """One thing that a process does with others."""

    kind: str
    channel: str = ""
    ranks: tuple[int, ...] = ()  # the others
    nbytes: int = 0  # of a message
    piece: int = 0  # that a send belongs to, or whose sends a flush waits for
    where: str = ""


def sent_by_now(piece: int) -> tuple[int, ...]:
    """After a tail: the pieces whose messages have a reader that does not wait for us. Its head, and the last tail."""
    return (piece - 1, piece - 2) if piece % 2 else ()


def talks_of(ops: Iterable[Op], mesh: Mesh) -> Iterator[Talk]:
    """With the processes of its own model. Replicas are checked to make the same collectives in the same order."""
    peers = tuple(rank for group in mesh.groups("tensor") if mesh.rank in group for rank in group if rank != mesh.rank)
    pieces = []
    for piece, group in itertools.groupby(ops, key=lambda op: op.stage):
        for op in (op for op in group if op.target in STARTS):
            if op.target in (send, receive):
                kind, ends = (SEND, op.refs) if op.target is send else (RECEIVE, filter(None, op.outputs))
                nbytes = sum(ref.layout.touched_bytes for ref in ends)
                yield Talk(kind, op.args[0].name, (mesh.at_stage(op.args[1]).rank,), nbytes, piece, op.describe())
            elif op.args[0].name == "tensor":
                yield Talk(COLLECTIVE, "tensor", peers, where=op.describe())
        pieces.append(piece)
        yield from (Talk(FLUSH, piece=earlier) for earlier in sent_by_now(piece))
    yield from (Talk(FLUSH, piece=piece) for piece in pieces)


def prove(talks: Mapping[int, Sequence[Talk]]) -> None:
    """Play the processes' talks, which are by rank, and raise if they cannot all end."""
    due = {rank: deque(own) for rank, own in talks.items()}
    channels: dict[int, defaultdict[str, deque[Talk]]] = {rank: defaultdict(deque) for rank in talks}

    def holding(rank: int) -> Talk | None:
        """What keeps a process from its next talk."""
        flushed = due[rank][0].piece if due[rank] and due[rank][0].kind == FLUSH else None
        begun = (talk for channel in channels[rank].values() for talk in channel)
        return next((talk for talk in begun if talk.kind != SEND or talk.piece == flushed), None)

    def end(rank: int, talk: Talk) -> bool:
        """If the others have come to it too."""
        kind = {SEND: RECEIVE, RECEIVE: SEND}.get(talk.kind, COLLECTIVE)
        theirs = [channels[other][talk.channel] for other in talk.ranks]
        if not all(channel and channel[0].kind == kind and rank in channel[0].ranks for channel in theirs):
            return False
        for other in (channel.popleft() for channel in (*theirs, channels[rank][talk.channel])):
            if other.nbytes != talk.nbytes:
                raise ScheduleError(f"{talk.where} has {talk.nbytes} bytes at one end, and {other.nbytes} at the other")
        return True

    moved = True
    while moved:
        moved = False
        for rank, own in due.items():
            while own and holding(rank) is None:
                talk, moved = own.popleft(), True
                channels[rank][talk.channel].extend([talk] * (talk.kind != FLUSH))
            for channel in list(channels[rank].values()):
                moved |= bool(channel) and end(rank, channel[0])
    if stuck := [(rank, channel[0]) for rank in talks for channel in channels[rank].values() if channel]:
        waits = (
            f"process {rank} {talk.kind} {', '.join(map(str, talk.ranks))} for {talk.where}" for rank, talk in stuck
        )
        raise ScheduleError(f"on GPUs the job would wait for ever: {'; '.join(waits)}")
