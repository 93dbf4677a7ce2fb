"""Replayed calls give eager's results and the recorder's tape, whatever changes after replay has begun."""

import collections
import gc
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import partitioner
from partitioner.runtime import private
from partitioner.trace import tape
from partitioner.trace.replay import safe
from partitioner.trace.replay.patience import Patience
from partitioner.trace.tensors.storage import Cell
from support import AMPLE, assert_same, mlp, on_cpu, plain_step, steps_of

pytestmark = pytest.mark.versions
ROWS, WIDTH = 6, 8


class Scaled(Function):
    @staticmethod
    def forward(ctx, x, weight, factor, mask):
        result = (x * weight * factor).tanh()
        ctx.factor = factor
        ctx.save_for_backward(x, weight, result, mask, None)
        ctx.mark_non_differentiable(signs := x.sign())
        return "label", result, signs

    @staticmethod
    def backward(ctx, _, grad, __):
        x, weight, result, mask, nothing = ctx.saved_tensors
        assert nothing is None and isinstance(weight, nn.Parameter) and ctx.needs_input_grad[2:] == (False, False)
        inner = grad * (1 - result * result) * ctx.factor * mask
        return inner * weight, inner * x, None, None


class Reversed(Function):
    forward = staticmethod(lambda x: x)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: -grad)


class Doubled(Function):
    forward = staticmethod(lambda ctx, x: ctx.mark_dirty(x) or x.mul_(2))
    backward = staticmethod(lambda ctx, grad: 2 * grad)


@torch.jit.script
def scripted(x):
    return x.sin() * 2


def hooked(x, hook):
    x.register_hook(hook)
    return x


def on_a_thread(function, x):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(x)))
    thread.start()
    thread.join()
    return results[0]


def past_function_modes(m, h):
    with private.no_function_modes():
        return h.sin() * h


def cast(function, dtype=torch.bfloat16):
    def inside(m, h):
        with torch.autocast(h.device.type, dtype):
            return function(m, h).float()

    return inside


def stale_cast(m, h):
    first = m.a(h)
    with torch.no_grad():
        m.a.bias.mul_(0.5)
    return first + m.a(h)


def metrics(m, h):
    with torch.no_grad():
        m.notes.append((h[1:].softmax(-1).argmax(-1) > 2).float().mean().item())
    return h * h.detach().abs().max() / (1 + h.sum().item() ** 2)


def popped(m, h):
    parts = [h, m.a(h), h * 2]
    joined = torch.cat(parts)
    parts.pop()
    return joined[::3] + torch.cat(parts)[::2]


def reseeded(m, h):
    first = F.dropout(h, 0.3)
    torch.manual_seed(5)
    return first + F.dropout(h, 0.3) + F.dropout(h, 0.3)


def unused_branch(m, h):
    hooked(m.b(h), lambda grad: m.notes.append("never"))
    return hooked(h.chunk(2)[0], lambda grad: m.notes.append(grad.sum())).repeat(2, 1)


def removed_hook(m, h):
    h.register_hook(lambda grad: grad * 100).remove()
    return hooked(hooked(h, lambda grad: grad + 1), lambda grad: m.notes.append(grad))


def with_function(m, h):
    label, result, signs = Scaled.apply(h, m.gain, 0.5, h.detach() > 0)
    assert label == "label" and not signs.requires_grad
    return result * signs


def with_sign(m, h):
    return Reversed.apply(m.a(h)).exp()


def penalty(inner):
    def outer(m, h):
        result = inner(m, h)
        return result + torch.autograd.grad(result.sum(), h, create_graph=True)[0].square()

    return outer


def looked_at(inner):
    def outer(m, h):
        result = inner(m, h)
        m.notes.append((result.grad_fn.name(), h.is_leaf, private.view_base(result) is None, private.version(h)))
        return result

    return outer


def in_checkpoint(inner):
    return lambda m, h: checkpoint(lambda x: (m.b(x).exp(), inner(m, x))[1], h, use_reentrant=False)


