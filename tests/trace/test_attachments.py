"""A compiled model's result has the whole of its gradient, although the model has used it too."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.autograd.graph import get_gradient_edge

from support import assert_same, on_cpu

pytestmark = pytest.mark.versions


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, x, pick=lambda h: h):
        self.first = self.a(x)  # nothing saves it, unlike the next
        h = self.first + 1
        return pick(h), self.b(h.tanh() if pick is not saved else h)


def saved(h):
    return h


def gradient(h, y):
    return grad(y.sum() + h.square().sum(), h)


def at_an_edge(h, y):
    return grad(y.sum(), get_gradient_edge(h))


def retained(h, y):
    h.retain_grad()
    y.sum().backward(retain_graph=True)
    once = h.grad.clone()
    (y.sum() + h.sum()).backward(retain_graph=True)
    twice, h.grad = h.grad.clone(), None
    y.mean().backward()
    return once, twice, h.grad


def as_an_input(h, y):
    (y.sum() + h.sum()).backward(inputs=[h])
    return h.grad


def hooked(h, y):
    seen = []
    h.register_hook(lambda given: given.clamp(min=0))
    h.register_hook(lambda given: given * 100).remove()
    h.register_hook(lambda given: seen.append(given.clone()))
    h.grad_fn.register_prehook(lambda grads: (grads[0] * 3,))
    (y.sum() - h.mean()).backward()
    return seen


def written_then_hooked(h, y):
    h.register_hook(lambda given: given * 2)
    h.add_(1).register_hook(lambda given: given * 3)
    h.sum().backward()


def compare(target, loop, **options):
    def run(wrap):
        torch.manual_seed(0)
        model, found = wrap(target.model(Model())), []
        for _ in range(3):
            answer = loop(model, torch.randn(4, 8).to(target.device))
            found.append(on_cpu((answer, [p.grad for p in model.parameters()])))
            model.zero_grad()
        return found

    assert_same(run(lambda model: target.compile(model, **options)), run(lambda model: model))


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("which", ["returned", "saved", "stored"])
@pytest.mark.parametrize("use", [gradient, at_an_edge, retained, as_an_input, hooked, written_then_hooked])
def test_a_result_that_the_model_has_used_too(target, use, which, replay):
    def loop(model, x):
        h, y = model(x, saved) if which == "saved" else model(x)
        return use(model.first if which == "stored" else h, y)

    compare(target, loop, replay=replay)


def test_a_hook_outlives_its_result(target):
    def loop(model, x):
        h, y = model(x)
        h.register_hook(torch.neg)
        del h
        y.sum().backward()

    compare(target, loop)


def test_a_gradient_that_the_model_retains(target):
    def loop(model, x):
        h, y = model(x, lambda h: h.retain_grad() or h)
        y.sum().backward()
        return h.grad

    compare(target, loop)


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("pick", [lambda h: (h, h[:, 0]), lambda h: (h[:2], h[:, 0]), lambda h: (h, h)])
def test_a_write_to_one_result_shows_in_the_gradient_of_another(cpu, pick, written, replay):
    def loop(model, x):
        pair, y = model(x, pick)
        assert [type(tensor) for tensor in pair] == [torch.Tensor] * 2
        pair[written].mul_(2)
        (pair[1 - written].square().sum() + y.sum()).backward()
        return [tensor.detach() for tensor in pair]

    compare(cpu, loop, replay=replay)


def test_a_write_to_a_saved_result_is_noticed_although_the_loss_does_not_use_it(cpu):
    for model in (Model(), cpu.compile(Model())):
        h, y = model(torch.randn(4, 8), saved)
        h.mul_(2)
        del h
        with pytest.raises(RuntimeError, match="inplace operation"):
            y.sum().backward()


def test_a_result_is_freed_with_no_help_from_the_collector(cpu):
    h, y = cpu.compile(Model())(torch.randn(4, 8))
    memory = weakref.ref(h.untyped_storage())
    gc.disable()
    try:
        del h
        assert memory() is None and y.requires_grad
    finally:
        gc.enable()
