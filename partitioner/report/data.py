"""A plan as plain data. This is also its stored format, so a change here needs a new version and a migration."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import Annotated

import msgspec

from partitioner import files

FORMAT, VERSION = "partitioner plan", 1
MAX_BYTES = 512 << 20
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]
Seconds = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
NONE = -1  # for an index


class Lane(enum.IntEnum):
    """Where a node is, and in which pass: the rows of the drawn graph."""

    HELD = 0  # a tensor that starts on the device
    FORWARD = 1
    RECOMPUTE = 2
    BACKWARD = 3
    UPDATE = 4
    HOST = 5  # a tensor in RAM
    CPU = 6
    DISK = 7

    @property
    def side(self) -> str:
        return "device" if self < Lane.HOST else "disk" if self is Lane.DISK else "cpu"


LANES = ("on the device", "forward", "recomputed", "backward", "update", "host RAM", "CPU ops", "disk")
ROWS = ("compute", "to the device", "to the host", "CPU", "disk reads", "disk writes", "Python")  # by queue, and one
KINDS = ("weights", "gradients", "optimizer state", "activations", "temporaries", "inputs and idle")
PYTHON = len(ROWS) - 1


class Summary(msgspec.Struct, frozen=True):
    """A plan's headline figures, and the rows and notes that printing it shows."""

    peak_bytes: Count
    host_peak_bytes: Count
    disk_peak_bytes: Count
    seconds: Seconds
    lower_bound_seconds: Seconds
    budget_bytes: Count
    device: str
    hardware: str
    lossy: dict[str, list[str]]
    heading: str
    rows: list[tuple[str, str]]
    notes: list[str]
    bytes_sent: Count = 0

    def __str__(self) -> str:
        rows = (f"  {name:14} {text}" for name, text in self.rows)
        return "\n".join([self.heading, *rows, *(f"  note: {note}" for note in self.notes)])


class Node(msgspec.Struct, array_like=True):
    """An op, or a tensor where it waits."""

    lane: Lane
    name: str
    module: str
    source: str
    tensor: int
    code_line: Count = 0  # from 1


class Edge(msgspec.Struct, array_like=True):
    """A tensor's way from one node of the drawn graph to another."""

    tail: Count
    head: Count
    nbytes: Count
    cut: bool  # its bytes cross the link, or come from or go to the disk
    tensor: Count


class Tensor(msgspec.Struct, array_like=True):
    """One value, what the plan does with it, and why."""

    name: str  # in the generated code
    label: str
    kind: Annotated[int, msgspec.Meta(ge=0, lt=len(KINDS))]
    shape: str
    nbytes: Count
    source: str
    decision: str
    reason: str
    next_best: str


class Span(msgspec.Struct, array_like=True):
    """A stretch of work in one row of the timeline."""

    row: Annotated[int, msgspec.Meta(ge=0, lt=len(ROWS))]
    start: Seconds
    end: Seconds
    name: str
    node: int = NONE


class Stall(msgspec.Struct, array_like=True):
    """A time during which the device waits, and what it waits for."""

    start: Seconds
    end: Seconds
    cause: str


class Sync(msgspec.Struct, array_like=True):
    """A moment at which the step's Python reads a value, and the line that does."""

    time: Seconds
    line: str


class Level(msgspec.Struct, array_like=True):
    """Device memory from this time on."""

    time: Seconds
    nbytes: Annotated[list[Count], msgspec.Meta(min_length=len(KINDS), max_length=len(KINDS))]


class Report(msgspec.Struct, frozen=True):
    """Everything that a plan's page, its exports and `explain` show."""

    format: str
    version: int
    summary: Summary
    nodes: list[Node]
    edges: list[Edge]
    tensors: list[Tensor]
    spans: list[Span]
    stalls: list[Stall]
    measured: list[Span]
    syncs: list[Sync]
    memory: list[Level]
    remarks: list[str]  # on the timeline
    source: str


class _Header(msgspec.Struct):
    """The two fields that are read first, to tell whether a file is a plan that we can open."""

    format: str = ""
    version: int = 0


def load(path: Path) -> Report:
    text = files.read_text(path, "a plan", MAX_BYTES)
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise msgspec.DecodeError(f'it has no "format": "{FORMAT}"')
        if header.version != VERSION:
            raise ValueError(
                f"{path} is a plan of version {header.version}, and this release reads {VERSION}. Upgrade."
            )
        report = msgspec.json.decode(text, type=Report)
        _check_indices(report)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f'{path} is not a whole plan: {error}. Save it again with plan.save("plan.json").') from None
    return report


def _check_indices(report: Report) -> None:
    nodes = [end for edge in report.edges for end in (edge.tail, edge.head)]
    nodes += [span.node for span in report.spans + report.measured]
    tensors = [edge.tensor for edge in report.edges] + [node.tensor for node in report.nodes]
    for name, indices, count in (("node", nodes, len(report.nodes)), ("tensor", tensors, len(report.tensors))):
        if any(not NONE <= index < count for index in indices):
            raise msgspec.DecodeError(f"it refers to a {name} that it does not have")
