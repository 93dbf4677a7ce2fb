"""Real processes on gloo against one process on the joined batch."""

import copy
import functools
import gc
import itertools
import re
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import partitioner
from partitioner import Layout
from support import jobs, slow
from support.jobs import assert_same_weights, language_step, own_part, train_both

AXES = ("data", "shard", "tensor", "pipeline")
ALONE = [Layout(**{axis: 2}) for axis in AXES]
PAIRS = [Layout(**dict.fromkeys(pair, 2)) for pair in itertools.combinations(AXES, 2)]
TIGHT = 900_000  # the small language models need over twice this to stay on the device


def name_of(item):
    return repr(item) if isinstance(item, Layout) else getattr(item, "__name__", None)


def cases(every, quick):
    """`make test` runs only the quick ones, since each starts a job."""
    return [case if case in quick else slow(*case) for case in every]


def tokens(steps=3, rows=24):
    return torch.randint(128, (steps, rows, 16))


def rows_of(step):
    return dict(step.plan.summary.rows)


def language_model(layout, make, options):
    step = train_both(layout, make(), language_step, tokens(), **options)
    return rows_of(step), step.plan.summary.notes


@pytest.mark.parametrize(
    ("layout", "make"),
    cases(
        itertools.product(ALONE + PAIRS, [jobs.gpt2, jobs.llama]),
        [(Layout(data=2, pipeline=2), jobs.gpt2), (Layout(tensor=2), jobs.gpt2), (Layout(tensor=2), jobs.llama)],
    ),
    ids=name_of,
)
def test_each_axis_and_each_pair_trains_as_one_process(layout, make):
    for rows, notes in jobs.run(layout, language_model, make, {}):
        assert all((axis in rows["network"]) == (getattr(layout, axis) > 1) for axis in AXES)
        assert not notes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "device"),
    cases(itertools.product([*ALONE, Layout(shard=3)], ["virtual", "cpu"]), [(Layout(shard=2), "virtual")]),
    ids=name_of,
)
def test_a_layout_composes_with_offload_and_recomputation(layout, device):
    budget = TIGHT if device == "virtual" else 2 * TIGHT
    results = jobs.run(layout, language_model, jobs.gpt2, {"budget": budget, "device": device})
    if device == "virtual":
        assert any(not rows["link"].endswith(" 0 B to the host") for rows, _ in results)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(shard=2), Layout(tensor=2), Layout(pipeline=2)], ids=name_of)
def test_a_layout_composes_with_fusion(layout):
    jobs.run(layout, fused, patience=600)


def fused(layout):
    step = train_both(layout, Blocks(), plain, torch.randn(3, 1024, 67), fuse=True)
    assert "fused" in rows_of(step)


def at_the_floor(layout):
    model, batches, budget = jobs.gpt2(), tokens(), 100_000
    for _ in range(4):
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                make_step = functools.partial(language_step, micro_batches=4)
                return train_both(layout, copy.deepcopy(model), make_step, batches, budget=budget) and budget
        except partitioner.BudgetError as error:
            floor = torch.tensor(error.minimum_bytes)
            torch.distributed.all_reduce(floor, torch.distributed.ReduceOp.MAX)
            budget = int(floor)
    raise AssertionError(f"{budget} is still refused")


@pytest.mark.slow
def test_a_stages_floor_counts_the_messages_that_are_on_their_way():
    assert min(jobs.run(Layout(pipeline=3), at_the_floor)) > 100_000


def with_dropout(layout):
    train_both(layout, jobs.gpt2(dropout=0.2), language_step, tokens())


@pytest.mark.parametrize("layout", ALONE[2:], ids=name_of)
@pytest.mark.slow
def test_the_processes_of_one_model_draw_one_processs_random_numbers(layout):
    jobs.run(layout, with_dropout)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)) for _ in range(3)
        )
        self.head = nn.Linear(64, 3)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[:, :64]).float(), batch[:, 64:])


def plain(model, optimizer):
    def step(batch):
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss.detach()]

    return step


def reading_as_it_goes(model, optimizer):
    def step(batch):
        optimizer.zero_grad(set_to_none=False)
        losses = []
        for part in batch.chunk(3):
            loss = loss_of(model, part)
            losses.append(loss.item())
            loss.backward()
        largest = max(param.grad.abs().max().item() for param in model.parameters())
        nn.utils.clip_grad_value_(model.parameters(), largest / 2)
        optimizer.step()
        return sum(losses), largest, sum(param.square().sum() for param in model.parameters()).detach()

    return step


