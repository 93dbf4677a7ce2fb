"""The CPU kernels against their twins, and the twins against PyTorch."""

import copy

import numba
import pytest
import torch

from partitioner.runtime.kernels import int8, int8_cpu, updates_cpu
from partitioner.runtime.kernels.jit import jit
from partitioner.runtime.spec import coding, ops
from partitioner.runtime.spec.ops import adam
from partitioner.runtime.spec.updates import AdamStep
from partitioner.runtime.workers import Workers
from support import ON_STAND_IN, run_script
from support.int8_cases import CASES, check_against_twins


def hyper(step, decoupled=True, foreach=False):
    return AdamStep(1e-2, 0.9, 0.99, 1e-6, 0.1, decoupled, float(step), foreach)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_device_update_is_eagers_bit_for_bit(target, dtype, kind, foreach):
    device = "cuda" if target.name == "cuda" else "cpu"
    want = torch.nn.Parameter(torch.randn(1000, device=device).to(dtype))
    optimizer = kind([want], lr=1e-2, betas=(0.9, 0.99), eps=1e-6, weight_decay=0.1, foreach=foreach)
    got, mean, square = want.detach().clone(), torch.zeros_like(want), torch.zeros_like(want)
    for step in range(1, 6):
        want.grad = torch.randn_like(want)
        optimizer.step()
        adam(got, want.grad, mean, square, None, hyper(step, kind is torch.optim.AdamW, foreach))
    if target.name == "cuda":  # its one pass rounds in the same places, but has other instructions
        torch.testing.assert_close(got, want, rtol=4 * torch.finfo(dtype).eps, atol=2 * torch.finfo(dtype).eps)
    else:
        assert torch.equal(got, want)


def on_cpu(workers, *args, copy=None):
    tiles = updates_cpu.tiles(*args, copy=copy, threads=workers.threads)
    workers.submit_tiles([job for _, job in tiles])
    assert workers.drain() is None
    return tiles


@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize(
    ("dtype", "grad_dtype", "copy_dtype"),
    [(torch.float32, torch.float32, None), (torch.float32, torch.bfloat16, torch.bfloat16),
     (torch.float32, torch.float16, torch.float16), (torch.bfloat16, torch.bfloat16, None)],
)  # fmt: skip
def test_the_cpu_update_matches_its_twin(dtype, grad_dtype, copy_dtype, decoupled):
    count, workers = 2 * updates_cpu.MIN_TILE + 77, Workers(3)
    got = [torch.randn(count).to(dtype), torch.zeros(count, dtype=dtype), torch.zeros(count, dtype=dtype)]
    copy = copy_dtype and torch.empty(count, dtype=copy_dtype)
    for step in range(1, 4):
        grad, scale = torch.randn(count).to(grad_dtype), torch.tensor(0.3, dtype=dtype)
        want = [t.clone() for t in got]
        adam(want[0], grad, *want[1:], scale, hyper(step, decoupled))
        assert len(on_cpu(workers, got[0], grad, *got[1:], scale, hyper(step, decoupled), copy=copy)) == 3
        eps = torch.finfo(dtype).eps  # each result is a few roundings away from values of order one
        torch.testing.assert_close(got, want, rtol=4 * eps, atol=4 * eps)
        if dtype is torch.bfloat16 and decoupled:  # it rounds where eager does, so nearly every element is the same
            assert all((a == b).float().mean() > 0.99 for a, b in zip(got, want, strict=True))
        if copy is not None:
            assert torch.equal(copy, got[0].to(copy_dtype))


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
@pytest.mark.parametrize("transposed_grad", [False, True])
def test_the_cpu_update_takes_any_layout_and_passes_nan_on(shape, transposed_grad):
    got = [torch.randn(shape), torch.zeros(shape), torch.zeros(shape)]
    grad = torch.randn(shape[::-1]).t() if transposed_grad else torch.randn(shape)
    if shape == (5, 7):
        grad[0, 0], grad[1, 1] = torch.nan, torch.inf
    want, copy = [t.clone() for t in got], torch.empty(shape, dtype=torch.bfloat16)
    adam(want[0], grad, *want[1:], None, hyper(1))
    on_cpu(Workers(2), got[0], grad, *got[1:], None, hyper(1), copy=copy)
    torch.testing.assert_close([*got, copy], [*want, got[0].bfloat16()], equal_nan=True)


def test_quantization_errs_by_at_most_half_a_step():
    values = torch.randn(3 * coding.ACTIVATION_BLOCK + 1) * torch.logspace(-3, 3, 3 * coding.ACTIVATION_BLOCK + 1)
    packed = int8.quantize_twin(values)
    assert len(packed) == coding.packed_bytes(len(values), values.dtype)
    half_step = int8.split(packed, len(values))[0].repeat_interleave(coding.ACTIVATION_BLOCK)[: len(values)] / 2
    error = (int8.dequantize_twin(packed, len(values), torch.float32) - values).abs()
    assert (error <= half_step + 2 * torch.finfo(torch.float32).eps * values.abs()).all()


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_quantization_never_hides_an_overflow(special):
    values = torch.ones(2 * coding.ACTIVATION_BLOCK)
    values[3] = special
    restored = int8.dequantize_twin(int8.quantize_twin(values), len(values), torch.float32)
    assert restored[: coding.ACTIVATION_BLOCK].isnan().all()
    assert torch.equal(restored[coding.ACTIVATION_BLOCK :], values[coding.ACTIVATION_BLOCK :])


@pytest.mark.parametrize("case", CASES)
def test_cpu_quantization_equals_its_twin(case):
    check_against_twins(int8_cpu, *case)


@pytest.mark.gpu
def test_the_triton_kernels_match_their_twins_on_a_gpu():
    assert run_script("support/triton_checks.py", "cuda", interpret=ON_STAND_IN).endswith("43 checked\n")


@pytest.mark.versions
@pytest.mark.parametrize(("check", "count"), [("interpret", 45), ("compile", 40)])
def test_triton_kernels_without_a_gpu(check, count, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert run_script("support/triton_checks.py", check, interpret=check == "interpret").endswith(f"{count} checked\n")


@pytest.mark.parametrize("offset", [0, 1, 32])
@pytest.mark.parametrize("count", [63, 64, 200])
def test_the_copy_is_written_at_any_alignment_and_nothing_beside_it(offset, count):
    weights, room = torch.randn(count), torch.zeros(300, dtype=torch.bfloat16)
    moments = torch.zeros(count), torch.zeros(count)
    on_cpu(Workers(1), weights, torch.randn(count), *moments, None, hyper(1), copy=room[offset : offset + count])
    assert torch.equal(room, torch.nn.functional.pad(weights.bfloat16(), (offset, 300 - offset - count)))


def test_a_kernel_compiles_where_nothing_can_be_cached():
    nowhere = eval("lambda x: x + 1")  # it has no file, and so no folder
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(nowhere, cache=True)
    assert jit()(nowhere)(1) == 2


def test_each_op_of_ours_has_the_kernel_of_its_name():
    named = {name: op for name, op in vars(ops).items() if isinstance(op, ops.OwnOp)}
    assert "adam" in named
    assert {name: op.__wrapped__.__name__ for name, op in named.items()} == {name: name for name in named}
    assert copy.deepcopy(ops.adam) is ops.adam
