"""Predict one setting of a step, or time it for real."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from partitioner.driver.dry_run.recording import DryRun
from partitioner.driver.dry_run.rehearsal import Rehearsal
from partitioner.driver.savepoint import savepoint
from partitioner.options import parse_options
from partitioner.passes.cost.hardware import USUAL_LINKS
from partitioner.plan import Plan
from partitioner.runtime.system import collector_paused
from partitioner.steps import Runner
from partitioner.tuning.accumulation import RECORDED, accumulating, after_each_backward

MAX_WARM_UP = 6  # calls, until one builds no schedule
MIN_CALLS, MAX_CALLS, TIMED_SECONDS = 3, 20, 1.5
TIMED_CALL_SECONDS = 5.0  # a longer step is timed with fewer micro-batches, and scaled


class Timing(NamedTuple):
    """The measured time of a setting, and a plan that has the times of its ops."""

    seconds: float
    measured: Plan


class Trials:
    """The user's step and batches, ready to be planned or timed at any micro-batch size and accumulation."""

    def __init__(self, step: Callable[..., Any], make_args: Callable[[int], Any], absent: bool = False) -> None:
        self.step, self.make_args, self.absent = step, make_args, absent
        self.backwards = 1  # in one micro-batch. None are added to a step that has 0, since it loops itself.
        self.runner: Runner | None = None  # of the latest dry run
        self.on_meta = False
        self.links = USUAL_LINKS
        self.rank: int | None = None  # to plan for, in a job that is not there

    def _runner(self, options: Mapping[str, Any]) -> Runner:
        return Runner(replace(parse_options(**options), links=self.links, rank=self.rank))

    def _arguments(self, micro_batch: int) -> tuple[Any, ...]:
        made = self.make_args(micro_batch)
        return made if isinstance(made, tuple) else (made,)

    def count_backwards(self, micro_batch: int, options: Mapping[str, Any]) -> int:
        counts = []

        def counting(*args: Any) -> Any:
            counts.append(0)
            with after_each_backward(lambda: counts.append(counts.pop() + 1)):
                return self.step(*args)

        with self._runner(options).recorded(counting, self._arguments(micro_batch), {}, self.absent):
            return counts[-1]

    def to_record(self, accumulation: int, most: int = RECORDED) -> int:
        return min(accumulation, most) if self.backwards else 1

    def unrecorded(self, accumulation: int, most: int = RECORDED) -> int:
        return accumulation - self.to_record(accumulation, most) if self.backwards else 0

    def recorded(
        self, micro_batch: int, count: int, options: Mapping[str, Any]
    ) -> AbstractContextManager[tuple[DryRun, Any]]:
        """A step of one micro-batch, and then one of `count`."""
        step, self.runner = accumulating(self.step, count, self.backwards), self._runner(options)
        return self.runner.recorded(
            step, self._arguments(micro_batch), {}, self.absent, self.step if count > 1 else None
        )

    @contextlib.contextmanager
    def rehearsal(
        self, micro_batch: int, accumulation: int, options: Mapping[str, Any], most: int = RECORDED
    ) -> Iterator[Rehearsal]:
        """A plan needs `RECORDED` micro-batches, and an estimate two."""
        with self.recorded(micro_batch, self.to_record(accumulation, most), options) as (dry, result):
            rehearsal = dry.rehearsal(result)
            self.on_meta, rehearsal.extra_micro_batches = rehearsal.on_meta, self.unrecorded(accumulation, most)
            yield rehearsal

    def plan(self, micro_batch: int, accumulation: int, options: Mapping[str, Any]) -> Plan:
        with collector_paused(), self.rehearsal(micro_batch, accumulation, options) as rehearsal:
            return rehearsal.plan()

    def timed_count(self, accumulation: int, seconds: float) -> int:
        """How many of a step's micro-batches are run, if all are predicted to take `seconds`."""
        affordable = int(accumulation * TIMED_CALL_SECONDS / seconds) if self.backwards and seconds else accumulation
        return min(accumulation, max(RECORDED, affordable))

    def time(self, micro_batch: int, accumulation: int, options: Mapping[str, Any], predicted: float) -> Timing:
        """The fastest of several steady calls. Everything that they write is put back."""
        count = self.timed_count(accumulation, predicted)
        scale = 1.0 if count == accumulation else predicted / self.plan(micro_batch, count, options).seconds
        step = accumulating(self.step, count if self.backwards else 1, self.backwards)
        runner, args = Runner(parse_options(**{**options, "delay_after": 0})), self._arguments(micro_batch)
        owner, account = runner.open(args)
        with owner.accounts.aside(), savepoint(owner):
            times = []

            def call() -> None:
                start = time.perf_counter()
                runner.run(step, args, {})
                times.append(time.perf_counter() - start)

            for number in range(MAX_WARM_UP):
                built = runner.stats.plans_built
                call()
                if number and runner.stats.plans_built == built:
                    break
            times.clear()
            while len(times) < MIN_CALLS or (sum(times) < TIMED_SECONDS and len(times) < MAX_CALLS):
                call()
            # The first call may start with nothing in flight, and so seem faster than a steady one.
            seconds = min(times[1:])
            measured: list[Plan] = []
            account.publish, account.planner.options = measured.append, replace(runner.options, measure=True)
            call()
            return Timing(seconds * scale, measured[0])
