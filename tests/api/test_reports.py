"""A plan explained, stored and exported."""

import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import pytest
import torch
from torch import nn

import partitioner
from partitioner.report import answer, summary
from partitioner.report.data import KINDS, VERSION
from partitioner.report.memory import levels
from support import AMPLE, HOSTILE, SCALED, TESTS, hostile_plan, mlp, plain_step

STORED = TESTS / "stored" / "plan-1.json"
HERE = Path(__file__).name


def trained(target, budget, sync=False, **options):
    model = target.model(mlp(6, 128))
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x, y):
        loss = nn.functional.cross_entropy(model(x), y)
        if sync:
            loss.item()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step = target.compile(step, budget + target.fixed_bytes(), hardware=SCALED, **options)
    for _ in range(4):
        step(*target.batch(256, 128))
    return step


@pytest.mark.parametrize("budget", [AMPLE, 2_400_000, 700_000])
@pytest.mark.parametrize("sync", [False, True])
def test_the_views_agree_with_the_plan_and_with_what_ran(target, budget, sync):
    step = trained(target, budget, sync)
    report, graph = step.plan.report, step.plan.to_networkx()
    assert max(sum(nbytes) for _, nbytes in levels(report, 0)) == step.plan.peak_bytes
    cut = sum(
        nbytes
        for *_, nbytes in nx.subgraph_view(graph, filter_edge=lambda *e: graph.edges[e]["cut"]).edges(data="bytes")
    )
    assert cut == step.stats.bytes_to_device + step.stats.bytes_to_host
    assert all(graph.nodes[a]["device"] != graph.nodes[b]["device"] for a, b, cut in graph.edges(data="cut") if cut)
    assert nx.is_directed_acyclic_graph(graph)
    counts, lanes = summary.tally(step.plan.parts), [lane for _, lane in graph.nodes(data="lane")]
    assert lanes.count("recomputed") == counts["recomputed"]
    lines = report.source.split("\n")
    for span in (span for span in report.spans if span.row == 0):
        assert f"{span.name}" in lines[report.nodes[span.node].code_line - 1]


def test_memory_by_kind_and_stalls(cpu):
    ample, tight = (trained(cpu, budget).plan.report for budget in (AMPLE, 700_000))
    most = {kind: max(nbytes[i] for _, nbytes in levels(ample, 0)) for i, kind in enumerate(KINDS)}
    weights = 4 * sum(param.numel() for param in mlp(6, 128).parameters())
    assert [most[kind] / weights for kind in KINDS[:3]] == pytest.approx([1, 1, 2], rel=0.02)
    assert most["activations"] == pytest.approx(18 * 256 * 128 * 4, rel=0.03)
    assert not ample.stalls and "a copy to the device" in {stall.cause for stall in tight.stalls}
    busy = sorted((each.start, each.end) for each in [*tight.stalls, *(s for s in tight.spans if s.row == 0)])
    assert all(after[0] == pytest.approx(before[1], abs=1e-8) for before, after in itertools.pairwise(busy))


def test_syncs_name_their_line(cpu):
    step = trained(cpu, AMPLE, sync=True)
    line = f"{HERE}:{step.__wrapped__.__code__.co_firstlineno + 3}"
    for plan in (step.plan, step.dry_run(*cpu.batch(256, 128))):
        (sync,) = plan.report.syncs
        assert sync.line == line and line in str(plan)
        assert 0 < sync.time < plan.seconds / 2


def test_a_sync_inside_numpy_is_blamed_on_the_line_that_called_it(tmp_path):
    tokens = np.memmap(tmp_path / "tokens", np.float32, "w+", shape=64)

    @partitioner.compile(device="virtual")
    def step():
        return torch.tensor(tokens[torch.randint(8, ()) :][:8]).exp()

    step()
    assert {sync.line for sync in step.plan.report.syncs} == {f"{HERE}:{step.__wrapped__.__code__.co_firstlineno + 2}"}


def test_explain(cpu):
    ample, middling, tight = (trained(cpu, budget).plan for budget in (AMPLE, 2_400_000, 700_000))
    text = ample.explain("0.0.weight")
    assert all(
        part in text for part in ("kept and updated on the device", "(first moment)", "Update it on the CPU", HERE)
    )
    assert "lives in host RAM" in tight.explain("Sequential.0.0.weight") and "Keep it on the device" in tight.explain(
        "0.0"
    )
    dropped = next(tensor for tensor in middling.report.tensors if "recomputed" in tensor.decision)
    assert "Its op runs again in" in middling.explain(dropped.name)
    assert ample.explain("*.1.bias").endswith("more")
    with pytest.raises(ValueError, match=r"no parameter, module or value named '0.0.wieght'.*0.0.weight"):
        ample.explain("0.0.wieght")


