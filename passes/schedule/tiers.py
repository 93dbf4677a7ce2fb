"""Share out what is off the device between the host and the disk, evicting what the host will need last.

The passes before this one know a single slow tier, and call it the host.
"""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator

from partitioner.passes.constants import TRANSIT_SHARE
from partitioner.passes.ir.policy import Places
from partitioner.passes.ir.program import Program, Step
from partitioner.passes.schedule.instructions import Action, Move, Work
from partitioner.passes.schedule.residency import NEVER
from partitioner.passes.tiling.frames import close_windows, open_windows
from partitioner.runtime.spec.sizes import pooled_bytes


def assign_tiers(work: list[Work], program: Program, places: Places, host_room: int) -> list[Work]:
    if _host_is_ample(work, program, places, host_room):
        return work
    tiers = _Tiers(work, program, places, host_room, ())
    result = tiers.run()
    # What was read straight from the disk may as well stay on the host, where that has room to spare.
    spare, promoted = host_room - tiers.peak, set()
    for name in dict.fromkeys(move.value for move in result if type(move) is Move and move.action is Action.READ):
        if name in places and name in program.live and tiers.size(name) <= spare:
            spare -= tiers.size(name)
            promoted.add(name)
    return _Tiers(work, program, places, host_room, promoted).run() if promoted else result


def _host_is_ample(work: list[Work], program: Program, places: Places, host_room: int) -> bool:
    """Whether the host could hold all that ever comes to it at once, and no window needs memory reserved."""
    hosted = [item.op for item in work if type(item) is Step and item.host]
    names = [item.value for item in work if type(item) is Move and item.action is Action.OFFLOAD]
    names += [name for op in hosted for name in op.fresh] + [name for name, place in places.items() if place.host]
    nbytes = sum([pooled_bytes(program.values[name].nbytes) for name in names])
    plain = not any(op.target is open_windows for op in hosted)
    return nbytes <= host_room and plain and not any(place.disk for place in places.values())


def _kept_anyway(work: list[Work]) -> Iterator[int]:
    """The casts that are a weight's lasting 16-bit copy, and are done with before it is renewed."""
    in_use: dict[int, int] = {}
    for item in work:
        if type(item) is Move and item.action is Action.FREE_HOST and in_use.pop(item.value, None) is not None:
            yield item.value
        elif type(item) is Step and item.reuse:
            in_use[item.op.fresh[0]] = item.op.reads[0]
        elif type(item) is Step and item.copy and in_use:
            in_use = {name: weight for name, weight in in_use.items() if weight != item.op.reads[0]}


