"""Pipelines whose steps read values as they go."""

import copy
import functools

import pytest
import torch

import partitioner
from partitioner import Layout
from partitioner.passes.parallel.balance import stages_by_size
from partitioner.tuning.trials import Trials
from support import jobs, slow


def reading(layout, after_backward, budget):
    model = jobs.gpt2(dropout=0.1, layers=layout.pipeline + 1)
    make_step = functools.partial(jobs.reading_step, after_backward=after_backward)
    step = jobs.train_both(layout, model, make_step, torch.randint(128, (3, 20, 16)), tolerance=1e-4, budget=budget)
    return jobs.most_in_flight(step.plan)


@pytest.mark.parametrize(
    ("layout", "after_backward", "budget"),
    [(Layout(pipeline=3), True, 1 << 30), slow(Layout(pipeline=4), False, 1_200_000)],
    ids=str,
)
def test_each_stage_keeps_backward_passes_to_run_while_the_others_go_forward(layout, after_backward, budget):
    first, *rest = jobs.run(layout, reading, after_backward, budget)
    assert first >= layout.pipeline and rest == list(range(layout.pipeline - 1, 0, -1))


def syncing_in_each_layer(layout):
    def check(module, args, result):
        assert result[0].abs().max() < 1e9

    model = jobs.llama(layers=4)
    for layer in model.model.layers:
        layer.register_forward_hook(check)
    make_step = functools.partial(jobs.language_step, micro_batches=4)
    step = jobs.train_both(layout, model, make_step, torch.randint(128, (2, 8, 16)))
    return dict(step.plan.summary.rows)["pipeline"], jobs.most_in_flight(step.plan)


@pytest.mark.slow
def test_a_model_that_syncs_in_each_layer_is_still_cut_into_whole_stretches():
    results = jobs.run(Layout(pipeline=2, shard=2), syncing_in_each_layer)
    (first, in_flight), (last, _) = results[0], results[-1]
    assert "embed_tokens" in first and "layers.1." in first and "layers.2." in last and "lm_head" in last
    assert in_flight == 2


def choosing_rows(layout):
    def make_step(model, optimizer):
        def step(x):
            for layer in model:
                x = layer(x)
                rows = (x[:, 0] > 0).nonzero()[:, 0]
                x = x.index_add(0, rows, x[rows])
            (loss := x.square().mean()).backward()
            optimizer.step()
            return [loss.detach()]

        return step

    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
    jobs.train_both(layout, model, make_step, torch.randn(2, 32, 16))


def test_a_value_that_only_one_stage_has_used_is_not_taken_for_another_input():
    jobs.run(Layout(pipeline=2), choosing_rows)


def test_layers_are_dealt_by_their_work_and_a_tied_weight_is_on_both_its_stages():
    layers = [[("table", 0)], [("a", 4), ("b", 4)], [("c", 8)], [("d", 8)], [("table", 8)]]
    assert stages_by_size(layers, 2) == {"table": 0b11, "a": 1, "b": 1, "c": 1, "d": 2}


def failing_later(layout):
    model, tokens = jobs.gpt2(layers=3), torch.randint(128, (4, 16))
    reference = copy.deepcopy(model)

    def step(model):
        for _ in range(2):
            (loss := model(input_ids=tokens, labels=tokens).loss).backward()
            loss.item()
        raise KeyError

    for each, run in ((reference, step), (model, partitioner.compile(step, device="virtual", layout=layout))):
        with pytest.raises(KeyError):
            run(each)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.clone(), theirs.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_backward_passes_that_were_left_for_later_still_run_after_an_error():
    jobs.run(Layout(pipeline=3), failing_later)


def test_a_dry_run_counts_the_wait_for_each_forward_pass_and_the_whole_steps_python():
    def plan(reads, stages=4):
        model, tokens = jobs.llama(layers=8), torch.zeros(4, 32, dtype=torch.long)

        def step():
            loss = model(input_ids=tokens, labels=tokens).loss
            (loss * (loss.item() if reads else 1)).backward()

        trials = Trials(step, lambda _: (), absent=True)
        trials.rank = 0
        return trials.plan(1, 16, {"hardware": "v100", "device": "virtual", "layout": Layout(pipeline=stages)})

    quiet = plan(False)
    assert plan(True).setting.bubble_seconds > 2 * quiet.setting.bubble_seconds
    assert [part.recorded for part in plan(False, 2).parts] == [part.recorded for part in quiet.parts]
