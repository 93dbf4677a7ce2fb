"""A compiled model's replayed forward pass gives eager's gradients, whatever the loop does before its backward pass."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import Function, grad

import partitioner
from partitioner.trace.replay import joins
from partitioner.trace.replay.patience import Patience
from partitioner.trace.tensors.tensor import version_of
from support import assert_same, on_cpu

pytestmark = pytest.mark.versions
ROWS, WIDTH = 600, 32  # so that what the model keeps is too large to be made plain


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.notes = []

    def forward(self, x):
        self.kept = self.a(x).tanh()
        result = self.b(self.a(self.kept)).exp()
        return result, result.mean()


class Reversed(Function):
    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * 1)
    backward = staticmethod(lambda ctx, given: -given * ctx.saved_tensors[0])


def usual(m, x):
    result, mean = m(x)
    (result.square().mean() + mean).backward()


def two_passes(m, x):
    first, second = m(x)[0], m(2 * x)[0]
    with torch.no_grad():
        reference = m(x + 1)[0]
    (first - reference).square().mean().backward()
    second.mean().backward()


def retained(m, x):
    result, mean = m(x)
    mean.backward(retain_graph=True)
    result.square().mean().backward()


def under_autocast(m, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = m(x)[1] + m(2 * x)[1]
    loss.backward()


def callback(m, x):
    def at_the_end():
        m.notes.append(m.a.weight.grad.clone())

    result = m(x)[0]
    result.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(at_the_end))
    result.mean().backward()


def between(action):
    def loop(m, x):
        loss = m(x)[0].square().mean()
        extra = action(m, loss)
        (loss + extra if isinstance(extra, torch.Tensor) else loss).backward()

    return loop


def function_on_what_is_kept(m, x):
    loss = m(x)[1]
    (loss + Reversed.apply(m.kept).mean()).backward()


def toggled(frozen_at_first, look):
    def loop(m, x):
        m.b.requires_grad_(not frozen_at_first)
        loss = m(x)[1]
        m.b.requires_grad_(frozen_at_first)
        look(m)
        m.b.requires_grad_(True)
        loss.backward()

    return loop


def penalty(m, _):
    mean = m(torch.ones_like(m.a.weight))[0].square().mean()
    return sum(part.square().sum() for part in grad(mean, list(m.parameters()), create_graph=True))


def only_to_a_result(m, x):
    """The other pass's graph is left whole."""
    first, second = m(x)[0], m(2 * x)[0]
    m.notes.append(grad(first.square().mean() + second.mean(), first)[0])
    (first + second).mean().backward()


