"""The cost model: an op takes a launch, its arithmetic and its memory traffic, each at the profile's rate.

Where a profile has measured times for a kind of op, they replace it.
"""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch.utils import flop_counter

from partitioner.passes.constants import (
    ATTENTION_EFFICIENCY,
    DISK_INTERFERENCE,
    GATHER_PASSES,
    JOB_ISSUES,
    SORT_PASSES,
    TF32_SHARE,
    THREAD_FLOPS,
    TRANSFER_ISSUES,
    USUAL_THREADS,
)
from partitioner.passes.cost.hardware import Curve, Hardware, Links
from partitioner.passes.ir.graph import Graph, Op, Value
from partitioner.passes.ir.grouped import Grouped, grouped
from partitioner.passes.ir.op_table import Flops, Groups, Traffic
from partitioner.passes.tiling.chunks import CHUNK_COUNTS
from partitioner.runtime.spec import ops
from partitioner.runtime.spec.boxes import count_runs, is_gathered
from partitioner.runtime.spec.flags import Flags
from partitioner.runtime.spec.mesh import Channel
from partitioner.runtime.spec.ops import adam, fused, sgd
from partitioner.runtime.spec.tensor_layout import TensorLayout

_Size = TypeVar("_Size", int, float)

# Where an update cannot take one pass it takes eager's: so many kernels, over so many parameter-sized arrays.
_EAGER_UPDATES: dict[Any, tuple[int, int]] = {adam: (8, 21), sgd: (3, 8)}


def _matmul(op: Op) -> float:
    left, right = (ref.layout for ref in op.operands[-2:])
    return 2.0 * left.numel * right.shape[-1]


def _convolution(op: Op) -> float:
    forward = not op.facts.backward
    source, weight = (ref.layout for ref in (op.refs[:2] if forward else op.refs[1:3]))
    output = op.outputs[0] if forward and op.fresh else op.refs[-forward]
    assert output is not None
    products = (source if op.argument("transposed") else output.layout).numel * math.prod(weight.shape[1:])
    return 2.0 * products * (1 if forward else sum(op.argument("output_mask")[:2]))


def _attention(op: Op) -> float:
    backward = op.facts.backward
    query, key = (ref.layout for ref in op.refs[backward : backward + 2])
    scores = key.shape[-2] / (2 if op.argument("is_causal") else 1)  # masked blocks are skipped
    return 2.0 * query.numel * scores * (5 if backward else 2)  # matmuls of that size


def _by_pytorch(op: Op) -> float:
    formula = flop_counter.flop_registry.get(getattr(op.target, "overloadpacket", None))
    if formula is None:
        return 0.0
    try:
        return op.evaluate(formula, out_val=list(op.outputs) if len(op.outputs) > 1 else next(iter(op.outputs), None))
    except Exception:  # it wants values, as for sequences of unequal length. The op is then priced by its traffic.
        return 0.0


def _grouped(op: Op) -> float:
    """Each row meets one group's matrix. Where the groups part the shared dimension, each has a result of its own."""
    if (group := grouped(op)) is not None:
        return 2.0 * group.rows * math.prod(group.stacks[0].view.shape[1:])
    left, right = (ref.layout for ref in op.refs[:2])
    one = 2.0 * right.numel * left.shape[-2] if len(right.shape) == 2 else 2.0 * left.numel * right.shape[-1]
    return one * (2 if op.facts.groups is Groups.BOTH_GRADIENTS else 1)


def _grouped_bytes(op: Op, group: Grouped) -> int:
    """Only the experts that have rows are read. A coded one is also written and read again, decoded."""
    others = (*group.factors, *(() if group.gradients else op.outputs))
    each = ((one.experts, one.matrix.nbytes + 2 * one.matrix.view.end_bytes * bool(one.coded)) for one in group.stacks)
    stacks = sum(itertools.starmap(operator.mul, each)) * (1 if group.gradients else group.share_with_over(0))
    return round(sum(ref.layout.touched_bytes for ref in others if ref) * group.filled + stacks)


