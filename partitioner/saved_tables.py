"""A table's entries in a state dict.

Format 2 is three tensors, so that any saver takes it: `keys`, `rows`, and `spec`, which is five int64s: the format, the
width, the optimizer's number, the seed, and the bits of the scale as a float64.

Format 1 is one dict under `_extra_state`, with the spec and either the keys and rows or the files that have them. A
checkpoint's index has the latter.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from partitioner.runtime import mapped, memory
from partitioner.runtime.errors import UnsupportedError, format_bytes
from partitioner.runtime.tables import saved
from partitioner.runtime.tables.rows import OPTIMIZERS, Array, Spec

if TYPE_CHECKING:
    from partitioner.runtime.tables.table import Table

ENTRY, KEY, FORMAT_OF_ENTRY = "_extra_state", "partitioner.table", 1
TENSORS, FORMAT = ("keys", "rows", "spec"), 2
BLOCK_BYTES = 4 << 20
RAM_SHARE = 8  # a copy in RAM may take this fraction of what is free


def is_table(item: Any) -> bool:
    return type(item).__module__ == "partitioner.runtime.tables.table"


def is_entry(item: Any) -> bool:
    return isinstance(item, Mapping) and KEY in item


def is_in_files(item: Any) -> bool:
    return is_entry(item) and "files" in item


def copy_of(table: Table) -> dict[str, torch.Tensor]:
    """Past the table's own `ram_budget` their memory is files', and the keys are in no order."""
    most = memory.share_bytes() // RAM_SHARE
    may_map = not table.shared and mapped.suits(BLOCK_BYTES)
    blocks = table.gather(min(most, max(table.setup.ram_bytes, BLOCK_BYTES)) if may_map else most)
    if blocks is not None:
        return _with_rows(table.spec, blocks)
    if not may_map:
        raise UnsupportedError(
            f"this table has over {format_bytes(most)} of rows, too many to copy into a state dict. "
            "Save it with partitioner.checkpoint.save."
        )
    return _tensors(table.spec, *table.copy_to_files())


def entry_from(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Format 2 as format 1, which is what `load` takes."""
    spec = tensors["spec"]
    if not (isinstance(spec, torch.Tensor) and spec.dtype is torch.int64 and spec.dim() == 1 and len(spec)):
        raise ValueError("what was saved under this table's name is not a table.")
    version, *fields = spec.tolist()
    if version != FORMAT:
        raise ValueError(f"the saved table has format {version}, and this release reads up to {FORMAT}. Upgrade it.")
    if len(fields) != len(Spec._fields) or fields[1] not in range(len(OPTIMIZERS)):
        raise ValueError("the saved table is damaged: its spec is not one.")
    width, optimizer, seed, bits = fields
    found = Spec(width, OPTIMIZERS[optimizer], seed, float(np.int64(bits).view(np.float64)))
    return {KEY: FORMAT_OF_ENTRY, **found._asdict(), "keys": tensors["keys"], "rows": tensors["rows"]}


def in_files(table: Table, stem: str) -> dict[str, Any]:
    return {KEY: FORMAT_OF_ENTRY, **table.spec._asdict(), "files": [f"{stem}.{i}" for i in range(table.holders)]}


def located(entry: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    return {**entry, "files": [folder.absolute() / Path(name).name for name in entry["files"]]}


def read_whole(entry: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    spec = spec_of(entry)
    return _with_rows(spec, (block for path in entry["files"] for block in saved.read(path, spec.columns)))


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
    entry = entry_from(copy_of(entry)) if is_table(entry) else entry
    check_fit(table, entry)
    if is_in_files(entry):
        return table.load(list(entry["files"]))
    keys, rows, columns = entry["keys"].cpu(), entry["rows"].detach().cpu().contiguous(), table.spec.columns
    if (keys.dim(), rows.shape, keys.dtype, rows.dtype) != (1, (keys.numel(), columns), torch.int64, torch.float32):
        raise ValueError(f"a table's state must have int64 keys, and {columns} float32s for each.")
    count = max(1, BLOCK_BYTES // (4 * columns))
    with mapped.loading():
        parts = mapped.passing(rows.view(-1).view(torch.uint8), 4 * columns * count) if len(keys) else ()
    blocks = (block for part in parts for block in part.view(torch.float32).view(-1, columns).split(count))
    return table.load((own.numpy(), block.numpy()) for own, block in zip(keys.split(count), blocks, strict=False))


def spec_of(entry: Mapping[str, Any]) -> Spec:
    if entry[KEY] != FORMAT_OF_ENTRY:
        raise ValueError(f"the saved table has format {entry[KEY]!r}, which this release does not read. Upgrade it.")
    return Spec(*(entry[name] for name in Spec._fields))


def _with_rows(spec: Spec, blocks: Iterable[tuple[Array, Array]]) -> dict[str, torch.Tensor]:
    nothing = np.empty(0, np.int64), np.empty((0, spec.columns), np.float32)
    keys, rows = map(np.concatenate, zip(nothing, *blocks, strict=True))
    order = keys.argsort()
    return _tensors(spec, torch.from_numpy(keys[order]), torch.from_numpy(rows[order]))


def _tensors(spec: Spec, keys: torch.Tensor, rows: torch.Tensor) -> dict[str, torch.Tensor]:
    fields = FORMAT, spec.width, OPTIMIZERS.index(spec.optimizer), spec.seed, np.float64(spec.scale).view(np.int64)
    return dict(zip(TENSORS, (keys, rows, torch.from_numpy(np.array(fields, np.int64))), strict=True))
