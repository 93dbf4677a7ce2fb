"""The roofline model: an op takes as long as its arithmetic or its memory traffic, whichever is slower."""

from __future__ import annotations

import math
from dataclasses import replace

from partitioner.passes.chunks import CHUNK_COUNTS
from partitioner.passes.hardware import Hardware
from partitioner.passes.ir import Graph, Op

# On the device an exact update is eager's passes: so many kernels, which read or write so many parameter-sized arrays.
# The CPU's kernel is one pass, and so is the device's for coded state.
_EAGER_UPDATES = {"adam": (8, 21), "sgd": (3, 8)}
_MATMULS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_addmm_activation")


def flops(op: Op) -> float:
    name = op.facts.name
    if name in _MATMULS:
        left, right = (ref.layout for ref in op.refs[-2:])
        return 2.0 * left.numel * right.shape[-1]
    if name in ("convolution", "convolution_backward"):
        forward = name == "convolution"
        source, weight = (ref.layout for ref in (op.refs[:2] if forward else op.refs[1:3]))
        transposed, output = (op.args[6], op.outputs[0]) if forward else (op.args[7], op.refs[0])
        assert output is not None
        products = (source if transposed else output.layout).numel * math.prod(weight.shape[1:])
        return 2.0 * products * (1 if forward else sum(op.args[-1][:2]))
    if name.startswith("_scaled_dot_product") and "math" not in name:
        backward = "backward" in name
        query, key = (ref.layout for ref in op.refs[backward : backward + 2])
        return 2.0 * query.numel * key.shape[-2] * (5 if backward else 2)  # matmuls of that size
    return 0.0


def moved_bytes(op: Op) -> int:
    written = {old for old, _ in op.writes}
    read = sum(ref.layout.touched_bytes * (2 if ref.value in written else 1) for ref in op.refs)
    made = sum(ref.layout.touched_bytes for ref in op.outputs if ref is not None)
    if op.facts.update:
        return read  # its one result is scratch
    if op.facts.name in ("embedding", "lookup_rows"):
        return 2 * made
    if op.facts.name == "add_to_rows":
        return 3 * op.refs[1].layout.touched_bytes
    return read + made


def kernel_seconds(op: Op, hardware: Hardware) -> float:
    if op.inner:  # each chunk launches every kernel, and passes over the projection and its gradient
        each = len(op.inner) * hardware.issue_seconds + moved_bytes(op) / hardware.memory_bytes_per_second
        return sum(kernel_seconds(inner, hardware) for inner in op.inner) + CHUNK_COUNTS[0] * each
    if op.facts.update and op.fresh:
        kernels, arrays = _EAGER_UPDATES[op.facts.name]
        traffic = arrays * op.refs[0].layout.touched_bytes
        return kernels * hardware.kernel_seconds + traffic / hardware.memory_bytes_per_second
    seconds = moved_bytes(op) / hardware.memory_bytes_per_second
    if arithmetic := flops(op):
        narrow = op.refs[0].layout.dtype.itemsize <= 2
        seconds = max(seconds, arithmetic / (hardware.flops16 if narrow else hardware.flops32))
    return hardware.kernel_seconds + seconds


def cpu_seconds(op: Op, hardware: Hardware) -> float:
    return hardware.cpu_job_seconds + moved_bytes(op) / hardware.cpu_bytes_per_second


def transfer_seconds(nbytes: int, hardware: Hardware) -> float:
    return hardware.link_latency_seconds + nbytes / hardware.link_bytes_per_second


class Costs:
    """The model for one card, with each op priced once."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self._kernel: dict[Op, float] = {}

    def kernel(self, op: Op) -> float:
        if op.covers == ():  # each candidate schedule has pieces of its own, by the thousand
            return kernel_seconds(op, self.hardware)
        if op not in self._kernel:
            self._kernel[op] = kernel_seconds(op, self.hardware)
        return self._kernel[op]

    def device(self, op: Op) -> float:
        """What the op adds to a step: a kernel shorter than the time to issue it leaves the device idle."""
        return max(self.kernel(op), self.hardware.issue_seconds)

    def cpu(self, op: Op) -> float:
        return cpu_seconds(op, self.hardware)

    def transfer(self, nbytes: int) -> float:
        return transfer_seconds(nbytes, self.hardware)

    def disk(self, nbytes: int) -> float:
        return self.hardware.disk_latency_seconds + nbytes / self.hardware.disk_bytes_per_second

    def through_disk(self) -> Costs:
        """The same model, for when what leaves the device will not fit the host."""
        old = self.hardware
        speed = min(old.disk_bytes_per_second, old.link_bytes_per_second)
        costs = Costs(replace(old, link_bytes_per_second=speed, link_latency_seconds=old.disk_latency_seconds))
        costs._kernel = self._kernel
        return costs


def lower_bound_seconds(graph: Graph, room: int, costs: Costs) -> float:
    """No schedule beats the kernels that must run on the device, or the link for inputs that cannot fit."""
    fixed = [op for op in graph.ops if not op.movable and not op.done]
    given = {name for op in fixed for name in op.reads if name not in graph.producer}
    excess = sum(graph.sizes[name] for name in given) - room
    return max(sum(map(costs.kernel, fixed)), excess / costs.hardware.link_bytes_per_second)