_FLOPS = {
    Flops.GROUPED: _grouped,
    Flops.PYTORCH: _by_pytorch,
    Flops.MATMUL: _matmul,
    Flops.CONVOLUTION: _convolution,
    Flops.ATTENTION: _attention,
}


def flops(op: Op) -> float:
    rule = op.facts.flops
    return op.evaluate(rule) if callable(rule) else _FLOPS[rule](op)


def moved_bytes(op: Op) -> int:
    rule = op.facts.traffic
    if rule is Traffic.NONE:
        return 0
    if rule is Traffic.GROUPED and (group := grouped(op)) is not None:
        return _grouped_bytes(op, group)
    written, operands = {old for old, _ in op.writes}, op.operands
    read = sum(ref.layout.touched_bytes * (2 if ref.value in written else 1) for ref in operands)
    made = sum(ref.layout.touched_bytes for ref in (*op.outputs, *op.refs[len(operands) :]) if ref is not None)
    if op.target is fused:  # its last result is scratch
        return read + made - int(op.args[0].scratch_bytes)
    if rule is Traffic.LOOKUP:
        return 2 * made
    if rule is Traffic.LABELS:  # it reads one element of each row
        return 2 * op.refs[1].layout.touched_bytes if len(op.refs) > 1 else read
    if rule is Traffic.ADDED_ROWS:
        return 3 * max(ref.layout.touched_bytes for ref in op.refs[1:])
    return made if rule is Traffic.RESULTS else (read + made) * (SORT_PASSES if rule is Traffic.SORTED else 1)


def eager_update_seconds(op: Op, hardware: Hardware) -> float:
    kernels, arrays = _EAGER_UPDATES[op.target]
    return (
        kernels * hardware.kernel_seconds + arrays * op.refs[0].layout.touched_bytes / hardware.memory_bytes_per_second
    )


def _flops_per_second(op: Op, hardware: Hardware) -> float:
    itemsize = op.refs[0].layout.dtype.itemsize if op.refs else 4
    if itemsize <= 2:
        return hardware.flops16
    flags = op.flags and Flags(*op.flags)
    precision = flags and (flags.cudnn_conv if op.facts.flops is Flops.CONVOLUTION else flags.cuda_matmul)
    tf32 = itemsize == 4 and precision == "tf32" and hardware.kind == "gpu" and hardware.capability >= 8
    return max(hardware.flops32, TF32_SHARE * hardware.flops16 * tf32)


def roofline(op: Op, hardware: Hardware) -> tuple[float, float]:
    """Seconds for an op's arithmetic, and for its memory traffic and launches."""
    if op.facts.update and op.scratch and not (hardware.fuses and op.refs[0].layout.dtype.itemsize == 4):
        return 0.0, eager_update_seconds(op, hardware) - hardware.kernel_seconds
    arithmetic = flops(op)
    if arithmetic:
        arithmetic /= _flops_per_second(op, hardware)
        arithmetic /= ATTENTION_EFFICIENCY if op.facts.flops is Flops.ATTENTION else 1
    return arithmetic, moved_bytes(op) / hardware.memory_bytes_per_second


def kinds_of(op: Op, arithmetic: bool) -> tuple[str, str]:
    """The names under which its measured times are kept: its own, and that of all ops like it."""
    layouts = [ref.layout for ref in (*op.refs, *op.outputs[: -1 if op.target is fused else None]) if ref is not None]
    main = max(layouts, key=lambda layout: layout.numel, default=None)
    if main is None:
        return op.facts.name, "other"
    large = (layout for layout in layouts if layout.numel == main.numel)
    strided = not arithmetic and any(
        not layout.dense or not layout.same_order(main) for layout in large if layout.shape == main.shape
    )
    dtype = str(main.dtype).removeprefix("torch.")
    name = op.facts.name.removeprefix("_foreach_")
    return f"{name} {dtype}{' strided' * strided}", f"arithmetic {dtype}" if arithmetic else "other"


