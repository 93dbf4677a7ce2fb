"""A share of the fuzzer's seeds. `python -m fuzz` runs any number, and TEST_SEEDS sets those for two processes."""

import dataclasses
import os

import pytest
import torch

import fuzz.jobs
from fuzz import programs, trials
from partitioner import Layout
from support import jobs, slow

FOUND = (79, 84, 378, 1131, 1283, 1437)  # these have shown faults
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("seed", [*range(3), *map(slow, [*range(3, 40), *FOUND])])
def test_a_random_script_trains_as_in_eager_inside_three_budgets(seed):
    program, verdict = trials.check(seed)
    assert verdict.kind == "ok", f"{verdict}\n{program}"


def test_a_wrong_update_is_noticed():
    program = programs.Program(programs.generate(1).fields | programs.PLAIN, (), "virtual", "step", None)
    wrong = dataclasses.replace(program, fields=program.fields | {"optimizers": "optim.SGD(params, 0.0201)"})
    assert "off by" in trials.difference(program, trials.eagerly(wrong), trials.eagerly(program))


def in_each_process(layout, seeds):
    torch.distributed.init_process_group("gloo")
    for seed in seeds:
        fuzz.jobs.check(layout, seed)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(data=2), Layout(shard=2), Layout(tensor=2)], ids=str)
def test_random_scripts_in_two_processes(layout):
    jobs.run(layout, in_each_process, range(*map(int, os.environ.get("TEST_SEEDS", "0:8").split(":"))))
