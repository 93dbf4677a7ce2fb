"""The few lines that a plan prints."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from partitioner.passes.cost.model import Costs, sent_bytes
from partitioner.passes.ir.graph import Graph, Phase
from partitioner.passes.ir.op_info import CAST
from partitioner.passes.ir.program import ByExpert
from partitioner.passes.rewrites.optimizer_step import rewrite
from partitioner.passes.schedule.instructions import ROUTES, Action, Move
from partitioner.passes.schedule.residency import NEVER
from partitioner.passes.solver.lossy import ACTIVATIONS8
from partitioner.passes.solver.variants import Forms
from partitioner.passes.tiling.frames import open_windows
from partitioner.report.data import Summary
from partitioner.report.parts import Part, Setting
from partitioner.runtime.spec.errors import format_bytes, format_seconds
from partitioner.runtime.spec.mesh import DIGITS
from partitioner.runtime.spec.ops import STARTS, adam, fused, label_weight, quantize, sgd
from partitioner.runtime.spec.updates import GRAD

NAMES_SHOWN = 3


def tally(parts: Sequence[Part]) -> Counter[str]:
    total: Counter[str] = Counter()
    times: Counter[int] = Counter()
    for part in parts:
        times[id(part.compiled)] += part.repeats
    for key, part in {id(part.compiled): part for part in parts}.items():
        total.update({name: count * times[key] for name, count in _count(part).items()})
    return total


def _count(part: Part) -> Counter[str]:
    program, policy = part.compiled.schedule.program, part.compiled.policy
    counts = Counter(solved=int(policy.solved or (policy.windows and policy.placed)), stretches=len(program.stretches))
    traffic = part.compiled.schedule.traffic(Costs(part.compiled.hardware))
    cut = (one for one in program.expansions if type(one.choices[0]) is not ByExpert)
    counts.update(tiled=sum(any(op.target is open_windows for op in one.pieces) for one in cut), routed=len(traffic))
    for (action, _), nbytes in (pair for each in traffic.values() for pair in each.moves.items()):
        counts.update({action.value: nbytes, "of experts": nbytes})
    for stretch in program.stretches:  # but for the last, which one of the steps completes
        counts.update("recomputed" if step.again else "device ops" for step in stretch[:-1])
    weights = {name for name, value in program.values.items() if value.weight}
    ran: set[int] = set()
    for step in program.steps:
        op = step.op
        counts["chunked"] += op.target is label_weight
        if op.target in STARTS:
            counts.update({"sent": sent_bytes(op), f"sent {op.args[0].name}": sent_bytes(op), "collectives": 1})
        if op.target is fused:
            count, again = len(op.args[0].nodes), len(ran.intersection(op.completes))
            counts.update({"regions": 1, "fused": count, "recomputed": again, "device ops": count - again})
        elif op.index >= 0 and op.completes:
            counts["recomputed" if step.again else "cpu ops" if step.host and op.movable else "device ops"] += 1
        ran.update(op.completes)
        if op.target in (adam, sgd):
            counts["cpu updates" if step.host else "device updates"] += op.args[GRAD].layout.numel
        if op.target is quantize:
            value = program.values[op.reads[0]]
            counts["quantized" if value.dtype.is_floating_point else "masks"] += value.nbytes
        if op.phase is Phase.FORWARD and step.host and op.target is CAST:
            weights.update(op.fresh)
    fetched: Counter[int] = Counter()
    for move in part.compiled.schedule.instructions:
        if isinstance(move, Move) and move.action in ROUTES:
            nbytes = program.values[move.value].moved_bytes
            counts[move.action.value] += nbytes
            fetched[move.value] += (arrives := move.action in (Action.FETCH, Action.READ))
            if move.value in weights and arrives and fetched[move.value] == 2:
                counts["streamed"] += nbytes
    return counts


def _lossy(parts: Sequence[Part], setting: Setting) -> dict[str, list[str]]:
    programs = dict.fromkeys(part.compiled.schedule.program for part in parts)
    packed = (p.values[step.op.reads[0]] for p in programs for step in p.steps if step.op.target is quantize)
    modules = list(dict.fromkeys(value.label for value in packed if value.dtype.is_floating_point))
    return {option: list(names) for option, names in {**setting.lasting, ACTIVATIONS8: modules}.items() if names}


class Totals(NamedTuple):
    """The figures that are quick to work out."""

    peak_bytes: int
    host_peak_bytes: int
    disk_peak_bytes: int
    seconds: float
    lossy: dict[str, list[str]]


def totals(parts: Sequence[Part], setting: Setting) -> Totals:
    return Totals(
        max(
            (p.compiled.footprint.peak_bytes + p.compiled.schedule.busy_bytes + p.other_bytes for p in parts), default=0
        ),
        max((p.compiled.footprint.host_peak_bytes + p.other_host_bytes for p in parts), default=0),
        max((p.compiled.footprint.disk_peak_bytes + p.other_disk_bytes for p in parts), default=0),
        sum(p.seconds * p.repeats for p in parts) + setting.bubble_seconds,
        _lossy(parts, setting),
    )


def lower_bound(parts: Sequence[Part], setting: Setting) -> float:
    """A micro-batch that ran as several schedules is bounded whole, or if its end is unknown by its kernels alone."""
    room, counts, total = setting.budget - setting.reserve_bytes, Counter(part.unit for part in parts), 0.0
    ended = {part.unit for part in parts if part.whole is not None}
    for part in parts:
        if counts[part.unit] == 1 and part.unit in ended:
            total += part.compiled.lower_bound_seconds(room, part.recording_seconds) * part.repeats
        elif part.whole is not None:
            recording = sum(each.recording_seconds for each in parts if each.unit == part.unit)
            total += part.compiled.lower_bound_seconds(room, recording, functools.partial(_whole_forms, part))
        elif part.unit not in ended:
            total += part.compiled.lower_bound_seconds(NEVER, part.recording_seconds)
    return total


def _whole_forms(part: Part) -> Sequence[Graph]:
    return [*Forms(rewrite(part.whole_graph()), part.compiled.host_room).graphs.values()]


def summarize(parts: Sequence[Part], setting: Setting, alternatives: Mapping[str, object]) -> Summary:
    counts, count = tally(parts), sum(part.repeats for part in parts)
    peak, host_peak, on_disk, seconds, lossy = totals(parts, setting)
    bound = lower_bound(parts, setting)
    rows = {
        "device peak": f"{format_bytes(peak)} of {format_bytes(setting.budget)}, predicted",
        "host peak": f"{format_bytes(host_peak)}, predicted",
        "time": f"{format_seconds(seconds)}, modelled for {setting.hardware.name} "
        f"(lower bound {format_seconds(bound)})",
        "ops": f"{counts['device ops']} on the device, {counts['cpu ops']} on the CPU, "
        f"{counts['recomputed']} recomputed",
        "link": f"{format_bytes(counts['fetch'])} to the device, {format_bytes(counts['offload'])} to the host",
    }
    if setting.device == "cpu":
        del rows["host peak"], rows["link"]
    if free := min(setting.reserve_bytes, setting.budget - peak):
        purpose = "plans, and kernels' code and scratch" if setting.device == "cpu" else "the holes between tensors"
        rows["left free"] = f"{format_bytes(free)} for {purpose}"
        if setting.headroom_bytes:
            rows["left free"] += f", of which {format_bytes(setting.headroom_bytes)} since the allocator ran short"
    if on_disk:
        read, written = (format_bytes(counts[a] + counts[b]) for a, b in (("read", "load"), ("write", "spill")))
        rows["disk"] = f"{read} read, {written} written, {format_bytes(on_disk)} held at most"
    if counts["routed"]:
        busy = max(part.compiled.schedule.busy_bytes for part in parts)
        rows["by expert"] = (
            f"{counts['routed']} products move only the experts that have tokens: {format_bytes(counts['of experts'])} "
            f"if routing is even. The busiest stay, in up to {format_bytes(busy)}"
        )
    rows |= dict(setting.layout)
    if setting.bubble_seconds:
        rows["bubble"] = f"{format_seconds(setting.bubble_seconds)} of that time waiting for other stages"
    if counts["collectives"]:
        counts["sent pipeline"] += counts["sent forward"]
        axes = ", ".join(f"{axis} {format_bytes(counts[f'sent {axis}'])}" for axis in DIGITS if counts[f"sent {axis}"])
        rows["network"] = (
            f"{format_bytes(counts['sent'])} sent in {counts['collectives']} collectives ({axes or 'none'})"
        )
    rows |= _techniques(counts, lossy)
    if lines := list(dict.fromkeys(sync.line for part in parts for sync in part.syncs)):
        rows["syncs"] = f"{sum(len(part.syncs) * part.repeats for part in parts)}, at {_some(lines)}"
    rows |= {name: f"{other}, modelled" for name, other in alternatives.items()}
    planner = "the solver" if counts["solved"] else "the linear-time planner"
    heading = f"Plan for {setting.device}: {count} schedule{'s' * (count != 1)}, from {planner}"
    figures = peak, host_peak, on_disk, seconds, bound, setting.budget, setting.device, setting.hardware.name
    return Summary(*figures, lossy, heading, list(rows.items()), list(setting.notes), counts["sent"])


def _some(names: Sequence[str], where: str = "") -> str:
    more = f" and {len(names) - NAMES_SHOWN} more{where}" if len(names) > NAMES_SHOWN else ""
    return ", ".join(name or "the step itself" for name in names[:NAMES_SHOWN]) + more


def _techniques(counts: Counter[str], lossy: dict[str, list[str]]) -> dict[str, str]:
    rows = {}
    if counts["chunked"] or counts["tiled"]:
        rows["in pieces"] = f"{counts['chunked']} of the losses in chunks, {counts['tiled']} of the ops in tiles"
    if counts["stretches"]:
        rows["in windows"] = f"{counts['stretches']} stretches of ops, each a window of rows at a time"
    if counts["regions"]:
        rows["fused"] = f"{counts['fused']} ops in {counts['regions']} regions"
    if counts["cpu updates"] or counts["device updates"]:
        rows["update"] = f"{counts['device updates']:,} parameters on the device, {counts['cpu updates']:,} on the CPU"
    if counts["streamed"]:
        rows["streamed"] = f"{format_bytes(counts['streamed'])} of weights, fetched again for backward"
    if counts["masks"]:
        rows["masks"] = f"{format_bytes(counts['masks'])} saved as bits"
    rows |= {option: f"lossy, for {_some(names, ', in plan.lossy')}" for option, names in lossy.items()}
    if counts["quantized"]:
        rows[ACTIVATIONS8] += f" ({format_bytes(counts['quantized'])} saved in 8 bits)"
    return rows
