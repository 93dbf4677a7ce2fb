"""Copies of a state dict's entries equal eager's, and together keep to the budget for RAM."""

import copy
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import transformers as hf
from torch import nn

import partitioner
from partitioner.runtime.disk import mapped
from partitioner.trace.tensors import conversions
from partitioner.trace.tensors.entries import StateEntry
from support import assert_same
from support.mixtures import mixture

CONVERSIONS = {
    "clone": lambda w: w.clone(),
    "clone with gaps": lambda w: w[:, ::2].clone(),
    "half": lambda w: w.chunk(2, dim=1)[1].contiguous(),
    "transposed": lambda w: w.transpose(0, 3).contiguous(),
    "transposed clone": lambda w: w.transpose(0, 3).clone(),
    "reshaped": lambda w: w.transpose(1, 2).reshape(-1),
    "channels last": lambda w: w.contiguous(memory_format=torch.channels_last),
    "expanded": lambda w: w[0, 0, 0, 0].expand(50, 50).contiguous(),
    "narrower": lambda w: w.bfloat16(),
    "wider": lambda w: w.transpose(1, 2).double(),
    "cat": lambda w: torch.cat([w[:, :2], w, w[:, 1:]], dim=1),
    "stack": lambda w: torch.stack(w.unbind(2), dim=-1),
}


@pytest.fixture(autouse=True)
def _small_files(monkeypatch):
    monkeypatch.setattr(mapped, "MIN_BYTES", 1024)
    monkeypatch.setattr(conversions, "PART_BYTES", 5000)


def is_in_a_file(tensor):
    return mapped.is_a_file(tensor.untyped_storage())


def placed(target):
    """A layer, and its weight in eager."""
    layer = nn.Conv2d(6, 40, 5)
    weight = layer.weight.detach().clone()
    return partitioner.place(layer, target.name), weight


@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_copy_is_eagers_and_is_in_a_file_only_where_ram_is_short(target, monkeypatch, name, room):
    layer, weight = placed(target)
    monkeypatch.setattr(target.owner().device, "has_ram_for", lambda _: room)
    entry = layer.state_dict()["weight"]
    got, wanted = CONVERSIONS[name](entry), CONVERSIONS[name](weight)
    entry.zero_()
    assert type(got) is torch.Tensor and (got.dtype, got.stride()) == (wanted.dtype, wanted.stride())
    assert torch.equal(got, wanted) and is_in_a_file(got) != room
    got.fill_(1)
    assert not layer.weight.any()


@pytest.mark.parametrize("make", [torch.clone, copy.deepcopy])
def test_a_copy_in_a_file_can_be_sent_to_another_process(cpu, monkeypatch, make):
    layer, weight = placed(cpu)
    monkeypatch.setattr(cpu.owner().device, "has_ram_for", lambda _: False)
    copied = make(layer.state_dict()["weight"])
    assert is_in_a_file(copied) and not copied.is_shared()
    assert torch.equal(ForkingPickler.loads(ForkingPickler.dumps(copied)), weight)
    assert copied.is_shared() and not is_in_a_file(copied) and torch.equal(copied, weight)


def test_copies_go_to_files_once_those_in_ram_have_filled_the_budget(target):
    layer, weight = placed(target)
    step = target.compile(lambda x: layer(x).sum().detach(), host_budget=10 * weight.nbytes)
    step(torch.ones(1, 6, 5, 5, device=target.device))
    copies = [layer.state_dict()["weight"].clone() for _ in range(20)]
    assert 10 <= sum(map(is_in_a_file, copies)) < 20


@pytest.mark.parametrize("name", ["clone with gaps", "half", "transposed", "transposed clone", "channels last"])
def test_under_the_launcher_a_copy_has_the_strides_that_were_asked_for(target, monkeypatch, name):
    monkeypatch.setattr(StateEntry, "COMPUTES_ON_DEVICE", True)
    layer, weight = placed(target)
    got, wanted = CONVERSIONS[name](layer.state_dict()["weight"]), CONVERSIONS[name](weight)
    assert got.stride() == wanted.stride() and torch.equal(got.cpu(), wanted)


def test_a_mixture_is_saved_with_its_checkpoints_keys_and_no_expert_in_ram(tmp_path, monkeypatch):
    reference, save, in_ram = mixture("qwen3_moe"), hf.modeling_utils.safe_save_file, {}
    reference.save_pretrained(tmp_path / "in")
    model = partitioner.place(
        lambda: hf.AutoModelForCausalLM.from_config(reference.config), "cpu", weights=tmp_path / "in"
    )

    def watched(tensors, *args, **kwargs):
        in_ram.update({key: not is_in_a_file(tensor) for key, tensor in tensors.items() if ".experts." in key})
        save(tensors, *args, **kwargs)

    monkeypatch.setattr(hf.modeling_utils, "safe_save_file", watched)
    model.save_pretrained(tmp_path / "out")
    assert list(in_ram.values()) == [False] * (2 * 16 * 3)
    assert_same(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict(), reference.state_dict())
