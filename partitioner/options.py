"""The options of `compile`, checked when the step is decorated."""

from __future__ import annotations

import difflib
import fnmatch
import math
import numbers
import operator
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from partitioner.passes.hardware import PROFILES, Hardware
from partitioner.runtime.errors import UnsupportedError

LOSSY = ("activations8",)
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})\s*([a-z%]*)", re.ASCII)
_EXAMPLES = 'Give bytes as a number, or text such as "8GiB", "7.5 GB" or "80%".'


@dataclass(frozen=True)
class Budget:
    nbytes: int | None = None
    share: Fraction | None = None  # of the device's total memory

    def resolve(self, total_bytes: int) -> int | None:
        return self.nbytes if self.share is None else max(1, int(self.share * total_bytes))


@dataclass(frozen=True)
class Options:
    budget: Budget
    device: str | None
    hardware: Hardware | None
    allow: Mapping[str, tuple[str, ...]]  # lossy option -> patterns for module names
    verify: bool

    def allows(self, option: str, module: str) -> bool:
        names = module, module.partition(".")[2]  # with and without the root's class name
        return any(fnmatch.fnmatchcase(n, pattern) for pattern in self.allow.get(option, ()) for n in names)


def parse_options(
    budget: Any = None, device: Any = None, hardware: Any = None, allow: Any = (), verify: Any = False
) -> Options:
    if not isinstance(verify, bool):
        raise TypeError(f"verify must be True or False, not {verify!r}.")
    device = None if device is None else parse_device(device)
    return Options(parse_budget(budget), device, _parse_hardware(hardware), _parse_allow(allow), verify)


def parse_budget(budget: Any) -> Budget:
    if budget is None:
        return Budget()
    if isinstance(budget, str):
        return _parse_size(budget)
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"budget cannot be a {type(budget).__name__}. {_EXAMPLES}")
    if not math.isfinite(budget) or budget < 1 or budget != math.floor(budget):
        raise ValueError(f"budget={budget!r} is not a positive whole number of bytes. {_EXAMPLES}")
    return Budget(operator.index(math.floor(budget)))


def _parse_size(text: str) -> Budget:
    match = _SIZE.fullmatch(" ".join(text.lower().split()).replace("_", ""))
    if match is None:
        raise ValueError(f"budget={text[:60]!r} is not a size. {_EXAMPLES}")
    number, unit = Fraction(match[1]), match[2]
    if unit == "%":
        if not 0 < number <= 100:
            raise ValueError(f"budget={text!r} must be above 0% and at most 100%.")
        return Budget(share=number / 100)
    if unit in ("k", "m", "g", "t"):
        letter = unit.upper()
        raise ValueError(f"budget={text!r} is ambiguous: write {letter}iB for powers of 1024, or {letter}B for 1000.")
    if unit not in _UNITS:
        raise ValueError(f"budget={text[:60]!r} has an unknown unit. {_EXAMPLES}")
    if number * _UNITS[unit] < 1 or (_UNITS[unit] == 1 and number.denominator != 1):
        raise ValueError(f"budget={text!r} is not a positive whole number of bytes. {_EXAMPLES}")
    return Budget(int(number * _UNITS[unit]))


def parse_device(device: Any) -> str:
    if not isinstance(device, str | torch.device):
        raise TypeError(f'device cannot be a {type(device).__name__}. Use "cuda", "cuda:1" or "virtual".')
    name = str(device).strip().lower()
    if name == "cpu":
        raise UnsupportedError(
            'device="cpu" needs a disk tier to move tensors to, which this release does not have. '
            'Use "cuda", or "virtual" to try a budget without a GPU.'
        )
    match = re.fullmatch(r"virtual|cuda(?::(\d{1,4}))?", name, re.ASCII)
    if match is None:
        raise ValueError(f'device={name[:60]!r} is unknown. Use "cuda", "cuda:1" or "virtual".')
    if name != "virtual" and int(match[1] or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device={name!r} is not available: PyTorch sees {torch.cuda.device_count()} CUDA devices. "
            'Use "virtual" to try a budget without a GPU.'
        )
    return name


def _parse_hardware(hardware: Any) -> Hardware | None:
    if hardware is None or isinstance(hardware, Hardware):
        return hardware
    if not isinstance(hardware, str):
        raise TypeError(f"hardware must be the name of a profile, not a {type(hardware).__name__}.")
    name = hardware.lower().replace(" ", "")
    if name not in PROFILES:
        raise ValueError(f"hardware={hardware[:60]!r} is unknown. {choices(name, PROFILES)}")
    return PROFILES[name]


def _parse_allow(allow: Any) -> dict[str, tuple[str, ...]]:
    if allow is None or isinstance(allow, str):
        allow = () if allow is None else (allow,)
    if not isinstance(allow, Collection):
        raise TypeError(f'allow must be a collection such as {{"activations8"}}, not a {type(allow).__name__}.')
    parsed = {}
    for option in allow:
        if option not in LOSSY:
            raise ValueError(f"allow has {option!r}, which is not a lossy option. {choices(str(option), LOSSY)}")
        patterns = allow[option] if isinstance(allow, Mapping) else "*"
        patterns = (patterns,) if isinstance(patterns, str) else patterns
        if not isinstance(patterns, Collection) or not all(isinstance(p, str) for p in patterns):
            raise TypeError(f'allow[{option!r}] must be patterns for module names, such as ["layers.*"].')
        parsed[option] = tuple(patterns)
    return parsed


def choices(given: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(given[:60], list(known), n=1)
    return f"{f'Did you mean {close[0]!r}? ' if close else ''}The choices are: {', '.join(known)}."