def stale(m, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        m(x)[1].backward()
        with torch.no_grad():
            m.b.weight.mul_(0.5)
        (m(x)[1] + m.b(x).mean() + nn.functional.linear(x, m.b.weight).mean()).backward()


def on_a_thread(m, x):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(m(x)[0].square().mean().backward).result()


REPLAYED = {
    "two results": usual,
    "two passes, and one without gradients": two_passes,
    "a retained graph": retained,
    "autocast around the calls": under_autocast,
    "a function on what the model kept": function_on_what_is_kept,
    "a weight that is frozen": lambda m, x: (between(lambda m, _: m.b.requires_grad_(False))(m, x), m.requires_grad_()),
    "a weight that is thawed": toggled(True, lambda m: None),
    "a hook on a weight": between(lambda m, _: m.a.weight.register_hook(lambda given: given.clamp(-0.01, 0.01))),
    "a stale cast": stale,
    "a loss that is divided in place": lambda m, x: m(x)[1].div_(2).backward(),
    "another thread": on_a_thread,
}
CAUGHT_UP = {
    "a weight in the loss": between(lambda m, _: m.a.weight.square().sum()),
    "what the model kept, in the loss": between(lambda m, _: m.kept.square().mean()),
    "a hook on what the model kept": between(lambda m, _: m.kept.register_hook(lambda given: given.clamp(min=0))),
    "a gradient of what it kept": between(lambda m, loss: m.notes.append(grad(loss, m.kept, retain_graph=True))),
    "a hook that looks at it": between(lambda m, loss: loss.register_hook(lambda _: m.kept.retain_grad())),
    "a callback at the end": callback,
    "a penalty": between(penalty),
    "some inputs": lambda m, x: m(x)[1].backward(inputs=[m.a.bias]),
    "only to a result": only_to_a_result,
    "a result as an input": lambda m, x: m(m(x)[0].log())[1].backward(),
    "a look while a weight is frozen": toggled(False, lambda m: m.kept.grad_fn),
    "a look once a weight is thawed": toggled(True, lambda m: m.kept.grad_fn),
    "release": between(lambda m, _: m.notes.append(len(list(m.parameters()))) or partitioner.release(m)),
}


@pytest.fixture
def counts(monkeypatch):
    """Of the replayed calls that save tensors: how many had their backward pass replayed, and how many caught up."""
    seen = []
    monkeypatch.setattr(Patience, "learn", lambda _, *pair: seen.append(pair))
    return lambda: [sum(column) for column in zip(*seen, strict=True)]


def train(target, wrap, loops):
    torch.manual_seed(0)
    model, grads = wrap(target.model(Model())), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for loop in loops:
        loop(model, torch.randn(ROWS, WIDTH).to(target.device))
        grads.append([param.grad is not None and param.grad.cpu().clone() for param in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
    return on_cpu((grads, model.notes, model.state_dict()))


@pytest.mark.parametrize("name", REPLAYED | CAUGHT_UP)
def test_a_loop_around_a_compiled_model(target, counts, name):
    loop = (REPLAYED | CAUGHT_UP)[name]
    loops = [under_autocast, usual, loop, loop, usual]
    got = train(target, target.compile, loops)
    with torch.autograd.set_multithreading_enabled(False):  # a GPU's own thread orders a second pass in another way
        assert_same(got, train(target, lambda model: model, loops))
    served, wasted = counts()
    assert served and bool(wasted) == (name in CAUGHT_UP)


def _written(pick):
    def finish(m, result, mean):
        with torch.no_grad():
            pick(m, result).mul_(2)
        result.sum().backward()

    return finish


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda m, result, mean: (mean.backward(), result.sum().backward()), "second time"),
        (lambda m, result, mean: (mean.backward(), grad(mean, m.a.bias)), "second time"),
        (lambda m, result, mean: grad(mean, nn.Parameter(torch.ones(1))), "not have been used|not to have been used"),
        (_written(lambda m, result: m.b.weight), "inplace operation"),
        (_written(lambda m, result: m.kept), "inplace operation"),
        (_written(lambda m, result: result), "inplace operation"),
    ],
)
def test_what_eager_refuses_is_refused(cpu, finish, message):
    for model in (Model(), cpu.compile(Model())):
        usual(model, x := torch.randn(ROWS, WIDTH))
        with pytest.raises(RuntimeError, match=message):
            finish(model, *model(x))


def test_a_step_counts_what_its_three_calls_replayed(cpu):
    model, counted = cpu.compile(Model()), []
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(4):
        loss = model(torch.randn(ROWS, WIDTH))[1]
        forward = model.stats.ops_replayed
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        counted.append(model.stats.ops_replayed)
    assert 0 < forward < counted[-1] == counted[-2]


def test_a_pass_that_goes_straight_to_the_engine_is_refused(cpu):
    mean = cpu.compile(Model())(torch.randn(ROWS, WIDTH))[1]
    run = torch.autograd.Variable._execution_engine.run_backward
    with pytest.raises(partitioner.UnsupportedError, match="replay=False"):
        run((mean,), (torch.ones(()),), False, False, (), allow_unreachable=True, accumulate_grad=True)


def test_results_that_are_dropped_free_what_was_saved_at_once(cpu):
    model = cpu.compile(Model())
    gc.collect()
    before = len(joins.ALIVE)
    results = model(torch.randn(ROWS, WIDTH))
    saved = weakref.ref(version_of(model.kept))
    del model.kept
    assert saved() is not None and len(joins.ALIVE) == before + 2
    del results
    assert saved() is None and len(joins.ALIVE) == before
