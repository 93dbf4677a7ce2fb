"""Awkward inputs for the quantization kernels."""

import itertools

import torch

from partitioner.runtime.kernels import int8

CASES = list(itertools.product([torch.float32, torch.bfloat16, torch.float16], [1, int8.BLOCK, 9 * int8.BLOCK + 1]))


def check_against_twins(kernels, dtype, numel, device="cpu"):
    values = torch.randn(numel, generator=torch.Generator().manual_seed(0))
    if numel > 5 * int8.BLOCK:
        blocks = values[: 5 * int8.BLOCK].view(5, -1)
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
