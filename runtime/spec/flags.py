"""The settings under which an op was recorded, and must run."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Flags(NamedTuple):
    """Process-wide settings that change what an op computes."""

    default_dtype: torch.dtype
    mkldnn: bool
    cudnn: bool
    cudnn_benchmark: bool
    cudnn_deterministic: bool
    deterministic: tuple[bool, bool]
    cuda_matmul: str
    cudnn_conv: str
    mkldnn_matmul: str
    flush_denormal: bool
