"""What the solver makes of a budget."""

import dataclasses

import pytest
import torch
from torch import nn

import partitioner
from partitioner.driver.devices import OWNERS
from partitioner.driver.plans.disk_cache import Solver
from partitioner.passes.cost import cards, hardware
from partitioner.passes.ir.graph import Phase
from partitioner.passes.schedule.instructions import Action, Move
from partitioner.passes.solver.spans import Need, Resource
from partitioner.passes.solver.variants import PLAIN
from partitioner.report import summary
from partitioner.runtime.kernels import pieces
from partitioner.runtime.spec.ops import adam, quantize
from support import AMPLE, SCALED, assert_same, latest_graph, mlp, on_cpu, plain_step, steps_of
from support.graphs import placement_of


def train(budget, rows=256, width=128, depth=6, calls=3, **options):
    torch.manual_seed(0)
    model = mlp(depth, width, dropout=0.1)
    step = plain_step(model, torch.optim.AdamW(model.parameters(), eps=1e-4), clip=1.0)
    if budget:
        step = partitioner.compile(step, budget=budget, device="virtual", **options)
    return step, [step(torch.randn(rows, width), torch.randint(10, (rows,))) for _ in range(calls)]


def techniques(step):
    tally = summary.tally(step.plan.parts)
    return {name for name in ("recomputed", "cpu updates", "streamed") if tally[name]}


@pytest.mark.slow
def test_plans_escalate_as_the_budget_falls():
    _, want = train(None)
    ample, _ = train(AMPLE, hardware=SCALED)
    assert techniques(ample) == set()
    assert ample.stats.bytes_to_device == ample.stats.bytes_to_host == 0
    first_seen, seconds = {}, [ample.plan.seconds]
    for share in (0.9, 0.7, 0.55, 0.45, 0.35, 0.25, 0.2, 0.15):
        budget = int(share * ample.stats.peak_bytes)
        step, losses = train(budget, hardware=SCALED)
        assert_same(losses, want, exact=False)
        assert step.stats.peak_bytes <= budget
        assert step.plan.lower_bound_seconds <= step.plan.seconds
        seconds.append(step.plan.seconds)
        for name in techniques(step):
            first_seen.setdefault(name, share)
    assert first_seen["recomputed"] > first_seen["cpu updates"] >= first_seen["streamed"]
    assert seconds[0] < seconds[2] < seconds[-1]


def test_the_placement_cut_finds_zero_offload(monkeypatch):
    """On a V100 with PCIe 3, and a CPU that updates a billion parameters in 0.22 s."""
    paper = dataclasses.replace(cards.PROFILES["v100"], cpu_bytes_per_second=28e9 / 0.22)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.Tanh()) for _ in range(3)))
    parameters = sum(p.numel() for p in model.parameters())
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x * model[0][0].weight.new_ones((), requires_grad=True)).float().square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def measure(compiled):
        for _ in range(4):
            compiled(torch.randn(1, 1024))
        updates = [s.host for s in steps_of(compiled.plan) if s.op.target is adam]
        traffic = compiled.stats.bytes_to_device, compiled.stats.bytes_to_host
        return sorted(set(updates)), *(round(nbytes / parameters, 1) for nbytes in traffic)

    def at_price(picoseconds, budget):
        def cut_alone(solver, forms, room, repeats):
            """Every queue's time counts in full, and the bytes that wait for backward have a price."""
            placement = placement_of(forms.graphs[PLAIN], paper)
            turn, byte = placement.spans.turn, picoseconds * 1e-12 * paper.link_bytes_per_second
            queues = {r: 1.0 for r in placement.network.resources if r.use <= Need.COPY_OUT or r.use is Need.CPU}
            memory = {Resource(Need.MEMORY, span): byte for span in (turn, placement.spans.update)}
            cut = placement.network.cut(queues | memory | {Resource(Need.STALL, span): 1e3 for span in range(turn)})
            return dataclasses.replace(placement.policy([[cut] * n for n in placement.counts]).policy, form=PLAIN)

        monkeypatch.setattr(Solver, "policy", cut_alone)
        return measure(partitioner.compile(step, budget=budget, device="virtual"))

    regimes = [at_price(1, AMPLE), at_price(70, "32MiB"), at_price(300, "32MiB")]
    assert regimes == [([False], 0, 0), ([True], 2, 2), ([True], 3.3, 2)]  # the last layer's weight is never dropped


def test_a_steady_step_stops_planning():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    inner = plain_step(model, optimizer, scheduler, clip=1.0)
    step = partitioner.compile(lambda x, y, n: inner(x / n, y), budget=200_000, device="virtual")
    data, labels = torch.randn(12, 64, 64), torch.randint(10, (12, 64))
    built = []
    for i in range(12):  # the learning rate, the divisor and the inputs' offsets change on every call
        step(data[i], labels[i], i + 1)
        built.append(step.stats.plans_built)
    assert built[4] == built[-1]


