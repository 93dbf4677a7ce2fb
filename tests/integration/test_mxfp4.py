"""MXFP4 checkpoints, whose codes Transformers keeps in a kernel library's objects. It downloads that library, so
plain code with the same objects takes its place here."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers.integrations import mxfp4

import partitioner
from support import assert_same, on_cpu

pytest.importorskip("kernels")
pytestmark = pytest.mark.filterwarnings("ignore")
LAYERS, EXPERTS, WIDTH = 16, 2, 128


class Plain:
    def unswizzle_data(self, data):
        return data


class Reversed:
    """As on cards whose kernels want the codes in another order."""

    def unswizzle_data(self, data):
        return data.flip(1)


@dataclasses.dataclass
class Codes:
    storage: SimpleNamespace

    @property
    def device(self):
        return self.storage.data.device

    def data_ptr(self):
        return self.storage.data.data_ptr()

    def by_row(self):
        return self.storage.layout.unswizzle_data(self.storage.data).mT


def library(layout):
    tensor = SimpleNamespace(
        FP4=None,
        wrap_torch_tensor=lambda data, dtype=None: data,
        convert_layout=lambda data, kind: Codes(SimpleNamespace(data=kind().unswizzle_data(data), layout=kind())),
    )
    layouts = SimpleNamespace(StridedLayout=Plain, make_default_matmul_mxfp4_w_layout=lambda mx_axis: (layout, {}))
    settings = SimpleNamespace(PrecisionConfig=SimpleNamespace, FlexCtx=SimpleNamespace, InFlexData=SimpleNamespace)
    return SimpleNamespace(tensor=tensor, tensor_details=SimpleNamespace(layout=layouts), matmul_ogs=settings)


def every_expert(self, x):
    def product(x, name):
        codes = getattr(self.experts, name).by_row()
        scales = getattr(self.experts, f"{name}_precision_config").weight_scale.by_row()
        values = (torch.stack([codes & 15, codes >> 4], -1).float() - 8).view(*scales.shape, 32)
        return x @ (values * scales[..., None] / 512).flatten(2).mT

    gate, up = product(x.flatten(0, 1), "gate_up_proj").chunk(2, -1)
    return product(gate.sigmoid() * up, "down_proj").mean(0).view_as(x), None


@pytest.fixture(params=[Plain, Reversed])
def checkpoint(request, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *_, **__: library(request.param))
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4._kernels_enabled", lambda: True)
    monkeypatch.setattr(mxfp4.Mxfp4GptOssMLP, "forward", every_expert)
    config = hf.GptOssConfig(
        vocab_size=16, hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=LAYERS, num_local_experts=EXPERTS,
        num_experts_per_tok=1, num_attention_heads=1, num_key_value_heads=1, head_dim=4, use_cache=False,
    )  # fmt: skip
    state = hf.GptOssForCausalLM(config).state_dict()
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        shape = EXPERTS, state.pop(name).shape[2], WIDTH // 32
        state[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        state[f"{name}_scales"] = torch.randint(1, 5, shape, dtype=torch.uint8)
    config.quantization_config = hf.Mxfp4Config().to_dict()
    config.save_pretrained(tmp_path)
    save_file(state, tmp_path / "model.safetensors")
    return tmp_path


def codes_in(folder):
    return {name: t for name, t in load_file(folder / "model.safetensors").items() if t.dtype is torch.uint8}


def logits(model):
    with torch.no_grad():
        return model(torch.arange(4, device=model.device)[None]).logits


@pytest.mark.skipif(torch.cuda.is_available(), reason="Transformers would put the codes on the GPU")
@pytest.mark.parametrize("form", ["model", "step"])
def test_codes_are_streamed_saved_and_released(cpu, checkpoint, form):
    model, codes = hf.AutoModelForCausalLM.from_pretrained(checkpoint), codes_in(checkpoint)
    want, budget = logits(model), sum(t.numel() for t in codes.values()) * 3 // 4
    compiled = cpu.compile(model if form == "model" else logits, budget)
    assert_same(logits(model) if form == "model" else compiled(model), want, exact=False)
    cpu.check_peak(compiled, budget)
    model.save_pretrained(checkpoint / "again")
    assert_same(codes_in(checkpoint / "again"), codes)
    partitioner.release(model)
    assert type(model.model.layers[0].mlp.experts.down_proj.storage.data) is torch.Tensor
    assert_same(logits(model), want)


@pytest.mark.gpu
def test_codes_leave_the_card_while_they_load(cuda, checkpoint):
    def run():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        model = hf.AutoModelForCausalLM.from_pretrained(checkpoint, device_map="cuda")
        return torch.cuda.max_memory_allocated() - before, on_cpu(logits(model))

    whole, want = run()
    with partitioner.install(device="cuda"):
        peak, got = run()
    assert peak < whole / 4
    assert_same(got, want, exact=False)
