"""Watch a function while it runs, to tell whether running it again would give the same results and change nothing."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import types
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from partitioner.trace.storage import Cell, Version
from partitioner.trace.tensor import Managed

MAX_DEPTH = 4  # references from a function, an argument or a module that is called
MAX_ITEMS = 256  # of one container. Its length is watched too.
_CONTAINERS = (dict, list, set, deque)
_OPAQUE = (str, int, float, type(None), type, types.ModuleType)


class Region:
    def __init__(self, draws_repeat: bool, *roots: Any) -> None:
        """`draws_repeat` says whether the default generator is rewound for a second run."""
        self.repeatable, self._draws_repeat = True, draws_repeat
        self._own: set[weakref.ref[Cell]] = set()  # the storages that it made
        self._read: dict[weakref.ref[Cell], int] = {}  # the others, with how often each had been written
        self._seen: set[int] = set()
        self._watched: list[tuple[Any, list[Any]]] = []
        for root in roots:
            self._watch(root, MAX_DEPTH)

    def on_module(self, module: torch.nn.Module) -> None:
        self._seen.discard(id(module))  # it may have been reached with less depth to go
        self._watch(module, MAX_DEPTH)
        self._watch(inspect.getattr_static(type(module), "forward"), 1)

    def on_op(self, cells: Sequence[Cell], written: Iterable[int], made: Iterable[Version]) -> None:
        for cell in cells:
            if (reference := weakref.ref(cell)) not in self._own:
                self._read.setdefault(reference, cell.writes)
        self._own.update(version.cell for version in made if version.cell not in self._read)
        self.repeatable &= all(weakref.ref(cells[i]) in self._own for i in written)

    def on_draw(self, from_default: bool) -> None:
        self.repeatable &= from_default and self._draws_repeat

    def unchanged(self) -> bool:
        if any((cell := reference()) and cell.writes != writes for reference, writes in self._read.items()):
            return False
        now = ((_contents(item), before) for item, before in self._watched)
        return self.repeatable and all(len(a) == len(b) and all(map(_same, a, b)) for a, b in now)

    def _watch(self, item: Any, depth: int) -> None:
        if isinstance(item, _OPAQUE) or id(item) in self._seen:
            return
        self._seen.add(id(item))
        contents = _contents(item)
        if contents or not isinstance(item, torch.Tensor):  # a weight that is about to be taken over has not changed
            self._watched.append((item, contents))
        if depth > 1 and not isinstance(item, torch.Tensor):
            for inner in contents:
                # A module is looked at when it is called, so that one layer does not answer for the whole model.
                if not (isinstance(inner, torch.nn.Module) and isinstance(item, dict)):
                    self._watch(inner, depth - 1)


def _same(now: Any, before: Any) -> bool:
    return operator.is_(now, before) or (type(now) is type(before) is int and now == before)


def _contents(item: Any) -> list[Any]:
    if isinstance(item, torch.Tensor):  # which `.data = ...` would change
        return [item._cell] if isinstance(item, Managed) and isinstance(item, torch.nn.Parameter) else []
    if isinstance(item, (*_CONTAINERS, tuple)):
        return [len(item), *itertools.islice(dict.values(item) if isinstance(item, dict) else item, MAX_ITEMS)]
    if isinstance(item, types.FunctionType):
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        return [*map(_cell_contents, item.__closure__ or ()), *named, item.__defaults__]
    if isinstance(item, types.MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    return list(vars(item).values()) if type(item).__dictoffset__ else []


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None
