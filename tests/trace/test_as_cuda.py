"""A dry run for a GPU that is not here records what CUDA would run."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import partitioner
from partitioner.runtime import private
from partitioner.trace.hooks import as_cuda
from support import steps_of

FLASH, EFFICIENT = "_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention"


def ops_of(step, *args, hardware="a100-80", **options):
    plan = partitioner.compile(step, hardware=hardware, **options).dry_run(*args)
    return [each.op.facts.name for each in steps_of(plan)]


def test_the_autocast_lists_are_pytorchs():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()

    def listed(macro):
        body = re.search(rf"#define AT_FORALL_{macro}\(_\)((?:.*\\\n)+.*)", header)[1]
        return set(re.findall(r"\b_\((\w+)", body))

    assert listed("LOWER_PRECISION_FP") == as_cuda.NARROWED
    assert listed("FP32_SET_OPT_DTYPE") == as_cuda.GIVEN_A_DTYPE
    assert listed("PROMOTE") == as_cuda.PROMOTED
    assert listed("FP32") <= {op.overloadpacket.__name__ for op in private.autocast_ops("CUDA")}


def autocast_dtypes(device, kind):
    layer, seen = nn.MultiheadAttention(16, 2).to(device), []

    def step(x):
        with torch.autocast(kind):
            y = layer(x, x, x, need_weights=False)[0]
            results = y, y.softmax(-1), y.pow(2), y.sum(), y.sum(dtype=y.dtype), F.layer_norm(y, (16,)), y.relu()
            results += torch.addcmul(y, y, y), torch.addcmul(y, y, x), F.avg_pool3d(y[None], 1)
            with torch.autocast(x.device.type, enabled=False):
                results += (x @ x.mT,)
        seen[:] = [result.dtype for result in results]

    return step, torch.ones(4, 2, 16, device=device), seen


HALF, FULL = torch.float16, torch.float32
ON_CUDA = [HALF, FULL, FULL, FULL, HALF, FULL, HALF, HALF, FULL, HALF, FULL]


def test_autocast_follows_cudas_lists_and_only_in_the_dry_run():
    step, x, seen = autocast_dtypes("cpu", "cuda")
    ops_of(step, x)
    assert seen == ON_CUDA
    with torch.autocast("cpu"):
        assert x.bfloat16().softmax(-1).dtype == torch.bfloat16


@pytest.mark.gpu
def test_those_are_the_dtypes_on_a_gpu():
    step, x, seen = autocast_dtypes("cuda", "cuda")
    step(x)
    assert seen == ON_CUDA


def test_a_weight_is_cast_once_in_a_region():
    layer = nn.Linear(8, 8, bias=False)

    def step(x):
        for _ in range(2):
            with torch.autocast("cuda", torch.bfloat16):
                x = layer(layer(x))
        return x

    assert ops_of(step, torch.ones(2, 8)).count("_to_copy") == 3  # the input, and the weight in each region


@pytest.mark.parametrize(
    ("hardware", "dtype", "groups", "masked", "kernel"),
    [
        ("a100-80", torch.bfloat16, 4, False, FLASH),
        ("a100-80", torch.bfloat16, 2, False, FLASH),
        ("a100-80", torch.bfloat16, 4, True, EFFICIENT),
        ("a100-80", torch.float32, 4, False, EFFICIENT),
        ("t4", torch.float16, 4, False, EFFICIENT),
        ("t4", torch.float16, 2, False, "bmm"),
        ("a100-80", torch.float64, 4, False, "bmm"),
    ],
)
def test_attention_takes_the_cards_kernel(hardware, dtype, groups, masked, kernel):
    query, key = (nn.Parameter(torch.ones(2, heads, 32, 16, dtype=dtype)) for heads in (4, groups))
    mask = torch.ones(32, 32, dtype=torch.bool) if masked else None

    def step():
        F.scaled_dot_product_attention(query, key, key, mask, 0.1, enable_gqa=groups < 4).sum().backward()

    ops = ops_of(step, hardware=hardware)
    assert kernel in ops
    assert kernel == "bmm" or (f"{kernel}_backward" in ops and "bmm" not in ops)


def test_dropout_is_fused_unless_the_plan_is_for_a_device_that_is_here():
    def step(x):
        return F.dropout(x, 0.1)

    assert ops_of(step, torch.ones(4, 4)) == ["native_dropout"]
    assert "bernoulli_" in ops_of(step, torch.ones(4, 4), device="virtual")


def test_the_budgets_are_the_cards():
    def budget(**options):
        return partitioner.compile(torch.neg, hardware="rtx3060", **options).dry_run(torch.ones(2)).setting.budget

    assert budget(budget="50%") == 6 << 30
    assert 10.5 * 2**30 < budget() < 11.5 * 2**30


def test_a_dry_run_gets_through_reentrant_checkpoints_with_dropout():
    layer = nn.Sequential(nn.Linear(8, 8), nn.Dropout())

    def step(x):
        for _ in range(2):
            x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True)
        x.sum().backward()

    x, before = torch.ones(2, 8, requires_grad=True), torch.get_rng_state()
    assert ops_of(step, x).count("native_dropout") == 4
    assert torch.equal(torch.get_rng_state(), before)
