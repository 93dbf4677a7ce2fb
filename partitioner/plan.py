"""What a call was predicted to do, and what it was measured to do."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import networkx as nx

from partitioner import files
from partitioner.report import build, data, explain, exports, page, summary, svg
from partitioner.report.parts import Part, Setting
from partitioner.runtime.system import collector_paused

_WRITERS: dict[str, Callable[[data.Report], bytes]] = {
    ".html": page.to_html,
    ".trace.json": exports.to_trace,
    ".json": msgspec.json.encode,
    ".dot": exports.to_dot,
    ".svg": svg.to_svg,
}


@dataclass
class Stats:
    """Measured, never predicted."""

    peak_bytes: int = 0  # the highest so far
    host_peak_bytes: int = 0
    bytes_to_device: int = 0  # in the latest call
    bytes_to_host: int = 0
    plans_built: int = 0
    bytes_sent: int = 0  # to other processes, in the latest call
    reserved_peak_bytes: int = 0  # `peak_bytes` with the CUDA allocator's cache, which is what the budget covers
    resident_peak_bytes: int = 0  # the most RAM that the whole process has had, by the kernel's count


def writer_for(path: Path) -> Callable[[data.Report], bytes]:
    for ending, writer in _WRITERS.items():
        if path.name.lower().endswith(ending):
            return writer
    raise ValueError(f"cannot tell the format of {path}. End its name with one of {', '.join(_WRITERS)}.")


class Plan:
    """The schedules of one call: one per micro-batch, and one more per sync.

    Every call makes one, so nothing is worked out until it is asked for.
    """

    def __init__(self, parts: Sequence[Part], setting: Setting):
        self._parts, self._setting = tuple(parts), setting

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """A plan that was saved as JSON. It can be read and shown, and nothing in it is ever run."""
        report, plan = data.load(Path(path).expanduser()), cls.__new__(cls)
        vars(plan).update(_parts=(), _report=report, _summary=report.summary)
        return plan

    @cached_property
    def _summary(self) -> data.Summary:
        return summary.summarize(self._parts, self._setting)

    @cached_property
    def _report(self) -> data.Report:
        with collector_paused():
            return build.build(self._parts, self._setting, self._summary)

    @property
    def lossy(self) -> dict[str, list[str]]:
        """Each lossy option in use, with its parameters' names or, for activations, the modules'. `keep` takes it."""
        return copy.deepcopy(self._summary.lossy)

    @property
    def peak_bytes(self) -> int:
        return self._summary.peak_bytes

    @property
    def host_peak_bytes(self) -> int:
        return self._summary.host_peak_bytes

    @property
    def seconds(self) -> float:
        """Modelled, for the hardware profile. Only a calibrated one adds the time to record the step's Python."""
        return self._summary.seconds

    @property
    def lower_bound_seconds(self) -> float:
        return self._summary.lower_bound_seconds

    @property
    def bytes_sent(self) -> int:
        """By this process to the others of its layout."""
        return self._summary.bytes_sent

    @property
    def source(self) -> str:
        """The generated Python. Its text may change in any release."""
        return build.source_of(self._parts) if self._parts else self._report.source

    def explain(self, name: str) -> str:
        """What happens to a parameter, a module's tensors or a value such as "v12", why, and what is next best."""
        return explain.explain(self._report, name)

    def to_networkx(self) -> nx.MultiDiGraph[int]:
        """Ops, and tensors where they wait, each with its `device`. Edges have `bytes`, and `cut` if those cross."""
        return exports.to_networkx(self._report)

    def save(self, path: str | os.PathLike[str]) -> None:
        """By the name's ending: `.html`, `.json`, `.dot`, `.svg`, or `.trace.json` for Perfetto."""
        path = Path(path).expanduser()
        files.write(path, writer_for(path)(self._report))

    def _repr_html_(self) -> str:
        return page.to_frame(self._report)

    def __str__(self) -> str:
        return str(self._summary)

    __repr__ = __str__