def by_hand(model, optimizer):
    def step(batch):
        loss = loss_of(model, batch)
        grads = torch.autograd.grad(loss, list(model.parameters()))
        with torch.no_grad():
            for param, grad in zip(model.parameters(), grads, strict=True):
                param -= 0.1 * grad
        return [loss.detach()]

    return step


def scaled(model, optimizer):
    scaler, calls = torch.amp.GradScaler("cpu", init_scale=2.0**10), itertools.count()
    poison = torch.ones(128, 64)
    poison[100, 3] = torch.inf  # in one process's piece, on every axis

    def step(batch):
        loss = loss_of(model, batch)
        weight = model.layers[2][1].weight
        hook = weight.register_hook(lambda grad: grad * poison) if next(calls) == 1 else None
        scaler.scale(loss).backward()
        if hook:
            hook.remove()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach(), scaler.get_scale()

    return step


def checkpointed(model, optimizer):
    def step(batch):
        x = batch[:, :64].clone().requires_grad_()
        loss = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss.detach()]

    return step


OPTIMIZERS = [
    lambda params: torch.optim.SGD(params, 0.05, momentum=0.9),
    lambda params: torch.optim.RMSprop(params, 1e-3, eps=1e-3, foreach=True),
    lambda params: torch.optim.Adafactor(params, 1e-2),
    lambda params: torch.optim.Adam(params, 1e-2, eps=1e-4, amsgrad=True),
    lambda params: partitioner.optim.AdamW(params, 1e-2, eps=1e-4),
]


def habits(layout, budget):
    cases = [(step, jobs.adamw) for step in (reading_as_it_goes, by_hand, scaled, checkpointed)]
    for make_step, optimizer in cases + [(plain, optimizer) for optimizer in OPTIMIZERS]:
        train_both(layout, Blocks(), make_step, torch.randn(3, 24, 67), optimizer, budget=budget)


@pytest.mark.parametrize(
    ("layout", "budget"), [*((layout, 1 << 30) for layout in ALONE), (Layout(shard=2), 400_000)], ids=name_of
)
@pytest.mark.slow
def test_peoples_habits_and_optimizers(layout, budget):
    jobs.run(layout, habits, budget)


def under_autocast(layout, budget):
    def make_step(model, optimizer):
        return language_step(model, optimizer, autocast=torch.bfloat16)

    def sgd(params):
        return torch.optim.SGD(params, 0.5)

    step = train_both(layout, jobs.gpt2(), make_step, tokens(), sgd, tolerance=2e-3, budget=budget)
    return step.plan.source


@pytest.mark.slow
def test_under_autocast_weights_are_gathered_in_16_bits():
    for source in jobs.run(Layout(shard=2), under_autocast, TIGHT):
        dtypes = dict(re.findall(r"^# (L\d+) = (\w+)", source, re.MULTILINE))
        gathered = [dtypes[layout] for layout in re.findall(r"all_gather, .* out=\[v\d+\[(L\d+)", source)]
        assert gathered.count("bfloat16") >= 8 and gathered.count("bfloat16") > gathered.count("float32")
    jobs.run(Layout(tensor=2, pipeline=2), under_autocast, 1 << 30)


def own_loop(layout):
    model = Blocks()
    reference = copy.deepcopy(model)
    partitioner.compile(model, device="virtual", budget=1 << 30, layout=layout)
    optimizers, sent = [jobs.adamw(each.parameters()) for each in (model, reference)], []
    for number, batch in enumerate(torch.randn(9, 24, 67)):
        loss_of(model, own_part(layout, batch)).backward()
        loss_of(reference, batch).backward()
        sent.append(model.stats.bytes_sent)
        if number % 3 == 2:
            for each, optimizer in zip((model, reference), optimizers, strict=True):
                nn.utils.clip_grad_norm_(each.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
    assert_same_weights(model, reference)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(batch[:, :64]), reference(batch[:, :64]), atol=1e-4, rtol=1e-4)
    model.load_state_dict(Blocks().state_dict() | reference.state_dict())
    partitioner.release(model)
    assert all(type(param) is nn.Parameter for param in model.parameters())
    assert_same_weights(model, reference, tolerance=0)
    return sent, sum(param.nbytes for param in model.parameters())


