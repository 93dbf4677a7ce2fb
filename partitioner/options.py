"""The options of `compile`, checked when the step is decorated."""

from __future__ import annotations

import fnmatch
import functools
import inspect
import math
import numbers
import operator
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch

from partitioner import profiles
from partitioner.files import choices
from partitioner.layouts import Automatic, Layout
from partitioner.passes.cost.hardware import USUAL_LINKS, Hardware, Links
from partitioner.passes.solver.lossy import ACTIVATIONS8, DELAYED, MASTER8, STATE8, WEIGHTS4, WEIGHTS8
from partitioner.replicated import Replicated
from partitioner.runtime.spec.errors import UnsupportedError

LOSSY = (STATE8, MASTER8, ACTIVATIONS8, WEIGHTS8, WEIGHTS4, DELAYED)
DELAY_AFTER = 40  # updates, as in ZeRO-Offload
MIN_HOST_BYTES = 64 << 10
_DEVICES = 'Use "cuda", "cuda:1", "cpu" or "virtual".'
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*([a-z%]*)", re.ASCII)
_EXAMPLES = 'Give bytes as a number, or text such as "8GiB", "7.5 GB" or "80%".'


@dataclass(frozen=True)
class Budget:
    """A budget as the user gave it: bytes, a share of the memory, or neither for the default."""

    nbytes: int | None = None
    share: Fraction | None = None  # of the device's total memory

    def resolve(self, total_bytes: int) -> int | None:
        return self.nbytes if self.share is None else max(1, int(self.share * total_bytes))


@dataclass(frozen=True)
class Options:
    """The options of `compile`, after they have been checked."""

    budget: Budget
    device: str | None
    hardware: Hardware | None
    allow: Mapping[str, frozenset[str]]  # lossy option -> patterns for names, those of `keep` among them
    verify: bool
    host_budget: Budget
    spill_dir: Path | None
    keep: Mapping[str, frozenset[str]]
    delay_after: int
    measure: bool
    fuse: bool
    layout: Layout | None = None
    replay: bool = True
    replicated: Replicated | None = None  # where the layout does the work of a script's own wrappers
    # For a dry run of a job that is not there.
    links: Links = USUAL_LINKS
    rank: int | None = None

    @property
    def spreads(self) -> bool:
        return self.layout is not None and self.layout._mesh(rank=0).world > 1

    @property
    def job_layout(self) -> Layout | None:
        """The layout, if it is of more than one process."""
        return self.layout if self.spreads else None

    def taking_over(self, meant: Layout) -> Options:
        """From a script's wrappers, with the layout that they mean unless one was given."""
        _check_layout(layout := self.layout or meant, self.allow, self.verify)
        return replace(self, layout=layout, replicated=Replicated())

    def allows(self, option: str, name: str, parameter: bool = False) -> bool:
        return option in self.allow and _matches(self.allow[option], name, parameter)

    def keeps(self, option: str, parameter: str) -> bool:
        return option in self.keep and _matches(self.keep[option], parameter, True)


@functools.lru_cache(maxsize=1 << 16)
def _matches(patterns: frozenset[str], name: str, parameter: bool) -> bool:
    """A parameter also answers to its module's name, and each name counts with and without the root's class."""
    full = [name, name.rpartition(".")[0]][: 1 + parameter]
    names = [*full, *(each.partition(".")[2] for each in full if "." in each)]
    return name in patterns or any(fnmatch.fnmatchcase(each, pattern) for pattern in patterns for each in names)


def options_of(function: str, given: Mapping[str, Any]) -> Options:
    known = inspect.signature(parse_options).parameters
    for name in given.keys() - known:
        raise TypeError(f"{function} has no option {name!r}. {choices(name, known)}")
    return parse_options(**given)


def parse_options(
    budget: Any = None,
    device: Any = None,
    hardware: Any = None,
    allow: Any = (),
    verify: Any = False,
    host_budget: Any = None,
    spill_dir: Any = None,
    keep: Any = (),
    delay_after: Any = None,
    measure: Any = False,
    fuse: Any = False,
    layout: Any = None,
    replay: Any = True,
) -> Options:
    allowed, kept = _parse_lossy(allow, "allow"), _parse_lossy(keep, "keep")
    allowed |= {option: patterns.union(allowed.get(option, ())) for option, patterns in kept.items()}
    if delay_after is not None and (type(delay_after) is not int or delay_after < 0):
        raise ValueError(f"delay_after={delay_after!r} is not a number of updates, such as {DELAY_AFTER}.")
    for name, flag in (("verify", verify), ("measure", measure), ("fuse", fuse), ("replay", replay)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}.")
    layout = Automatic() if isinstance(layout, str) and layout.strip().lower() == "auto" else layout
    _check_layout(layout, allowed, verify)
    device = None if device is None else parse_device(device)
    host = parse_budget(host_budget, "host_budget")
    if (host.nbytes or MIN_HOST_BYTES) < MIN_HOST_BYTES:
        raise ValueError(f"host_budget={host_budget!r} is below 64 KiB, which the disk's own buffers need.")
    return Options(
        parse_budget(budget),
        device,
        None if hardware is None else profiles.find(hardware),
        allowed,
        verify,
        host,
        parse_directory(spill_dir),
        kept,
        DELAY_AFTER if delay_after is None else delay_after,
        measure,
        fuse,
        layout,
        replay,
    )