def turned(m, h):
    """The function must run again, since it would not give the same."""
    dial = [1.0]
    result = checkpoint(lambda x: (m.b(x).exp(), m.a(x * dial[0]).tanh())[1], h, use_reentrant=False)
    dial[0] = 2.0
    return result


class Tagged(Function):
    @staticmethod
    def forward(ctx, x, writes):
        ctx.save_for_backward(x)
        ctx.writes = writes
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        if ctx.writes is None:
            return grad, None
        (x,) = ctx.saved_tensors
        return grad * getattr(x, "scale", 1) * (x.mul_(2) if ctx.writes else 1), None


def tagged(m, h):
    h.scale = 3.0
    return Tagged.apply(h, False)


def new_leaf(m, h):
    leaf = torch.ones_like(h)
    leaf.requires_grad = True
    m.kept.append(leaf)
    return checkpoint(lambda x, y: m.a(x * y), leaf, h, use_reentrant=False)


def in_backward(action):
    def middle(m, h):
        return hooked(m.a(h).exp(), lambda grad: (action(m, h), m.notes.append("heard"), grad * 3)[2]) + h

    return middle


# Each takes the model and an activation. These must not need autograd's own graph.
REPLAYED = {
    "shared operands": lambda m, h: h * h + h / h.norm() + m.a(h) + m.a(h) * m.gain + m.gain,
    "views": lambda m, h: torch.stack(h.t().unbind()).t()[:, torch.arange(WIDTH, device=h.device)] + m.a.weight[0],
    "one gradient for two weights": lambda m, h: h + (m.gain + m.a.bias),
    "a weight of odd strides": lambda m, h: h @ m.strided,
    "a vector times a matrix": lambda m, h: (
        h * torch.stack([F.linear(h[0], m.a.weight), h[1] @ m.strided, h[2]]).sum(0)
    ),
    "a pool that restrides": lambda m, h: (
        h * F.adaptive_avg_pool2d(h.view(1, 2, 3, -1).permute(0, 3, 1, 2), 1).flatten()
    ),
    "several results": lambda m, h: h.sort(1).values + h.max(0)[0] + torch.var_mean(h, 0)[1],
    "masks": lambda m, h: torch.where(h > 0, h, 0.1) + (h.is_cpu and h[h > 0].sum()) + h.masked_fill(m.mask, 0),
    "in place": lambda m, h: F.relu(m.a(h).mul_(h).add_(m.gain), inplace=True),
    "attention": lambda m, h: F.scaled_dot_product_attention(*[h[None, None]] * 3, is_causal=True)[0, 0],
    "norms": lambda m, h: m.batch_norm(m.batch_norm(F.rms_norm(h, [WIDTH], m.gain))),
    "metrics": metrics,
    "a list that changes": popped,
    "reseeding": reseeded,
    "a shared cast": cast(lambda m, h: m.a(m.a(h)) + h @ m.a.weight),
    "an unused branch": unused_branch,
    "hooks": removed_hook,
    "a function": with_function,
    "a function that returns its input": lambda m, h: Reversed.apply(h) * h,
    "a function that reads an attribute": tagged,
    "a new leaf, in a checkpoint": new_leaf,
    "a reentrant checkpoint": lambda m, h: checkpoint(m.a, h, use_reentrant=True),
    "a checkpoint": in_checkpoint(lambda m, h: F.dropout(m.a(h), 0.2).tanh()),
}
# These do, in the middle of the step.
CAUGHT_UP = {
    "an unknown function": lambda m, h: F.softsign(m.a(h)),
    "a write to a view": lambda m, h: (y := m.a(h), y[0].zero_())[0],
    "a write through an alias": lambda m, h: (y := h + 1, y.detach().mul_(2))[0] * m.gain,
    "a write through .data": lambda m, h: (y := h.exp(), y.detach(), y.data.mul_(2))[0],
    "a frozen weight": lambda m, h: (m.b(h), m.b.weight.requires_grad_(False))[0],
    "new data": lambda m, h: (h * m.gain, setattr(m.gain, "data", m.gain.data * 2))[0],
    "retain_grad": lambda m, h: (h.retain_grad(), m.kept.append(h))[0] or h,
    "TorchScript": lambda m, h: (scripted if h.is_cpu else F.softsign)(h),  # the stand-in cannot run its fused kernels
    "C++": past_function_modes,
    "vmap": lambda m, h: torch.vmap(m.a)(h),
    "a transform after a checkpoint": lambda m, h: torch.func.vjp(m.b, in_checkpoint(with_sign)(m, h))[1](h)[0],
    "a thread": lambda m, h: on_a_thread(torch.sin, h),
    "someone's hooks": lambda m, h: _packing(m.a, h),
    "a cast, shared with a real call": cast(lambda m, h: m.a(F.softsign(m.a(h).float()))),
    "a stale cast": cast(stale_cast),
    "a function that writes": lambda m, h: Doubled.apply(h + 1),
    "a hook that adds a hook": in_backward(lambda m, h: h.register_hook(lambda grad: grad * 2)),
    "a hook that retains a gradient": in_backward(lambda m, h: (h.retain_grad(), m.kept.append(h))),
    "a gradient penalty": penalty(lambda m, h: m.a(h).mul_(h).tanh()),
    "a penalty through a function": penalty(with_function),
    "a look at a view": looked_at(lambda m, h: hooked(h.t(), lambda grad: grad * 3).t()),
    "a look at a function": looked_at(lambda m, h: Reversed.apply(h)),
    "a look inside a checkpoint": in_checkpoint(lambda m, h: (m.a(h).grad_fn, m.a(h).tanh())[1]),
    "nested checkpoints": in_checkpoint(in_checkpoint(with_sign)),
    "a checkpoint that must run again": turned,
}


