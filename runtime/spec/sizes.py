"""How much memory a value takes on each tier, which plans must count as the allocators do."""

from __future__ import annotations

import mmap

PAGE = mmap.PAGESIZE
SMALL_BYTES = 1 << 20  # kSmallSize in PyTorch's CUDA allocator: larger requests have a pool of their own


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE


def pooled_bytes(nbytes: int) -> int:
    """What a buffer takes of the pool."""
    return whole_pages(nbytes) or PAGE
