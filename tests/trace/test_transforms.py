"""`torch.func` over a model, from its very first call, and nested tensors."""

import pytest
import torch
from torch import func

import partitioner
from support.forms import check, every_form, layers


def per_sample(model, x):
    def loss(weights, row):
        return func.functional_call(model, weights, (row,)).square().sum()

    return func.vmap(func.grad(loss), in_dims=(None, 0))(dict(model.named_parameters()), x)["0.weight"]


TRANSFORMS = {
    "vmap": lambda model, x: func.vmap(model)(x),
    "grad": lambda model, x: func.vmap(func.grad(lambda row: model(row).sum()))(x),
    "jvp": lambda model, x: func.jvp(model, (x,), (x * 2,))[1],
    "jacrev": lambda model, x: func.jacrev(model)(x[0]),
    "hessian": lambda model, x: func.hessian(lambda row: model(row).square().sum())(x[0]),
    "per_sample": per_sample,
    "nested": lambda model, x: torch.nested.as_nested_tensor([model(x), model(x[:3])]).to_padded_tensor(0.0),
}


@every_form
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_matches_eager(cpu, form, name):
    def script(use):
        model = use.model(layers())
        step = use.step(lambda x: TRANSFORMS[name](model, x).square().mean().backward())
        for _ in range(2):
            step(use.batch())
        return model[0].weight.grad

    check(cpu, form, script)


def test_forward_mode_autograd(cpu):
    from torch.autograd import forward_ad

    def script(use):
        model = use.model(layers())

        @use.step
        def step(x):
            with forward_ad.dual_level():
                return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x * 2))).tangent.detach()

        return step(use.batch())

    check(cpu, "step", script)


def test_a_jagged_tensor_is_refused_by_name(cpu):
    step = cpu.compile(lambda x: torch.nested.as_nested_tensor([x * 2, x[:3]], layout=torch.jagged).sin())
    with pytest.raises(partitioner.UnsupportedError, match=r"(?i)nested.*(Pad the batch|plain tensor)"):
        step(torch.ones(4, 2))


TRACERS = {
    "linearize": lambda model, x: func.linearize(model, x)[1](x),
    "make_fx": lambda model, x: torch.fx.experimental.proxy_tensor.make_fx(model)(x),
    "torchscript": torch.jit.trace,
}


@pytest.mark.parametrize("name", TRACERS)
def test_a_tracer_that_would_miss_our_ops_is_refused(cpu, name):
    trace, x = TRACERS[name], torch.ones(2, 16)
    for traced in (layers(), torch.sin):
        with pytest.raises(partitioner.UnsupportedError, match="Trace between steps"):
            cpu.compile(trace)(traced, x)
    if name != "torchscript":
        with pytest.raises(partitioner.UnsupportedError, match="release"):
            trace(partitioner.place(layers(), "virtual"), x)


@every_form
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_torch_compile_around_a_model_or_a_step_that_we_manage(cpu, form, backend):
    def script(use):
        torch.compiler.reset()
        model, x = use.model(layers()), use.batch()
        train, evaluate = use.trainer(model), torch.compile(model, backend=backend)
        step = torch.compile(use.step(lambda x: model(x).sum().detach()), backend=backend)
        return train(), evaluate(x).detach(), train(), evaluate(x).detach(), step(x)

    check(cpu, form, script)
