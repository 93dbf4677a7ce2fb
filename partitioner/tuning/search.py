"""`tune`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from partitioner import profiles
from partitioner.driver.plans.account import Account
from partitioner.driver.weights import placing
from partitioner.options import options_of, parse_options
from partitioner.passes.constants import MIN_LOSSY_GAIN
from partitioner.passes.cost.hardware import Hardware
from partitioner.passes.schedule.residency import NEVER
from partitioner.runtime import private
from partitioner.runtime.spec.errors import BudgetError, format_bytes
from partitioner.steps import CompiledStep, disabled
from partitioner.trace.tensors.tensor import Managed
from partitioner.tuning import feedback
from partitioner.tuning.result import Candidate, Point, Tuning
from partitioner.tuning.trials import Trials

MAX_TOTAL_BATCH = 1 << 24
MAX_SIZES = 12
SLOWER_SIZES = 2  # after so many micro-batch sizes that are far slower than the best, no larger one is tried
CONTENDERS = 1.25  # times the best
MAX_TIMED = 6
MAX_TIMED_SECONDS = 60.0  # for one call
CLOSE = 1.1  # settings that were timed within this of the best are timed again
CURVE_POINTS, CURVE_DEPTH = 7, 4  # it starts at this fraction of the budget


def tune(fn: Callable[..., Any], make_args: Callable[[int], Any], *, total_batch: int, **options: Any) -> Tuning:
    """Find the fastest micro-batch size, and the lossy options that pay among those allowed.

    If the device is here, the leading settings are timed on it. Tensors, generators, optimizers and schedulers are then
    put back as they were.

    Args:
        fn: An ordinary step for one micro-batch, or a step that itself loops over all of them.
        make_args: A function from the size of a micro-batch to the arguments of `fn`.
        total_batch: The number of samples in a step.
        options: The options of `compile`.

    Returns:
        A `Tuning`.

    Example:
        >>> model, x = torch.nn.Linear(64, 64), torch.randn(4, 64)
        >>> def step(x):
        ...     model(x).sum().backward()
        >>> result = partitioner.tune(step, lambda n: (x[:n],), total_batch=4, hardware="t4")
        >>> result.micro_batch * result.accumulation
        4
    """
    if isinstance(fn, CompiledStep):
        fn = fn._function
    for name, given in (("fn", fn), ("make_args", make_args)):
        if not callable(given):
            raise TypeError(f"{name} must be a function, not a {type(given).__name__}.")
    options_of("tune", options)
    search = Search(Trials(fn, make_args), total_batch, options)
    with _plain_afterwards():
        search.detect_loop()
        return search.run()


@contextlib.contextmanager
def _plain_afterwards() -> Iterator[None]:
    """A step takes over the models that it calls. Those that were plain before are given back."""
    plain: dict[torch.nn.Module, bool] = {}

    def note(module: torch.nn.Module, _: Any) -> None:
        if module not in plain:
            with private.no_modes():
                plain.update(dict.fromkeys(module.modules(), False))
                plain[module] = not any(isinstance(param, Managed) for param in module.parameters())

    try:
        with register_module_forward_pre_hook(note):
            yield
    finally:
        for module in filter(plain.get, plain):
            placing.release(module)


def micro_batches(total: int) -> list[int]:
    if type(total) is not int or not 1 <= total <= MAX_TOTAL_BATCH:
        raise ValueError(f"total_batch={total!r} is not a whole number of samples from 1 to {MAX_TOTAL_BATCH:,}.")
    sizes = sorted(
        {n for small in range(1, math.isqrt(total) + 1) if total % small == 0 for n in (small, total // small)}
    )
    if len(sizes) <= MAX_SIZES:
        return sizes
    return sorted({min(sizes, key=lambda size: abs(math.log(size / aim))) for aim in np.geomspace(1, total, MAX_SIZES)})


class Search:
    """Plans settings of one step, and times the best of them where the device is here."""

    def __init__(
        self, trials: Trials, total: int, options: Mapping[str, Any], report: Callable[[str], None] = lambda _: None
    ) -> None:
        self.trials, self.total, self.sizes, self.report = trials, total, micro_batches(total), report
        self.options = {name: value for name, value in options.items() if name != "allow"}
        parsed = parse_options(allow=options.get("allow", ()))
        self.allowed, self.hardware = dict(parsed.allow), parse_options(hardware=options.get("hardware")).hardware
        self.notes: list[str] = []

    def detect_loop(self) -> None:
        counts = [self.trials.count_backwards(size, self.options) for size in self.sizes[-2:]]
        if not counts[-1]:
            raise ValueError("tune needs a training step, and this one never calls backward.")
        self.trials.backwards = counts[0] if counts[0] == counts[-1] else 0

    def run(self, materialise: Callable[[], None] | None = None, timed: bool = True) -> Tuning:
        """`materialise` gives a model on `meta` its values, if it comes to timing."""
        candidates = self._predict()
        runner = self.trials.runner
        assert runner is not None and runner.account is not None and runner.owner is not None
        account, device = runner.account, runner.owner.device.name
        self.hardware = account.planner.hardware
        if timed and (reason := self._why_not_timed(account, device, candidates[0], materialise is not None)):
            self.notes.append(f"nothing was timed, since {reason}.")
        elif timed:
            if materialise is not None:
                materialise()
            candidates = self._time(candidates, self.hardware)
        if "budget" not in self.options:
            candidates = [replace(c, options={"budget": account.budget, **c.options}) for c in candidates]
        return Tuning(candidates, self._curve(candidates[0], account.budget), account.budget, self.hardware, self.notes)

    def _priced(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {**options, "hardware": self.hardware}

    def _candidate(self, size: int, allowed: Iterable[str]) -> Candidate:
        allow = {option: self.allowed[option] for option in allowed}
        self.report(f"Planning micro-batch {size}" + f" with {', '.join(allow)}" * bool(allow))
        plan = self.trials.plan(size, self.total // size, self._priced(self.options | {"allow": allow}))
        used = {option: sorted(patterns) for option, patterns in allow.items() if option in plan.lossy}
        simple = all(patterns == ["*"] for patterns in used.values())
        options = self.options | ({"allow": sorted(used) if simple else used} if used else {})
        return Candidate(size, self.total // size, options, plan.seconds, plan.peak_bytes, plan.lossy)

    def _predict(self) -> list[Candidate]:
        found: list[Candidate] = []
        slower = 0
        for size in self.sizes:
            try:
                new = [self._candidate(size, allowed) for allowed in dict.fromkeys([(), tuple(self.allowed)])]
            except BudgetError as error:
                if not found:
                    raise
                self.notes.append(f"a micro-batch of {size} needs at least {format_bytes(error.minimum_bytes)}.")
                self.sizes = self.sizes[: self.sizes.index(size)]
                break
            found += new
            slower += min(c.seconds for c in new) > CONTENDERS * 2 * min(c.seconds for c in found)
            if slower >= SLOWER_SIZES:
                break
        best = _ranked(found)[0]
        if len(best.options.get("allow", ())) > 1:  # each alone may be nearly as good
            found += [self._candidate(best.micro_batch, [option]) for option in best.options["allow"]]
        return _ranked({_key(candidate): candidate for candidate in reversed(found)}.values())

    def _why_not_timed(self, account: Account, device: str, best: Candidate, can_materialise: bool) -> str:
        hardware = account.planner.hardware
        if account.absent or not profiles.describes(hardware, device):
            return f"the {hardware.name} is not here"
        if account.planner.options.spreads:
            return "the processes of a layout would not all time the same settings"
        if disabled():  # steps would run eagerly, and nothing could put back what they wrote
            return "PARTITIONER_DISABLE is set"
        if self.trials.on_meta and not can_materialise:
            return "the model is on meta"
        share = self.trials.timed_count(best.accumulation, best.seconds) / best.accumulation
        return f"a call would take over {MAX_TIMED_SECONDS:.0f} s" if best.seconds * share > MAX_TIMED_SECONDS else ""

    def _time(self, candidates: list[Candidate], hardware: Hardware) -> list[Candidate]:
        """Each timing teaches the profile, and the predictions then say which others are worth timing."""
        times: dict[Any, float] = {}
        timed: dict[Any, Candidate] = {}

        def time(candidate: Candidate) -> None:
            nonlocal hardware
            self.report(f"Timing micro-batch {candidate.micro_batch}")
            setting, key = (candidate.micro_batch, candidate.accumulation), _key(candidate)
            timing = self.trials.time(*setting, candidate.options, candidate.seconds)
            times[key], timed[key] = min(timing.seconds, times.get(key, math.inf)), candidate
            self.hardware = hardware = feedback.learn(hardware, [timing.measured])

        time(candidates[0])
        for _ in range(2):
            candidates = self._predict()
            limit = CONTENDERS * min(candidate.seconds for candidate in candidates)
            worth = [c for c in candidates if _key(c) not in times and c.seconds <= limit][: MAX_TIMED - len(times)]
            for candidate in worth:
                time(candidate)
            if not worth:
                break
        close = [timed[key] for key, seconds in times.items() if seconds <= CLOSE * min(times.values())]
        for candidate in close if len(close) > 1 else ():
            time(candidate)
        latest = timed | {_key(candidate): candidate for candidate in candidates}
        return _ranked(replace(candidate, measured_seconds=times.get(key)) for key, candidate in latest.items())

    def _curve(self, best: Candidate, budget: int) -> list[Point]:
        self.report("Planning other budgets")
        options = self._priced(self.options | {"keep": best.lossy})
        with self.trials.rehearsal(best.micro_batch, best.accumulation, options) as rehearsal:
            ample = rehearsal.plan(NEVER).peak_bytes
            ample += rehearsal.reserve_bytes(2 * ample)
            least = min(ample, max(rehearsal.least_bytes, min(budget, ample) // CURVE_DEPTH))
            others = (math.ceil(nbytes) for nbytes in np.geomspace(least, ample, CURVE_POINTS))
            budgets = sorted({budget, *(nbytes for nbytes in others if not 0.9 < nbytes / budget < 1.1)})
            plans = {nbytes: rehearsal.plan(nbytes) for nbytes in budgets if nbytes <= 2 * ample}
            return [Point(nbytes, plan.peak_bytes, plan.seconds) for nbytes, plan in plans.items()]


def _key(candidate: Candidate) -> tuple[int, tuple[str, ...]]:
    return candidate.micro_batch, tuple(sorted(candidate.options.get("allow", ())))


def _ranked(candidates: Iterable[Candidate]) -> list[Candidate]:
    """What was timed comes first, and each lossy option must earn its place."""

    def rank(candidate: Candidate) -> tuple[bool, float]:
        seconds = candidate.measured_seconds or candidate.seconds
        return candidate.measured_seconds is None, seconds * (1 + MIN_LOSSY_GAIN) ** len(_key(candidate)[1])

    return sorted(candidates, key=rank)