class _Tiers:
    """Walks the instructions with a fixed room on the host, and sends to the disk what does not fit."""

    def __init__(self, work: list[Work], program: Program, places: Places, room: int, promoted: Collection[int]):
        self.work, self.values, self.room, self.promoted = work, program.values, room, promoted
        self.sizes = {name: pooled_bytes(value.nbytes) for name, value in self.values.items()}
        self.sizes |= dict.fromkeys(_kept_anyway(work), 0)
        self.out: list[list[Work]] = [[]]  # what each instruction became, after what comes before them all
        self.host: dict[int, int] = {}  # the entry of `out` after which it has not changed there
        self.disk = {name for name, place in places.items() if place.disk}
        self.settled = {name for name, place in places.items() if place.host}  # it began on the host
        self.windows: dict[int, bool] = {}  # whether each is on the host
        self.framed: set[int] = set()  # wholes with open windows
        self.used = self.peak = 0
        self.uses: defaultdict[int, deque[int]] = defaultdict(deque)
        self.ahead: deque[tuple[int, int]] = deque()  # (when, value) for what the CPU will read
        self.loading: deque[tuple[int, int]] = deque()  # those that have been asked for
        self.cooling: deque[int] = deque()  # just written by the CPU, so that evicting one would wait for it
        self.victims: list[tuple[int, bool, int, int]] = []
        for i, item in enumerate(work):
            fetched = [item.value] if type(item) is Move and item.action is Action.FETCH else []
            for name in item.op.reads if type(item) is Step and item.host else fetched:
                self.uses[name].append(i)
                if type(item) is Step and item.op.target not in (open_windows, close_windows):
                    self.ahead.append((i, name))
        for name in sorted(self.settled):
            self._arrive(name)

    def size(self, name: int) -> int:
        return self.sizes[name]

    def run(self) -> list[Work]:
        self._make_room(0, -1, must=True)
        for i, item in enumerate(self.work):
            self.out.append([])
            if type(item) is Move and item.action in (Action.FETCH, Action.OFFLOAD, Action.FREE_HOST):
                self._move(i, item)
            elif type(item) is not Step or not item.host:
                self.out[-1].append(item)
            elif item.op.target is open_windows:
                self._open(item)
            elif item.op.target is close_windows:
                self._close(item)
            else:
                self._host_step(i, item)
        return [item for group in self.out for item in group]

    def _emit(self, action: Action, name: int) -> None:
        self.out[-1].append(Move(action, name))

    def _move(self, i: int, move: Move) -> None:
        action, name = move
        if action is Action.FETCH and name in self.promoted:
            self._load(name, i, must=False)
        on_host = self.windows.get(name, name in self.host)
        if action is Action.FETCH:
            self._emit(action if on_host else Action.READ, name)
            self._used([name])
        elif action is Action.FREE_HOST:
            if on_host:
                self._emit(action, name)
                self._leave(name)
            self._free_disk(name, known=name in self.windows and not on_host)
        elif name in self.windows:
            self._emit(action if on_host else Action.WRITE, name)
        else:
            self._store(name, Action.OFFLOAD, Action.WRITE)

    def _store(self, name: int, to_host: Action, to_disk: Action) -> None:
        if self._make_room(self.size(name), self._next_use(name), must=False):
            self._emit(to_host, name)
            self._arrive(name)
        else:
            self._emit(to_disk, name)
            self.disk.add(name)

    def _host_step(self, i: int, step: Step) -> None:
        op = step.op
        for name in op.reads:
            self._load(name, i, must=True)
        self._make_room(sum(map(self.size, step.op.fresh)), i, must=True)
        self.out[-1].append(step)
        self._used(op.reads)
        for old, new in op.writes:
            self._free_disk(old)
            self._rename(old, new)
        for name in step.op.fresh:
            self._arrive(name)
        self.cooling += [*step.op.fresh, *(new for _, new in op.writes)]
        while sum(map(self.size, self.cooling)) > self.room // TRANSIT_SHARE or len(self.cooling) > TRANSIT_SHARE * 16:
            self._offer(self.cooling.popleft())
        self._read_ahead(i)

    def _read_ahead(self, now: int) -> None:
        for queue in (self.loading, self.ahead):
            while queue and queue[0][0] <= now:
                queue.popleft()
        nbytes = sum(self.size(name) for _, name in self.loading) if self.disk else NEVER
        while self.ahead and (nbytes := nbytes + self.size(self.ahead[0][1])) <= self.room // TRANSIT_SHARE:
            when, name = self.ahead.popleft()
            self.loading.append((when, name))
            if name in self.disk:
                self._load(name, when, must=False)

    def _open(self, step: Step) -> None:
        op, (_, windows, written, _) = step.op, step.op.args
        self.framed = {window.whole for window in windows} or {*op.reads, *op.fresh}  # the op inside has its own
        for name in self.framed.intersection(op.fresh):
            self._store(name, Action.RESERVE_HOST, Action.RESERVE_DISK)
        for name in self.host.keys() & written:
            self._free_disk(name)
        self.windows.update({window.piece: window.whole in self.host for window in windows})
        self.out[-1].append(step)
        self._used(op.reads)

    def _close(self, step: Step) -> None:
        self.out[-1].append(step)
        self.framed = set()
        self._used(step.op.reads)
        for old, new in step.op.writes:
            if old in self.host:
                self._rename(old, new)
            else:
                self.disk ^= {old, new}

    def _load(self, name: int, when: int, must: bool) -> None:
        if name not in self.host and self._make_room(self.size(name), when, must):
            self._emit(Action.LOAD, name)
            self._arrive(name)

    def _free_disk(self, name: int, known: bool = False) -> None:
        if known or name in self.disk:
            self._emit(Action.FREE_DISK, name)
            self.disk.discard(name)

    def _next_use(self, name: int) -> int:
        return self.uses[name][0] if self.uses[name] else NEVER

    def _used(self, names: Iterable[int]) -> None:
        for name in names:
            self.uses[name].popleft()
            self._offer(name)

    def _arrive(self, name: int) -> None:
        self.host[name] = len(self.out) - 1
        self.used += self.size(name)
        self.peak = max(self.peak, self.used)
        self._offer(name)

    def _leave(self, name: int) -> None:
        if self.host.pop(name, None) is not None:
            self.used -= self.size(name)

    def _rename(self, old: int, new: int) -> None:
        if old in self.settled:
            self.settled.add(new)
        self._leave(old)
        self._arrive(new)

    def _offer(self, name: int) -> None:
        """Among values that this schedule is done with, those that began on the disk go back there first."""
        if name in self.host:
            heapq.heappush(self.victims, (-self._next_use(name), name in self.settled, len(self.out), name))

    def _make_room(self, nbytes: int, before: int, must: bool) -> bool:
        """Evict only what is next needed after `before`, and nothing unless that makes enough room."""
        chosen: dict[int, None] = {}
        excess = self.used + nbytes - self.room
        while excess > 0 and self.victims and -self.victims[0][0] > before:
            distance, _, _, name = heapq.heappop(self.victims)
            current = name in self.host and -distance == self._next_use(name) and name not in chosen
            if current and name not in self.framed and name not in self.cooling:
                chosen[name] = None
                excess -= self.size(name)
        for name in self.cooling:
            if excess > 0 and name in self.host and name not in self.framed and self._next_use(name) > before:
                excess -= self.size(name) * (name not in chosen)
                chosen[name] = None
        assert excess <= 0 or not must, "ops on the CPU were chosen to fit"
        for name in chosen:
            if excess > 0:
                self._offer(name)
                continue
            if name not in self.disk:  # as early as it can go, so that it is on the disk by now
                self.out[self.host[name]].append(Move(Action.SPILL, name))
                self.disk.add(name)
            self._emit(Action.EVICT, name)
            self._leave(name)
        return excess <= 0
