"""Any use of `.data`, `.grad`, `.to` or `set_` acts as in eager, and a trained model can be exported."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import partitioner
from support.forms import check, every_form, layers


def swap_with_averages(model, averages):
    for p, average in zip(model.parameters(), averages, strict=True):
        p.data, average.data = average.data, p.data


def to_double_and_back(model, _):
    model.double()
    assert model[0].weight.grad.dtype is torch.float64
    model.float()


def share_a_row(model, averages):
    model[0].bias.data = averages[0][1]


def tie(model, _):
    model[0].bias.data = model[2].bias.data


def replace_gradients(model, _):
    model[0].bias.grad.data = model[2].bias.grad * 2
    model[2].bias.grad.set_(model[0].bias.grad + 1)
    model[2].weight.grad = model[0].weight.grad


EDITS = [
    swap_with_averages,
    to_double_and_back,
    share_a_row,
    tie,
    replace_gradients,
    pytest.param(lambda model, _: model[0].bias.set_(model[2].bias * 0.5), id="set"),
    pytest.param(lambda model, _: model[0].bias.set_(model[2].weight * 0.5, 3, (16,), (2,)), id="set_with_strides"),
    pytest.param(lambda model, kept: kept[1].set_(model[2].weight.detach(), 16, (16,)), id="set_to_a_weight"),
]


@every_form
@pytest.mark.parametrize("inside", [False, True], ids=["between", "inside"])
@pytest.mark.parametrize("edit", EDITS)
def test_rebinding(target, form, edit, inside):
    def script(use):
        model = use.model(layers())
        averages = [torch.randn(p.shape).to(use.device) for p in model.parameters()]
        apply = torch.no_grad()(lambda: edit(model, averages))
        train, losses = use.trainer(model, after=apply) if inside else use.trainer(model), []
        for _ in range(3):
            losses.append(train())
            if not inside:
                apply()
        return losses, model.state_dict(), averages, [p.grad for p in model.parameters()]

    check(target, form, script)


def through_a_file(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


EXPORTS = {
    "script": lambda model, _: through_a_file(torch.jit.script(model)),
    "trace": lambda model, x: through_a_file(torch.jit.trace(model, x)),
    "freeze": lambda model, _: through_a_file(torch.jit.freeze(torch.jit.script(model.eval()))),
    "copied_script": lambda model, _: copy.deepcopy(torch.jit.script(model)),
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
}


@every_form
@pytest.mark.parametrize("how", EXPORTS)
def test_a_trained_model_is_exported_with_its_weights_and_trains_on(cpu, form, how):
    def script(use):
        model, x = use.model(layers()), use.batch()
        train = use.trainer(model)
        train()
        return EXPORTS[how](model, x)(x).detach(), train()

    check(cpu, form, script)


def test_torch_export_is_refused_until_the_model_is_released(cpu):
    model, x = cpu.compile(layers()), torch.ones(2, 16)
    with pytest.raises(partitioner.UnsupportedError, match="release"):
        torch.export.export(model, (x,))
    want = model(x)
    torch.export.save(torch.export.export(partitioner.release(model), (x,)), file := io.BytesIO())
    assert torch.equal(torch.export.load(file).module()(x), want)


def test_a_wrapper_never_hands_cpp_a_null_pointer(cpu):
    model = cpu.compile(nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="data pointer"):
        torch._C._data_address(model.weight)
