"""What a call was predicted to do, and what it was measured to do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from partitioner.passes.instructions import ROUTES, Action, Move
from partitioner.passes.ir import Phase
from partitioner.passes.pipeline import Compiled
from partitioner.passes.precision import ACTIVATIONS8
from partitioner.passes.tiles import open_windows
from partitioner.runtime.errors import format_bytes
from partitioner.runtime.kernels.packing import quantize
from partitioner.runtime.kernels.pieces import label_weight
from partitioner.runtime.kernels.updates import adam, sgd

NAMES_SHOWN = 3


@dataclass
class Stats:
    """Measured, never predicted."""

    peak_bytes: int = 0  # the highest so far
    host_peak_bytes: int = 0
    bytes_to_device: int = 0  # in the latest call
    bytes_to_host: int = 0
    plans_built: int = 0


class Part(NamedTuple):
    """One schedule of a call, and the memory that others held while it ran."""

    compiled: Compiled
    other_bytes: int
    other_host_bytes: int


class Plan:
    """The schedules of one call: one per micro-batch, and one more per sync."""

    def __init__(
        self,
        parts: Sequence[Part],
        budget: int,
        device: str,
        hardware: str,
        notes: Sequence[str],
        lasting: Mapping[str, Sequence[str]],
    ):
        self._parts, self._lasting = tuple(parts), lasting
        self._budget, self._device, self._hardware, self._notes = budget, device, hardware, tuple(notes)

    @property
    def lossy(self) -> dict[str, list[str]]:
        """Each lossy option in use, with its parameters' names or, for activations, the modules'. `keep` takes it."""
        programs = [part.compiled.schedule.program for part in self._parts]
        packed = (p.values[step.op.reads[0]] for p in programs for step in p.steps if step.op.target is quantize)
        modules = list(dict.fromkeys(value.label for value in packed if value.dtype.is_floating_point))
        return {option: list(names) for option, names in {**self._lasting, ACTIVATIONS8: modules}.items() if names}

    @property
    def peak_bytes(self) -> int:
        return max((p.compiled.footprint.peak_bytes + p.other_bytes for p in self._parts), default=0)

    @property
    def host_peak_bytes(self) -> int:
        return max((p.compiled.footprint.host_peak_bytes + p.other_host_bytes for p in self._parts), default=0)

    @property
    def seconds(self) -> float:
        """Modelled, for the hardware profile. It leaves out the time to record the step's Python."""
        return sum(part.compiled.seconds for part in self._parts)

    @property
    def lower_bound_seconds(self) -> float:
        return sum(part.compiled.lower_bound_seconds for part in self._parts)

    @property
    def source(self) -> str:
        """The generated Python. Its text may change in any release."""
        count = len(self._parts)
        return "\n\n".join(f"# Schedule {i} of {count}\n{p.compiled.code.source}" for i, p in enumerate(self._parts, 1))

    def _tally(self) -> Counter[str]:
        tally: Counter[str] = Counter()
        for compiled, *_ in self._parts:
            program = compiled.schedule.program
            tally["solved"] += compiled.solved
            weights = {name for name, value in program.values.items() if value.weight}
            for step in program.steps:
                op = step.op
                tally["tiled"] += op.target is open_windows
                tally["chunked"] += op.target is label_weight
                if op.index >= 0 and op.completes:
                    on_cpu = step.host and op.movable
                    tally["recomputed" if step.again else "cpu ops" if on_cpu else "device ops"] += 1
                if op.target in (adam, sgd):
                    tally["cpu updates" if step.host else "device updates"] += op.refs[0].layout.numel
                if op.target is quantize:
                    value = program.values[op.reads[0]]
                    tally["quantized" if value.dtype.is_floating_point else "masks"] += value.nbytes
                if op.phase is Phase.FORWARD and step.host and op.facts.name == "_to_copy":
                    weights.update(op.fresh)
            fetched: Counter[int] = Counter()
            for move in compiled.schedule.instructions:
                if isinstance(move, Move) and move.action in ROUTES:
                    nbytes = program.values[move.value].nbytes
                    tally[move.action.value] += nbytes
                    fetched[move.value] += (arrives := move.action in (Action.FETCH, Action.READ))
                    if move.value in weights and arrives and fetched[move.value] == 2:
                        tally["streamed"] += nbytes
        return tally

    def __str__(self) -> str:
        tally, count = self._tally(), len(self._parts)
        planner = "the solver" if tally["solved"] else "the linear-time planner"
        rows = {
            "device peak": f"{format_bytes(self.peak_bytes)} of {format_bytes(self._budget)}, predicted",
            "host peak": f"{format_bytes(self.host_peak_bytes)}, predicted",
            "time": f"{self.seconds * 1e3:.2f} ms, modelled for {self._hardware} "
            f"(lower bound {self.lower_bound_seconds * 1e3:.2f} ms)",
            "ops": f"{tally['device ops']} on the device, {tally['cpu ops']} on the CPU, "
            f"{tally['recomputed']} recomputed",
            "link": f"{format_bytes(tally['fetch'])} to the device, {format_bytes(tally['offload'])} to the host",
        }
        if self._device == "cpu":
            del rows["host peak"], rows["link"]
        if on_disk := max((part.compiled.footprint.disk_peak_bytes for part in self._parts), default=0):
            read, written = (format_bytes(tally[a] + tally[b]) for a, b in (("read", "load"), ("write", "spill")))
            rows["disk"] = f"{read} read, {written} written, {format_bytes(on_disk)} held at most"
        if tally["chunked"] or tally["tiled"]:
            rows["in pieces"] = f"{tally['chunked']} of the losses in chunks, {tally['tiled']} of the ops in tiles"
        if tally["cpu updates"] or tally["device updates"]:
            rows["update"] = (
                f"{tally['device updates']:,} parameters on the device, {tally['cpu updates']:,} on the CPU"
            )
        if tally["streamed"]:
            rows["streamed"] = f"{format_bytes(tally['streamed'])} of weights, fetched again for backward"
        if tally["masks"]:
            rows["masks"] = f"{format_bytes(tally['masks'])} saved as bits"
        for option, names in self.lossy.items():
            more = f" and {len(names) - NAMES_SHOWN} more, in plan.lossy" if len(names) > NAMES_SHOWN else ""
            rows[option] = f"lossy, for {', '.join(name or 'the step itself' for name in names[:NAMES_SHOWN])}{more}"
        if tally["quantized"]:
            rows[ACTIVATIONS8] += f" ({format_bytes(tally['quantized'])} saved in 8 bits)"
        lines = [f"Plan for {self._device}: {count} schedule{'s' * (count != 1)}, from {planner}"]
        lines += [f"  {name:14} {text}" for name, text in rows.items()]
        return "\n".join(lines + [f"  note: {note}" for note in self._notes])

    __repr__ = __str__
