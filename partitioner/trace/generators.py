"""Keep a device's default generator honest while its random ops wait on the tape.

While draws are pending it is seeded with a token, and the true state follows the draws. If the token is gone, the user
has reseeded, and the next draw starts from there. Whoever reads the generator first has the draws run.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import torch

from partitioner.runtime import private
from partitioner.runtime.spec.draws import Draw
from partitioner.runtime.spec.errors import UnsupportedError

_TOKEN_PREFIX = 0x5EED_70CE  # the top half of every token
_SERIALS = itertools.count()


class Stream:
    """The random numbers of a device's default generator, in the order in which eager would draw them."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator
        self._last: Draw | None = None
        self._token = 0
        self._token_state = generator.get_state()
        self._promised: list[tuple[torch.Tensor, Draw]] | None = None

    def draw(self) -> Draw:
        """The next random op."""
        self.check()
        self._last = Draw(self.generator, self._last if self.pending else None)
        self._token = _TOKEN_PREFIX << 32 | next(_SERIALS) & 0xFFFF_FFFF
        self._token_state = self.generator.manual_seed(self._token).get_state()
        return self._last

    def check(self) -> None:
        if self.pending and not torch.equal(self.generator.get_state(), self._token_state):
            self.generator.set_state(self._token_state)
            raise UnsupportedError(
                "another thread or an extension drew from the default generator while the step's own draws were "
                "waiting to run, so it got other numbers than in eager. Give it a torch.Generator of its own."
            )

    def settle(self) -> None:
        """Give the generator its true state, if the last draw has run."""
        if self._last is not None and self._last.after is not None:
            if self.pending:
                self.generator.set_state(self._last.after)
            self._last = None

    def skip(self) -> None:
        """In a dry run: go on from a state that is no token, as if the draws had run."""
        if self.pending:
            self.generator.manual_seed(0)
            self._last = None

    @property
    def pending(self) -> bool:
        """Whether the generator has a token in the place of its state."""
        return self._last is not None and self.generator.initial_seed() == self._token

    def owns(self, generator: torch.Generator) -> bool:
        return private.same_generator(generator, self.generator)

    def saved(self, generator: torch.Generator) -> Callable[[], object]:
        """A function that puts any generator back to where it is now, once the draws recorded so far have run."""
        state = generator.get_state()
        if not self.owns(generator):
            return functools.partial(generator.set_state, state)
        mine = self._last, self._token, self._token_state

        def restore() -> None:
            generator.set_state(state)
            self._last, self._token, self._token_state = mine
            self.settle()

        return restore

    @contextlib.contextmanager
    def promising(self) -> Iterator[list[tuple[torch.Tensor, Draw]]]:
        """Inside, reading the state runs nothing. Lists each state handed out, with the draw that it should follow."""
        self._promised = []
        try:
            yield self._promised
        finally:
            self._promised = None

    def promise(self) -> torch.Tensor | None:
        if self._promised is None or self._last is None:
            return None
        self._promised.append((self.generator.get_state(), self._last))
        return self._promised[-1][0]
