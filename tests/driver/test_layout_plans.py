"""Plans for a job that is not there: dry runs under a layout, and the ranking of layouts."""

import copy
import gc
import json

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import partitioner
from partitioner import Layout
from partitioner.cli import app
from partitioner.cli import jobs as flags
from partitioner.passes.cost.cards import DEFAULT
from partitioner.tuning.trials import Trials
from partitioner.workloads import training
from support import jobs

CONFIG = {
    "model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 2,
    "num_attention_heads": 16, "vocab_size": 512,
}  # fmt: skip


def dry_run(model, layout, rank=0, micro_batches=3, autocast=None, **options):
    step = training.step_of(model, torch.optim.AdamW(model.parameters()), autocast, clip=1.0)
    tokens = torch.zeros(4, 32, dtype=torch.long)
    trials = Trials(step, lambda _: ((tokens,), {"labels": tokens}), absent=True)
    trials.rank = rank
    return trials.plan(1, micro_batches, {"hardware": "v100", "device": "virtual", "layout": layout, **options})


def row(plan, name):
    return dict(plan.summary.rows)[name]


def once_a_step(layout, autocast):
    """The traffic that does not grow with the micro-batches, and so does not depend on where stages are cut."""
    three, four = (dry_run(jobs.gpt2(vocabulary=4096), layout, 0, count, autocast) for count in (3, 4))
    assert ("non_finite_check" in four.source) == (autocast is torch.float16)
    return 4 * three.bytes_sent - 3 * four.bytes_sent


@pytest.mark.parametrize("axis", ["shard", "tensor", "pipeline"])
@pytest.mark.slow
def test_a_loss_scaler_and_its_casts_make_no_gradient_cross(axis):
    plain, scaled = (once_a_step(Layout(**{axis: 2}), dtype) for dtype in (torch.bfloat16, torch.float16))
    assert 0 <= scaled - plain < 1024


def test_a_tied_weights_gradient_crosses_once_a_step():
    vocabulary, layout = 4096, Layout(pipeline=2)
    few, many = (dry_run(jobs.gpt2(vocabulary=vocabulary), layout, 0, count).bytes_sent for count in (3, 4))
    assert many - few < vocabulary * 64 * 4 < few < 2 * vocabulary * 64 * 4


def test_an_early_stage_saves_less_of_each_micro_batch_since_it_holds_more():
    def plan(micro_batches):
        return dry_run(jobs.llama(layers=8), Layout(pipeline=4), 0, micro_batches, budget=5_500_000)

    alone, crowded = plan(1), plan(8)
    assert row(alone, "ops").endswith(" 0 recomputed") and row(alone, "link").endswith(" 0 B to the host")
    assert not (row(crowded, "ops").endswith(" 0 recomputed") and row(crowded, "link").endswith(" 0 B to the host"))
    assert crowded.peak_bytes <= 5_500_000 and "waiting for other stages" in row(crowded, "bubble")


@pytest.mark.slow
def test_state_that_the_host_cannot_hold_while_gradients_accumulate_is_on_the_disk():
    def plan(**options):
        return dry_run(jobs.llama(layers=8), Layout(data=2), budget=1_500_000, **options)

    ample = plan()
    update = ample.parts[-1].compiled.footprint.host_peak_bytes
    tight = plan(host_budget=(update + ample.host_peak_bytes) // 2)
    assert not tight.parts[-1].compiled.footprint.disk_peak_bytes
    assert tight.host_peak_bytes + tight.summary.disk_peak_bytes == ample.host_peak_bytes > tight.host_peak_bytes


def test_a_stage_recomputes_before_it_gathers_weights_for_each_small_micro_batch():
    """Its weights, gradients and shard of the state fit. What four micro-batches save beside them does not."""
    with torch.device("meta"):
        model, layout = jobs.llama(layers=8, width=1024), Layout(shard=2, pipeline=4)
    ample, tight = (dry_run(model, layout, 0, 8, torch.float16, budget=budget) for budget in (1 << 30, 420 << 20))
    assert tight.peak_bytes < ample.peak_bytes and tight.bytes_sent == ample.bytes_sent


def test_the_plan_says_what_was_not_split_and_can_be_saved(tmp_path):
    plan = dry_run(jobs.llama(vocabulary=127, groups=1), Layout(tensor=2, shard=2), micro_batches=1)
    assert "embed_tokens.weight: not split over the tensor axis, because its 127 rows do not divide by 2" in str(plan)
    assert "k_proj.weight and 1 like it: not split" in str(plan)
    for ending in ("json", "html", "dot", "trace.json"):
        plan.save(tmp_path / f"plan.{ending}")
    assert "reduce_scatter" in (tmp_path / "plan.dot").read_text()
    assert partitioner.Plan.load(tmp_path / "plan.json").bytes_sent == plan.bytes_sent > 0


def dry_then_real(layout):
    model, batch = jobs.gpt2(), torch.randint(128, (8, 16))
    reference = copy.deepcopy(model)
    eager = jobs.language_step(reference, jobs.adamw(reference.parameters()))
    step = jobs.language_step(model, jobs.adamw(model.parameters()))
    step = partitioner.compile(step, device="virtual", layout=layout)
    predicted = []
    for _ in range(3):
        predicted.append(step.dry_run(jobs.own_part(layout, batch)).bytes_sent)
        step(jobs.own_part(layout, batch))
        eager(batch)
    jobs.assert_same_weights(model, reference)
    assert set(predicted) == {step.stats.bytes_sent}, (predicted, step.stats.bytes_sent)


@pytest.mark.parametrize("layout", [Layout(shard=2), Layout(pipeline=2)], ids=str)
@pytest.mark.slow
def test_a_dry_run_predicts_the_traffic_and_disturbs_nothing(layout):
    jobs.run(layout, dry_then_real)


def test_tune_under_a_layout_times_nothing():
    model = nn.Linear(8, 8)
    step = training.step_of(model, torch.optim.SGD(model.parameters()), None, 0)
    options = {"total_batch": 2, "device": "virtual", "layout": Layout(data=2)}
    result = partitioner.tune(step, lambda size: ((torch.ones(size, 8),), {}), **options)
    assert "nothing was timed" in str(result) and "layout=partitioner.Layout(data=2)" in result.code


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    monkeypatch.setattr("torch.distributed.init_process_group", None)

    def invoke(line, status=0):
        result = CliRunner().invoke(app, line.split())
        assert result.exit_code == status, result.output
        return result

    yield invoke
    gc.collect()


@pytest.mark.slow
def test_a_mixture_is_ranked_on_the_expert_axis_which_wins_where_few_tokens_meet_many_weights(run, tmp_path):
    mixture = {"model_type": "mixtral", "num_local_experts": 16, "num_key_value_heads": 16}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | mixture))
    line = "plan . --hardware a100-80 --gpus 4 --gpu-link 10GB/s --seq 512 --dtype bf16"
    ranking = json.loads(run(f"{line} --json").stdout)["layouts"]
    assert {each["expert"] for each in ranking} == {1, 2, 4} and ranking[0]["expert"] == 4
    assert "pipeline  expert" in run(f"{line} --layout data=4,expert=2").stdout


