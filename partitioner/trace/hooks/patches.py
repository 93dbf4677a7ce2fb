"""How a row of `driver/patch_table.py` is put in place, and the one rule for when it applies.

A patch applies to a call when an op made there would be recorded, and when it knows every argument that was given.
Any other call goes to the original. A lasting patch is asked about every call, and acts only on tensors of ours.
A patch that cannot take effect in this version of PyTorch is an error, and is never passed over.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from partitioner.runtime import internals, private, private_dynamo
from partitioner.runtime.spec.errors import unknown_version
from partitioner.trace.tensors.referrers import family


class Kind(enum.Enum):
    """When a patch is in place, and how calls reach it."""

    LASTING = enum.auto()  # replaced from the first use on
    IN_CALL = enum.auto()  # replaced during each compiled call
    FUNCTION = enum.auto()  # left in place, and seen by our function mode however it was imported


class Patch(NamedTuple):
    """`gate` is given the original and the call's arguments. Unless it is lasting, the `Gates` come before those."""

    kind: Kind
    owner: Any  # a class, a module, or "module:name" for what is patched only if the user has imported it
    name: str
    gate: Callable[..., Any]
    # For a gate that does not hand every argument on: those that it honours. It then does the original's work in
    # another way, so it also stands back for someone else's dispatch mode, which is to see the ops of eager.
    knows: frozenset[str] | None = None
    subclasses: bool = False  # also patch each subclass that has its own


class PatchTable:
    """Installs and removes the patches, and decides for each call whether its patch applies."""

    def __init__(self, rows: Sequence[Patch]) -> None:
        self.rows, self.gates = rows, None  # the `Gates` of the call in progress
        self._replacements: dict[tuple[Any, str], tuple[Any, Any]] = {}
        self._not_yet = [row for row in rows if row.kind is Kind.LASTING]
        self.functions = {_original(row.owner, row.name): row for row in rows if row.kind is Kind.FUNCTION}

    def install_lasting(self) -> None:
        """Again whenever a module that a row names may have been imported since."""
        for row in list(self._not_yet):
            if (owner := _loaded(row.owner)) is None:
                continue
            self._not_yet.remove(row)
            original = _original(owner, row.name)
            if hasattr(original, "__set__"):
                lasting: Any = property(original.__get__, around(original.__set__, row.gate), doc=original.__doc__)
            else:
                lasting = around(original, row.gate)
            static = isinstance(inspect.getattr_static(owner, row.name), staticmethod)
            internals.set_attribute(owner, row.name, staticmethod(lasting) if static else lasting)

    @contextlib.contextmanager
    def in_call(self, gates: Any) -> Iterator[None]:
        replaced = []
        try:
            self.gates = gates
            for row, owner in self._places(Kind.IN_CALL):
                replacement = self._replacement(row, owner)
                replaced.append((owner, row.name, vars(owner).get(row.name, internals.MISSING), replacement))
                internals.set_attribute(owner, row.name, replacement)
            yield
        finally:
            self.gates = None
            for owner, name, original, replacement in reversed(replaced):
                if vars(owner).get(name) is replacement:  # unless the step has put its own there
                    internals.set_attribute(owner, name, original)

    def call(self, row: Patch, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        gates = self.gates
        applies = gates is not None and gates.on_this_thread() and private.recording()
        if applies and row.knows is not None:
            applies = not private.other_modes() and row.knows.issuperset(given(original, args, kwargs))
        return row.gate(gates, original, *args, **kwargs) if applies else original(*args, **kwargs)

    def _replacement(self, row: Patch, owner: Any) -> Any:
        original = _original(owner, row.name)
        if of_class := isinstance(raw := inspect.getattr_static(owner, row.name), types.ClassMethodDescriptorType):
            original = raw  # which takes the class as its first argument
        known = self._replacements.get((owner, row.name))
        if known is None or known[0] is not original:
            gated = functools.wraps(original)(lambda *args, **kwargs: self.call(row, original, args, kwargs))
            private_dynamo.seen_as(gated, original)
            known = self._replacements[owner, row.name] = original, classmethod(gated) if of_class else gated
        return known[1]

    def _places(self, kind: Kind) -> Iterator[tuple[Patch, Any]]:
        for row in self.rows:
            if row.kind is kind and (owner := _loaded(row.owner)) is not None:
                owners: Iterable[Any] = (k for k in family(owner) if row.name in vars(k)) if row.subclasses else [owner]
                yield from ((row, one) for one in owners)


def given(function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, but for those that are at their defaults."""
    signature = _signature(function)
    try:
        bound = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return {"": None}  # no gate knows that name, so the original gets to complain
    return {name: value for name, value in bound.items() if value is not signature.parameters[name].default}


_signature = functools.lru_cache(maxsize=64)(inspect.signature)


def around(original: Any, gate: Callable[..., Any]) -> Any:
    return functools.wraps(original)(lambda *args, **kwargs: gate(original, *args, **kwargs))


def wrap_method(target: Any, name: str, gate: Callable[..., Any]) -> None:
    """Of one object, such as a trainer. `gate` is given the original first."""
    setattr(target, name, around(getattr(target, name), gate))


def _loaded(owner: Any) -> Any:
    if not isinstance(owner, str):
        return owner
    module, _, name = owner.partition(":")
    found = sys.modules.get(module)
    return getattr(found, name) if found and name else found


def _original(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise unknown_version(f"{getattr(owner, '__name__', owner)} has no {name}")
    _check_callers(owner, name)
    return getattr(owner, name)


@functools.cache
def _check_callers(owner: Any, name: str) -> None:
    """A private function can outlive its use, as a shim for other people's code."""
    for caller in private.callers_of(owner, name):
        if not _looks_up(caller, name):
            raise unknown_version(f"{caller.__module__}.{caller.__qualname__} no longer calls {name}")


def _looks_up(function: Callable[..., Any], name: str, depth: int = 2) -> bool:
    """Whether a function names it, itself or through helpers in its module."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    names = function.__code__.co_names if hasattr(function, "__code__") else ()
    helpers = (function.__globals__.get(other) for other in names if depth)
    own = (helper for helper in helpers if getattr(helper, "__module__", None) == function.__module__)
    return name in names or any(_looks_up(helper, name, depth - 1) for helper in own if callable(helper))