def test_one_policy_serves_shorter_micro_batches():
    model = mlp(6)
    optimizer = torch.optim.AdamW(model.parameters())

    @partitioner.compile(budget=700_000, device="virtual")
    def step(lengths):
        for rows in lengths:
            model(torch.randn(rows, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(4):
        step([256] * 4)
    planner = OWNERS["virtual"].accounts.last.planner
    solves = planner.solves
    for lengths in ([200, 256, 230, 210], [230, 200, 200, 256], [210, 230, 256, 200]):
        step(lengths)
        assert [part.compiled.solved for part in step.plan.parts if part.compiled.schedule.program.steps] == [True] * 4
    assert planner.solves == solves
    built = step.stats.plans_built
    step([230, 200, 256, 200])  # a new tape, in which each micro-batch follows one that it has followed before
    assert step.stats.plans_built == built
    assert step.stats.peak_bytes <= 700_000


def test_recomputation_is_planned_across_a_sync():
    def run(wrap):
        torch.manual_seed(0)
        model = mlp(6, dropout=0.1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @wrap
        def step(x):
            loss = model(x).square().mean()
            value = loss.item()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return value

        return step, [step(torch.randn(512, 64)) for _ in range(4)]

    step, losses = run(partitioner.compile(budget=2_000_000, device="virtual", hardware=SCALED))
    assert losses == run(lambda step: step)[1]
    forward, backward = (part.compiled.schedule.program for part in step.plan.parts)
    assert all(s.op.phase is Phase.FORWARD for s in forward.steps)
    assert forward.recipes
    assert any(s.again for s in backward.steps)


def test_a_sync_runs_only_what_it_needs():
    @partitioner.compile(device="virtual")
    def step(x, mask):
        y = (x @ x).relu()
        return y * 2 if mask.all() else y

    step(torch.randn(8, 8), torch.ones(8, dtype=torch.bool))
    names = [[s.op.facts.name for s in part.compiled.schedule.program.steps] for part in step.plan.parts]
    assert names == [["all"], ["mm", "relu", "mul"]]


@pytest.mark.parametrize(
    ("allow", "expected"), [((), None), ({"activations8"}, "012345"), ({"activations8": ["1.*"]}, "1")]
)
def test_activations_are_quantized_only_where_allowed(allow, expected):
    slow_to_recompute = dataclasses.replace(SCALED, flops32=1e12, link_bytes_per_second=1e8)
    _, want = train(None)
    ample, _ = train(AMPLE, allow=allow)
    assert not any(s.op.target is quantize for s in steps_of(ample.plan))
    step, losses = train(int(ample.stats.peak_bytes * 0.55), hardware=slow_to_recompute, allow=allow)
    graph = latest_graph(step.plan)
    blocks = {
        graph.producer[s.op.reads[0]].module.split(".")[1] for s in steps_of(step.plan) if s.op.target is quantize
    }
    assert bool(blocks) == bool(expected) == ("lossy" in str(step.plan))
    assert blocks <= set(expected or "")
    torch.testing.assert_close(losses, want, rtol=5e-3, atol=0)


def test_generated_code_is_python_and_names_stay_comments():
    hostile = "x\nraise SystemExit  # \r\x00"
    model = nn.Sequential()
    model.add_module(hostile, nn.Linear(64, 64))
    step = partitioner.compile(lambda x: model(x).sum(), device="virtual")
    step(torch.randn(4, 64))
    compile(step.plan.source, "plan", "exec")
    lines = [line for line in step.plan.source.splitlines() if "SystemExit" in line]
    assert lines
    assert all("SystemExit" not in line.partition("#")[0] for line in lines)
    assert "aten.addmm.default" in step.plan.source
    assert "test_plans.py:" in step.plan.source


def test_accumulating_under_autocast_casts_each_weight_on_the_cpu_once(cpu, monkeypatch):
    monkeypatch.setattr(pieces, "COPIED_NUMEL", 1000)

    def train(wrap):
        torch.manual_seed(0)
        model, batches = mlp(8, width=128), [cpu.batch(32, 128) for _ in range(3)]
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @wrap
        def step():
            for x, y in batches:
                with torch.autocast("cpu"):
                    loss = torch.nn.functional.cross_entropy(model(x), y)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        for call in range(6):
            step()
            with torch.no_grad():
                model[0][0].weight.mul_(0.5) if call == 2 else None  # its copy must follow
        return step, list(model.parameters())

    (_, want), (step, got) = train(lambda step: step), train(lambda step: cpu.compile(step, 300_000, hardware=SCALED))
    torch.testing.assert_close(on_cpu(got), on_cpu(want), rtol=1e-2, atol=1e-3)
    middle = step.plan.parts[1].compiled.schedule.program.steps
    casts = [s for s in middle if s.host and s.op.phase is Phase.FORWARD]
    assert len(casts) >= 4 and all(s.reuse for s in casts)
    assert sum(s.op.target is pieces.add_narrow for s in middle) >= 8


def test_the_weights_that_forward_needs_first_are_the_last_to_be_offloaded():
    model = nn.Sequential(nn.Embedding(128, 128), *(nn.Linear(128, 128, bias=False) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters())

    def plain(tokens):
        with torch.autocast("cpu"):
            loss = model(tokens).sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    plan = partitioner.compile(plain, budget=700_000, device="virtual", hardware=SCALED).dry_run(torch.arange(64))
    on_cpu = [step.host for step in steps_of(plan) if step.op.facts.update]
    assert len(on_cpu) == 5 and on_cpu[-1] and not on_cpu[0]


def test_on_a_cpu_cheap_ops_are_repeated_before_anything_goes_to_the_disk():
    model = mlp(8, 256)
    plain = plain_step(model, torch.optim.SGD(model.parameters(), 0.1))
    batch, profile = (torch.ones(4096, 256), torch.ones(4096, dtype=torch.long)), hardware.for_cpu(2)
    ample = partitioner.compile(plain, device="virtual", hardware=profile).dry_run(*batch)
    plan = partitioner.compile(plain, budget=ample.peak_bytes * 4 // 5, device="virtual", hardware=profile).dry_run(
        *batch
    )
    moves = (i.action for part in plan.parts for i in part.compiled.schedule.instructions if type(i) is Move)
    assert any(step.again for step in steps_of(plan)) and Action.OFFLOAD not in set(moves)