@pytest.mark.slow
def test_plan_ranks_layouts_by_their_links(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 4}))  # a layer for every stage

    def ranking(flags):
        found = json.loads(run(f"plan . --hardware a100-80 --gpus 4 --gpus-per-node 2 --json {flags}").stdout)
        assert found["tokens_per_second"] == pytest.approx(4 * 2048 / found["seconds"])
        assert [each["simulated"] for each in found["layouts"]][:4] == [True, True, True, False]
        for each in found["layouts"]:
            assert each["tensor"] <= 2 and each["accumulation"] * each["data"] * each["shard"] == 4
            assert 0.7 < each["estimated_seconds"] / each["seconds"] < 1.4
        return found["layouts"][0]

    fast, slow = ranking("--node-link 800Gb/s"), ranking("--node-link 1Gb/s")
    assert fast["pipeline"] == 1 and slow["pipeline"] > 1  # activations are smaller than gradients


@pytest.mark.slow
def test_a_pipelines_time_is_its_slowest_stages_and_its_file_has_them_all(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 4}))
    found = json.loads(run("plan . --hardware rtx4090 --layout pipeline=3 --seq 64 --json --out plan.json").stdout)
    report = partitioner.Plan.load(tmp_path / "plan.json").report
    stages = [report, *report.other_stages]
    assert sorted(each.stage for each in stages) == [0, 1, 2]
    assert [each.summary.seconds for each in stages] == pytest.approx([found["seconds"]] * 3)
    assert min(each.stretches[0].end for each in stages) > 0


@pytest.mark.slow
def test_tune_gives_the_code_for_the_best_layout(run):
    shown = run("tune . --hardware v100 --total-batch 2 --layout data=2 --layout tensor=2 --seq 64").stdout
    best, _ = (line.split() for line in shown.splitlines() if line.endswith("simulated"))
    assert f"layout=partitioner.Layout({'data' if best[0] == '2' else 'tensor'}=2)" in shown


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--gpus 12", "not a whole number of machines of 8"),
        ("--gpus 4 --layout data=2", "is for 2 GPUs, not 4"),
        ("--layout tensr=2", "Did you mean 'tensor'"),
        ("--layout data=2,data=4", "is not a layout"),
        ("--layout data=0", "1 or more"),
        ("--gpus 2 --node-link 100", "is not a speed"),
        ("--gpus 2 --gpu-link 0GB/s", "is not a speed"),
        ("--gpus 2 --hardware cpu", "Name the card"),
        ("--gpus 2 --allow activations8", "does not work under a layout"),
    ],
)
def test_bad_flags(run, given, message):
    assert message in run(f"plan . --hardware v100 {given}", status=2).stderr


def test_flags_as_people_type_them():
    job = flags.parse(None, 8, " 1.5 GiB/s", "400Gbps", ["Layout(Data = 2, tensor=4)", "tensor:4 data:2"], DEFAULT)
    assert job == (8, (8, 1.5 * 2**30, 50e9, job.links.latency_seconds), [Layout(data=2, tensor=4)])
