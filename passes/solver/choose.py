"""Pick one entry from each block's menu: the least time that keeps every block's true peak in the budget."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from partitioner.passes.constants import MAX_FRONT


class MenuEntry(NamedTuple):
    """An option of a block, reduced to the figures that the choice needs."""

    seconds: float
    kept: int  # bytes that every later block has to live with
    in_transit: int  # bytes that only the next block has to live with
    peak: int  # the most that memory holds while this block runs, apart from earlier blocks' bytes


def choose(menus: Sequence[Sequence[MenuEntry]], room: int) -> list[int] | None:
    """A dynamic programme over the choices so far that no other beats in both bytes and time."""
    kept, transit, seconds = np.zeros(1, dtype=np.int64), np.zeros(1, dtype=np.int64), np.zeros(1)
    trail = []
    for menu in menus:
        parents, picks = [], []
        for group in _groups(menu):
            fits = [np.flatnonzero(kept + transit + menu[i].peak <= room) for i in group]
            parent, pick = np.concatenate(fits), np.repeat(group, [len(fit) for fit in fits])
            best = _front(kept[parent] + _column(menu, "kept")[pick], seconds[parent] + _column(menu, "seconds")[pick])
            parents.append(parent[best])
            picks.append(pick[best])
        parent, pick = np.concatenate(parents), np.concatenate(picks)
        kept, seconds = kept[parent] + _column(menu, "kept")[pick], seconds[parent] + _column(menu, "seconds")[pick]
        transit = _column(menu, "in_transit")[pick]
        if not len(parent):
            return None
        useful = _undominated(kept, transit, seconds)
        kept, transit, seconds = kept[useful], transit[useful], seconds[useful]
        trail.append((parent[useful], pick[useful]))
    state, chosen = int(seconds.argmin()), []
    for parent, pick in reversed(trail):
        chosen.append(int(pick[state]))
        state = int(parent[state])
    return chosen[::-1]


def _column(menu: Sequence[MenuEntry], name: str) -> np.ndarray:
    return np.array([getattr(entry, name) for entry in menu])


def _groups(menu: Sequence[MenuEntry]) -> list[list[int]]:
    """The entries worth trying, grouped by what they leave in transit."""
    table = np.array(menu, dtype=np.float64)
    at_most = (table[:, None] <= table[None]).all(axis=2)
    beaten = (at_most & (~at_most.T | np.tri(len(menu), k=-1, dtype=bool).T)).any(axis=0)
    groups: dict[int, list[int]] = {}
    for i in np.flatnonzero(~beaten).tolist():
        groups.setdefault(menu[i].in_transit, []).append(i)
    return list(groups.values())


def _front(nbytes: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    order = np.lexsort((seconds, nbytes))
    best_before = np.minimum.accumulate(np.concatenate([[np.inf], seconds[order]]))[:-1]
    front: np.ndarray = order[seconds[order] < best_before]
    if len(front) > MAX_FRONT:
        front = front[np.linspace(0, len(front) - 1, MAX_FRONT).astype(int)]
    return front


def _undominated(kept: np.ndarray, transit: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Drop the states that one with nothing in transit beats."""
    still = np.flatnonzero(transit == 0)  # a front, so sorted by bytes with falling seconds
    rival_seconds = np.concatenate([[np.inf], seconds[still]])[np.searchsorted(kept[still], kept, side="right")]
    return np.flatnonzero((transit == 0) | (seconds < rival_seconds))
