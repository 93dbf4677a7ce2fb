"""A plan, or else what would make one fit. Every remedy has been tried."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from partitioner.cli.common import usable_bytes
from partitioner.cli.longest import Excess
from partitioner.passes.schedule.residency import NEVER
from partitioner.passes.solver.lossy import ACTIVATIONS8, MASTER8, STATE8, WEIGHTS4, WEIGHTS8
from partitioner.plan import Plan
from partitioner.runtime.spec.errors import BudgetError, format_bytes
from partitioner.runtime.system import collector_paused
from partitioner.tuning.trials import Trials

PRECISION = 1.03  # the smallest budget is found to within this factor


class Fit:
    """For one step on one card."""

    def __init__(
        self, trials: Trials, accumulate: int, options: dict[str, Any], disk: bool, report: Callable[[str], None]
    ) -> None:
        self.trials, self.accumulate, self.options, self.disk, self.report = trials, accumulate, options, disk, report

    def plan(self, batch: int, known: Plan | None = None) -> Plan | BudgetError:
        try:
            return known or self.trials.plan(batch, self.accumulate, self.options)
        except BudgetError as error:
            return error

    def cause(self, found: Plan | BudgetError) -> str:
        """Why it does not fit, if it does not."""
        if isinstance(found, BudgetError):
            return str(found).partition(" Use a smaller")[0]
        if self.disk or not found.totals.disk_peak_bytes:
            return ""
        return f"no plan fits without the disk: the best keeps {format_bytes(found.totals.disk_peak_bytes)} there."

    def remedies(self, found: Plan | BudgetError, batch: int, frozen: bool) -> dict[str, Any]:
        least: int | None
        if isinstance(found, BudgetError):
            name, least = "budget", found.minimum_bytes
            helpful, otherwise = [], "No --allow option helps: that op needs its operands whole and exact."
        else:
            name = "budget" if self.options["hardware"].kind == "cpu" else "host_budget"
            least = self._least_without_disk(found, batch, name)
            lossy = [STATE8, ACTIVATIONS8, *((WEIGHTS8, WEIGHTS4) if frozen else (MASTER8,))]
            lossy = lossy[:1] if "layout" in self.options else lossy
            allowed = list(self.options.get("allow", ()))
            helpful = [o for o in lossy if o not in allowed and self._fits(batch, allow=[*allowed, o])]
            otherwise = "No one --allow option is enough."
        halves = (batch >> shift for shift in range(1, batch.bit_length()))
        smaller = next((size for size in halves if self._fits(size)), None)
        remedies = [f"--{name.replace('_', '-')} {_size_flag(least)} fits."] if least else []
        if least and name == "budget" and least > usable_bytes(self.options["hardware"]):
            remedies = [f"This card is too small for any --budget. One with {format_bytes(least)} free fits."]
        remedies.append(f"--batch {smaller} fits." if smaller else "No smaller --batch fits; a shorter --seq may.")
        remedies += [f"--allow {option} fits." for option in helpful] or [otherwise]
        return {"remedies": remedies, f"minimum_{name}_bytes": least, "batch": smaller, "allow": helpful}

    def _fits(self, batch: int, **changes: Any) -> bool:
        self.report(f"Trying batch {batch} " + " ".join(f"{name}={value}" for name, value in changes.items()))
        return self.excess(batch, **changes) is None

    def excess(self, batch: int, **changes: Any) -> Excess | None:
        with collector_paused(), self.trials.rehearsal(batch, self.accumulate, self.options | changes) as rehearsal:
            if rehearsal.least_bytes > rehearsal.budget:
                return Excess("the device's budget", rehearsal.least_bytes / rehearsal.budget)
            room = rehearsal.account.host_budget
            spilled = 0 if self.disk or room >= NEVER else rehearsal.plan().totals.disk_peak_bytes
            return Excess("the budget for RAM", 1 + spilled / room) if spilled else None

    def _least_without_disk(self, found: Plan, batch: int, name: str) -> int | None:
        """A plan that had to use the disk has put as little there as it could, so the search starts at its total."""
        fits = functools.cache(lambda size: self._fits(batch, **{name: size}))
        totals = found.totals
        low = found.setting.budget if name == "budget" else totals.host_peak_bytes
        high = _rounded_up(low + totals.disk_peak_bytes)
        step = PRECISION
        while not fits(high):
            low, high, step = high, _rounded_up(math.ceil(high * step)), step * step
            if high >= NEVER:
                return None
        step = PRECISION
        while high > low * PRECISION:
            middle = _rounded_up(math.ceil(max(high / step, math.sqrt(low * high))))
            if middle == high:
                break
            low, high, step = (low, middle, step * step) if fits(middle) else (middle, high, step)
        return high


def _unit(nbytes: int) -> tuple[int, str]:
    return (1 << 30, "GiB") if nbytes > 64 << 30 else (1 << 20, "MiB") if nbytes > 16 << 20 else (1 << 10, "KiB")


def _rounded_up(nbytes: int) -> int:
    return -(-nbytes // _unit(nbytes)[0]) * _unit(nbytes)[0]


def _size_flag(nbytes: int) -> str:
    unit, name = _unit(nbytes)
    return f"{_rounded_up(nbytes) // unit}{name}"
