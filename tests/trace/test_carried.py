"""Taking a weight over loses nothing that hung on it, and nobody who refers to it is left with stale values."""

import multiprocessing

import pytest
import torch
from torch import nn

import partitioner
from support.forms import check, every_form, layers


class Tagged(nn.Parameter):
    def scale(self):
        return 0.5


def scripted_block(use):
    model = layers()
    model[0] = torch.jit.script(model[0])
    return use.model(model), list


def wide_gradients(use):
    model = layers().bfloat16()
    for p in model.parameters():
        p.grad_dtype = torch.float32
    model = use.model(model)
    return model, lambda: [p.grad.dtype is torch.float32 for p in model.parameters()]


def accumulator_hooks(use):
    model, fired = layers(), []
    node = torch.autograd.graph.get_gradient_edge(model[0].weight).node
    node.register_hook(lambda *_: fired.append(1))
    return use.model(model), lambda: (len(fired), node is not None)


def flat_buffers(use):
    model = layers()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    return use.model(model), lambda: flat


def numpy_view(use):
    model = layers()
    array = model[0].weight.detach().numpy()
    return use.model(model), lambda: torch.tensor(array)


def second_module(use):
    model, actor = layers(), nn.Linear(16, 16)
    actor.weight.data = model[0].weight.data
    return use.model(model), lambda: actor.weight


def subclass(use):
    model = layers()
    model[0].weight = Tagged(model[0].weight.detach().clone())
    model = use.model(model)
    return model, lambda: (isinstance(model[0].weight, Tagged), model[0].weight.scale())


def lazy(use):
    return use.model(nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d())), list


@every_form
@pytest.mark.parametrize(
    "make",
    [scripted_block, wide_gradients, accumulator_hooks, flat_buffers, numpy_view, second_module, subclass, lazy],
)
def test_what_a_weight_carries(cpu, form, make):
    def script(use):
        model, observe = make(use)
        dtype = next(model.parameters()).dtype

        @use.step
        def step(x):
            model.zero_grad()
            model(x).float().square().mean().backward()
            with torch.no_grad():
                for p in model.parameters():
                    p.sub_(p.grad, alpha=0.1)

        for _ in range(3):
            step(use.batch().to(dtype))
        return model.state_dict(), observe()

    check(cpu, form, script)


@every_form
@pytest.mark.parametrize("share_first", [True, False])
def test_another_process_follows_shared_weights(cpu, form, share_first):
    def script(use):
        model = use.model(layers().share_memory() if share_first else layers())
        train = use.trainer(model)
        train()
        model.share_memory()
        here, there = multiprocessing.Pipe()
        actor = multiprocessing.get_context("fork").Process(
            target=lambda: there.recv() and there.send(model[0].weight.tolist()), daemon=True
        )
        actor.start()
        try:
            train()
        finally:
            here.send(True)
            actor.join(60)
        return here.recv()

    check(cpu, form, script)


def test_a_tensor_subclass_of_the_users_is_an_input_like_any_other(cpu):
    class Image(torch.Tensor):
        pass

    def script(use):
        model = use.model(layers())
        use.step(lambda x: model(x).sum().backward())(use.batch().as_subclass(Image))
        return model[0].weight.grad

    check(cpu, "step", script)


def test_release_gives_a_subclass_back(cpu):
    model = layers()
    model[0].weight = Tagged(model[0].weight.detach().clone())
    assert type(partitioner.release(cpu.compile(model))[0].weight) is Tagged
