"""A region: neighbouring ops as plain data, free of names, so that equal layers have equal regions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from partitioner.runtime.spec.tensor_layout import TensorLayout


class RegionOperand(NamedTuple):
    """One of the region's tensors."""

    position: int
    kind: str = "operand"  # tuples compare by value alone


class Number(NamedTuple):
    """One of its run-time numbers. A scalar tensor could stand in for one that is `liftable`."""

    position: int
    liftable: bool
    kind: str = "number"


class Made(NamedTuple):
    """A view of a result. Results are numbered through the region."""

    result: int
    layout: TensorLayout


class RegionNode(NamedTuple):
    """One op of a region, whose operands are named by their positions."""

    target: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[TensorLayout | None, ...]
    in_place: bool = False  # it writes its first argument, so it is given a copy

    def leaves(self) -> Iterator[Any]:
        for arg in (*self.args, *(arg for _, arg in self.kwargs)):
            yield from arg if type(arg) is tuple else (arg,)


class Region(NamedTuple):
    """Ops that are compiled into one kernel, with the layouts of their operands and results."""

    operands: tuple[TensorLayout, ...]
    nodes: tuple[RegionNode, ...]
    outputs: tuple[int, ...]  # of the results
    scratch_bytes: int = 0  # what it may take beside its operands and outputs

    @property
    def results(self) -> list[TensorLayout]:
        return [layout for node in self.nodes for layout in node.results if layout is not None]

    def last_readers(self) -> dict[int, int]:
        """For each result that is no output, the node after which it is dead."""
        makers = [i for i, node in enumerate(self.nodes) for layout in node.results if layout is not None]
        readers = {leaf.result: i for i, node in enumerate(self.nodes) for leaf in node.leaves() if type(leaf) is Made}
        return {result: readers.get(result, i) for result, i in enumerate(makers) if result not in self.outputs}

    def __repr__(self) -> str:
        return ", ".join(node.target.overloadpacket.__name__ for node in self.nodes)


def evaluate(region: Region, operands: Sequence[torch.Tensor], numbers: Sequence[Any]) -> list[torch.Tensor]:
    """Op by op, on real tensors or under a tracer. Each output has its dimensions in the order of its memory."""
    made: dict[int, torch.Tensor] = {}
    layouts, last_readers, count = region.results, region.last_readers(), 0

    def bind_one(arg: Any) -> Any:
        if type(arg) is Made:
            return view_by_reshaping(made[arg.result], layouts[arg.result], arg.layout)
        return (
            (operands if type(arg) is RegionOperand else numbers)[arg.position]
            if type(arg) in (RegionOperand, Number)
            else arg
        )

    def bind(arg: Any) -> Any:  # not recursive, since a closure that refers to itself would keep the tensors
        return list(map(bind_one, arg)) if type(arg) is tuple else bind_one(arg)

    for i, node in enumerate(region.nodes):
        args = list(map(bind, node.args))
        if node.in_place:
            args[0] = args[0].clone()
        returned = node.target(*args, **{name: bind(arg) for name, arg in node.kwargs})
        for layout, result in zip(node.results, returned if type(returned) is tuple else (returned,), strict=True):
            if layout is not None:
                # A shape function may promise a gradient that nobody asked for.
                result = args[0].new_zeros(layout.shape) if result is None else result
                if type(result) is torch.Tensor and not layout.same_order(
                    TensorLayout.of(result)
                ):  # and not a fake one
                    result = result.new_empty_strided(layout.shape, layout.stride).copy_(result)
                made[count], count = result.to(layout.dtype), count + 1
        del args, returned, result
        for dead in [result for result, reader in last_readers.items() if reader == i]:
            del made[dead]
    return [in_memory_order(made[result], layouts[result]) for result in region.outputs]


def in_memory_order(tensor: torch.Tensor, layout: TensorLayout) -> torch.Tensor:
    return tensor.permute(sorted(range(len(layout.shape)), key=lambda dim: -layout.stride[dim]))


def view_by_reshaping(tensor: torch.Tensor, made: TensorLayout, wanted: TensorLayout) -> torch.Tensor:
    """By reshaping and slicing where that can say it, since a compiler must store what `as_strided` views."""
    if wanted == made:
        return tensor
    flat = in_memory_order(tensor, made).reshape(-1)
    dims = [dim for dim, (size, step) in enumerate(zip(wanted.shape, wanted.stride, strict=True)) if size > 1 and step]
    dims.sort(key=lambda dim: -wanted.stride[dim])
    steps = [made.numel, *(wanted.stride[dim] for dim in dims), 1]
    sizes, grid, offset = [*(wanted.shape[dim] for dim in dims), 1], [], wanted.offset
    slices = []
    for outer, inner, size in zip(steps, steps[1:], sizes, strict=False):
        start, offset = divmod(offset, inner)
        if outer % inner or start + size > outer // inner:
            return flat.contiguous().as_strided(wanted.shape, wanted.stride, wanted.offset)
        grid.append(outer // inner)
        slices.append(slice(start, start + size))
    part = flat.reshape(grid)[tuple(slices)].squeeze(-1).permute(sorted(range(len(dims)), key=dims.__getitem__))
    return part.reshape([size if dim in dims else 1 for dim, size in enumerate(wanted.shape)]).expand(wanted.shape)