def _packing(layer, h):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t * 2, lambda t: t):
        return layer(h)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.a, self.b = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.gain, self.strided = nn.Parameter(torch.rand(WIDTH)), nn.Parameter(torch.randn(WIDTH, WIDTH).t())
        self.batch_norm, self.notes, self.kept = nn.BatchNorm1d(WIDTH), [], []
        self.register_buffer("mask", torch.rand(WIDTH) > 0.5)


def train(target, wrap, middles, prepare=lambda model: None):
    """A step for each of the `middles`, of two micro-batches."""
    torch.manual_seed(0)
    model = target.model(Model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    prepare(model)

    @wrap
    def step(x, middle):
        for _ in range(2):
            loss = middle(model, model.first(x).tanh() * model.gain).sin().mean()
            loss.backward()
        grads = [param.grad is not None and param.grad.clone() for param in model.parameters()]
        optimizer.step()
        optimizer.zero_grad()
        return loss, grads, [kept.grad for kept in model.kept]

    results = [step(torch.randn(ROWS, WIDTH).to(target.device), middle) for middle in middles]
    texts = [note for note in model.notes if isinstance(note, str | tuple)]
    numbers = [note for note in model.notes if not isinstance(note, str | tuple)]
    return step, texts, on_cpu((results, numbers, model.state_dict(), torch.rand(2, device=target.device)))


@pytest.fixture
def caught_up(monkeypatch, caplog):
    """For each call of a step: how many replayed calls autograd had to catch up with."""
    caplog.set_level(logging.DEBUG, "partitioner.trace.replay")
    counts, learn = [], Patience.learn
    monkeypatch.setattr(
        Patience, "learn", lambda self, served, wasted: counts.append(wasted) or learn(self, served, wasted)
    )
    return lambda: counts


def check(target, middles, **options):
    prepare = options.pop("prepare", lambda model: None)
    step, *got = train(target, lambda step: target.compile(step, **options), middles, prepare)
    with torch.autograd.set_multithreading_enabled(False):  # a GPU's own thread orders a second pass in another way
        _, *want = train(target, lambda step: step, middles, prepare)
    assert got[0] == want[0]
    assert_same(got[1], want[1])
    return step


@pytest.mark.parametrize("name", REPLAYED)
def test_what_is_replayed_to_its_end(target, caught_up, name):
    step = check(target, [REPLAYED[name]] * 3)
    if name.endswith("a checkpoint") and torch.__version__ < "2.13":  # it asks for a `grad_fn` there
        return
    assert caught_up() == [0] * 3 and step.stats.ops_replayed > 20


@pytest.mark.parametrize("name", CAUGHT_UP)
def test_what_needs_autograd_once_replay_has_begun(target, caught_up, name):
    usual = REPLAYED["shared operands"]
    check(target, [usual, usual, CAUGHT_UP[name], CAUGHT_UP[name], usual])
    assert caught_up()[1] == 0 < caught_up()[2]


def test_autograd_can_catch_up_with_everything_that_is_replayed(cpu, caught_up):
    check(cpu, [looked_at(middle) for middle in REPLAYED.values()])
    assert all(caught_up())


def test_statistics_that_another_thread_could_read_are_replayed(target, caught_up):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        check(target, [REPLAYED["norms"]] * 2)
    assert not any(caught_up())


def test_an_apply_that_was_kept_from_before(target):
    check(target, [lambda m, h, apply=Reversed.apply: apply(h) * h] * 2)


def test_hooks_on_weights(target, caught_up):
    def prepare(model):
        model.a.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        model.a.bias.register_hook(model.notes.append)
        model.gain.register_post_accumulate_grad_hook(lambda param: model.notes.append(param.grad.sum()))
        model.strided.register_post_accumulate_grad_hook(lambda param: model.notes.append(param.grad.stride()))

    check(target, [lambda m, h: m.a(h) @ m.strided * m.gain] * 3, prepare=prepare)
    assert not any(caught_up())


@pytest.mark.parametrize("wrapped", [lambda middle: middle, cast], ids=["float32", "autocast"])
def test_hooks_on_weights_come_in_eagers_order(target, wrapped):
    def prepare(model):
        for name, param in model.named_parameters():
            param.register_post_accumulate_grad_hook(lambda _, name=name: model.notes.append(name))

    check(
        target,
        [wrapped(lambda m, h: m.b(m.batch_norm(m.a(h)))[:, None].addcmul(m.gain, m.strided))] * 2,
        prepare=prepare,
    )


def test_a_weight_that_a_function_saves_and_never_reads_may_be_written(cpu):
    def middle(m, h):
        result = Tagged.apply(m.b.bias, None)
        with torch.no_grad():
            m.b.bias.mul_(0.5)
        return result + h

    check(cpu, [middle] * 2)


def test_a_retained_graph_keeps_the_hook_that_made_it_catch_up(cpu):
    def run(wrap):
        torch.manual_seed(0)
        model = Model()

        @wrap
        def step(x):
            loss = CAUGHT_UP["a hook that adds a hook"](model, model.first(x)).sum()
            loss.backward(retain_graph=True)
            loss.backward()

        step(torch.randn(ROWS, WIDTH))
        return len(model.notes), model.first.weight.grad

    assert_same(run(cpu.compile), run(lambda step: step))


def test_a_hook_on_an_accumulator_is_honoured(cpu):
    def prepare(model):
        node = torch.autograd.graph.get_gradient_edge(model.gain).node
        model.node = [node, node.register_hook(lambda *_: model.notes.append("accumulated"))]

    check(cpu, [lambda m, h: h] * 2, prepare=prepare)


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autocast("cpu", torch.float16),
        lambda: torch.autocast("cpu", cache_enabled=False),
        lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        torch.autograd.detect_anomaly,
    ],
)
@pytest.mark.filterwarnings("ignore:Anomaly")
def test_a_mode_that_comes_on_is_seen(cpu, mode):
    def usual(m, h):
        return REPLAYED["attention"](m, m.a(m.a(h)))

    def inside(m, h):
        with mode():
            result = usual(m, h)
        return result + h

    check(cpu, [usual, usual, inside, inside, usual])


