"""Weights and optimizers that other libraries have quantized stay packed, and leave the device like any others."""

import io

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn

import partitioner
from support import assert_same, on_cpu, steps_of

bnb, torchao = pytest.importorskip("bitsandbytes"), pytest.importorskip("torchao")
pytestmark = pytest.mark.filterwarnings("ignore")
WIDTH, DEPTH = 256, 12


def nf4():
    return bnb.nn.Linear4bit(WIDTH, WIDTH, bias=False, quant_type="nf4", compute_dtype=torch.float32)


def llm_int8():
    return bnb.nn.Linear8bitLt(WIDTH, WIDTH, bias=False, has_fp16_weights=False)


def ao_int8():
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training

    layer = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False))
    torchao.quantization.quantize_(layer, int8_weight_only_quantized_training())
    return layer.requires_grad_(False)


def ao_weight_only():
    layer = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False))
    torchao.quantization.quantize_(layer, torchao.quantization.Int8WeightOnlyConfig())
    return layer


class Float8(nn.Module):
    """As FP8 checkpoints are: plain codes, and a scale for each block."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH).to(torch.float8_e4m3fn), requires_grad=False)
        self.scale = nn.Parameter(torch.rand(2, 1, 2, 1) / 16, requires_grad=False)

    def forward(self, x):
        return x @ (self.weight.float().view(2, 128, 2, 128) * self.scale).view(WIDTH, WIDTH).T


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.adapter = base, nn.Sequential(nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False))

    def forward(self, x):
        return x + (self.base(x) + self.adapter(x)).tanh()


def saved(item):
    torch.save(item.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def described(state):
    parts = torch.utils._pytree.tree_leaves(state)
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    inner = [
        getattr(t, name) for t in tensors if hasattr(t, "__tensor_flatten__") for name in t.__tensor_flatten__()[0]
    ]
    return [(type(t), t.dtype, t.shape) for t in (*tensors, *inner)]


def train(model, optimizer, wrap=lambda step: step):
    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    step = wrap(step)
    return step, [step(torch.randn(16, WIDTH)) for _ in range(4)]


@pytest.mark.parametrize("form", ["model", "step"])
@pytest.mark.parametrize("layer", [nf4, llm_int8, ao_int8, ao_weight_only, Float8])
def test_packed_weights_are_streamed(cpu, layer, form):
    budget = WIDTH * WIDTH * (4 if layer is nf4 else 11)  # less than their codes, but for a layer that is decoded whole
    budget += 4 * WIDTH * WIDTH * (layer is nf4)

    def run(ours):
        torch.manual_seed(0)
        model = nn.Sequential(*(Adapted(layer()) for _ in range(DEPTH * (2 if layer is nf4 else 1))))
        if ours and form == "step":
            partitioner.place(model, "virtual")
        model = cpu.compile(model, budget) if ours and form == "model" else model if ours else model.to("cpu")
        model.to("cpu")  # as trainers do. These classes then make new weights.
        optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], eps=1e-4)
        step, losses = train(
            model, optimizer, lambda step: cpu.compile(step, budget) if ours and form == "step" else step
        )
        return model, step if form == "step" else model, losses

    (model, compiled, got), (eager, _, want) = run(True), run(False)
    assert got == pytest.approx(want, rel=1e-4)
    cpu.check_peak(compiled, budget)
    assert compiled.stats.host_peak_bytes < 3 * WIDTH * WIDTH * len(model)  # nothing decoded is saved
    assert described(saved(model)) == described(saved(eager))
    x = torch.ones(2, WIDTH)
    assert_same(partitioner.release(model)(x), eager(x), exact=False)


def bnb_paged(params):
    return bnb.optim.PagedAdamW8bit(params, eps=1e-4)


def ao_8bit(params):
    from torchao.optim import AdamW8bit

    return AdamW8bit(params, eps=1e-4)


@pytest.mark.parametrize("make", [bnb_paged, ao_8bit])
def test_packed_optimizer_state_is_streamed_and_resumes(cpu, make):
    def run(wrap):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH))))
        losses = train(model, first := make(model.parameters()))[1]
        (second := make(model.parameters())).load_state_dict(saved(first))
        state = saved(first)
        losses += train(model, second)[1]
        plans = getattr(model, "stats", None) and model.stats.plans_built
        losses += train(model, second)[1]
        return model, losses, state, plans

    budget = 20 * WIDTH * WIDTH  # less than the state
    model, got, state, plans = run(lambda model: cpu.compile(model, budget))
    with torch.compiler.set_stance("force_eager"):
        eager, want, expected, _ = run(lambda model: model)
    assert got == pytest.approx(want, rel=1e-3) and described(state) == described(expected)
    assert_same(on_cpu(model.state_dict()), eager.state_dict(), exact=False)
    cpu.check_peak(model, budget)
    assert model.stats.plans_built == plans and steps_of(model.plan)  # the count of steps is no part of a plan


@pytest.mark.gpu
def test_an_fp8_checkpoint_is_loaded_and_streamed_as_codes(cuda, tmp_path, monkeypatch):
    """Transformers downloads its kernel for these, so a plain one takes its place."""
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("Transformers decodes the checkpoint for this card")

    def product(x, codes, scales, block, *_, **__):
        wide = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return x @ (codes.float() * wide).to(x.dtype).T

    monkeypatch.setattr("transformers.integrations.finegrained_fp8.fp8_linear", product)
    config = hf.LlamaConfig(
        vocab_size=64, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2
    )
    state = hf.LlamaForCausalLM(config).state_dict()
    for name, weight in [pair for pair in state.items() if "_proj" in pair[0]]:
        state[name] = (64 * weight).to(torch.float8_e4m3fn)
        state[f"{name}_scale_inv"] = torch.full([size // 128 for size in weight.shape], 1 / 64)
    config.quantization_config = hf.FineGrainedFP8Config().to_dict()
    config.save_pretrained(tmp_path)
    save_file(state, tmp_path / "model.safetensors")

    def run():
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cuda")
        with torch.no_grad():
            return model, on_cpu(model(torch.arange(8, device="cuda")[None]).logits)

    with partitioner.install(device="cuda") as installed:
        model, got = run()
    assert_same(got, run()[1], exact=False)
    assert installed.stats.bytes_to_device < 2 * sum(tensor.numel() for tensor in state.values())
    assert {name: tensor.dtype for name, tensor in saved(model).items()} == {n: t.dtype for n, t in state.items()}