def test_another_optimizers_tensors_and_tied_weights_go_by_their_weights_names():
    model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32), nn.Linear(32, 64))
    model[2].weight = model[0].weight
    step = partitioner.compile(plain_step(model, torch.optim.RMSprop(model.parameters())), device="virtual")
    plan = step.dry_run(torch.arange(8), torch.arange(8))
    for name in ("1.weight", "1.bias"):
        assert all(f"{name} ({role})" in plan.explain(name) for role in ("gradient", "optimizer state"))
    assert "Sequential.0.weight [" in plan.explain("2.weight") and "tied to    Sequential.2.weight" in plan.explain("0")
    assert plan.explain("weights8").startswith("No tensor takes")


def test_what_waits_for_a_later_micro_batch_keeps_its_kind():
    model = mlp(3, 128)
    optimizer = torch.optim.AdamW(model.parameters())

    @partitioner.compile(device="virtual")
    def step(x):
        for _ in range(3):
            (loss := model(x).sum()).item()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step(torch.ones(4, 128))
    weights, report = 4 * sum(param.numel() for param in model.parameters()), step.plan.report
    settled = {time: nbytes for time, nbytes in levels(report, 0)}
    assert min(nbytes[KINDS.index("optimizer state")] for nbytes in settled.values()) >= 2 * weights
    later = (
        nbytes for time, nbytes in settled.items() if report.stretches[2].start <= time <= report.stretches[-1].start
    )
    assert min(nbytes[KINDS.index("gradients")] for nbytes in later) >= weights


def test_a_module_without_state_or_owner_belongs_to_its_caller():
    shared = nn.Tanh()

    class Layer(nn.Linear):
        def forward(self, x):
            return shared(super().forward(x))

    plan = partitioner.compile(nn.Sequential(Layer(2, 2), Layer(2, 2)).__call__, device="virtual").dry_run(
        torch.ones(1, 2)
    )
    assert [node.module for node in plan.report.nodes if node.name == "tanh"] == [
        "Sequential.0.Tanh",
        "Sequential.1.Tanh",
    ]


def test_a_compiled_models_plan_spans_its_calls():
    model = partitioner.compile(mlp(6), budget=500_000, device="virtual", hardware=SCALED)
    step = plain_step(model, torch.optim.AdamW(model.parameters()))
    for _ in range(3):
        step(torch.ones(256, 64), torch.ones(256, dtype=torch.long))
    graph = model.plan.to_networkx()
    first = next(node for node, name in graph.nodes(data="name") if name == "addmm")
    assert "adam" in {graph.nodes[node]["name"] for node in nx.descendants(graph, first)}
    assert max(sum(nbytes) for _, nbytes in levels(model.plan.report, 0)) == model.plan.peak_bytes


def test_repeated_micro_batches_are_shown_once(cpu):
    model = mlp(1)

    @partitioner.compile(device="virtual")
    def step(x):
        for _ in range(10):
            model(x).sum().backward()

    step(torch.ones(2, 64))
    assert [(each.name, each.repeats) for each in step.plan.report.stretches] == [
        ("micro-batch 1", 1),
        ("micro-batch 2", 1),
        ("micro-batch 3", 1),  # after which the weights give up their copies in RAM
        ("micro-batches 4 to 10", 7),
    ]
    assert sum(node.name == "addmm" for node in step.plan.report.nodes) == 4 * 2


