"""The Python state that some code can reach, kept so as to tell later whether any of it has changed.

References are followed to any depth. Of a class, a Python module, or a layer that is not called, only the attributes
that the code names are followed. What is too large to keep, or keeps its state out of sight, counts as changed.
"""

from __future__ import annotations

import array
import contextlib
import contextvars
import enum
import functools
import gc
import io
import logging
import random
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from partitioner.trace.tensors.tensor import Managed

MAX_REFERENCES = 20_000
MAX_ARRAY_BYTES = 1 << 20
_FIXED = frozenset([str, bytes, int, float, bool, complex, type(None), torch.dtype, torch.device, torch.Size])
# Output is no part of a result, and a region sees draws as ops.
_OF_NO_EFFECT = (logging.Logger, logging.Handler, io.TextIOBase, enum.Enum, types.CodeType, torch.Generator)
_OUT_OF_SIGHT = (Iterator, random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_ARRAYS = (np.ndarray, bytearray, array.array, memoryview)
_LIBRARIES = frozenset([*sys.stdlib_module_names, "torch", "numpy", "partitioner"])
_CACHED = type(functools.cache(int))
# What Python, or a layer's call, looks up without the code naming it.
_UNNAMED = frozenset(["forward", "__call__", "__getitem__", "__getattr__", "__iter__", "__enter__", "__init__"])


class OfNoEffect:
    """An object of ours that a step can reach, and that leads to our own state, which a snapshot must not keep."""


class Reach:
    """A snapshot of the Python objects that some code can get at."""

    def __init__(self) -> None:
        self._whole = True
        self._seen: dict[int, Any] = {}
        self._kept: list[tuple[Any, list[Any]]] = []  # with what each held
        self._references = 0
        self._names = set(_UNNAMED)  # that every scope has been searched for
        self._new_names: set[str] = set()
        self._scopes: list[tuple[Mapping[str, Any], int]] = []  # those that are followed by name, and their sizes
        self._named: list[tuple[Mapping[str, Any], str, Any]] = []
        self._due: list[Any] = []

    def add(self, *roots: Any) -> None:
        self._due += roots
        while self._due and self._whole:
            item = self._due.pop()
            if type(item) not in _FIXED and id(item) not in self._seen:
                self._seen[id(item)] = item
                self._visit(item)
            if not self._due and self._new_names:
                self._follow_new_names()
            self._whole &= self._references <= MAX_REFERENCES

    def add_called(self, layer: torch.nn.Module) -> None:
        """PyTorch's own code, which is not followed, may read any attribute of it."""
        self.add(layer, vars(layer))

    def objects(self) -> Iterable[Any]:
        """Those that it got to."""
        return self._seen.values()

    def unchanged(self) -> bool:
        if not self._whole or any(len(scope) != size for scope, size in self._scopes):
            return False
        if not all(_same(scope.get(name), value) for scope, name, value in self._named):
            return False
        return all(_all_same(_contents(item), before) for item, before in self._kept)

    def _visit(self, item: Any) -> None:
        kind = type(item)
        if issubclass(kind, (OfNoEffect, *_OF_NO_EFFECT)):
            return
        if issubclass(kind, _OUT_OF_SIGHT) or (issubclass(kind, _ARRAYS) and _nbytes(item) > MAX_ARRAY_BYTES):
            self._whole = False
        elif issubclass(kind, types.ModuleType):
            if _is_followed(vars(item).get("__name__")):
                self._add_scope(vars(item))
        elif issubclass(kind, type):
            if _is_followed(item.__module__):
                self._add_scope(vars(item))
                self._due += item.__bases__
        elif kind is types.FunctionType:
            self._visit_function(item)
        elif kind is _CACHED:
            self._due.append(item.__wrapped__)
        elif issubclass(kind, torch.nn.Module):
            self._due.append(kind)
            for scope in (vars(item), *map(vars(item).get, ("_parameters", "_buffers", "_modules"))):
                if isinstance(scope, dict):
                    self._add_scope(scope)
            if issubclass(kind, torch.nn.ModuleList | torch.nn.ModuleDict | torch.nn.Sequential):
                self._due += item.children()
        elif contents := _contents(item):
            self._keep(item, contents)
        elif not issubclass(kind, torch.Tensor):  # a weight that is about to be taken over has not changed
            self._keep(item, [])

    def _keep(self, item: Any, contents: list[Any]) -> None:
        self._kept.append((item, contents))
        self._references += len(contents) + 1
        if not isinstance(item, torch.Tensor):
            self._due += contents

    def _visit_function(self, function: types.FunctionType) -> None:
        if _is_followed(function.__globals__.get("__name__")):
            names = names_in(function.__code__)
            self._follow(function.__globals__, names)
            self._new_names |= names - self._names
            self._due += [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
            self._due.append(vars(function))
        else:  # a library's decorator may stand before the user's function
            self._due.append(vars(function).get("__wrapped__"))

    def _follow_new_names(self) -> None:
        """Many functions' at a time, since each turn searches every scope."""
        new, self._new_names = self._new_names, set()
        self._names |= new
        for scope, _ in self._scopes:
            self._follow(scope, new)

    def _add_scope(self, scope: Mapping[str, Any]) -> None:
        self._scopes.append((scope, len(scope)))
        self._follow(scope, self._names)

    def _follow(self, scope: Mapping[str, Any], names: set[str] | frozenset[str]) -> None:
        for name in scope.keys() & names:
            self._named.append((scope, name, scope[name]))
            self._due.append(scope[name])
            self._references += 1


def _is_followed(module: Any) -> bool:
    return not isinstance(module, str) or module.partition(".")[0] not in _LIBRARIES


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """With its strings, which it may hand to `getattr`."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union((c for c in code.co_consts if isinstance(c, str)), *inner)


def _nbytes(data: Any) -> int:
    return int(data.nbytes if isinstance(data, np.ndarray) else memoryview(data).nbytes)


def _same(now: Any, before: Any) -> bool:
    """A setting that was switched off and on again is often a new object that does what the old one did."""
    if now is before:
        return True
    if (kind := type(now)) is not type(before):
        return False
    if kind is functools.partial:
        parts = ([one.func, *one.args, *one.keywords, *one.keywords.values()] for one in (now, before))
        return len(now.args) == len(before.args) and not (vars(now) or vars(before)) and _all_same(*parts)
    if kind is types.MethodType:
        return now.__func__ is before.__func__ and now.__self__ is before.__self__
    return kind in (int, bytes, str) and now == before


def _all_same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(_same, now, before))


def _contents(item: Any) -> list[Any]:
    kind = type(item)
    if issubclass(kind, torch.Tensor):  # which `.data = ...` would change
        return [item._cell] if isinstance(item, Managed) and isinstance(item, torch.nn.Parameter) else []
    if issubclass(kind, _ARRAYS):
        if isinstance(item, np.ndarray):
            return list(item.flat) if item.dtype.hasobject else [item.tobytes()]
        return [bytes(item)]
    if kind is contextvars.ContextVar:
        return [item.get(None)]
    if issubclass(kind, weakref.ref):
        return [item()]
    if kind is types.BuiltinFunctionType:
        return [item.__self__]
    if kind is dict:
        return [*item, *item.values()]
    if issubclass(kind, threading.local):
        return [vars(item)]
    if kind.__dictoffset__:
        with contextlib.suppress(AttributeError):  # Python lists them one by one until their dict is first asked for
            object.__getattribute__(item, "__dict__")
    return gc.get_referents(item)
