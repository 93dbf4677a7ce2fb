"""Awkward inputs for the kernels of coded tensors, which the CPU's and Triton's both get."""

import itertools

import torch

from partitioner.runtime.kernels import books, coded
from partitioner.runtime.kernels.updates import twin
from partitioner.runtime.spec import coding
from partitioner.runtime.spec.updates import BOOKS, AdamStep, SgdStep, Update

ADAMW = AdamStep(1e-2, 0.9, 0.99, 1e-8, 0.1, True, 7.0, False)
ADAM = ADAMW._replace(decoupled=False)
MOMENTUM = SgdStep(1e-2, 0.9, 0.1, 0.1, False, False)
NESTEROV = SgdStep(1e-2, 0.9, 0.0, 0.0, True, False)
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
# The rule, its moments, the block or 0 for float32 moments, and the dtypes of the weight, gradient and shown weight.
UPDATES = [
    *((ADAMW, 2, block, F32, F32, None) for block in (1, 16, 32, 256, 2048)),
    (ADAM, 2, 256, BF16, BF16, None),
    (ADAMW, 2, 256, F32, BF16, BF16),
    (ADAMW, 2, 0, F32, F16, F16),
    (ADAM, 2, 0, BF16, BF16, None),
    (MOMENTUM, 1, 256, F32, F32, None),
    (NESTEROV, 1, 64, F32, F32, None),
    (MOMENTUM, 0, 0, F32, BF16, BF16),
]
# The rule, its moments with AMSGrad's third, whether the first two are coded, and the dtype.
PLAIN_UPDATES = [
    (ADAMW, 2, False, F32), (ADAMW, 2, False, BF16), (ADAM._replace(maximize=True), 3, False, F32),
    (ADAMW._replace(fused=True), 2, False, F32), (ADAMW._replace(fused=True, maximize=True), 3, False, BF16),
    (ADAMW, 3, True, F32), (MOMENTUM._replace(maximize=True), 1, False, F32), (NESTEROV, 1, False, BF16),
    (MOMENTUM._replace(fused=True), 1, False, F32), (MOMENTUM, 0, False, F32),
]  # fmt: skip
DECODES = list(itertools.product([(8, 256), (4, 64)], [F32, BF16, F16]))
NUMEL = 3 * 2048 + 77


