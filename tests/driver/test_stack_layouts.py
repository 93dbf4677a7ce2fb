"""Grouped products under the expert axis, on real processes, against one process on the joined batch."""

import copy

import pytest
import torch

import partitioner
from partitioner import Layout, checkpoint
from partitioner.trace.tensors.tensor import version_of
from support import jobs, slow
from support.mixtures import freeze_experts, layer_bytes, mixture, stacks
from support.sparse_models import Sparse, step_of

PAIR = Layout(data=2, expert=2)


def language_step(model, optimizer):
    def step(tokens):
        total = 0
        for part in tokens.chunk(2):
            loss = model(input_ids=part, labels=part).loss / 2
            loss.backward()
            total = total + loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        return total, norm

    return step


def train(layout, model, make_step, make_batch, folder, **options):
    """Each process has a length of its own, and the run is resumed from a checkpoint. Returns the compiled step."""
    reference, optimizer = copy.deepcopy(model), jobs.adamw(model.parameters())
    step = partitioner.compile(make_step(model, optimizer), device="virtual", layout=layout, **options)
    theirs, held = jobs.adamw(reference.parameters()), []
    for number in range(3):
        parts = [make_batch(9 + 3 * ((number + part) % 2)) for part in range(layout.data_ranks)]
        got = step(parts[layout.data_rank])[1]
        torch.testing.assert_close(got, whole_step(reference, theirs, parts), rtol=1e-4, atol=1e-5)
        held = [
            version_of(param) for name, param in model.named_parameters() if "experts" in name and "bias" not in name
        ]
        if number == 1:
            checkpoint.save(folder, model=model, optimizer=optimizer)
            checkpoint.load(folder, model=model, optimizer=optimizer)
    own, every = sum(version.piece.nbytes for version in held if version.piece), sum(version.nbytes for version in held)
    jobs.assert_same_weights(model, reference)
    assert step.stats.peak_bytes <= options.get("budget", 1 << 40)
    return own / every, dict(step.plan.summary.rows)


def whole_step(model, optimizer, parts):
    language = not parts[0].is_floating_point()
    for part in (piece for own in parts for piece in own.chunk(1 + language)):
        loss = model(input_ids=part, labels=part).loss / 2 if language else model(part)
        (loss / len(parts)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5 if language else 0.1)
    optimizer.step()
    optimizer.zero_grad()
    return norm


def hugging_face(layout, name, folder, frozen, tight):
    model = mixture(name, **{"num_local_experts": 5} if name == "gpt_oss" else {})
    budget = layer_bytes(model) if tight else 1 << 30
    model = freeze_experts(model) if frozen else model
    assert len(stacks(model)) == 4
    return train(layout, model, language_step, lambda length: torch.randint(3, 64, (2, length)), folder, budget=budget)


@pytest.mark.parametrize(
    ("layout", "name", "frozen", "tight"),
    [
        (PAIR, "gpt_oss", False, False),
        slow(Layout(shard=4, expert=2), "qwen3_moe", False, True),
        slow(Layout(data=2, expert=2, pipeline=2), "mixtral", False, False),
        slow(Layout(data=2, expert=2, tensor=2), "qwen3_moe", True, False),
    ],
    ids=str,
)
def test_hugging_faces_experts_are_shared_out_with_no_edit(layout, name, frozen, tight, tmp_path):
    results = jobs.run(layout, hugging_face, name, tmp_path / "run", frozen, tight)
    shares = [share for share, _ in results]
    assert max(shares) <= 0.6 and sum(shares) <= layout.data_ranks // layout.expert * layout.tensor + 1e-9
    assert all("expert" in rows["network"] and "this process has" in rows["experts"] for _, rows in results)


def saved_and_resumed(layout, folder, keep):
    model = mixture("mixtral", num_hidden_layers=1, intermediate_size=256)
    budget, optimizer = layer_bytes(model) * layout.shard // 2, jobs.adamw(model.parameters())
    options = {"device": "virtual", "layout": layout, "budget": budget, "keep": keep}
    step = partitioner.compile(language_step(model, optimizer), **options)
    tokens = jobs.own_part(layout, torch.randint(3, 64, (2 * layout.data_ranks, 9)))
    step(tokens)
    checkpoint.save(folder / "run", model=model, optimizer=optimizer)
    state, moments = (
        model.state_dict(),
        [torch.tensor(optimizer.state[param]["exp_avg"].tolist()) for param in stacks(model)],
    )
    if layout.data_rank == 0:
        torch.save(state, folder / "alone.pt")
        checkpoint.export(folder / "run", folder / "all.pt")
        exported = torch.load(folder / "all.pt")
        torch.testing.assert_close(torch.load(folder / "alone.pt"), exported["model"], rtol=0, atol=0)
        saved = [entry["exp_avg"] for entry in exported["optimizer"]["state"].values() if entry["exp_avg"].dim() == 3]
        torch.testing.assert_close(moments, saved, rtol=0, atol=0)
    del state
    want = [step(tokens)[0].item() for _ in range(2)]
    checkpoint.load(folder / "run", model=model, optimizer=optimizer)
    assert [step(tokens)[0].item() for _ in range(2)] == pytest.approx(want, rel=1e-6)
    return step.stats.peak_bytes <= budget


@pytest.mark.parametrize(
    ("layout", "keep"),
    [slow(PAIR, ()), slow(Layout(shard=4, expert=2), ["state8"])],
    ids=str,
)
def test_a_budget_that_trains_also_saves_from_one_process_and_resumes(layout, keep, tmp_path):
    assert all(jobs.run(layout, saved_and_resumed, tmp_path, keep))


def our_layer(layout, folder):
    model = Sparse(experts=5, capacity_factor=None, router="gshard").eval()
    share, _ = train(layout, model, step_of, lambda length: torch.randn(2, length, 32), folder)
    model = Sparse(capacity_factor=None)
    step, built = (
        partitioner.compile(step_of(model, jobs.adamw(model.parameters())), device="virtual", layout=layout),
        [],
    )
    for x in torch.randn(7, 4, 24, 32):
        step(jobs.own_part(layout, x))
        built.append(step.stats.plans_built)
    return share, built


@pytest.mark.parametrize("layout", [PAIR, slow(Layout(data=2, shard=2, expert=2))], ids=str)
def test_our_layer_without_a_capacity_has_one_plan_for_every_routing(layout, tmp_path):
    for share, built in jobs.run(layout, our_layer, tmp_path / "run"):
        assert share <= 0.6 and built[4] == built[-1]
