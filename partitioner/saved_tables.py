"""A table's entry in a state dict.

Format 2 is one tensor of bytes, so that any saver takes it and none splits it. It begins with `HEAD`, and then has a
record for each row: its int64 key and its float32s. Everything is little-endian.

Format 1 is a dict with the spec, and either the keys and rows or the files that have them. A checkpoint's index and
`export` use it.
"""

from __future__ import annotations

import collections
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from partitioner.runtime import private, system
from partitioner.runtime.disk import mapped
from partitioner.runtime.spec.errors import UnsupportedError, format_bytes
from partitioner.runtime.tables import saved
from partitioner.runtime.tables.rows import OPTIMIZERS, Array, Spec, record_type, records

if TYPE_CHECKING:
    from partitioner.runtime.tables.table import Table

ENTRY, KEY, FORMAT_OF_ENTRY = "_extra_state", "partitioner.table", 1
FORMAT = 2
HEAD = struct.Struct("<qqqqd")  # the format, the width, the optimizer's number, the seed and the scale
BLOCK_BYTES = 4 << 20
RAM_SHARE = 8  # a copy in RAM may take this fraction of what is free


class TableState(torch.Tensor):
    """Format 2. Indexing it with a name, such as "keys" or "rows", gives that item of format 1."""

    __torch_function__ = private.NO_TORCH_FUNCTION

    def __getitem__(self, index: Any) -> Any:
        return read_whole(entry_from(self))[index] if isinstance(index, str) else super().__getitem__(index)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone().as_subclass(TableState)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As what `torch.load` takes without us: format 1, unless that would bring a large table into RAM."""
        if mapped.is_a_file(self.untyped_storage()):
            return self.detach().__reduce_ex__(protocol)
        return collections.OrderedDict(read_whole(entry_from(self))).__reduce_ex__(protocol)


def is_table(item: Any) -> bool:
    return type(item).__module__ == "partitioner.runtime.tables.table"


def is_entry(item: Any) -> bool:
    return isinstance(item, Mapping) and KEY in item


def is_in_files(item: Any) -> bool:
    return is_entry(item) and "files" in item


def copy_of(table: Table) -> torch.Tensor:
    """Past the table's own `ram_budget` its memory is a file's, and the keys are in no order."""
    most, spec = system.share_bytes() // RAM_SHARE, table.spec
    head = HEAD.pack(FORMAT, spec.width, OPTIMIZERS.index(spec.optimizer), spec.seed, spec.scale)
    may_map = not table.shared and mapped.suits(BLOCK_BYTES)
    blocks = table.gather(min(most, max(table.setup.ram_bytes, BLOCK_BYTES)) if may_map else most)
    if blocks is None and not may_map:
        raise UnsupportedError(
            f"this table has over {format_bytes(most)} of rows, too many to copy into a state dict. "
            "Save it with partitioner.checkpoint.save."
        )
    if blocks is None:
        data = table.copy_to_file(head)
    else:
        data = torch.from_numpy(np.concatenate([np.frombuffer(head, np.uint8), records(*_sorted(spec, blocks))]))
    with private.unrecorded():
        return data.as_subclass(TableState)


def entry_from(data: Any) -> Any:
    """Format 2 as format 1, with its keys and rows as `records`. Anything else stays as it is."""
    if not (isinstance(data, torch.Tensor) and data.dtype is torch.uint8 and data.dim() == 1):
        return data
    if len(data) < HEAD.size:
        raise ValueError("the saved table is damaged: it is cut short.")
    version, width, optimizer, seed, scale = HEAD.unpack(bytes(data[: HEAD.size].tolist()))
    if version != FORMAT or optimizer not in range(len(OPTIMIZERS)):
        raise ValueError("the saved table is damaged, or from a later release: it does not begin as format 2 does.")
    spec = Spec(width, OPTIMIZERS[optimizer], seed, scale)
    return {KEY: FORMAT_OF_ENTRY, **spec._asdict(), "records": data.detach().cpu().contiguous()[HEAD.size :]}


def keys_and_rows(entry: Mapping[str, Any]) -> Iterator[tuple[Array, Array]]:
    """In blocks, of an entry that is not in files."""
    columns = spec_of(entry).columns
    if "records" not in entry:
        keys, rows = entry["keys"].numpy(force=True), entry["rows"].numpy(force=True)
        if rows.shape != (len(keys), columns) or (keys.dtype, rows.dtype) != (np.int64, np.float32):
            raise ValueError(f"a table's state must have int64 keys, and {columns} float32s for each.")
        return iter([(keys, rows)])
    kind = record_type(columns)
    if len(entry["records"]) % kind.itemsize:
        raise ValueError("the saved table is damaged: it ends in the middle of a row.")
    step = max(1, BLOCK_BYTES // kind.itemsize) * kind.itemsize
    with mapped.loading():
        parts = mapped.passing(entry["records"], step)
    blocks = (block.numpy().view(kind) for part in parts for block in part.split(step) if len(block))
    return ((block["key"].copy(), block["row"].copy()) for block in blocks)


def in_files(table: Table, stem: str) -> dict[str, Any]:
    return {KEY: FORMAT_OF_ENTRY, **table.spec._asdict(), "files": [f"{stem}.{i}" for i in range(table.holders)]}


def located(entry: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    return {**entry, "files": [folder.absolute() / Path(name).name for name in entry["files"]]}


def read_whole(entry: Mapping[str, Any]) -> dict[str, Any]:
    spec = spec_of(entry)
    files = (block for path in entry.get("files", ()) for block in saved.read(path, spec.columns))
    keys, rows = map(torch.from_numpy, _sorted(spec, files if is_in_files(entry) else keys_and_rows(entry)))
    return {KEY: FORMAT_OF_ENTRY, **spec._asdict(), "keys": keys, "rows": rows}


def check_fit(table: Table, entry: Any) -> None:
    if not is_entry(entry):
        raise ValueError("what was saved under this table's name is not a table.")
    differences = [
        f"{name}={theirs!r} where this one has {ours!r}"
        for name, ours, theirs in zip(
            ("embedding_dim", "optimizer", "seed", "init_scale"), table.spec, spec_of(entry), strict=True
        )
        if ours != theirs
    ]
    if differences:
        raise ValueError(f"the saved table has {', and '.join(differences)}. Build it as it was.")


def check_files(entry: Mapping[str, Any]) -> None:
    for path in entry.get("files", ()):
        collections.deque(saved.read(path, spec_of(entry).columns), 0)


def load(table: Table, entry: Any) -> None:
    if entry is table:
        return
    entry = entry_from(copy_of(entry) if is_table(entry) else entry)
    check_fit(table, entry)
    table.load(list(entry["files"]) if is_in_files(entry) else keys_and_rows(entry))


def spec_of(entry: Mapping[str, Any]) -> Spec:
    if entry[KEY] != FORMAT_OF_ENTRY:
        raise ValueError(f"the saved table has format {entry[KEY]!r}, which this release does not read. Upgrade it.")
    return Spec(*(entry[name] for name in Spec._fields))


def _sorted(spec: Spec, blocks: Iterable[tuple[Array, Array]]) -> tuple[Array, Array]:
    nothing = np.empty(0, np.int64), np.empty((0, spec.columns), np.float32)
    keys, rows = map(np.concatenate, zip(nothing, *blocks, strict=True))
    order = keys.argsort()
    return keys[order], rows[order]
