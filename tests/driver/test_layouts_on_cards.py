"""Layouts on `cuda` under NCCL, with one process for each card. The stand-in has as many cards as a test asks for."""

import copy
import itertools
import os
import time

import pytest
import torch
import torch.distributed as dist

import partitioner
from partitioner import Layout
from support import ON_STAND_IN, jobs
from support.jobs import on_cards
from support.sparse_models import Sparse, step_of

pytestmark = pytest.mark.gpu
AXES = ("data", "shard", "tensor", "pipeline")
LAYOUTS = [Layout(**dict.fromkeys(axes, 2)) for count in (1, 2) for axes in itertools.combinations(AXES, count)]


def each_outcome(layout, function, *args, **environment):
    return jobs.outcomes(jobs.world_of(layout), function, layout, *args, **environment)


def communicators():
    if not ON_STAND_IN:
        return None
    import standin

    assert standin.touched_cards() == [jobs.rank()]
    return [standin.counters()[name] for name in ("nccl_communicators", "nccl_connections")]


def one_process(model, batches, parts, card):
    """Each part of the data has a generator of its own, as each replica does."""
    model, generator = model.to(card), torch.cuda.default_generators[card.index]
    optimizer, losses = jobs.adamw(model.parameters()), []
    states = [generator.manual_seed(part).get_state() for part in range(parts)]
    for batch in batches.to(card):
        losses.append([0.0] * parts)
        for part, tokens in enumerate(batch.chunk(parts)):
            generator.set_state(states[part])
            for half in tokens.chunk(2):
                (loss := model(input_ids=half, labels=half).loss / 2).div(parts).backward()
                losses[-1][part] += loss.item()
            states[part] = generator.get_state()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return losses, {name: weight.cpu() for name, weight in model.state_dict().items()}


def train_and_resume(layout, folder, options):
    """Nothing here sets the current device."""
    model, batches, losses = jobs.gpt2(dropout=0.2), torch.randint(128, (3, 8, 16)), []
    reference, card = copy.deepcopy(model), torch.device("cuda", jobs.rank())
    options = {key: str(card) if value == "by its index" else value for key, value in options.items()}
    for seed, some in ((layout.data_rank, batches[:2]), (99, batches[2:])):
        optimizer = jobs.adamw(partitioner.place(model, options["device"]).parameters())
        step = partitioner.compile(jobs.language_step(model, optimizer), layout=layout, **options)
        torch.manual_seed(seed)
        partitioner.checkpoint.load(folder, model=model, optimizer=optimizer)
        made = []
        model.register_forward_pre_hook(lambda *_, made=made: made.append(communicators()))
        losses += [step(jobs.own_part(layout, batch).to(card))[0].item() for batch in some]
        assert communicators() == made[0]  # NCCL had all of its buffers before the first op
        partitioner.checkpoint.save(folder, model=model, optimizer=optimizer)
        weights = {name: weight.cpu() for name, weight in model.state_dict().items()}
        model = jobs.gpt2(dropout=0.2)
    expected, theirs = one_process(reference, batches, layout.data_ranks, card)
    torch.testing.assert_close(losses, [each[layout.data_rank] for each in expected], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(weights, theirs, rtol=1e-4, atol=1e-4)
    return dict(step.plan.summary.rows)


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
def test_each_axis_and_each_pair_equals_one_process_across_a_resume(layout, tmp_path):
    on_cards(layout, train_and_resume, tmp_path, {"device": "cuda"})


class TiedSparse(Sparse):
    """Its first layer is also its last, and has dropout after it."""

    def forward(self, x):
        x, loss = torch.nn.functional.dropout(self.inlet(x), 0.2), 0
        for layer in self.layers:
            y, routing = layer(x)
            x, loss = x + y, loss + routing.loss
        return loss + (self.inlet(x).sin() - 0.5).square().mean()


def with_experts(layout, folder):
    model, card = TiedSparse(capacity_factor=None), torch.device("cuda", jobs.rank())
    batches, reference, norms = torch.randn(3, 4, 24, 32).to(card), copy.deepcopy(model).to(card), []
    for seed, some in ((layout.data_rank, batches[:2]), (99, batches[2:])):
        optimizer = jobs.adamw(partitioner.place(model, "cuda").parameters())
        step = partitioner.compile(step_of(model, optimizer), layout=layout)
        torch.manual_seed(seed)
        partitioner.checkpoint.load(folder, model=model, optimizer=optimizer)
        norms += [step(jobs.own_part(layout, batch))[1] for batch in some]
        partitioner.checkpoint.save(folder, model=model, optimizer=optimizer)
        weights = {name: weight.cpu() for name, weight in model.state_dict().items()}
        model = TiedSparse(capacity_factor=None)
    optimizer, generator = jobs.adamw(reference.parameters()), torch.cuda.default_generators[card.index]
    states = [generator.manual_seed(part).get_state() for part in range(layout.data_ranks)]
    for batch, norm in zip(batches, norms, strict=True):
        for part, rows in enumerate(batch.chunk(layout.data_ranks)):
            generator.set_state(states[part])
            reference(rows).div(layout.data_ranks).backward()
            states[part] = generator.get_state()
        expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        torch.testing.assert_close(norm, expected, rtol=1e-4, atol=1e-5)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights, reference.cpu().state_dict(), rtol=1e-4, atol=1e-4)
    communicators()