def kernel_seconds(op: Op, hardware: Hardware, at_best_rate: bool = False) -> float:
    """By measured times an op's pieces can be quicker than the whole, but none beats the `best_rate` of its kind."""
    if op.inner:  # each chunk launches every kernel, and passes over the projection and its gradient
        each = len(op.inner) * hardware.issue_seconds + moved_bytes(op) / hardware.memory_bytes_per_second
        return sum(kernel_seconds(inner, hardware) for inner in op.inner) + CHUNK_COUNTS[0] * each
    arithmetic, traffic = roofline(op, hardware)
    curves = (hardware.ops.get(kind) for kind in kinds_of(op, arithmetic > 0)) if hardware.ops else ()
    curve, work = next(filter(None, curves), None), hardware.kernel_seconds + arithmetic + traffic
    if op.facts.groups not in (None, Groups.STACKED) and (group := grouped(op)) is not None:  # a loop in Python
        launches = group.experts * group.share_with_over(0) * (2 + any(stack.coded for stack in group.stacks))
        work = max(work, launches * hardware.issue_seconds)
    if curve and at_best_rate:
        return work * min(measured / modelled for modelled, measured in curve)
    return _along(curve, work) if curve else work


def _along(curve: Curve, work: float) -> float:
    """Straight between the points, and in proportion beyond them."""
    after = bisect.bisect(curve, (work, 0.0))
    (x0, y0), (x1, y1) = curve[max(after - 1, 0)], curve[min(after, len(curve) - 1)]
    return work * y0 / x0 if x0 == x1 else y0 + (y1 - y0) * (work - x0) / (x1 - x0)


def cpu_seconds(op: Op, hardware: Hardware) -> float:
    return hardware.cpu_job_seconds + moved_bytes(op) / hardware.cpu_bytes_per_second


def transfer_seconds(nbytes: int, hardware: Hardware) -> float:
    return hardware.link_latency_seconds + nbytes / hardware.link_bytes_per_second


def usual(sizes: Iterable[_Size]) -> _Size | int:
    """Half of the total is in sizes of at least this, and half in sizes of at most this."""
    ordered: list[_Size] = sorted(sizes)
    return ordered[bisect.bisect_left([*itertools.accumulate(ordered)], sum(ordered) / 2)] if ordered else 0


def sent_bytes(op: Op) -> int:
    """By this process, for an op that starts a collective."""
    if op.target is ops.all_to_all:
        return int(sum(op.args[1]) - op.args[1][op.args[0].position]) * op.refs[0].layout.dtype.itemsize
    if op.target in (ops.to_owners, ops.from_owners):  # if routing is even
        own = op.args[2] if op.target is ops.to_owners else op.outputs[0]
        return int(own.layout.touched_bytes * (1 - 1 / op.args[0].size)) if own else 0
    results = [ref.layout.touched_bytes for ref in op.outputs if ref is not None]
    return _ring_bytes(op.target, op.args[0], sum(ref.layout.touched_bytes for ref in op.refs), results)


