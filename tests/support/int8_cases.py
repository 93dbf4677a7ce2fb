"""Awkward inputs for the quantization kernels."""

import itertools

import torch

from partitioner.runtime.kernels import int8
from partitioner.runtime.spec import coding

SIZES = 1, coding.ACTIVATION_BLOCK, 9 * coding.ACTIVATION_BLOCK + 1
CASES = list(itertools.product([torch.float32, torch.bfloat16, torch.float16], SIZES))


def check_against_twins(kernels, dtype, numel, device="cpu"):
    values = torch.randn(numel, generator=torch.Generator().manual_seed(0))
    if numel > 5 * coding.ACTIVATION_BLOCK:
        blocks = values[: 5 * coding.ACTIVATION_BLOCK].view(5, -1)
        blocks[0], blocks[1, 5], blocks[2, 9], blocks[3, 0] = 0, torch.nan, -torch.inf, 6e4
        blocks[4] *= 1e-30
    values = values.to(dtype)
    want = int8.quantize_twin(values)
    packed, restored = torch.empty_like(want, device=device), torch.empty_like(values, device=device)
    kernels.quantize(values.to(device), *int8.split(packed, numel))
    kernels.dequantize(restored, *int8.split(packed, numel))
    torch.testing.assert_close(
        [*int8.split(packed.cpu(), numel), restored.cpu()],
        [*int8.split(want, numel), int8.dequantize_twin(want, numel, dtype)],
        rtol=0,
        atol=0,
        equal_nan=True,
    )
