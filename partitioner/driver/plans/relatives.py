"""Recognise a recording that has the same ops as an earlier one, on tensors of other sizes."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

from partitioner.passes.ir.resizing import Resizing
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.fx import Recording


class Family:
    """What the recordings that differ only in their sizes have in common. Only its identity matters."""


_FAMILIES: weakref.WeakValueDictionary[Hashable, Family] = weakref.WeakValueDictionary()


class Sizes:
    """The sizes of one recording, which refer to none of its records and so to no memory."""

    def __init__(self, recording: Recording) -> None:
        records = recording.records
        self.calls = {record.index: record.signature for record in records}
        self.nbytes = {name: value.nbytes for name, value in recording.values.items()}
        self.total = sum(self.nbytes.values())
        ops = tuple([(record.index, record.signature.outline, record.names, record.phase) for record in records])
        values = tuple([(name, value.lent, value.weight, value.coding) for name, value in recording.values.items()])
        key = ops, values, recording.done, recording.live, recording.needed, recording.deliver
        self.family = _FAMILIES.setdefault(key, Family())

    def since(self, earlier: Sizes) -> Resizing | None:
        """From one of the same family. None if two sizes were equal there by chance, and are not here."""
        layouts: dict[TensorLayout, TensorLayout] = {}
        for old, new in set(zip(earlier.calls.values(), self.calls.values(), strict=True)):
            for before, after in zip(old.layouts, new.layouts, strict=True):
                if layouts.setdefault(before, after) != after:
                    return None
        changed = frozenset([index for index, new in self.calls.items() if not new.is_like(earlier.calls[index])])
        nbytes = {name: size for name, size in self.nbytes.items() if size != earlier.nbytes[name]}
        return Resizing(layouts, nbytes, self.calls, changed)
