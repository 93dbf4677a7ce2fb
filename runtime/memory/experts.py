"""Keep the busiest experts of the stacks that are off the device, in the memory that a schedule leaves spare."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator

from partitioner.runtime.constants import BUSY_DECAY, BUSY_MARGIN
from partitioner.runtime.memory.buffers import Slot
from partitioner.runtime.spec.tensor_layout import TensorLayout, rounded

Key = tuple[int, int]  # a matrix's first byte in its stack, and its length


class _Stack:
    """How often each matrix of one version of a stack has been wanted, and the copies that are on the device."""

    def __init__(self) -> None:
        self.uses: dict[Key, tuple[float, float]] = {}  # when it was wanted and in all, with later ops counting more
        self.kept: dict[Key, Slot] = {}
        self.nbytes = 0

    def busyness(self, key: Key) -> float:
        wanted, ops = self.uses[key]
        return wanted / ops


class BusyExperts:
    """Every copy here has its original off the device, so giving one up costs nothing."""

    def __init__(self) -> None:
        self._stacks: weakref.WeakKeyDictionary[Slot, _Stack] = weakref.WeakKeyDictionary()
        self._limit = self._spare = 0
        self._idlest: list[tuple[float, _Stack, Key]] | None = None  # for the op in progress, with the idlest last
        self.cpu_rows: Callable[[TensorLayout], int] = lambda _: 0  # the most with which a matrix is used on the CPU

    @property
    def nbytes(self) -> int:
        return sum([stack.nbytes for stack in self._stacks.values()])

    def slots(self) -> Iterator[Slot]:
        return (piece for stack in list(self._stacks.values()) for piece in stack.kept.values())

    def limit_to(self, nbytes: int) -> None:
        self._limit = max(0, nbytes)
        if self._stacks:
            self._forget_the_overwritten()
            self.shed(self.nbytes - self._limit)

    def shed(self, nbytes: int) -> int:
        """Give up at least so many bytes, if there are that many. Returns what was freed."""
        freed, idlest = 0, self._by_busyness() if nbytes > 0 else []
        while idlest and freed < nbytes:
            freed += self._drop(*idlest.pop()[1:])
        return freed

    def begin(self, wants: Iterable[tuple[Slot, Key, bool]]) -> None:
        """An op is about to want these matrices, or to pass them over."""
        self._forget_the_overwritten()
        for whole, key, wanted in wants:
            uses = self._stacks.setdefault(whole, _Stack()).uses
            before, ops = uses.get(key, (0.0, 0.0))
            uses[key] = before * BUSY_DECAY + wanted, ops * BUSY_DECAY + 1
        self._spare, self._idlest = self._limit - self.nbytes, None

    def find(self, whole: Slot, key: Key) -> Slot | None:
        return self._stacks[whole].kept.get(key) if whole in self._stacks else None

    def offer(self, whole: Slot, key: Key, piece: Slot) -> bool:
        """Whether it keeps a matrix that was just used. That must be clearly busier than any that makes way for it."""
        stack, size = self._stacks[whole], rounded(piece.nbytes)
        if self._spare < size <= self._limit:
            self._idlest = idlest = self._by_busyness() if self._idlest is None else self._idlest
            while self._spare < size and idlest and idlest[-1][0] + BUSY_MARGIN < stack.busyness(key):
                self._spare += self._drop(*idlest.pop()[1:])
        if size > self._spare or key in stack.kept:
            return False
        stack.kept[key], stack.nbytes, self._spare = piece, stack.nbytes + size, self._spare - size
        return True

    def end(self) -> None:
        self._idlest = None

    def _by_busyness(self) -> list[tuple[float, _Stack, Key]]:
        kept = [(stack.busyness(key), stack, key) for stack in self._stacks.values() for key in stack.kept]
        return sorted(kept, key=lambda entry: -entry[0])

    @staticmethod
    def _drop(stack: _Stack, key: Key) -> int:
        piece = stack.kept.pop(key)
        piece.device = None
        stack.nbytes -= rounded(piece.nbytes)
        return rounded(piece.nbytes)

    def _forget_the_overwritten(self) -> None:
        for whole in [whole for whole in self._stacks if not whole.present]:
            stack = self._stacks.pop(whole)
            for key in list(stack.kept):
                self._drop(stack, key)