@pytest.mark.parametrize(("layout",), cases(zip(ALONE), [(Layout(data=2),)]), ids=name_of)
def test_a_compiled_model_in_the_users_own_loop(layout):
    for sent, nbytes in jobs.run(layout, own_loop):
        if layout.data > 1:  # nothing while gradients only accumulate, and then, once that is known, during backward
            assert sent[3:] == [0, 0, nbytes] * 2


def with_garbage(layout):
    def make_step(model, optimizer):
        def step(batch):
            cycle = [loss := loss_of(model, batch), loss + 1]
            cycle.append(cycle)
            del cycle
            loss.backward()
            optimizer.step()
            return [loss.detach()]

        return step

    gc.set_threshold(*[(1, 10**6, 10**6), (10**9,)][jobs.rank()])
    with mock.patch("partitioner.runtime.system.TAPE_OBJECTS", 1):
        train_both(layout, Blocks(), make_step, torch.randn(2, 4, 67))


@pytest.mark.slow
def test_the_processes_of_one_model_agree_whenever_each_would_collect_its_garbage():
    jobs.run(Layout(tensor=2), with_garbage)


def from_different_seeds(layout):
    model = Blocks()
    reference = copy.deepcopy(model)
    batches = torch.randn(2, 24, 67)
    if jobs.rank():
        model = Blocks()
    step = partitioner.compile(plain(model, jobs.adamw(model.parameters())), device="virtual", layout=layout)
    eager = plain(reference, jobs.adamw(reference.parameters()))
    for batch in batches:
        step(own_part(layout, batch))
        eager(batch)
    assert_same_weights(model, reference)


def test_every_process_starts_from_the_first_ones_weights():
    jobs.run(Layout(shard=2), from_different_seeds)


def ragged(layout):
    model = jobs.llama()
    reference = copy.deepcopy(model)
    options = {"device": "virtual", "layout": layout, "budget": TIGHT + 200_000 * jobs.rank()}
    step = partitioner.compile(language_step(model, jobs.adamw(model.parameters()), 1), **options)
    optimizer = jobs.adamw(reference.parameters())
    for lengths in ((9, 30), (24, 7)):
        batches = [torch.randint(128, (4, length)) for length in lengths]
        step(batches[layout.data_rank])
        (sum(reference(input_ids=batch, labels=batch).loss for batch in batches) / 2).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(model, reference)


@pytest.mark.slow
def test_replicas_may_differ_in_their_batches_shapes_and_in_their_budgets():
    jobs.run(Layout(shard=2), ragged)


def with_state8(layout, own_optimizer):
    model, batches = Blocks(), torch.randn(5, 24, 67)
    reference = copy.deepcopy(model)
    make = (lambda params: partitioner.optim.AdamW8bit(params, 1e-2, eps=1e-4)) if own_optimizer else jobs.adamw
    optimizers = [make(each.parameters()) for each in (model, reference)]
    options = {"device": "virtual", "keep": () if own_optimizer else {"state8"}}
    alone = partitioner.compile(plain(reference, optimizers[1]), **options)
    for batch in batches:
        alone(batch)
    partitioner.release(reference)
    step = partitioner.compile(plain(model, optimizers[0]), layout=layout, **options)
    for batch in batches:
        step(own_part(layout, batch))
    ours, theirs = (torch.cat([p.flatten() for p in each.state_dict().values()]) for each in (model, reference))
    moments = [
        o.state[m.layers[0][1].weight].get("exp_avg") for o, m in zip(optimizers, (model, reference), strict=True)
    ]
    if not own_optimizer:
        assert (moments[0] - moments[1]).norm() < 0.1 * moments[1].norm()
        step(own_part(layout, batch))
    return (ours - theirs).abs().mean().item(), step.plan.lossy, step.plan.source


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout",), cases(zip([*ALONE[:2], Layout(shard=2, tensor=2), ALONE[3]]), [(Layout(shard=2),)]), ids=name_of
)
def test_state8_codes_each_processs_piece(layout):
    for difference, lossy, source in jobs.run(layout, with_state8, False):
        assert difference < (3e-4 if layout.tensor > 1 else 1e-5)  # a split by rows makes other blocks
        assert len(lossy["state8"]) == 6
        assert "uint8[" in source


@pytest.mark.slow
def test_an_8_bit_optimizer_is_sharded_by_blocks():
    for difference, _, _ in jobs.run(Layout(shard=2), with_state8, True):
        assert difference < 1e-5
