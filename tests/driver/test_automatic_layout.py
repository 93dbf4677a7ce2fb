"""`layout="auto"` on real processes, against one process."""

import copy

import pytest
import torch

import partitioner
from partitioner import Layout
from support import jobs


def automatic(fed, compiles_the_model):
    """`fed` says only how the batches are divided."""
    model, batches = jobs.gpt2(dropout=0.1 * (fed.data_ranks == 1)), torch.randint(128, (3, 8, 16))
    reference, options = copy.deepcopy(model), {"device": "virtual", "layout": "auto"}
    eager = jobs.language_step(reference, jobs.adamw(reference.parameters()))
    step = jobs.language_step(model, jobs.adamw(model.parameters()))
    shown = (
        partitioner.compile(model, **options) if compiles_the_model else (step := partitioner.compile(step, **options))
    )
    for number, batch in enumerate(batches):
        torch.manual_seed(number)
        expected = eager(batch)[0].item()
        torch.manual_seed(number)
        assert jobs.mean_over_job(step(jobs.own_part(fed, batch))[0]) == pytest.approx(expected, rel=1e-4)
    mesh = shown.plan.setting.mesh
    evaluate = partitioner.compile(lambda x: model(input_ids=x).logits.sum(), **options)  # it keeps that layout
    with torch.no_grad():
        evaluate(batches[0])
    assert evaluate.plan.setting.mesh == mesh
    jobs.assert_same_weights(model, reference, 1e-4)
    return mesh.data * mesh.shard, mesh.tensor * mesh.pipeline


@pytest.mark.parametrize("fed", [Layout(data=2), Layout(tensor=2)], ids=["their own data", "the same data"])
def test_processes_are_replicas_or_share_one_model_as_they_are_fed(fed):
    assert jobs.run(fed, automatic, False) == [(fed.data, fed.tensor)] * 2


def test_a_compiled_model_is_replicated_even_if_its_inputs_are_the_same():
    assert jobs.run(Layout(tensor=2), automatic, True) == [(2, 1)] * 2


def test_in_one_process_it_is_no_layout():
    step = partitioner.compile(lambda x: x + 1, device="virtual", layout=" Auto")
    assert step(torch.ones(1)).item() == 2 and "layout" not in dict(step.plan.summary.rows)
    with pytest.raises(TypeError, match=r"must be \"auto\" or .* not 'best'"):
        partitioner.compile(lambda: None, layout="best")
