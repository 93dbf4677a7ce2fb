"""Run a program eagerly and at three budgets, and judge the results."""

import contextlib
import gc
import time
import traceback
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

import partitioner
from fuzz.programs import PLAIN, generate

AMPLE = 1 << 30
TOO_SMALL = 64  # times less than the ample peak. BudgetError then leads to the smallest budget.
TOLERANCE = 5e-5  # eager's own float32 norm of a large gradient is off by 3e-5
NOISE_MARGIN = 20  # a larger difference passes if a change in the weights' last digit makes a twentieth of it


class Verdict(NamedTuple):
    kind: str  # "ok", "refused", "invalid", or else a fault
    details: str = ""
    budget: int = 0
    peak: int = 0

    @property
    def fault(self):
        return self.kind not in ("ok", "refused", "invalid")


def eagerly(program, noise_seed=None):
    """With a seed, weights are moved by a unit in the last place at each step, to see how far rounding carries."""
    models = []
    generator = torch.Generator().manual_seed(noise_seed or 0)

    def wrap(step):
        def noisy(*args):
            for p in models[0].parameters() if args else ():
                p.data.mul_(1 + torch.randint(-1, 2, p.shape, generator=generator) * torch.finfo(p.dtype).eps)
            return step(*args)

        return step if noise_seed is None else noisy

    return program.run(wrap, lambda model, release=False: models.append(model))


def compiled(program, budget):
    options = {"budget": budget, "device": program.device, "host_budget": program.host_budget}
    made = []

    def wrap(step):
        if program.entry == "model":
            return step
        made.append(partitioner.compile(step, **options))
        return made[-1]

    def prepare(model, release=False):
        if release:
            partitioner.release(model)
        elif program.entry == "model":
            made.append(partitioner.compile(model, **options))
        elif program.entry == "placed":
            partitioner.place(model, program.device)

    def rehearse(step, x, y):
        """Eager does nothing here."""
        with contextlib.suppress(partitioner.BudgetError):
            partitioner.compile(step, **options).dry_run(x, y)

    gc.collect()  # an earlier run's model would count towards this one's peak
    got = program.run(wrap, prepare, rehearse)
    return got, max(m.stats.peak_bytes for m in made), max(m.stats.host_peak_bytes for m in made)


def distance(got, want):
    if got is None or want is None or got.shape != want.shape or not torch.equal(got.isfinite(), want.isfinite()):
        return float("inf")
    finite = want.isfinite()
    return float((got - want)[finite].norm() / want[finite].norm().clamp_min(1e-4))


def difference(program, got, want):
    errors = {name: distance(got.get(name), want.get(name)) for name in {**want, **got}}
    errors = {name: error for name, error in errors.items() if error > TOLERANCE}
    for seed in range(1, 5):
        if errors:
            noisy = eagerly(program, seed)
            noise = {name: distance(noisy.get(name), want[name]) if name in want else 0 for name in errors}
            errors = {name: error for name, error in errors.items() if error > NOISE_MARGIN * noise[name]}
    return ", ".join(f"{name} off by {error:.1e}" for name, error in list(errors.items())[:4])


def trial(program, want, budget):
    """Under this budget, or the one that BudgetError leads to."""
    for _ in range(50):
        try:
            got, peak, host_peak = compiled(program, budget)
        except partitioner.BudgetError as error:
            if error.minimum_bytes <= budget:
                return Verdict("wrong minimum", str(error), budget)
            budget = error.minimum_bytes
            continue
        except partitioner.UnsupportedError as error:
            return Verdict("refused", str(error), budget)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}:{frame.lineno}"
            return Verdict(f"crash ({type(error).__name__})", f"{place}: {error}", budget)
        if details := difference(program, got, want):
            return Verdict("mismatch", details, budget, peak)
        if peak > budget or host_peak > (program.host_budget or host_peak):
            return Verdict("over budget", f"peaks of {peak}, and {host_peak} on the host", budget, peak)
        return Verdict("ok", "", budget, peak)
    return Verdict("wrong minimum", "the smallest budget keeps rising", budget)


def check(seed):
    """The seed's program, less any line that eager itself rejects, and the verdict on it."""
    whole = generate(seed)
    for program in (whole, *map(whole.without, range(len(whole.lines)))):
        try:
            want = eagerly(program)
        except Exception:
            continue
        verdict = ample = trial(program, want, AMPLE)
        if verdict.kind == "ok":
            verdict = trial(program, want, ample.peak // TOO_SMALL + 1)
        if verdict.kind == "ok":
            verdict = trial(program, want, (verdict.budget + max(ample.peak, verdict.budget + 2048)) // 2)
        return program, verdict
    return whole, Verdict("invalid", "eager rejects it")


def shrink(program, verdict, seconds):
    """A shorter program with the same fault."""
    deadline = time.monotonic() + seconds

    def fails(candidate):
        if time.monotonic() > deadline:
            return False
        try:
            want = eagerly(candidate)
        except Exception:
            return False
        return trial(candidate, want, verdict.budget).kind == verdict.kind

    for count in (6, 2, 1):
        start = 0
        while start < len(program.lines):
            if fails(candidate := program.without(start, count)):
                program = candidate
            else:
                start += count
    for name, value in PLAIN.items():
        candidate = replace(program, fields=program.fields | {name: value})
        if program.fields[name] != value and fails(candidate):
            program = candidate
    return program
