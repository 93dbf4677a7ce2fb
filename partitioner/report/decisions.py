"""Put into words what a plan does with one tensor, why, what it could do instead, and why it does not.

The solver decides for whole blocks. The alternatives here are priced for the one tensor, with the rest unchanged.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from partitioner.passes.constants import MIN_LOSSY_GAIN
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Phase, value_name
from partitioner.passes.ir.op_info import CAST
from partitioner.passes.schedule.instructions import Action, Tier
from partitioner.passes.solver.lossy import ACTIVATIONS8, DELAYED, MASTER8, STATE8, WEIGHT_FORMATS
from partitioner.report.data import Decision, LossyChoice, MemoryChange, MemoryKind, Span, Tensor
from partitioner.report.lives import MOVING_IDLE, Life
from partitioner.report.parts import Setting
from partitioner.runtime.spec.errors import format_bytes, format_seconds
from partitioner.runtime.spec.queues import Queue

_Choice = tuple[str, str]  # a next-best one, and why it lost


class Describer:
    """Describes each storage, against the memory and the transfers of the whole call."""

    def __init__(self, setting: Setting, memory: Sequence[MemoryChange], spans: Sequence[Span]) -> None:
        self.setting, self.costs = setting, Costs(setting.hardware)
        self.slow = "disk" if setting.device == "cpu" else "host"
        device = [change for change in memory if change.tier == Tier.DEVICE]
        self._times = np.array([change.time for change in device])
        self._used = np.cumsum([change.nbytes for change in device], dtype=np.int64)
        rows = (Queue.DISK_IN, Queue.DISK_OUT) if self.slow == "disk" else (Queue.COPY_IN, Queue.COPY_OUT)
        moves = sorted((span.start, span.end - span.start) for span in spans if span.row in rows)
        self._starts, self._moved = np.array([m[0] for m in moves]), np.cumsum([0.0, *(m[1] for m in moves)])
        self._lossy = {option: set(names) for option, names in setting.lasting.items()}

    def free_bytes(self, start: float, end: float) -> int:
        """At the fullest moment between two times, of what plans may use."""
        first, last = np.searchsorted(self._times, (start, end), side="right")
        fullest = int(self._used[max(first - 1, 0) : last].max(initial=0))
        return max(0, self.setting.budget - self.setting.reserve_bytes - fullest)

    def moving_seconds(self, start: float, end: float) -> float:
        """Of the transfers, both ways, that begin between two times."""
        first, last = np.searchsorted(self._starts, (start, end))
        return float(self._moved[last] - self._moved[first])

    def tensor(self, lives: Sequence[Life]) -> Tensor:
        known = max(lives, key=lambda life: (life.role is not None, life.kind is not MemoryKind.IDLE))
        kind, title = min(life.kind for life in lives), _title(known)
        alike: dict[str, list[Decision]] = {}
        for decision in (_Words(life, self).decision() for life in lives):
            alike.setdefault(decision.what, []).append(decision)
        decisions = [each[-1] for each in alike.values()]
        for decision, each in zip(decisions, alike.values(), strict=True):
            decision.scope = " and ".join(dict.fromkeys(one.scope for one in each)) * (len(alike) > 1)
        shape, source = (next(filter(None, (getattr(life, f) for life in lives)), "") for f in ("shape", "source"))
        facts = value_name(lives[0].name), known.label, title, kind, shape, known.value.nbytes, source
        division = self.setting.divisions.get(known.label.partition(" (")[0], "") if kind <= MemoryKind.STATE else ""
        aliases = sorted({f"{module}.{known.label.rpartition('.')[2]}" for life in lives for module in life.sharers})
        lossy = next(filter(None, map(self._lossy_choice, lives[::-1])), None)
        return Tensor(*facts, decisions, lossy, division, aliases)

    def _lossy_choice(self, life: Life) -> LossyChoice | None:
        value, owner = life.value, life.label.partition(" (")[0]
        if life.packed_bytes and value.dtype.is_floating_point:
            option, whole, held = ACTIVATIONS8, value.nbytes, life.packed_bytes
        elif value.coding is not None:
            options = (
                [o for o in (*WEIGHT_FORMATS, MASTER8) if owner in self._lossy.get(o, ())] if value.weight else [STATE8]
            )
            if not options or owner not in self._lossy.get(options[0], ()):  # the user's own optimizer coded it
                return None
            option, whole, held = options[0], value.exact.nbytes, value.nbytes
        elif value.weight and life.maker is None and owner in self._lossy.get(DELAYED, ()):
            option, whole, held = DELAYED, 0, 0
        else:
            return None
        if option == DELAYED:
            effect = "Its update runs beside the next step, which still sees the weights from before."
        else:
            effect = f"It takes {format_bytes(held)} in place of {format_bytes(whole)}."
            if life.moving_seconds:
                effect += f" That saves its transfers {format_seconds(life.moving_seconds * (whole / held - 1))}."
        allowed = f"You allowed it, and an option is taken only if it makes the step {MIN_LOSSY_GAIN:.0%} faster."
        why = "You required it, with keep." if self.setting.keeps(option, owner) else allowed
        return LossyChoice(option, whole - held, f"{effect} {why}")


def _title(life: Life) -> str:
    if life.label and (life.role is not None or (life.value.weight and life.maker is None)):
        return life.label
    op = life.maker or life.reader
    if op is None:
        return f"{life.label or 'the step'}: a value that an earlier schedule left"
    where = life.label or life.module or op.module or op.source or "the step"
    what = "an input" if life.maker is None else "the result"
    return f"{where}: {what} of {op.facts.name}" + " in backward" * (op.phase is Phase.BACKWARD)


class _Words:
    """Writes the decision for one tensor in one micro-batch."""

    def __init__(self, life: Life, call: Describer) -> None:
        self.life, self.call, self.slow, costs = life, call, call.slow, call.costs
        self.size = format_bytes(life.value.nbytes)
        gaps = ((b[0] - a[1], a[1], b[0], b[2] - a[2]) for a, b in itertools.pairwise(life.uses))
        self.idle, start, end, ops = max(gaps, default=(0.0, 0.0, 0.0, 0))
        self.waits, self.window = ops > 1, (start, end)
        self.lives_away = life.home != "device" or life.on_cpu
        self.one_way = (costs.disk if self.slow == "disk" else costs.transfer)(life.value.nbytes)
        maker = life.maker
        self.again = costs.device(maker) if maker and maker.replay and maker.phase is Phase.FORWARD else None

    @property
    def free(self) -> int:
        always = self.lives_away or self.life.maker is None or not self.waits
        return self.call.free_bytes(*((0.0, np.inf) if always else self.window))

    def decision(self) -> Decision:
        what, reason, *other = self._choose()
        return Decision(self.life.scope, what, " ".join(reason.split()), *other)

    def _choose(self) -> tuple[str, ...]:
        life = self.life
        if life.value.lent:
            return "left where it is", "It is one of your plain tensors, which a plan never moves."
        if life.kind is MemoryKind.IDLE and life.scope == MOVING_IDLE:
            return "moved off the device", f"The next schedule needs its room, and not it. {self._transfers()}"
        if life.repeated_seconds:
            reason = f"{self._idle()} Its op runs again in {format_seconds(life.repeated_seconds)}."
            return "dropped, and recomputed", reason, *self._instead(life.repeated_seconds, again=False)
        if life.packed_bytes:
            how = "in 8 bits" if life.value.dtype.is_floating_point else "as bits"
            reason = f"{self._idle()} Packing it costs two passes over memory. {self._transfers()}"
            return f"saved {how}", reason, *self._instead(life.stalled_seconds)
        if self.lives_away:
            return self._away()
        if life.moves:
            where = "disk" if life.moves[Action.WRITE] or life.moves[Action.SPILL] else "host"
            who = (
                f"The solver chose to free its {self.size}."
                if life.by_solver
                else "Memory was short, and it was the one needed last."
            )
            if not life.moves[Action.FETCH] + life.moves[Action.READ]:
                reason = f"The device has no more use for it in this micro-batch. {self._transfers()} {who}"
                return f"sent to the {where}{self._update()}", reason, *self._keep()
            reason, other = f"{self._idle()} {self._transfers()} {who}", self._instead(life.stalled_seconds, swap=False)
            return f"swapped to the {where} and back{self._update()}", reason, *other
        if not self.waits and life.maker is not None and not life.lasts:
            return "made, used and freed", "Its last use follows at once, so there is nothing to decide."
        reason = f"The budget has room for it, with {format_bytes(self.free)} to spare at the fullest moment."
        if life.update is None:
            return "kept on the device", f"{self._idle()} {reason}", *self._instead(None)
        if self.slow != "host":
            return "kept and updated on the device", reason, *self._instead(None)
        cpu, device, cross = map(format_seconds, (life.update.cpu_seconds, life.update.device_seconds, self.one_way))
        lost = f"That takes {cpu} against {device} here, and {cross} to cross, and the plan does not need the room."
        return "kept and updated on the device", reason, "Update it on the CPU.", lost

    def _away(self) -> tuple[str, ...]:
        life = self.life
        trips = round((life.moves[Action.FETCH] + life.moves[Action.READ]) / max(life.value.nbytes, 1), 1)
        times = {1: "once", 2: "twice"}.get(trips, f"{trips:g} times")  # type: ignore[call-overload]
        where = {"disk": "lives on the disk", "host": "lives in host RAM"}.get(life.home, "sent to the host")
        if life.home == "host" and life.maker is not None:
            where = "cast on the CPU" if life.maker.target is CAST else "made on the CPU"
        never = "Only its 16-bit copy crosses." if life.copied else "It never crosses."
        reason = f"That frees {self.size} of the device. {self._transfers() or never}"
        if life.update is not None and self.slow == "host":
            cpu, device = map(format_seconds, (life.update.cpu_seconds, life.update.device_seconds))
            if life.update.on_cpu:
                reason += f" The update takes {cpu} there, beside the device's work, and would take {device} on it."
            else:
                reason += f" The update takes {device} on the device, and would take {cpu} on the CPU."
        return where + f", fetched {times}" * bool(trips) + self._update(), reason, *self._keep()

    def _update(self) -> str:
        if (update := self.life.update) is None:
            return ""
        tiles = f" in {update.pieces} tiles" * (update.pieces > 1)
        return f", and the update runs on the {'CPU' if update.on_cpu else 'device'}{tiles}"

    def _idle(self) -> str:
        return f"Nothing reads it for {format_seconds(self.idle)}." if self.waits else ""

    def _transfers(self) -> str:
        return f"Its transfers take {format_seconds(self.life.moving_seconds)}." if self.life.moves else ""

    def _keep(self, cost: float | None = None) -> _Choice:
        """`cost` is the device's time that keeping it would save."""
        cost, free = self.life.stalled_seconds if cost is None else cost, self.free
        gain = f"It would save the device {format_seconds(cost)}" if cost else "The device never waits for it"
        if (short := self.life.value.size - free) > 0:
            lost = f"it needs {format_bytes(short)} more than is free at the fullest moment"
        else:
            lost = f"it would take {self.size} of the {format_bytes(free)} that the plan leaves for transfers"
        return "Keep it on the device.", f"{gain}, {'but' if cost else 'and'} {lost}."

    def _instead(self, cost: float | None, again: bool = True, swap: bool = True) -> _Choice:
        """The fastest of the other choices that fit. What was chosen costs the device `cost`, or None if it is kept."""
        if cost is not None and self.life.value.size <= self.free:
            return self._keep(cost)
        lost_time = format_seconds(cost) if cost else "no time"
        now = "keeping it takes no time" if cost is None else f"the choice that was made costs the device {lost_time}"
        options = []
        if again and self.again is not None and self.life.maker is not None:
            lost = f"Its {self.life.maker.facts.name} takes {format_seconds(self.again)} and needs its inputs kept"
            options.append((self.again, "Recompute it.", f"{lost}, and {now}."))
        if swap:
            lost = f"The round trip takes {format_seconds(2 * self.one_way)}"
            if cost is not None and self.waits:
                others = format_seconds(self.call.moving_seconds(*self.window))
                lost += f", on top of {others} of other transfers in the {format_seconds(self.idle)} that it waits"
            options.append((2 * self.one_way, f"Swap it to the {self.slow} and back.", f"{lost}, and {now}."))
        return min(options)[1:] if options else self._keep(cost)
