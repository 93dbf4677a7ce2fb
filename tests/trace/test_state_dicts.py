"""The entries of a state dict act as the weights do, in program order, and cost nothing until they are used."""

import copy
import functools
import io

import pytest
import safetensors.torch
import torch
from torch import nn

import partitioner
from support import jobs, slow
from support.forms import Use, check, every_form, layers


@every_form
@pytest.mark.parametrize("steps_before", [0, 1])
def test_entries_are_read_and_written_in_program_order(cpu, form, steps_before):
    def script(use):
        model, held, seen = use.model(layers()), {}, []

        def after():
            if held:
                seen.append(held["0.weight"].sum().item())
                held["0.weight"].mul_(0.5)
                held["2.bias"][3:].copy_(held["0.bias"][:-3])
                seen.append(model[0].weight.sum().item())

        train = use.trainer(model, after=after)
        losses = [train() for _ in range(steps_before)]
        held.update(model.state_dict())
        return losses, [train() for _ in range(2)], seen, held, model.state_dict()

    check(cpu, form, script)


@every_form
def test_a_copy_of_the_best_weights_stays_as_it_was(target, form):
    def script(use):
        model = use.model(layers())
        train = use.trainer(model)
        train()
        copied, cloned = copy.deepcopy(model.state_dict()), {k: v.cpu().clone() for k, v in model.state_dict().items()}
        train()
        model.load_state_dict(copied)
        return train(), copied, cloned

    check(target, form, script)


@pytest.mark.gpu
@every_form
def test_on_a_gpu_moving_an_entry_to_the_cpu_copies_it(cuda, form):
    def script(use):
        model = use.model(layers())
        train = use.trainer(model)
        train()
        best = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        return train(), best

    check(cuda, form, script)


@pytest.mark.parametrize("form", ["step", "model"])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_dict_that_is_only_held_pins_nothing_and_is_never_copied(cpu, form, steps_before, monkeypatch):
    from partitioner.trace.tensors import contents

    use = Use(cpu, form, budget=12_000)  # less than the weights take
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(12)))
    if steps_before:
        train = use.trainer(model := use.model(model))
        train()
    torch.save(held := model.state_dict(), io.BytesIO())
    if not steps_before:
        train = use.trainer(model := use.model(model))
    train()
    with monkeypatch.context() as patched:
        for name in ("read_all", "parts"):
            patched.delattr(contents, name)
        train()
    assert use.compiled[0].stats.peak_bytes <= use.budget
    assert torch.equal(held["3.weight"], model[3].weight)


def with_entries_and_arrays(layout, rank=0):
    torch.manual_seed(0)
    model, seen, arrays = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256)), [], []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        (model(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.extend(torch.tensor(array) for array in arrays)

    if layout:
        step = partitioner.compile(step, device="virtual", layout=layout)
    train = functools.partial(step, torch.randn(4, 256))
    train()
    held = model.state_dict()
    held["0.weight"].mul_(0.5)
    held["2.weight"][3:].copy_(held["0.weight"].t()[:-3])
    if not rank:  # one process reads and saves alone
        torch.save(held, saved := io.BytesIO())
        safetensors.torch.save(dict(held))
        seen += [torch.load(io.BytesIO(saved.getvalue())), copy.deepcopy(held), held["0.weight"].sum()]
    train()
    seen.append(held["2.weight"].clone())
    arrays += [model[0].weight.detach().numpy(), held["2.weight"].numpy()]
    train()
    arrays[0] *= 2
    train()
    with torch.no_grad():
        model[2].weight.add_(1)
    seen.append(torch.tensor(arrays[1]))
    return [*seen, copy.deepcopy(model.state_dict())]


def in_each_process(layout):
    torch.testing.assert_close(*(with_entries_and_arrays(each, jobs.rank()) for each in (layout, None)))


@pytest.mark.parametrize("axis", ["shard", *map(slow, ["data", "tensor", "pipeline"])])
def test_under_a_layout_entries_and_arrays_act_as_the_weights_do(axis):
    jobs.run(partitioner.Layout(**{axis: 2}), in_each_process)
