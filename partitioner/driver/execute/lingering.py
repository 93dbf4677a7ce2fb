"""A compiled model's results that are too large to hand over, such as its logits, and what a loss makes of them.

They stay ours, so the user's ops on them are recorded into the step that is open. The ops that make them are put off:
each becomes a recipe without having run. So by the time that the loss is wanted, the whole of it can run in chunks.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch

from partitioner.driver.constants import LINGERING_SHARE, MIN_LINGERING_BYTES
from partitioner.passes.ir.graph import Phase
from partitioner.passes.ir.op_info import facts
from partitioner.passes.ir.op_table import Tiles
from partitioner.runtime import private
from partitioner.trace.recorder import Recorder
from partitioner.trace.tape import Record, Unit
from partitioner.trace.tensors.storage import Cell, Version
from partitioner.trace.tensors.tensor import Managed, wrap


def choose(recorder: Recorder, cells: Iterable[Cell], result: Any, budget: int) -> list[Cell]:
    """Of the cells that would be handed over, those that are large and that one tensor in `result` stands for."""
    least = max(MIN_LINGERING_BYTES, budget // LINGERING_SHARE)
    large = [cell for cell in cells if cell.version.nbytes >= least and cell.loan is None and not recorder.staging]
    returned = {id(t): t for t in private.tree_tensors(result) if isinstance(t, Managed)} if large else {}
    chosen = [cell for cell in large if sum(tensor._cell is cell for tensor in returned.values()) == 1]
    for cell in chosen:
        cell.lingers = True
    return chosen


def to_put_off(unit: Unit, cells: Collection[Cell]) -> list[Record]:
    """The last ops on the way to those, back to a projection, as far as nothing else waits for them."""
    wanted = {cell.version for cell in cells}
    least = min((version.nbytes for version in wanted), default=0) // 2  # before an upcast
    read, overwritten, found = set[Version](), set[Version](), []
    for record in reversed(unit.pending) if wanted and unit.phase is Phase.FORWARD else ():
        known, made = facts(record.signature.target), record.makes
        pure = known.replayable and not (record.random or record.written or known.foreign or _may_raise(record))
        free = read.isdisjoint(made) and overwritten.isdisjoint(record.reads)
        if pure and free and len(made) == 1 and made[0] in wanted and made[0].nbytes >= least:
            found.append(record)
            wanted.update(() if known.tiles is Tiles.MATMUL else record.reads)
        else:
            read.update(record.reads)
            overwritten.update(old for old, _ in record.writes)
    return found[::-1]


def _may_raise(record: Record) -> bool:
    """Whether it may check an index. A script can catch that error only where the op stands."""
    dtypes = {layout.dtype for layout in record.signature.layouts}
    return not (facts(record.signature.target).fusible or dtypes.isdisjoint((torch.int32, torch.int64)))


def joined_to_the_graph(recorder: Recorder, cells: Collection[Cell], result: Any) -> Any:
    """`result`, with a node on each of those that tells a backward pass that it has reached a compiled call."""
    attached, twins = recorder.ownership.attached, dict[int, torch.Tensor]()
    with private.unrecorded():
        for tensor in private.tree_tensors(result) if cells else ():
            if (
                isinstance(tensor, Managed)
                and tensor._cell in cells
                and tensor.requires_grad
                and id(tensor) not in twins
            ):
                twins[id(tensor)] = attached.attach(tensor, wrap(tensor._cell, tensor._layout))
                attached.pair(twins[id(tensor)], tensor)
                recorder.aliased.add(tensor._cell)
        return private.tree_map_tensors(lambda tensor: twins.get(id(tensor), tensor), result) if twins else result
