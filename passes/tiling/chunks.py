"""The ops around a `log_softmax` as a stretch, in which no value as wide as the classes is whole.

`chunked_loss.py` finds them. Forward and backward share the chunks, so nothing is computed twice.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from partitioner.passes.ir.graph import Op, Ref
from partitioner.passes.tiling.builder import COUNTS, Builder
from partitioner.passes.tiling.rows import StorageRows
from partitioner.passes.tiling.rules import Axis
from partitioner.passes.tiling.stretches import OpStretch, Pick, ends
from partitioner.runtime.spec.tensor_layout import TensorLayout

CHUNK_COUNTS = COUNTS[2:]  # fewer would save too little to be worth a rewrite


def in_chunks(operands: list[Ref], chunks: Chunks) -> Any:
    raise NotImplementedError("a marker in rewritten graphs")


@dataclass(frozen=True, eq=False)
class Chunks:
    """The ops around a loss, which can be written out for any number of chunks of rows."""

    members: tuple[Axis | Pick, ...]
    wide: dict[int, TensorLayout]  # each as a matrix
    origins: dict[int, np.ndarray]  # for each number of rows, where they are among the rows of the tallest

    def peak_bytes(self) -> int:
        """The most that the wide values would take at once, as a single chunk."""
        live: set[int] = set()
        peak = 0
        for reads, makes in map(ends, reversed(self.members)):
            live.update(self.wide.keys() & {*reads, *makes})
            peak = max(peak, sum(self.wide[name].end_bytes for name in live))
            live.difference_update(makes)
        return peak

    def write(self, builder: Builder, count: int, covers: tuple[int, ...]) -> list[Op]:
        matrices = ((name, self.wide[name]) for each in self.members for name in ends(each)[1] if name in self.wide)
        cut = {name: StorageRows(rows.shape[0], rows.shape[1] * rows.dtype.itemsize) for name, rows in matrices}
        OpStretch(self.members, max(self.origins), cut, origins=self.origins).write(builder, count)
        return builder.take(covers)