def test_numbers_that_are_equal_to_python_are_told_apart(cpu):
    def step(x):
        return [x.long() * n for n in (1, 1.0, True)], [(x / zero).sign() for zero in (0.0, -0.0)]

    compiled = cpu.compile(lambda x: step(x + 0))
    for _ in range(2):
        assert_same(compiled(torch.ones(2)), step(torch.ones(2)))


def _second_pass(m, loss):
    loss.backward()
    loss.backward()


def _gradient_afterwards(m, loss):
    loss.backward()
    torch.autograd.grad(loss, m.gain, allow_unused=True)


def _stale_view(use):
    def finish(m, _):
        _written(lambda m: m.b.weight)(m, use(m.kept[0], m.b.weight.t()[:ROWS]).sum())

    return finish


def _written(pick):
    def write(m, loss):
        with torch.no_grad():
            pick(m).mul_(2)
        loss.backward()

    return write


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (_second_pass, "second time"),
        (_gradient_afterwards, "second time"),
        (_written(lambda m: m.gain), "inplace operation"),
        (_written(lambda m: m.kept[0]), "inplace operation"),
        (_written(lambda m: m.kept[1]), "inplace operation"),
        (lambda m, loss: (m.kept[0].grad_fn, _written(lambda m: m.kept[1])(m, loss)), "inplace operation"),
        (lambda m, loss: (m.gain.detach().add_(1), loss.grad_fn, loss.backward()), "inplace operation"),
        (_stale_view(torch.mul), "inplace operation"),
        (_stale_view(lambda h, view: Tagged.apply(view, False)), "inplace operation"),
        (lambda m, _: (y := m.kept[0] * m.gain[:], m.gain.detach().add_(1), y.grad_fn, y.sum().backward()), "inplace"),
        (lambda m, _: Tagged.apply(m.kept[0], True).sum().backward(), "inplace operation"),
        (lambda m, _: hooked(y := m.kept[0].tanh(), lambda grad: y.zero_()).sum().backward(), "inplace operation"),
        (lambda m, _: _second_pass(m, (m.gain * 2).sum()), "second time"),
        (lambda m, loss: (checkpoint(m.kept[0].mul, m.gain, use_reentrant=True).sum() + loss).backward(), "second"),
        (lambda m, loss: m.kept[0].backward(), "scalar outputs"),
        (lambda m, loss: hooked(loss, lambda grad: grad.double()).backward(), "changed the type"),
    ],
)
def test_what_eager_refuses_is_refused(cpu, finish, message):
    def step(model, finish):
        h = (model.first(torch.ones(ROWS, WIDTH)) * model.gain).exp()
        model.kept = [h, h.detach()[0]]
        finish(model, h.sum() * h.mean())

    for wrapped in (step, cpu.compile(step)):
        wrapped(model := Model(), lambda m, loss: loss.backward())
        with pytest.raises(RuntimeError, match=message):
            wrapped(model, finish)