@pytest.mark.parametrize(
    "sizes", [{"data": 2}, {"shard": 2}, {"data": 2, "tensor": 2}, {"data": 2, "pipeline": 2}], ids=str
)
def test_the_expert_axis_with_each_other_one_equals_one_process_across_a_resume(sizes, tmp_path):
    on_cards(Layout(expert=2, **sizes), with_experts, tmp_path)


def reading_each_loss(_, layout):
    model, card = jobs.gpt2(dropout=0.2, layers=3), torch.device("cuda", jobs.rank())
    batches, losses = torch.randint(128, (2, 10, 16)).to(card), []
    for each in (copy.deepcopy(model).to(card), partitioner.place(model, "cuda")):
        step = jobs.reading_step(each, jobs.adamw(each.parameters()))
        step = partitioner.compile(step, layout=layout) if each is model else step
        torch.manual_seed(0)
        losses.append([step(batch) for batch in batches])
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
    communicators()
    return step.plan.setting.mesh


@pytest.mark.parametrize("layout", [Layout(pipeline=3), "auto"], ids=str)
def test_three_cards_share_a_model_whose_step_reads_each_loss(layout):
    assert {mesh.pipeline for mesh in on_cards(Layout(pipeline=3), reading_each_loss, layout)} == {3}


def test_a_card_that_is_named_is_the_only_one_that_any_thread_touches(tmp_path):
    options = {"device": "by its index", "budget": "54MiB", "host_budget": "256KiB"}
    for rows in on_cards(Layout(shard=2), train_and_resume, tmp_path, options):
        assert "disk" in rows


def small_step(layout, **options):
    model = jobs.gpt2()
    step = partitioner.compile(jobs.language_step(model, jobs.adamw(model.parameters())), layout=layout, **options)
    model.to(options["device"])
    return step


def with_collectives_of_its_own(layout):
    dist.init_process_group("nccl")
    model = partitioner.place(torch.nn.Identity(), "cuda")

    @partitioner.compile(layout=layout, device="cuda")
    def step(number):
        dist.barrier()
        dist.all_reduce(total := model(number) + 1)
        return total

    return step(torch.tensor(2.0, device="cuda")).item()


def test_a_step_may_make_collectives_of_its_own():
    assert on_cards(Layout(tensor=2), with_collectives_of_its_own) == [6, 6]


def on_one_card(layout):
    small_step(layout, device="cuda:0")(torch.randint(128, (4, 8), device="cuda:0"))


def test_two_processes_on_one_card_are_refused():
    for error in on_cards(Layout(data=2), on_one_card, run=each_outcome):
        assert isinstance(error, ValueError) and "processes 0 and 1 use the same GPU" in str(error)


def dying_in_a_step(layout):
    step = small_step(layout, device="cuda")
    tokens = torch.randint(128, (4, 8), device="cuda")
    step(tokens)
    if jobs.rank():
        dist.all_reduce = lambda *args, call=dist.all_reduce, **more: (
            os._exit(1) if args[0].is_cuda else call(*args, **more)
        )
    for _ in range(2):
        step(tokens)


def test_a_peer_that_dies_in_a_collective_is_an_error_and_not_the_end_of_the_process():
    waits = {"PARTITIONER_TIMEOUT": 8, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 1, "TORCH_FR_BUFFER_SIZE": 0}
    survivor, dead = on_cards(Layout(data=2), dying_in_a_step, run=each_outcome, **waits)
    assert dead is None and isinstance(survivor, partitioner.PeerError)


def sending_first(layout):
    torch.cuda.set_device(jobs.rank())
    dist.init_process_group("nccl")
    own, other = torch.ones(2, 1 << 20, device="cuda")
    ops = dist.P2POp(dist.isend, own, 1 - jobs.rank()), dist.P2POp(dist.irecv, other, 1 - jobs.rank())
    dist.batch_isend_irecv(list(ops))[0].wait()
    assert other.sum().item() == 1 << 20
    (work,) = [dist.batch_isend_irecv([op]) for op in ops][-1]
    time.sleep(1)
    return work.is_completed()


def test_sends_that_come_before_their_receives_end_only_in_one_group():
    assert on_cards(Layout(data=2), sending_first) == [False, False]
