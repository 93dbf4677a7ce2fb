"""The parameter server. In a round each process that trains sends one request to each that holds rows, and is answered.

A holder waits for all of a round's requests, so results do not depend on who comes first.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from partitioner.runtime.distributed.joining import talking
from partitioner.runtime.spec.errors import PeerError
from partitioner.runtime.tables.shard import Shard

OPEN, END = "open", "end"


class TableRequest(NamedTuple):
    """What one process asks of another that holds some of a table's rows."""

    action: str  # one of those above, or a method of `Shard`
    table: int
    content: Any


class Rounds:
    """The first `trainers` processes of `group` train. The rest hold the rows, or all do if there are no others."""

    def __init__(self, group: Any = None, trainers: int = 1) -> None:
        self._group, self.trainers = group, range(trainers)
        self.rank: int = group.rank() if group else 0
        self.holders = range(trainers, group.size() if group else 1) or self.trainers
        self.shards: dict[int, Shard] = {}
        self._broken: PeerError | None = None

    def ask(self, action: str, table: int, contents: Sequence[Any]) -> list[Any]:
        """One content for each holder, and each one's answer. If any holder fails, every asker raises."""
        requests = {h: TableRequest(action, table, content) for h, content in zip(self.holders, contents, strict=True)}
        holds = self.rank in self.holders
        received = self._swap(requests, self.trainers if holds else ())
        answers = self._swap(self._answers(received) if holds else {}, self.holders)
        for error in (answer for answer in answers if isinstance(answer, Exception)):
            raise error
        return answers

    def serve(self) -> None:
        while True:
            received = self._swap({}, self.trainers)
            waiting = [rank for rank in self.trainers if received[rank].action != END]
            if not waiting:
                return
            answers = self._answers(received)
            self._swap({rank: answers[rank] for rank in waiting}, ())
            if len(waiting) < len(received):
                raise PeerError("one of the processes that train has ended before the others.")

    def end(self) -> None:
        if self.rank not in self.holders and self._broken is None:
            self._swap(dict.fromkeys(self.holders, TableRequest(END, 0, None)), ())

    def _answers(self, requests: Sequence[TableRequest]) -> dict[int, Any]:
        (action, table, first), contents = requests[0], [request.content for request in requests]
        try:
            if any(request[:2] != (action, table) for request in requests):
                calls = ", ".join(f"{request.action} of table {request.table}" for request in requests)
                raise PeerError(f"the processes ask for different things: {calls}. Each must use its tables alike.")
            if action != OPEN:
                answers = getattr(self.shards[table], action)(contents)
            elif any(setup.spec != first.spec for setup in contents):
                raise PeerError(f"the processes have made different tables: {[setup.spec for setup in contents]}.")
            else:
                own = contents[self.rank] if self.rank in self.trainers else first
                answers, self.shards[table] = None, Shard(own, self.holders.index(self.rank), len(self.holders))
        except Exception as error:
            answers = [error] * len(requests)
        return dict(enumerate(answers or [None] * len(requests)))

    def _swap(self, outgoing: Mapping[int, Any], sources: Sequence[int]) -> list[Any]:
        if self._broken is not None:
            raise self._broken
        others = [source for source in sources if source != self.rank]
        try:
            with talking("a table's exchange of rows"):
                messages = {r: bytearray(pickle.dumps(item, 5)) for r, item in outgoing.items() if r != self.rank}
                sizes = {source: torch.zeros(1, dtype=torch.int64, device="cpu") for source in others}
                self._move({rank: torch.tensor([len(m)], device="cpu") for rank, m in messages.items()}, sizes)
                arrived = {source: bytearray(int(size)) for source, size in sizes.items()}
                self._move(
                    *({r: torch.frombuffer(m, dtype=torch.uint8) for r, m in d.items()} for d in (messages, arrived))
                )
        except PeerError as error:
            self._broken = error
            raise
        return [outgoing[source] if source == self.rank else pickle.loads(arrived[source]) for source in sources]

    def _move(self, sent: Mapping[int, torch.Tensor], received: Mapping[int, torch.Tensor]) -> None:
        works = [self._group.recv([data], source, 0) for source, data in received.items()]
        for work in works + [self._group.send([data], target, 0) for target, data in sent.items()]:
            work.wait()
