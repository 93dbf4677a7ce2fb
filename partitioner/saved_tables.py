"""A table's entry in a state dict, format 1: its spec, and either its keys and rows or the files that have them."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from partitioner.runtime import memory
from partitioner.runtime.errors import UnsupportedError, format_bytes
from partitioner.runtime.tables import saved
from partitioner.runtime.tables.rows import Array, Spec

if TYPE_CHECKING:
    from partitioner.runtime.tables.table import Table

KEY, FORMAT = "partitioner.table", 1
RAM_SHARE = 8  # a copy may take this fraction of the RAM that is free


def is_table(item: Any) -> bool:
    return type(item).__module__ == "partitioner.runtime.tables.table"


def is_entry(item: Any) -> bool:
    return isinstance(item, Mapping) and KEY in item


def is_in_files(item: Any) -> bool:
    return is_entry(item) and "files" in item


def copy_of(table: Table) -> dict[str, Any]:
    blocks = table.gather(most := memory.share_bytes() // RAM_SHARE)
    if blocks is None:
        raise UnsupportedError(
            f"this table has over {format_bytes(most)} of rows, too many to copy into a state dict. "
            "Save it with partitioner.checkpoint.save."
        )
    return _with_rows(table.spec, blocks)


def in_files(table: Table, stem: str) -> dict[str, Any]:
    return {KEY: FORMAT, **table.spec._asdict(), "files": [f"{stem}.{holder}" for holder in range(table.holders)]}


def located(entry: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    return {**entry, "files": [folder.absolute() / Path(name).name for name in entry["files"]]}


def read_whole(entry: Mapping[str, Any]) -> dict[str, Any]:
    spec = _spec(entry)
    return _with_rows(spec, (block for path in entry["files"] for block in saved.read(path, spec.columns)))


def check_fit(table: Table, entry: Any) -> None:
    if not is_entry(entry):
        raise ValueError("what was saved under this table's name is not a table.")
    differences = [
        f"{name}={theirs!r} where this one has {ours!r}"
        for name, ours, theirs in zip(
            ("embedding_dim", "optimizer", "seed", "init_scale"), table.spec, _spec(entry), strict=True
        )
        if ours != theirs
    ]
    if differences:
        raise ValueError(f"the saved table has {', and '.join(differences)}. Build it as it was.")


def check_files(entry: Mapping[str, Any]) -> None:
    for path in entry.get("files", ()):
        collections.deque(saved.read(path, _spec(entry).columns), 0)


def load(table: Table, entry: Any) -> None:
    if entry is table:
        return
    entry = copy_of(entry) if is_table(entry) else entry
    check_fit(table, entry)
    if is_in_files(entry):
        return table.load(list(entry["files"]))
    keys, rows = entry["keys"].numpy(force=True), entry["rows"].numpy(force=True)
    if rows.shape != (len(keys), table.spec.columns) or (keys.dtype, rows.dtype) != (np.int64, np.float32):
        raise ValueError(f"a table's state must have int64 keys, and {table.spec.columns} float32s for each.")
    return table.load((keys, rows))


def _spec(entry: Mapping[str, Any]) -> Spec:
    if entry[KEY] != FORMAT:
        raise ValueError(f"the saved table has format {entry[KEY]!r}, and this release reads {FORMAT}. Upgrade it.")
    return Spec(*(entry[name] for name in Spec._fields))


def _with_rows(spec: Spec, blocks: Iterable[tuple[Array, Array]]) -> dict[str, Any]:
    nothing = np.empty(0, np.int64), np.empty((0, spec.columns), np.float32)
    keys, rows = map(np.concatenate, zip(nothing, *blocks, strict=True))
    order = keys.argsort()
    return {KEY: FORMAT, **spec._asdict(), "keys": torch.from_numpy(keys[order]), "rows": torch.from_numpy(rows[order])}
