"""Our exact plans beside the fixed recipes and the lower bound. All modelled."""

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from recipes import INFINITE, RECIPES, Recipes

from partitioner.options import parse_options
from partitioner.passes.cost.cards import PROFILES
from partitioner.passes.cost.model import Costs
from partitioner.plan import Stats
from partitioner.report.summary import lower_bound
from partitioner.runtime.system import collector_paused
from partitioner.tuning.trials import Trials
from partitioner.workloads import configs, models, training

# The larger built-in shapes have far more training state than a case has RAM.
SHAPES = ["llama-3.2-3b", "llama-3.1-8b", *(f"qwen2.5-{size}b" for size in (0.5, 1.5, 3, 7, 14))]
CARDS = ["t4", "rtx3060", "rtx4090", "v100", "a100-40", "h100"]
BATCH, LENGTH, GIB = 4, 2048, 1 << 30


class Case(NamedTuple):
    shape: str
    card: str
    accumulate: int
    ours: float
    bound: float
    recipes: dict

    @property
    def gap(self):
        return self.ours / self.bound - 1


def trials(config, card):
    """Cards without bfloat16 use float16. No loss is scaled, for us or for a recipe."""
    warnings.simplefilter("ignore")
    subject = models.from_config(config, "model", LENGTH, None)
    model, dtype = subject.target, torch.bfloat16 if PROFILES[card].capability >= 8 else torch.float16
    step = training.step_of(model, torch.optim.AdamW(model.parameters()), dtype, 1.0, scale_loss=False)
    return Trials(step, subject.batch, absent=True), sum(param.numel() for param in model.parameters())


def run_cases(group):
    """Cards of one generation record the same graph, so they share a dry run."""
    shape, cards, accumulate, python = group
    found, cases = trials(configs.find(shape), cards[0])[0], []
    options = {"hardware": cards[0], "host_budget": 256 * GIB}
    with found.rehearsal(BATCH, accumulate, options) as rehearsal, collector_paused():
        for card in cards:
            profile = PROFILES[card] if python else replace(PROFILES[card], issue_seconds=0, record_seconds=0)
            parsed, costs = parse_options(**options | {"hardware": profile}), Costs(profile)
            account = rehearsal.account = found.runner.owner.accounts.open(parsed, Stats(), None, absent=True)
            account.impose(None)
            plan = rehearsal.plan()
            times = dict.fromkeys(RECIPES, 0.0)
            for forms, part in reversed(list(zip(rehearsal.forms, plan.parts, strict=True))):
                recipes = Recipes(forms, rehearsal.room, costs)
                for name in (name for name in RECIPES if times[name] < INFINITE):
                    times[name] += part.repeats * RECIPES[name](recipes)
            cases.append(Case(shape, card, accumulate, plan.seconds, lower_bound(plan.parts, plan.setting), times))
    return cases


def row(case):
    times = ("does not fit" if seconds == INFINITE else f"{seconds:.3g}" for seconds in case.recipes.values())
    ours = f"{case.ours:.3g}{' **loss**' * (case.ours > min(case.recipes.values()) * (1 + 1e-9))}"
    return f"| {case.shape} | {case.card} | {case.accumulate} | {ours} | {case.gap:.1%} | {' | '.join(times)} |"


def summary(cases):
    losses = [case for case in cases if case.ours > min(case.recipes.values()) * (1 + 1e-9)]
    worst = max((case.ours / min(case.recipes.values()) - 1 for case in losses), default=0)
    yield (
        f"- Slower than a recipe in {len(losses)} of {len(cases)} cases"
        + f", by {worst:.1%} at most" * bool(losses)
        + "."
    )
    offloading = [case for case in cases if case.recipes["checkpoint everything"] == INFINITE]
    yield f"- {len(offloading)} cases need offloading: checkpointing everything does not fit."
    for name in list(RECIPES)[1:]:
        for label, some in [
            ("", offloading),
            *((f", accumulating {n}", [c for c in offloading if c.accumulate == n]) for n in (1, 8)),
        ]:
            if ratios := [case.recipes[name] / case.ours for case in some if case.recipes[name] < INFINITE]:
                mean = statistics.geometric_mean(ratios)
                text = f"{name}{label}: it fits {len(ratios)}, and our speed is {mean:.2f} times its own"
                yield f"{'  ' * bool(label)}- {text} in the geometric mean."
    gaps = [case.gap for case in cases]
    yield (
        f"- Above the lower bound by {statistics.median(gaps):.1%} in the median, {min(gaps):.1%} at least and "
        f"{max(gaps):.1%} at worst."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", default=SHAPES)
    parser.add_argument("--cards", nargs="*", default=CARDS)
    parser.add_argument("--accumulate", nargs="*", type=int, default=[1, 8])
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--python", action="store_true", help="count Python's time to record and to issue")
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()
    os.environ |= {"PARTITIONER_CACHE": "off", "OMP_NUM_THREADS": "1"}
    lines = [f"| model | card | accumulation | ours, s | over the bound | {' | '.join(RECIPES)} |", "|---" * 9 + "|"]
    print(*lines, sep="\n", file=sys.stderr)
    cases = []
    with multiprocessing.get_context("spawn").Pool(given.processes, maxtasksperchild=4) as pool:
        generations = [
            [card for card in given.cards if (PROFILES[card].capability >= 8) is new] for new in (False, True)
        ]
        groups = itertools.product(given.shapes, filter(None, generations), given.accumulate, [given.python])
        for case in itertools.chain.from_iterable(pool.imap(run_cases, groups)):
            cases.append(case)
            print(row(case), file=sys.stderr)
    print("", *summary(cases), sep="\n")
    if given.out:
        top = ["# Beside the recipes, modelled", "", "Written by `modelled.py`. Nothing here ran on a GPU."]
        top += ["[Method](../performance.md#beside-the-recipes-modelled).", ""]
        given.out.write_text("\n".join([*top, *lines, *map(row, cases), ""]))


if __name__ == "__main__":
    main()
