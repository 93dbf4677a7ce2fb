"""`flex_attention`, `torch.cond` and `while_loop`, beside PyTorch's own eager reference."""

import math

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as flex

from partitioner.runtime.kernels import flex as kernels
from partitioner.runtime.spec.ops import flex_forward
from support import AMPLE, assert_same, check_like_eager, steps_of

pytestmark = [pytest.mark.versions, pytest.mark.filterwarnings("ignore:flex_attention called without")]
BATCH, HEADS, LENGTH, WIDTH = 2, 4, 96, 16


@pytest.fixture(autouse=True)
def backward_on_the_cpu(monkeypatch):
    """The reference runs anywhere. Only this check keeps its backward pass from the CPU."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    yield
    torch.compiler.reset()


def tensors(device, heads=HEADS):
    made = (torch.randn(BATCH, LENGTH, count, WIDTH).to(device) for count in (HEADS, heads, heads))
    return [nn.Parameter(tensor) for tensor in made]


def documents(device):
    owner = (torch.arange(LENGTH) // 40).to(device)
    rule = lambda b, h, q, k: (q > k + b) & (owner[q] == owner[k])  # noqa: E731 (some rows see nothing)
    return flex.create_block_mask(rule, BATCH, None, LENGTH, LENGTH, device=device, BLOCK_SIZE=32)


@pytest.mark.parametrize(
    "kind", ["mask", "learned_bias", pytest.param("groups_and_statistics", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_flex_attention_and_its_gradients(cpu, kind, compiled, monkeypatch):
    monkeypatch.setattr(kernels, "BACKEND", "aot_eager")  # Inductor has no backward pass for the CPU

    def run(wrap, attention):
        torch.manual_seed(0)
        params = tensors(cpu.device, 2 if kind.startswith("groups") else HEADS)
        bias, mask = nn.Parameter(torch.randn(HEADS, 2 * LENGTH)), documents(cpu.device)

        def step():
            query, key, value = (param.transpose(1, 2) for param in params)
            if kind == "mask":
                out = attention(query, key, value, block_mask=mask)
            elif kind == "learned_bias":
                out = attention(query, key, value, lambda s, b, h, q, k: s.tanh() + bias[h, q - k + LENGTH], mask)
            else:
                wanted = flex.AuxRequest(lse=True)
                out, aux = attention(query, key, value, None, mask, 0.3, True, return_aux=wanted)
                out = out * aux.lse.clamp(min=-1).unsqueeze(-1)
            assert out.isfinite().all()  # a sync, so that a schedule runs while our patches are in place
            out.transpose(1, 2).view(BATCH, LENGTH, -1).square().sum().backward()
            return out.detach()

        return wrap(step)(), [param.grad for param in (*params, bias) if param.grad is not None]

    want, attention = run(lambda step: step, flex.flex_attention), flex.flex_attention
    attention = torch.compile(attention) if compiled else attention
    for budget in (AMPLE, 400_000):  # whole, and in stretches
        assert_same(run(lambda step, budget=budget: cpu.compile(step, budget), attention), want, exact=False)


@pytest.mark.needs_a_card("Inductor")
@pytest.mark.parametrize("traceable", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_compiled_flex_attention_keeps_to_the_listed_blocks(target, traceable):
    """As Inductor's kernel does, for a mask that is given as blocks alone."""
    query, key, value = (tensor.detach().transpose(1, 2) for tensor in tensors(target.device))
    ones = torch.ones(1, 1, 3, dtype=torch.int32, device=target.device)
    diagonal = torch.arange(3, dtype=torch.int32, device=target.device).view(1, 1, 3, 1).repeat(1, 1, 1, 3)
    mask = flex.BlockMask.from_kv_blocks(ones, diagonal, BLOCK_SIZE=32)
    step = target.compile(torch.compile(flex.flex_attention, fullgraph=True))
    got = step(query, key, value, None if traceable else lambda s, *_: s if s.dim() == 0 else None, mask)
    assert any(one.op.target is flex_forward for one in steps_of(step.plan)) == traceable
    block = torch.arange(LENGTH, device=target.device) // 32
    scores = (query @ key.mT / math.sqrt(WIDTH)).masked_fill(block[:, None] != block, -math.inf)
    assert_same(got, scores.softmax(-1) @ value, exact=False)


def test_they_run_inside_a_custom_op(cpu):
    @torch.library.custom_op("tests::attend", mutates_args=())
    def attend(x: torch.Tensor) -> torch.Tensor:
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (flex.flex_attention(x, x, x),))

    attend.register_fake(torch.empty_like)
    x = torch.rand(1, 2, 8, WIDTH)
    assert_same(torch.tensor(cpu.compile(lambda: attend(x).tolist())()), attend(x))


def test_cond_and_while_loop(target):
    if target.device.type == "other":
        pytest.skip("Eager's cond needs Dynamo, which cannot trace that device's tensors")

    def run(wrap):
        model = target.model(nn.Linear(8, 8))

        def step(x):
            y = torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (model(x),))
            y.sum().backward()
            with torch.no_grad():
                return torch.while_loop(lambda z: z.abs().max() < 50, lambda z: (z * 3,), (y.detach(),))

        step = wrap(step)
        return [step(torch.full((4, 8), sign, device=target.device)) for sign in (1.0, -1.0)], model.weight.grad

    check_like_eager(target, run)