def awkward(seed):
    """Heavy tails, with a block of zeros, an outlier, denormals and a ragged end."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(NUMEL, generator=generator) * torch.randn(NUMEL, generator=generator).mul(3).exp() / 1e3
    values[:256], values[300] = 0, -3e3
    values[512:768] *= 1e-40
    return values


def check_update(update, h, count, block, dtype, grad_dtype, shown_dtype, device="cpu"):
    grad = awkward(0)
    grad[[2100, 2400, 2700, 3000]] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e25])
    param = torch.randn(NUMEL, generator=torch.Generator().manual_seed(2)).to(dtype)
    moments = [awkward(1), awkward(1) ** 2][:count]
    moments = [coded.encode_twin(m, book, block) if block else m for m, book in zip(moments, BOOKS, strict=False)]
    shown = shown_dtype and param.to(shown_dtype)
    if shown is not None:
        shown[5000:5010] = 3  # edited since the last update
    want = [param, grad.to(grad_dtype), *[*moments, None, None][:2], torch.tensor(0.5), h, shown]
    got = [item.clone().to(device) if isinstance(item, torch.Tensor) else item for item in want]
    twin(*want)
    update(*got)
    got = [item.cpu() if isinstance(item, torch.Tensor) else item for item in got]
    torch.testing.assert_close(got[0], want[0], equal_nan=True)
    assert (~got[0].isfinite()).sum() in (3, 4), "a bad gradient must spoil its own weight, and no other"
    if shown is not None:
        torch.testing.assert_close(got[6], got[0].to(shown_dtype), rtol=0, atol=0, equal_nan=True)
        assert (got[0][5000:5010] - 3).abs().max() < 0.5
    for ours, theirs, book in zip(got[2 : 2 + count], want[2:], BOOKS, strict=False):
        if not block:
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-9, equal_nan=True)
            continue
        steps = (ours[:, coding.SCALE_BYTES :].int() - theirs[:, coding.SCALE_BYTES :].int()).abs()
        assert steps.max() <= 1 and steps.sum() <= 3  # a value on an edge between two codes may go either way
        values = [coded.decode_twin(rows, book, NUMEL) for rows in (ours, theirs)]
        assert values[0].isfinite().all()
        assert torch.isclose(*values, rtol=1e-3, atol=1e-30).sum() >= NUMEL - 3


def check_plain_updates(update_many, h, count, is_coded, dtype, device="cpu"):
    """Several parameters at once, one of them transposed."""
    generator, scale = torch.Generator().manual_seed(0), torch.tensor(0.5)

    def update(shape):
        param, grad, first, *squares = (torch.randn(shape, generator=generator).to(dtype).t() for _ in range(5))
        first, second, third = [*[first, *(t * t for t in squares)][:count], None, None, None][:3]
        if is_coded:
            first, second = (
                coded.encode_twin(m.t(), book, 256) for m, book in zip((first, second), BOOKS, strict=True)
            )
        return Update(param, grad, first, second, scale, h, None, third)

    want = [update(shape) for shape in ((1500,), (1,), (37, 61), (1024,))]
    got = [Update._make(x.clone().to(device) if torch.is_tensor(x) else x for x in one) for one in want]
    for one in want:
        twin(*one)
    update_many(got)
    for ours, theirs in zip(got, want, strict=True):
        for tensor, expected in zip(ours.tensors, theirs.tensors, strict=True):
            if dtype == BF16:  # rounding in other places would move a large share of them
                assert (tensor.cpu() != expected).sum() <= 1 + expected.numel() // 50
            if tensor.dtype != torch.uint8:
                torch.testing.assert_close(
                    tensor.cpu(), expected, rtol=2 * torch.finfo(dtype).eps + 1e-5, atol=1e-5 if dtype == F32 else 1e-2
                )


def check_decode(kernels, form, dtype, device="cpu"):
    bits, block = form
    book = books.normal(bits)
    rows = coded.encode_twin(awkward(0), book, block)
    rows[-3:-1, : coding.SCALE_BYTES] = torch.tensor([[torch.nan], [torch.inf]]).view(torch.uint8)
    values = torch.empty(NUMEL, dtype=dtype, device=device)
    kernels.decode(values, rows.to(device), book)
    want = coded.decode_twin(rows, book, NUMEL, dtype)
    torch.testing.assert_close(values.cpu(), want, rtol=0, atol=1e-37, equal_nan=True)


def check_bits(kernels, numel, device="cpu"):
    flags = (torch.rand(numel) < 0.5).to(device)
    bits, back = torch.empty(-(-numel // 8), dtype=torch.uint8, device=device), torch.empty_like(flags)
    kernels.convert_bits(flags, bits, True)
    kernels.convert_bits(back, bits, False)
    assert torch.equal(back, flags)
    assert bits[0] == sum(int(flag) << i for i, flag in enumerate(flags[:8]))


def sparse(numel, dtype):
    """Zeros that take no memory until they are written."""
    from partitioner.runtime.system import map_pages

    return torch.frombuffer(map_pages(numel * dtype.itemsize), dtype=dtype)[:numel]


def check_the_end_of_a_huge_tensor(update_from, decode_from):
    """Both run only the blocks from a given one on, which lie past 2**31 elements."""
    first, numel = (1 << 31) // 256 + 4, (1 << 31) + 4 * 256 + 300
    param, grad, values = (sparse(numel, F32) for _ in range(3))
    rows = [sparse((first + 2) * 260, torch.uint8).view(-1, 260) for _ in range(2)]
    grad[-300:] = torch.linspace(1, 2, 300)
    want = [param[-300:].clone(), grad[-300:], *(r[first:].clone() for r in rows), None, ADAMW]
    twin(*want)
    update_from(first, param, grad, *rows, None, ADAMW)
    torch.testing.assert_close(param[-300:], want[0])
    decode_from(first, values, rows[0], coding.SIGNED)
    torch.testing.assert_close(values[-300:], coded.decode_twin(want[2], coding.SIGNED, 300))
    assert values[-300:].min() > 0 and not param[:4096].any() and not values[:4096].any()
