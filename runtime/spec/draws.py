"""The generator state of each random op, so that it can run late, and run again, with the same numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


class Draw:
    """One random op. It starts from a known state, or from wherever `previous` ends."""

    __slots__ = ("after", "before", "generator", "previous")

    def __init__(self, generator: torch.Generator, previous: Draw | None) -> None:
        self.generator = generator
        self.previous = previous
        self.before = generator.get_state() if previous is None else None
        self.after: torch.Tensor | None = None

    def start(self) -> torch.Tensor:
        if self.before is None:
            assert self.previous is not None and self.previous.after is not None, "draws run in order"
            self.before, self.previous = self.previous.after, None
        return self.before

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        current = self.generator.get_state()
        self.generator.set_state(self.start())
        try:
            yield
            self.after = self.generator.get_state()
        finally:
            self.generator.set_state(current)
