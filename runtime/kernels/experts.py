"""The two ends of an expert exchange, as they are recorded. Only their shapes are used: a pass replaces them.

`table[source][expert]` is how many rows that process of the group has for that expert.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from partitioner.runtime.spec import ops

Table = Sequence[Sequence[int]]


@ops.to_experts.kernel
def to_experts(rows: torch.Tensor, table: Table) -> list[torch.Tensor]:
    """This process's rows are in order of expert. Each expert gets every process's, in order of source."""
    return [rows.new_empty(sum(counts), rows.shape[1]) for counts in zip(*table, strict=True)]


@ops.from_experts.kernel
def from_experts(parts: Sequence[torch.Tensor], table: Table, position: int) -> torch.Tensor:
    return parts[0].new_empty(sum(table[position]), parts[0].shape[1])