def test_a_measured_step_stands_beside_the_predicted_one(tiered, tmp_path):
    model = tiered.model(mlp(4, 128))
    step = tiered.compile(
        plain_step(model, torch.optim.AdamW(model.parameters())), 500_000 + tiered.fixed_bytes(), measure=True
    )
    for _ in range(3):
        step(*tiered.batch(64, 128))
    step.plan.save(tmp_path / "step.trace.json")
    events = json.loads((tmp_path / "step.trace.json").read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    predicted, measured = ([e for e in events if e["ph"] == "X" and e["pid"] == pid and e.get("args")] for pid in names)
    assert names[2] == "measured" and len({event["tid"] for event in measured}) >= 3
    assert sorted((e["tid"], e["name"]) for e in predicted if "module" in e["args"]) == sorted(
        (e["tid"], e["name"]) for e in measured
    )
    for _, row in itertools.groupby(sorted(measured, key=lambda event: event["tid"]), lambda event: event["tid"]):
        assert all(0 < a["ts"] <= a["ts"] + a["dur"] <= b["ts"] + 1 for a, b in itertools.pairwise(row))


def test_a_saved_plan_is_the_same_plan(cpu, tmp_path):
    plan = trained(cpu, 700_000, sync=True, keep={"state8"}).plan
    plan.save(tmp_path / "plan.json")
    loaded = partitioner.Plan.load(tmp_path / "plan.json")
    for name in ("peak_bytes", "host_peak_bytes", "seconds", "lower_bound_seconds", "source", "lossy"):
        assert getattr(loaded, name) == getattr(plan, name) and getattr(plan, name)
    assert (str(loaded), loaded.explain("0"), loaded._repr_html_()) == (
        str(plan),
        plan.explain("0"),
        plan._repr_html_(),
    )


def test_a_plan_of_version_1_opens(tmp_path):
    plan = partitioner.Plan.load(STORED)
    assert (plan.peak_bytes, len(plan.to_networkx())) == (34304, 25)
    assert "lives in host RAM" in plan.explain("0.weight")
    assert max(sum(nbytes) for _, nbytes in levels(plan.report, 0)) == plan.peak_bytes
    assert sum(seconds for _, seconds in answer.modelled(plan.report)) == pytest.approx(plan.seconds)
    for ending in ("html", "dot", "svg", "trace.json", "json"):
        plan.save(tmp_path / f"plan.{ending}")
    assert partitioner.Plan.load(tmp_path / "plan.json").report == plan.report


def test_a_plan_of_version_2_opens(tmp_path):
    plan = partitioner.Plan.load(STORED.with_name("plan-2.json"))
    stages = [plan.report, *plan.report.other_stages]
    assert sorted(each.stage for each in stages) == [0, 1]
    for each in stages:
        assert max(sum(nbytes) for _, nbytes in levels(each, 0)) == each.summary.peak_bytes
        assert sum(seconds for _, seconds in answer.modelled(each)) == pytest.approx(each.summary.seconds, rel=1e-4)
    assert all("The whole weight is float32[8, 8]" in plan.explain(name) for name in ("0.weight", "1.weight"))
    for ending in ("html", "dot", "svg", "trace.json"):
        plan.save(tmp_path / f"plan.{ending}")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: json.dumps(plan)[:2000], "not a whole plan"),
        (lambda plan: '{"traceEvents": []}', "not a whole plan"),
        (lambda plan: "[" * 100_000, "not a whole plan"),
        (lambda plan: json.dumps(plan | {"version": VERSION + 1}), "Upgrade"),
        (lambda plan: json.dumps(plan | {"nodes": plan["nodes"][:1]}), "a node that it does not have"),
        (lambda plan: json.dumps(plan | {"summary": plan["summary"] | {"seconds": "1"}}), r"summary\.seconds"),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, edit, message):
    (tmp_path / "bad.json").write_text(edit(json.loads(STORED.read_text())))
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        partitioner.Plan.load(tmp_path / "bad.json")


def test_loading_runs_nothing(tmp_path):
    source = f"open({str(tmp_path / 'ran')!r}, 'w')"
    (tmp_path / "plan.json").write_text(json.dumps(json.loads(STORED.read_text()) | {"source": source}))
    plan = partitioner.Plan.load(tmp_path / "plan.json")
    plan.save(tmp_path / "plan.html")
    assert plan.source == source and not (tmp_path / "ran").exists()


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    plan, path = partitioner.Plan.load(STORED), tmp_path / "plan.json"
    path.write_text("old")

    def full(self, data):
        self.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(OSError, match=r"cannot write .*plan\.json"):
        plan.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def texts(svg):
    root = ElementTree.fromstring(svg)
    assert {element.tag.rpartition("}")[2] for element in root.iter()}.isdisjoint({"script", "img"})
    return "".join(root.itertext())


def test_names_stay_text_in_svg(tmp_path):
    hostile_plan().save(tmp_path / "plan.svg")
    assert HOSTILE.partition("\n")[0] in texts((tmp_path / "plan.svg").read_bytes())


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_draws_the_dot_file_and_names_stay_text(tmp_path):
    plan = hostile_plan()
    plan.save(tmp_path / "plan.dot")
    drawn = subprocess.run(["dot", "-Tsvg", tmp_path / "plan.dot"], capture_output=True, check=True).stdout
    assert HOSTILE.partition("\n")[0] in texts(drawn)
    assert drawn.count(b'class="node"') == len(plan.to_networkx())


def test_a_call_that_did_nothing_has_every_view(tmp_path):
    step = partitioner.compile(lambda: None, device="virtual")
    step()
    for ending in ("html", "json", "dot", "svg", "trace.json"):
        step.plan.save(tmp_path / f"plan.{ending}")
    assert not partitioner.Plan.load(tmp_path / "plan.json").to_networkx()


@pytest.mark.parametrize("ending", ["html", "json", "trace.json"])
def test_a_plan_is_saved_whatever_bytes_the_scripts_name_has(tmp_path, ending):
    function = eval(compile("lambda x: x.sin()", os.fsdecode(b"entra\xeenement.py"), "eval"))
    partitioner.compile(function, device="virtual").dry_run(torch.ones(4)).save(path := tmp_path / f"plan.{ending}")
    assert "nement.py" in path.read_text()
