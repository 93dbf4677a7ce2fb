"""Put into words what a plan does with one tensor, why, and what it could do instead.

The solver decides for whole blocks. The alternatives here are priced for the one tensor, with the rest unchanged.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Op, Phase, Value, value_name
from partitioner.passes.ir.op_info import CAST
from partitioner.passes.schedule.instructions import Action
from partitioner.report.data import Tensor
from partitioner.runtime.spec.errors import format_bytes, format_seconds

WEIGHT, GRADIENT, STATE, ACTIVATION, TEMPORARY, OTHER = range(6)  # positions in `data.KINDS`


@dataclass(eq=False)
class Life:
    """One storage, through all of its versions."""

    number: int
    name: int
    value: Value
    label: str
    module: str = ""
    user: str = ""  # of an activation, the module that read it last
    source: str = ""
    shape: str = ""
    maker: Op | None = None
    role: int | None = None  # its kind, where an op has shown it
    uses: list[tuple[float, float, int]] = field(default_factory=list)  # on the device: start, end, memory level
    moves: Counter[Action] = field(default_factory=Counter)
    phases: set[Phase] = field(default_factory=set)
    home: str = "device"  # where it starts or is made: there, "host" or "disk"
    lasts: bool = False
    recomputed: bool = False
    packed: bool = False
    by_solver: bool = False
    copied: bool = False  # a weight that forward casts
    written: bool = False
    update: Op | None = None
    on_cpu: bool = False  # the CPU works on it

    @property
    def kind(self) -> int:
        if self.value.weight or self.role is not None:
            return WEIGHT if self.value.weight else self.role or WEIGHT
        if self.maker is None:
            only_updated = self.phases == {Phase.UPDATE} and self.written
            return STATE if only_updated else GRADIENT if self.written and Phase.BACKWARD in self.phases else OTHER
        if self.maker.phase is Phase.FORWARD:
            return ACTIVATION
        return (
            GRADIENT
            if self.maker.phase is Phase.BACKWARD and (self.lasts or Phase.UPDATE in self.phases)
            else TEMPORARY
        )


def describe(life: Life, costs: Costs, free_bytes: Callable[[int, int], int], slow: str) -> Tensor:
    """`free_bytes` gives the least of the budget that is free between two memory levels. `slow` is the next tier."""
    words = _Words(life, costs, free_bytes, slow)
    return Tensor(
        value_name(life.name), life.label, life.kind, life.shape, life.value.nbytes, life.source, *words.all()
    )


class _Words:
    """Writes the decision, the reason and the next best choice for one tensor."""

    def __init__(self, life: Life, costs: Costs, free_bytes: Callable[[int, int], int], slow: str) -> None:
        self.life, self.costs, self.slow = life, costs, slow
        self.size = format_bytes(life.value.nbytes)
        gaps = ((after[0] - before[1], before[2], after[2]) for before, after in itertools.pairwise(life.uses))
        self.idle, first, last = max(gaps, default=(0.0, 0, 0))
        self.waits = last > first + 1
        self.lives_away = life.home != "device" or life.on_cpu
        self.free = free_bytes(0, -1) if self.lives_away or life.maker is None else free_bytes(first, last)
        self.one_way = (costs.disk if slow == "disk" else costs.transfer)(life.value.nbytes)
        maker = life.maker
        self.again = costs.device(maker) if maker and maker.replay and maker.phase is Phase.FORWARD else None

    def all(self) -> tuple[str, str, str]:
        life = self.life
        if life.value.lent:
            return "left where it is", "It is one of your plain tensors, which a plan never moves.", "None."
        if life.recomputed:
            cost = format_seconds(self.again or 0.0)
            return "dropped, and recomputed", f"{self._idle()} Its op runs again in {cost}.", self._best(again=False)
        if life.packed:
            how = "in 8 bits" if life.value.dtype.is_floating_point else "as bits"
            return f"saved {how}", f"{self._idle()} Packing it costs two passes over memory.", self._best()
        if self.lives_away:
            return self._away()
        if life.moves:
            where = "disk" if life.moves[Action.WRITE] or life.moves[Action.SPILL] else "host"
            who = "The solver chose this." if life.by_solver else "Memory was short, and it was the one needed last."
            if not life.moves[Action.FETCH] + life.moves[Action.READ]:
                why = (
                    f"The device has no more use for it in this step. Sending it takes {format_seconds(self.one_way)}."
                )
                return f"sent to the {where}", f"{why} {who}", self._keep()
            return f"swapped to the {where} and back", f"{self._idle()} {self._trip()} {who}", self._best(swap=False)
        if not self.waits and life.maker is not None and not life.lasts:
            return "made, used and freed", "Its last use follows at once, so there is nothing to decide.", "None."
        why = f"The budget has room for it, with {format_bytes(self.free)} to spare at the fullest moment."
        if life.update is not None:
            cpu, device = (format_seconds(price(life.update)) for price in (self.costs.cpu, self.costs.device))
            instead = f"Update it on the CPU: {cpu} against {device} here, and {format_seconds(self.one_way)} to cross."
            return "kept and updated on the device", why, instead if self.slow == "host" else self._best(keep=False)
        return "kept on the device", f"{self._idle()} {why}".strip(), self._best(keep=False)

    def _away(self) -> tuple[str, str, str]:
        life, moves = self.life, self.life.moves
        trips = moves[Action.FETCH] + moves[Action.READ]
        times = {1: "once", 2: "twice"}.get(trips, f"{trips} times")
        where = {"disk": "lives on the disk", "host": "lives in host RAM"}.get(life.home, "sent to the host")
        if life.home == "host" and life.maker is not None:
            where = "cast on the CPU" if life.maker.target is CAST else "made on the CPU"
        decision = where + f", fetched {times}" * bool(trips)
        crossings = trips + moves[Action.OFFLOAD] + moves[Action.WRITE]
        why = f"That frees {self.size} of the device"
        if crossings:
            why += f", for {format_seconds(crossings * self.one_way)} of transfers."
        else:
            why += ", and only its 16-bit copy crosses." if life.copied else ", and it never crosses."
        if life.update is not None and life.on_cpu:
            decision += ", and the update runs on the CPU"
            cpu, device = (format_seconds(price(life.update)) for price in (self.costs.cpu, self.costs.device))
            why += f" The update takes {cpu} there, beside the device's work, and would take {device} on the device."
        return decision, why, self._keep()

    def _idle(self) -> str:
        return f"Nothing reads it for {format_seconds(self.idle)}." if self.waits else ""

    def _trip(self) -> str:
        hidden = "fits in that time" if 2 * self.one_way <= self.idle else "does not fit in that time"
        return f"A round trip to the {self.slow} takes {format_seconds(2 * self.one_way)}, which {hidden}."

    def _keep(self) -> str:
        short = self.life.value.size - self.free
        if short > 0:
            return f"Keep it on the device: no time, but {format_bytes(short)} more than is free at the fullest moment."
        spare = f"{format_bytes(self.free)} that the plan leaves for transfers"
        return f"Keep it on the device: that takes no time, but uses {self.size} of the {spare}."

    def _best(self, keep: bool = True, again: bool = True, swap: bool = True) -> str:
        """The fastest of the other choices that fit."""
        options = [(0.0, self._keep())] if keep and self.life.value.size <= self.free else []
        if again and self.again is not None and self.life.maker is not None:
            op = self.life.maker.facts.name
            options.append((self.again, f"Recompute it: {format_seconds(self.again)} for {op}, if its inputs stay."))
        if swap:
            options.append(
                (2 * self.one_way, f"Swap it: {format_seconds(2 * self.one_way)} to the {self.slow} and back.")
            )
        return min(options)[1] if options else self._keep()
