"""Put a result together on the device, from the results of its op's pieces."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from partitioner.passes.ir.graph import Ref
from partitioner.passes.ir.op_info import ACCUMULATE, CAST, aten, facts
from partitioner.passes.ir.op_table import Tiles
from partitioner.passes.tiling.builder import Builder
from partitioner.passes.tiling.rules import Along, Axis
from partitioner.runtime.spec.arguments import HERE
from partitioner.runtime.spec.ops import add_narrow, add_to_rows, norm_of_norms
from partitioner.runtime.spec.tensor_layout import TensorLayout


def wide(dtype: torch.dtype) -> torch.dtype:
    """Sums of 16-bit pieces are kept in float32, as a kernel's own sums are."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


class Collector:
    """Builds one result of an axis. If that is what the op overwrites, the sum is added to it at the end."""

    def __init__(self, builder: Builder, axis: Axis, count: int, position: int = 0) -> None:
        output = axis.results[position]
        assert output is not None
        self.builder, self.axis, self.op, self.count, self.output = builder, axis, axis.op, count, output
        self.result: Ref = output.ref if isinstance(output, Along) else output
        self.dtype = self.result.layout.dtype
        self.sums = output is self.result and axis.norm is None
        self.widens = self.sums and wide(self.dtype) is not self.dtype
        self.in_place = self.result.value in dict(self.op.writes)
        self.so_far: Ref | None = None
        self._added = 0
        self._last: int | None = None  # the op that made the latest version, if that may take the result's name

    def begin(self) -> None:
        """Start a sum from zeros, so that every trip of a loop adds to it alike."""
        layout = self.result.layout._replace(dtype=wide(self.dtype), offset=0)
        flat = TensorLayout.contiguous(layout.dtype, (layout.numel,))
        zeros = self.builder.make(
            self.op, aten.zeros.default, flat, [[layout.numel]], {"dtype": layout.dtype, "device": HERE}
        )
        self.so_far = Ref(zeros.value, TensorLayout.contiguous(layout.dtype, layout.shape) if self.in_place else layout)

    def add(self, start: int, stop: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Run a piece of an op that has no other result."""
        target = self.axis.target
        if self.sums and self.so_far is not None:
            if target is add_to_rows:
                return self._write(target, self.so_far.layout, self._widened(args[0]), *args[1:])
            if facts(target).tiles is Tiles.MATMUL:
                target, args = aten.mm.default, args[-2:]  # the first piece has added the bias
                if not self.widens:
                    return self._write(aten.addmm_.default, self.so_far.layout, *args)
        piece = self.piece(start, stop)
        self.builder.add(self.op, target, args, kwargs, [piece])
        self.take(start, stop, piece)

    def piece(self, start: int, stop: int) -> Ref:
        """A temporary for one piece's result."""
        layout = self.result.layout
        if isinstance(self.output, Along):
            layout = TensorLayout.contiguous(self.dtype, self.output.stretch(start, stop).shape)
        elif self.in_place:
            layout = TensorLayout.contiguous(self.dtype, layout.shape)
        return self.builder.temporary(layout, self.op.module)

    def take(self, start: int, stop: int, piece: Ref) -> None:
        layout = self.result.layout
        if isinstance(self.output, Along):
            self._put(layout, self.output.stretch(start, stop), piece)
        elif not self.sums:
            self._put(TensorLayout.contiguous(self.dtype, (self.count,)), layout._replace(offset=self._added), piece)
        elif self.so_far is not None:
            self._write(add_narrow if self.widens else ACCUMULATE, self.so_far.layout, piece)
        elif self.widens:
            self.so_far = self._widened(piece)
        else:
            self.so_far, self._last = piece, len(self.builder.ops) - 1
        self._added += 1

    def finish(self, copy: bool = False) -> None:
        """After a loop the result is a `copy`, since each trip must leave its sum under the same name."""
        builder, result, total = self.builder, self.result, self.so_far
        assert total is not None
        if self.axis.norm is not None:
            builder.add(self.op, norm_of_norms, [total, self.axis.norm], outputs=[result])
        elif self.in_place:
            total = self._cast(total, self.dtype)
            builder.add(self.op, ACCUMULATE, [result, total], writes=self.op.writes)
        elif self.widens or copy or self._last is None:
            builder.add(self.op, CAST, [total], {"dtype": self.dtype}, [result])
        elif (last := builder.ops[self._last]).writes:
            builder.ops[self._last] = replace(last, writes=((last.writes[0][0], result.value),))
        else:
            builder.ops[self._last] = replace(last, outputs=(result,))

    def _widened(self, piece: Ref) -> Ref:
        return self._cast(piece, wide(self.dtype))

    def _cast(self, piece: Ref, dtype: torch.dtype) -> Ref:
        layout = piece.layout
        if layout.dtype is dtype:
            return piece
        if layout.dense:
            return self.builder.make(self.op, CAST, layout._replace(dtype=dtype), [piece], {"dtype": dtype})
        kwargs = {"dtype": dtype, "memory_format": torch.contiguous_format}
        return self.builder.make(self.op, CAST, TensorLayout.contiguous(dtype, layout.shape), [piece], kwargs)

    def _put(self, whole: TensorLayout, part: TensorLayout, piece: Ref) -> None:
        if self.so_far is None:
            sizes = list(whole.shape), list(whole.stride)
            self.so_far = self.builder.make(
                self.op, aten.empty_strided.default, whole, sizes, {"dtype": self.dtype, "device": HERE}
            )
        self._write(aten.copy_.default, part, piece)

    def _write(self, target: Any, layout: TensorLayout, *args: Any) -> None:
        assert self.so_far is not None
        old = self.so_far.value
        new = self.builder.name(self.builder.values[old])
        self.builder.add(self.op, target, [Ref(old, layout), *args], writes=[(old, new)])
        self.so_far, self._last = self.so_far._replace(value=new), len(self.builder.ops) - 1
