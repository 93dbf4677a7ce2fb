"""Take an op's arguments apart into what keys a plan, and what is data that a plan reads when it runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from partitioner.passes.ir.graph import Input, Ref
from partitioner.passes.ir.op_info import RUNNING_STATISTICS, TRAINING, Facts
from partitioner.runtime import private
from partitioner.runtime.kernels.raw import Launch
from partitioner.runtime.spec.arguments import HERE, ShapeOf
from partitioner.runtime.spec.coding import Book
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.runtime.spec.updates import AdamStep, SgdStep
from partitioner.trace.tensors.lossy import Lossy
from partitioner.trace.tensors.mirrors import Mirrors
from partitioner.trace.tensors.ownership import Ownership
from partitioner.trace.tensors.storage import Cell, Keeper
from partitioner.trace.tensors.tensor import Managed

_NUMBERS = (int, float, bool, complex, AdamStep, SgdStep, Book, Launch)
_CONSTANTS = frozenset([int, float, bool, str, type(None), torch.dtype, torch.memory_format])


class OpCall:
    """An op's arguments, taken apart into what keys a plan and what is data."""

    __slots__ = ("args", "cells", "inputs", "key", "kwargs", "own", "tensors", "written")

    def __init__(self, own: bool) -> None:
        self.own = own  # one of our ops, which know of codes and of delayed updates
        self.key: list[Any] = []
        self.cells: list[Cell] = []  # by operand
        self.tensors: list[torch.Tensor] = []  # by operand
        self.written: list[int] = []
        self.inputs: list[Any] = []
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}


class ArgumentReader:
    """Makes an `OpCall` of the arguments that the dispatcher gives us."""

    def __init__(
        self,
        keeper: Keeper,
        ownership: Ownership,
        mirrors: Mirrors,
        lossy: Lossy,
        copy_in: Callable[[torch.Tensor], Managed],
    ) -> None:
        self._keeper, self._ownership, self._mirrors = keeper, ownership, mirrors
        self._lossy, self._copy_in = lossy, copy_in

    def take_usual(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> OpCall | None:
        """The short way, for ordinary tensors of ours and constants. None for an op with any other argument.

        It builds the key that `take_apart` would, and nothing that only a new signature needs.
        """
        if not facts.usual or (kwargs and "device" in kwargs):
            return None
        call, keeper = OpCall(False), self._keeper
        key, cells, written = call.key, call.cells, facts.written
        named = zip(facts.arguments, args)  # noqa: B905 (naming `strict` takes a slow path, once per op)
        for name, arg in [*named, *kwargs.items()] if kwargs else named:
            if kwargs and name in kwargs:
                key.append(name)
            kind = type(arg)
            if kind is Managed:
                cell = arg._cell
                if cell.keeper is not keeper or cell.mirrored or cell.version.value.coding or cell.newer is not None:
                    return None
                if name in written:
                    call.written.append(len(cells))
                key.append(arg._layout)
                cells.append(cell)
                call.tensors.append(arg)
            elif kind in _CONSTANTS or (kind is list and all([type(item) in _CONSTANTS for item in arg])):
                self._take(call, arg, False, name in facts.scalars)
            else:
                return None
        return call if cells else None

    def take_apart(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any], own: bool = False) -> OpCall:
        """The general way. Plain tensors are borrowed or copied, and coded ones are decoded."""
        call = OpCall(own)
        written = facts.written
        if facts.batch_norm and args[TRAINING]:
            written = frozenset(facts.arguments[i] for i in RUNNING_STATISTICS)
        scalars, take = facts.scalars, self._take
        if facts.like:  # only its shape matters, so nothing need be computed or fetched
            shape = ShapeOf(TensorLayout.of(args[0])._replace(offset=0, conj=False, neg=False))
            args, kwargs = (shape, *args[1:]), {**kwargs, "device": HERE}
        elif "device" in kwargs:
            kwargs = {**kwargs, "device": HERE}
        call.args = tuple(
            [
                take(call, arg, name in written, name in scalars)
                for name, arg in zip(facts.arguments, args, strict=False)
            ]
        )
        for name, arg in kwargs.items():
            call.key.append(name)
            call.kwargs[name] = take(call, arg, name in written, name in scalars)
        return call

    def _take(self, call: OpCall, arg: Any, written: bool, free: bool) -> Any:
        kind = type(arg)
        if isinstance(arg, Managed):
            cell, layout = arg._cell, arg._layout
            if cell.mirrored:
                self._mirrors.take_edits([cell])
            coded = cell.version.value.coding is not None and not (call.own and layout.dtype is torch.uint8)
            if coded or (written and cell.newer is not None and not call.own):
                cell = self._lossy.operand(cell, written)
        elif kind is list or kind is tuple:
            call.key.append((list, len(arg)))
            return [self._take(call, item, written, free) for item in arg]
        elif isinstance(arg, torch.Tensor):
            ownership = self._ownership
            native = ownership.native(arg)
            if not written and ((lent := ownership.lent_cell(arg)) is None or lent.shared_with_numpy):
                if arg.dim() == 0 or arg.device != self._keeper.device.reported:
                    return self._input(call, native.detach().clone(), (TensorLayout.of(arg)[:3], arg.device))
                if native.is_cpu and not private.storage(native).resizable():
                    # numpy, or another process, could overwrite this memory before the op runs.
                    return self._take(call, self._copy_in(native), written, free)
            cell, layout = ownership.borrow(arg)
        elif (free and kind in _NUMBERS) or kind is torch.Generator:
            return self._input(call, arg, kind)
        else:
            call.key.append((kind, repr(arg) if kind is float else arg))
            return arg
        if written:
            call.written.append(len(call.cells))
        call.key.append(layout)
        call.cells.append(cell)
        call.tensors.append(arg)
        return Ref(len(call.cells) - 1, layout)

    @staticmethod
    def _input(call: OpCall, value: Any, key: Any) -> Input:
        call.key.append(key)
        call.inputs.append(value)
        return Input(len(call.inputs) - 1)
