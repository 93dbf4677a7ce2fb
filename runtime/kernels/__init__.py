"""Kernels. Each fast one has a plain PyTorch twin that states what it computes."""

from partitioner.runtime.kernels import (
    attention,
    collectives,
    experts,
    flex,
    fusion,
    grouped,
    owners,
    packing,
    pieces,
    raw,
    updates,
    vocabulary,
)

# Importing these gives each op of `spec/ops.py` its kernel.
__all__ = [
    "attention",
    "collectives",
    "experts",
    "flex",
    "fusion",
    "grouped",
    "owners",
    "packing",
    "pieces",
    "raw",
    "updates",
    "vocabulary",
]