@pytest.mark.parametrize("name", REPLAYED | CAUGHT_UP)
def test_a_forward_pass_alone_is_replayed_with_the_backward_pass_that_follows(target, caught_up, name):
    def run(wrap):
        torch.manual_seed(0)
        model, results = target.model(Model()), []
        forward = wrap(lambda x: (REPLAYED | CAUGHT_UP)[name](model, model.first(x).tanh() * model.gain))
        for _ in range(3):
            result = forward(torch.randn(ROWS, WIDTH).to(target.device))
            result.sin().mean().backward()
            results.append(result.detach())
        grads = [tensor.grad for tensor in (*model.parameters(), *model.kept)]
        return on_cpu((results, grads, [note for note in model.notes if isinstance(note, torch.Tensor)]))

    with torch.autograd.set_multithreading_enabled(False):  # for the same reason as in `check`
        assert_same(run(target.compile), run(lambda forward: forward))
    if name in REPLAYED and not (name.endswith("a checkpoint") and torch.__version__ < "2.13"):
        assert caught_up() == [0] * 6


@pytest.mark.parametrize("name", REPLAYED)
def test_the_tape_is_the_recorders(target, name):
    def taped(replay):
        records, append = [], tape.Unit.append

        def wrap(step):
            compiled = target.compile(step, replay=replay)
            return lambda *args: records.clear() or compiled(*args)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tape.Unit, "append", lambda *args: records.append(args[:2]) or append(*args))
            train(target, wrap, [REPLAYED[name]] * 2)
        return dataflow(records)

    replayed, recorded = taped(True), taped(False)
    assert (replayed - recorded, recorded - replayed) == ({}, {})