def link_speed(channel: Channel, links: Links) -> float:
    """Each device of a machine is in some such group at the same time, and those groups share the machine's link."""
    if channel.span <= links.per_node:
        return links.within_node
    return min(links.within_node, links.between_nodes / min(channel.span // channel.size, links.per_node))


def network_seconds(op: Op, links: Links) -> float:
    channel, rounds = op.args[0], 1
    speed = link_speed(channel, links)
    if op.target is ops.receive:
        return links.latency_seconds + sum(ref.layout.touched_bytes for ref in op.outputs if ref) / speed
    if op.target is not ops.send:
        rounds = (channel.size - 1) * (2 if op.target is ops.all_reduce else 1)
    return rounds * links.latency_seconds + sent_bytes(op) / speed


class Costs:
    """The model for one card, with each op priced once."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self._kernel: dict[Op, float] = {}
        self._cpu: dict[Op, float] = {}
        # Python's time to issue each, with its events and allocations.
        self.issue_op = hardware.issue_seconds
        self.issue_transfer = hardware.issue_seconds * TRANSFER_ISSUES
        self.issue_job = hardware.issue_seconds * JOB_ISSUES
        self.worth_a_transfer = int(self.issue_transfer * hardware.link_bytes_per_second)  # fewer bytes go sooner

    def kernel(self, op: Op) -> float:
        if op.covers == ():  # each candidate schedule has pieces of its own, by the thousand
            return op.trips * kernel_seconds(op, self.hardware)
        if op not in self._kernel:
            self._kernel[op] = kernel_seconds(op, self.hardware)
        return self._kernel[op]

    def device(self, op: Op) -> float:
        """What the op adds to a step: a kernel shorter than the time to issue it leaves the device idle."""
        return max(self.kernel(op), op.trips * self.hardware.issue_seconds)

    def cpu(self, op: Op) -> float:
        if op not in self._cpu:
            self._cpu[op] = cpu_seconds(op, self.hardware)
        return self._cpu[op]

    def on_cpu(self, matrix: TensorLayout, rows: float) -> float:
        """For an expert's product on the CPU, with the way of its rows there and back."""
        hardware = self.hardware
        arithmetic = 2 * rows * matrix.numel / (THREAD_FLOPS * (hardware.threads or USUAL_THREADS))
        crossing = rows * sum(matrix.shape) * matrix.dtype.itemsize / hardware.link_bytes_per_second
        return self.issue_job + matrix.end_bytes / hardware.cpu_bytes_per_second + arithmetic + crossing

    def rows_for_cpu(self, matrix: TensorLayout) -> int:
        """The most rows with which that is quicker than fetching the matrix."""
        idle = self.on_cpu(matrix, 0)
        return max(0, math.floor((self.transfer(matrix.end_bytes) - idle) / (self.on_cpu(matrix, 1) - idle)))

    def recording(self, graph: Graph) -> float:
        """About what Python takes to record a graph, where that can go on beside the device's work."""
        places = [op.index for op in graph.ops if op.index >= 0 and not op.done]  # ops that passes removed count too
        recorded = max(places) - min(places) + 1 if places else 0
        return recorded * self.hardware.record_seconds * (self.hardware.kind == "gpu")

    def transfer(self, nbytes: int) -> float:
        return transfer_seconds(nbytes, self.hardware)

    def disk(self, nbytes: int) -> float:
        return self.hardware.disk_latency_seconds + nbytes / self.hardware.disk_bytes_per_second

    def moving(self, value: Value, disk: bool = False) -> float:
        """One way, in all of its trips. A window goes run by run, or the disk reads the gaps too."""
        one, box = self.disk if disk else self.transfer, value.box
        if box is None or (is_gathered(box) and not disk):
            return value.trips * one(value.nbytes)
        each = count_runs(box) * one(box.shape[-1])
        return value.trips * (min(each, one(box.span)) if is_gathered(box) else each)

    def issuing(self, value: Value, disk: bool = False) -> float:
        """Python's time for that. It copies a window's runs one by one, or gathers them and then sends them."""
        box, seconds = value.box, self.issue_transfer
        if box is not None and not disk:
            gathering = GATHER_PASSES * value.nbytes / self.hardware.cpu_bytes_per_second + self.transfer(value.nbytes)
            seconds += gathering if is_gathered(box) else count_runs(box) * self.issue_op
        return value.trips * seconds

    def interference(self, nbytes: int) -> float:
        """What moving so many bytes takes from the device's own time, however well it is hidden."""
        return DISK_INTERFERENCE * self.disk(nbytes) if self.hardware.kind == "cpu" else 0.0

    def through_disk(self) -> Costs:
        """The same model, for when what leaves the device will not fit the host."""
        old = self.hardware
        speed = min(old.disk_bytes_per_second, old.link_bytes_per_second)
        costs = Costs(replace(old, link_bytes_per_second=speed, link_latency_seconds=old.disk_latency_seconds))
        costs._kernel = self._kernel
        return costs


def _ring_bytes(target: object, channel: Channel, operands: int, results: Sequence[int]) -> int:
    """What one process sends, from the bytes of an op's operands and of each result. A reduction goes round a ring."""
    if target is ops.all_reduce:
        return 2 * (results[0] if results else operands) * (channel.size - 1) // channel.size
    if target is ops.all_gather:
        return operands * (channel.size - 1)
    return operands - results[0] if target is ops.reduce_scatter else operands
