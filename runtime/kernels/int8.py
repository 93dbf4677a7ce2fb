"""Block-wise 8-bit quantization: the format, and its plain PyTorch twins.

Each block of 256 values has a float32 scale, its largest magnitude over 127, and each value the nearest
int8 multiple of that. A block that holds a NaN or an infinity comes back as all NaN, so an overflow is
never hidden. A packed buffer is the scales followed by the codes.
"""

from __future__ import annotations

import torch

from partitioner.runtime.spec.coding import ACTIVATION_BLOCK, packed_bytes


def split(packed: torch.Tensor, numel: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales and the codes of a packed buffer."""
    edge = packed_bytes(numel, torch.float32) - numel
    return packed[:edge].view(torch.float32), packed[edge:].view(torch.int8)


def quantize_twin(values: torch.Tensor) -> torch.Tensor:
    numel = values.numel()
    blocks = torch.nn.functional.pad(values.float(), (0, -numel % ACTIVATION_BLOCK)).view(-1, ACTIVATION_BLOCK)
    largest = blocks.abs().amax(dim=1, keepdim=True)
    scales = (largest / torch.full_like(largest, 127)).where(largest.isfinite(), torch.nan)
    codes = (blocks / scales + 0.5).floor().clamp(-127, 127).where(scales > 0, 0).to(torch.int8)
    return torch.cat([scales.flatten().view(torch.uint8), codes.flatten()[:numel].view(torch.uint8)])


def dequantize_twin(packed: torch.Tensor, numel: int, dtype: torch.dtype) -> torch.Tensor:
    scales, codes = split(packed, numel)
    return (codes * scales.repeat_interleave(ACTIVATION_BLOCK)[:numel]).to(dtype)