def dataflow(records):
    """Each op, with a hash of all that it depends on. Independent ops of one call may come in another order."""
    values, ops = {}, collections.Counter()
    for unit, record in records:
        signature, names = record.signature, [(unit.number, name) for name in record.names]
        reads = tuple(values.get(name) for name in names[: record.operands])
        given = {name: arg for name, arg in signature.kwargs.items() if arg is not None}
        op = hash((signature.target, str((signature.args, given)), record.phase, reads))
        values.update({name: hash((op, i)) for i, name in enumerate(names[record.operands :])})
        ops[str(signature.target), op] += 1
    return ops


@pytest.mark.parametrize("middles", [REPLAYED, CAUGHT_UP], ids=["replayed", "caught up"])
def test_no_tensor_waits_for_the_collector(cpu, middles):
    """A value that Python still holds takes memory, so replay must hold none longer than autograd would."""

    def alive(middle, replay):
        model = Model()
        step = cpu.compile(lambda x: middle(model, model.first(x).tanh()).sin().mean().backward(), replay=replay)
        step(torch.ones(ROWS, WIDTH))
        return sum(type(item) is Cell and not item.lasting for item in gc.get_objects())

    for name, middle in middles.items():
        counts = []
        for replay in (False, True):
            gc.collect()
            gc.disable()
            try:
                counts.append(alive(middle, replay))
            finally:
                gc.enable()
        assert counts[1] <= counts[0], name


def test_the_switch_turns_it_off_and_verify_records_every_call(cpu):
    for options in ({"replay": False}, {"verify": True}):
        assert check(cpu, [REPLAYED["a shared cast"]] * 2, **options).stats.ops_replayed == 0
    with pytest.raises(TypeError, match="replay must be True or False"):
        cpu.compile(print, replay="no")


def test_verify_finds_a_call_whose_ops_follow_something_unseen(cpu, monkeypatch):
    def moody(x):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(moody, (x,), x)
        return x * moods.pop()

    moods = [1.0, 2.0]
    monkeypatch.setitem(safe.KINDS, moody, safe.Effect.PURE)
    step = cpu.compile(lambda x: moody(x + 1), verify=True)
    step(torch.ones(2))
    with pytest.raises(partitioner.UnsupportedError, match="other ops than would have been replayed"):
        step(torch.ones(2))


def test_a_step_that_always_needs_autograd_rests_and_says_why(cpu, caught_up, caplog):
    model = mlp(20, WIDTH)
    step = cpu.compile(lambda x: torch.special.i0(model(x)).sum().backward())
    tries = []
    for _ in range(7):
        step(torch.ones(2, WIDTH))
        tries.append(sum(map(bool, caught_up())))
    assert tries == [1, 1, 1, 1, 2, 2, 2]
    assert "special_i0 at test_replay.py" in caplog.text


def test_python_calls_for_each_op_do_not_creep_back(cpu):
    """Recording takes about twice as many. The difference between two depths leaves out what a step costs once."""

    def count(depth):
        model, calls = mlp(depth, WIDTH), []
        step = partitioner.compile(
            plain_step(model, torch.optim.AdamW(model.parameters()), clip=1.0), budget=AMPLE, device="cpu"
        )
        batch = cpu.batch(ROWS, WIDTH)
        for _ in range(4):
            step(*batch)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
        try:
            step(*batch)
        finally:
            sys.setprofile(None)
        return len(calls), len(steps_of(step.plan))

    (few, few_ops), (many, many_ops) = count(2), count(6)
    assert (many - few) / (many_ops - few_ops) < 115


def test_a_gradient_that_cannot_be_passed_on_is_refused(cpu):
    model, middle = Model(), lambda h: on_a_thread(Reversed.apply, h)
    with pytest.raises(partitioner.UnsupportedError, match="Pass replay=False"):
        cpu.compile(lambda x: middle(model.first(x)).sum().backward())(torch.ones(ROWS, WIDTH))
    check(cpu, [lambda m, h: middle(h)], replay=False)
