"""The solver for one compiled step, with what it has solved kept on disk.

An entry is a policy as JSON, behind a checksum. A policy only advises: the schedule is built from it and verified
as from any other.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch

from partitioner import files, passes
from partitioner.driver.constants import ESTIMATED_OPS, MIN_CACHED_OPS
from partitioner.options import Options
from partitioner.passes.cost.hardware import Hardware
from partitioner.passes.cost.model import Costs, flops
from partitioner.passes.ir.graph import Graph, Op, Phase, Ref
from partitioner.passes.ir.policy import Leave, Policy
from partitioner.passes.solver.lossy import ACTIVATIONS8, Outcome
from partitioner.passes.solver.search import Outlook, Solution, estimate, resident, solve
from partitioner.passes.solver.variants import CHUNKED_LOSS, PLAIN, Forms
from partitioner.runtime.system import USER_FOLDERS, collector_paused

MAX_ENTRIES = 512
MAX_ENTRY_BYTES = 16 << 20
AMPLE_HOST = 8  # times all of a graph's values: no larger host changes a plan
_COPIES = {str(dtype): dtype for dtype in (torch.bfloat16, torch.float16)}


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    """A solution as it is stored."""

    key: str
    seconds: float
    host_ops: frozenset[int]
    away: frozenset[int]
    leaves: dict[int, tuple[tuple[int, Leave], ...]]
    copies: dict[int, str]
    solved: bool
    placed: bool
    form: int | None
    evicted: frozenset[int]
    piece_share: float
    windows: bool
    lingering: frozenset[int]
    written_back: frozenset[int]


class Solver:
    """Gives a graph's policy from the disk cache, or else solves it and stores it there."""

    def __init__(self, options: Options, hardware: Hardware) -> None:
        self.options, self.hardware = options, hardware
        self.searches = 0  # that no entry saved
        self.hurried = False  # as for ranking many layouts
        self._digests: weakref.WeakKeyDictionary[Forms, str] = weakref.WeakKeyDictionary()

    def may_pack(self, op: Op) -> bool:
        return self.options.allows(ACTIVATIONS8, op.module)

    def policy(self, forms: Forms, room: int, repeats: int = 1) -> Policy:
        whole = resident(forms, room, Costs(self.hardware))
        return whole if whole and whole.form != CHUNKED_LOSS else self._solution(forms, room, repeats).policy

    def estimate(self, forms: Forms, room: int, repeats: int = 1) -> Outlook:
        with collector_paused():
            return estimate(forms, room, Costs(self.hardware), self.may_pack, repeats)

    def price(self, forms: Forms, room: int) -> Outcome:
        if forms.at_least_floor(room) > room:
            return Outcome(float("inf"), False)
        large = len(forms.graphs[PLAIN].ops) > ESTIMATED_OPS
        found = self.estimate(forms, room) if large else self._solution(forms, room, 1)
        return Outcome(found.seconds, min(map(forms.resident_bytes, forms.graphs)) <= room)

    def _solution(self, forms: Forms, room: int, repeats: int) -> Solution:
        graph, folder = forms.graphs[PLAIN], cache_folder()
        repeats = repeats if any(op.phase is Phase.UPDATE for op in graph.ops) else 1
        with collector_paused():
            if folder is None or len(graph.ops) < MIN_CACHED_OPS:
                return self._search(forms, room, repeats)
            if forms not in self._digests:
                self._digests[forms] = _digest(graph, self.may_pack)
            host_room = min(forms.host_room, AMPLE_HOST * sum(value.nbytes for value in graph.values.values()))
            setting = self.hardware, dict(self.hardware.ops), room, host_room, repeats, self.hurried
            key = digest_of((code_version(), self._digests[forms], *setting))
            solution = _read(folder / f"{key}.json", key)
            if solution is None or not self._suits(solution.policy, forms):
                solution = self._search(forms, room, repeats)
                with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
                    _write(folder / f"{key}.json", key, solution)
            return solution

    def _search(self, forms: Forms, room: int, repeats: int) -> Solution:
        self.searches += 1
        return solve(forms, room, Costs(self.hardware), self.may_pack, repeats, self.hurried)

    def _suits(self, policy: Policy, forms: Forms) -> bool:
        """The one choice in a policy that changes results is never taken on a file's word."""
        if policy.form not in forms.graphs or not 0 < policy.piece_share <= 1:
            return False
        graph = forms.graphs[policy.form]
        packed = (name for leaves in policy.leaves.values() for name, how in leaves if how is Leave.PACK)
        makers = ((graph.producer.get(name), name) for name in packed)
        return all(op and (graph.values[name].dtype is torch.bool or self.may_pack(op)) for op, name in makers)


def cache_folder() -> Path | None:
    setting = os.environ.get("PARTITIONER_CACHE", "").strip()
    if setting.lower() in ("0", "false", "no", "off"):
        return None
    return (Path(setting).expanduser() if setting else USER_FOLDERS.user_cache_path) / "plans"


def digest_of(item: object) -> str:
    return hashlib.sha256(item if isinstance(item, bytes) else ascii(item).encode()).hexdigest()


@functools.cache
def code_version() -> str:
    """The passes' own source, which changes with any release or edit that could change a plan."""
    return digest_of(
        [torch.__version__, *(digest_of(p.read_bytes()) for p in sorted(Path(passes.__path__[0]).rglob("*.py")))]
    )


def _digest(graph: Graph, may_pack: Callable[[Op], bool]) -> str:
    layouts: dict[Any, int] = {}

    def brief(arg: Any) -> Any:
        if type(arg) is Ref:
            return arg.value, layouts.setdefault(arg.layout, len(layouts))
        return list(map(brief, arg)) if type(arg) is list else arg

    ops = [
        (
            (op.index, op.facts.name, int(op.phase), op.module, op.stage, op.movable, op.random, may_pack(op)),
            (op.scratch, op.facts.foreign and (flops(op), op.facts.replayable, op.facts.tiles, op.facts.elementwise)),
            (brief([*op.args, *op.kwargs.values(), *op.outputs]), *op.kwargs, op.writes),
        )
        for op in graph.ops
    ]
    values = [(name, v.nbytes, v.dtype, v.lent, v.weight, v.coding is None) for name, v in graph.values.items()]
    return digest_of((ops, values, list(layouts), *map(sorted, (graph.live, graph.needed, graph.deliver))))


def _read(path: Path, key: str) -> Solution | None:
    try:
        with path.open("rb") as file:
            checksum, _, body = file.read(MAX_ENTRY_BYTES).partition(b"\n")
        if checksum != digest_of(body).encode():
            return None
        fields = msgspec.structs.asdict(msgspec.json.decode(body, type=_Entry))
        fields["copies"] = {index: _COPIES[name] for index, name in fields["copies"].items()}
    except (OSError, msgspec.DecodeError, KeyError):
        return None
    with contextlib.suppress(OSError):
        path.touch()
    found, seconds = fields.pop("key"), fields.pop("seconds")
    return Solution(Policy(**fields), seconds) if found == key else None


def _write(path: Path, key: str, solution: Solution) -> None:
    fields: dict[str, Any] = vars(solution.policy) | {
        "copies": {i: str(dtype) for i, dtype in solution.policy.copies.items()}
    }
    body = msgspec.json.encode(_Entry(key, solution.seconds, **fields))
    files.write(path, digest_of(body).encode() + b"\n" + body)
    entries = sorted(path.parent.glob("[0-9a-f]" * len(key) + ".json"), key=lambda entry: entry.stat().st_mtime)
    for entry in entries[:-MAX_ENTRIES]:
        entry.unlink()