def _check_layout(layout: Any, lossy: Collection[str], verify: bool) -> None:
    if layout is not None and not isinstance(layout, Layout):
        shown = repr(layout[:60]) if isinstance(layout, str) else f"a {type(layout).__name__}"
        raise TypeError(f'layout must be "auto" or a partitioner.Layout, such as Layout(data=2), not {shown}.')
    if layout is not None and layout != Layout():
        for option in (option for option in lossy if option != STATE8):
            raise UnsupportedError(f'"{option}" does not work under a layout. Of the lossy options, "state8" does.')
        if verify:
            raise UnsupportedError("verify=True cannot repeat a layout's collectives. Verify the step in one process.")


def parse_directory(spill_dir: Any) -> Path | None:
    if spill_dir is None:
        return None
    if not isinstance(spill_dir, str | os.PathLike) or not os.fspath(spill_dir):
        raise TypeError(f"spill_dir must be the path of a folder, not {spill_dir!r}.")
    path = Path(spill_dir).expanduser().absolute()
    nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise ValueError(
            f"spill_dir={str(spill_dir)!r} cannot be used: {nearest} is not a folder that you can write to."
        )
    return path


def parse_budget(budget: Any, name: str = "budget") -> Budget:
    if budget is None:
        return Budget()
    if isinstance(budget, str):
        return _parse_size(budget, name)
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"{name} cannot be a {type(budget).__name__}. {_EXAMPLES}")
    if not math.isfinite(budget) or budget < 1 or budget != math.floor(budget):
        raise ValueError(f"{name}={budget!r} is not a positive whole number of bytes. {_EXAMPLES}")
    return Budget(operator.index(math.floor(budget)))


def _parse_size(text: str, name: str) -> Budget:
    match = _SIZE.fullmatch(" ".join(text.lower().split()).replace("_", ""))
    if match is None:
        raise ValueError(f"{name}={text[:60]!r} is not a size. {_EXAMPLES}")
    number, unit = Fraction(match[1]), match[2]
    if unit == "%":
        if not 0 < number <= 100:
            raise ValueError(f"{name}={text!r} must be above 0% and at most 100%.")
        return Budget(share=number / 100)
    if unit in ("k", "m", "g", "t"):
        letter = unit.upper()
        raise ValueError(f"{name}={text!r} is ambiguous: write {letter}iB for powers of 1024, or {letter}B for 1000.")
    if unit not in _UNITS:
        raise ValueError(f"{name}={text[:60]!r} has an unknown unit. {_EXAMPLES}")
    if number * _UNITS[unit] < 1 or (_UNITS[unit] == 1 and number.denominator != 1):
        raise ValueError(f"{name}={text!r} is not a positive whole number of bytes. {_EXAMPLES}")
    return Budget(int(number * _UNITS[unit]))


def parse_device(device: Any) -> str:
    if not isinstance(device, str | torch.device):
        raise TypeError(f"device cannot be a {type(device).__name__}. {_DEVICES}")
    name = str(device).strip().lower()
    match = re.fullmatch(r"virtual|cpu|cuda(?::(\d{1,4}))?", name, re.ASCII)
    if match is None:
        raise ValueError(f"device={name[:60]!r} is unknown. {_DEVICES}")
    if name.startswith("cuda") and int(match[1] or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device={name!r} is not available: PyTorch sees {torch.cuda.device_count()} CUDA devices. "
            'Without a GPU use "cpu", or "virtual" to try a GPU\'s budget.'
        )
    return name


def _parse_lossy(given: Any, name: str) -> dict[str, frozenset[str]]:
    if given is None or isinstance(given, str):
        given = () if given is None else (given,)
    if not isinstance(given, Collection):
        raise TypeError(f'{name} must be a collection such as {{"activations8"}}, not a {type(given).__name__}.')
    parsed = {}
    for option in given:
        if option not in LOSSY:
            raise ValueError(f"{name} has {option!r}, which is not a lossy option. {choices(str(option), LOSSY)}")
        patterns = given[option] if isinstance(given, Mapping) else "*"
        patterns = (patterns,) if isinstance(patterns, str) else patterns
        if not isinstance(patterns, Collection) or not all(isinstance(p, str) for p in patterns):
            raise TypeError(f'{name}[{option!r}] must be patterns for module names, such as ["layers.*"].')
        parsed[option] = frozenset(patterns)
    return parsed
