"""A seeded share of PyTorch's operator and module samples. `tests/benchmarks/operators.py` runs them all."""

import os
import random

import pytest

from partitioner.passes.ir.program import IN_LOOPS
from partitioner.passes.tiling import apply, loops, rows, single_op
from partitioner.passes.tiling.loops import RowStretch
from partitioner.runtime.backends import cpu
from support.samples import MATCH, REFUSED, judge, module_cases, operator_cases

ONCE_WRONG = {"sgn", "sparse.mm.reduce", "tensor_split", "matmul", "nn.functional.linear", "nn.CTCLoss.train"}
BY_RULE = "addmm mm softmax log_softmax sum mean amax argmax logsumexp linalg.vector_norm masked_fill clone to".split()  # noqa: SIM905
BY_RULE += ["nn.functional.embedding", "nn.functional.nll_loss", "nn.functional.cross_entropy", "zeros_like"]
BY_LINE = "cat stack select narrow gather bmm baddbmm constant_pad_nd native_layer_norm where new_full".split()  # noqa: SIM905
BY_LINE += [
    "cumsum",
    "scatter",
    "var",
    "std",
    "var_mean",
    "amin",
    "any",
    "all",
    *(f"{f}.reduction_with_dim" for f in ("max", "min")),
]


@pytest.mark.parametrize(
    ("cases", "count"), [pytest.param(operator_cases, 80, marks=pytest.mark.slow), (module_cases, 30)]
)
def test_samples_match_eager_or_are_refused(cases, count):
    everything = dict(cases(per_entry=3))
    names = {*random.Random(0).sample(sorted(everything), count), *ONCE_WRONG.intersection(everything)}
    verdicts = {name: verdict for name in sorted(names) if (verdict := judge(name, everything[name]))}
    assert {name: why for name, (kind, why) in verdicts.items() if kind not in (MATCH, REFUSED)} == {}
    assert sum(kind == MATCH for kind, _ in verdicts.values()) >= 0.95 * len(verdicts) >= 0.9 * count


@pytest.mark.slow
def test_samples_match_eager_on_cpu_with_every_op_in_tiles_that_can_be(monkeypatch):
    rng, tiled = random.Random(0), set()

    def always(splitter, op, room, choices):
        tilings = splitter.tilings(op, splitter.builder)
        tiled.update(tiling.axis.target for tiling in tilings)
        return rng.choice(tilings).write(splitter.builder, 3) if tilings else [op]

    monkeypatch.setattr(apply.Splitter, "expand", always)
    for module, name in ((apply, "MIN_TILE_BYTES"), (single_op, "MIN_TILE_BYTES"), (cpu, "MIN_MAPPED_BYTES")):
        monkeypatch.setattr(module, name, 1)
    everything = dict(operator_cases(per_entry=8))
    names = {*rng.sample(sorted(everything), len(everything) if os.environ.get("TEST_ALL_SAMPLES") else 30), *BY_RULE}
    verdicts = {name: verdict for name in sorted(names) if (verdict := judge(name, everything[name], "cpu", runs=1))}
    assert {name: why for name, (kind, why) in verdicts.items() if kind != MATCH} == {}
    assert len(tiled) > 20


@pytest.mark.slow
def test_samples_match_eager_with_every_op_in_a_loop_that_can_be(monkeypatch):
    rng, looped = random.Random(0), set()

    def always(splitter, op, room, choices):
        members = [] if op.inner else list(rows.alone(op, splitter.builder.values))
        looped.update(member.op.target for member in members)
        if not members:
            return [op]
        choices.append(IN_LOOPS)
        member = rng.choice(members)
        return RowStretch([member], op.makes).write(splitter.builder, rng.choice([1, 2]), op.completes)

    monkeypatch.setattr(apply.Splitter, "expand", always)
    monkeypatch.setattr(loops, "MAX_UNROLLED", 2)
    everything = dict(operator_cases(per_entry=8))
    some = rng.sample(sorted(everything), len(everything) if os.environ.get("TEST_ALL_SAMPLES") else 15)
    verdicts = {name: judge(name, everything[name], runs=1) for name in sorted({*some, *BY_RULE, *BY_LINE})}
    assert {name: verdict for name, verdict in verdicts.items() if verdict and verdict[0] not in (MATCH, REFUSED)} == {}
    assert len(looped) > 30
