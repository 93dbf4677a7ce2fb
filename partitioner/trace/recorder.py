"""Turn each aten op into a record on the tape, and tensors that have no values yet."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from partitioner.passes.ir.graph import Input, Phase, Ref
from partitioner.passes.ir.op_info import RUNNING_STATISTICS, TRAINING, Facts, facts
from partitioner.runtime import private
from partitioner.runtime.kernels.books import Book
from partitioner.runtime.kernels.raw import Launch
from partitioner.runtime.kernels.updates import AdamStep, SgdStep
from partitioner.runtime.spec.arguments import HERE, ShapeOf
from partitioner.runtime.spec.draws import Draw
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.counts import Counts
from partitioner.trace.exchange import Exchange
from partitioner.trace.generators import Stream
from partitioner.trace.journal import Journal
from partitioner.trace.origins import Origins
from partitioner.trace.regions import CheckpointRegion
from partitioner.trace.replicas import Replicas
from partitioner.trace.shapes import Result, Same, Shapes, Signature, map_leaves
from partitioner.trace.tape import Record, Staged, Tape, Unit
from partitioner.trace.tensors.lossy import Lossy
from partitioner.trace.tensors.mirrors import Mirrors
from partitioner.trace.tensors.ownership import Ownership
from partitioner.trace.tensors.storage import Cell, Keeper, Version, Watcher
from partitioner.trace.tensors.tensor import Managed, on_host, wrap

# Past either limit the tape runs, so that a step that never syncs cannot fill host memory with it.
MAX_UNIT_OPS = 100_000
MAX_COPIED_BYTES = 1 << 30
STILL_OPEN = 1 << 62  # the end of an optimizer step that has not returned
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


class Recorder:
    def __init__(self, keeper: Keeper) -> None:
        self.keeper, self.device = keeper, keeper.device
        self.tape = Tape()
        self.journal = Journal(self.tape)
        self.shapes = Shapes(self.device.native)
        self.ownership = Ownership(keeper)
        self.mirrors = Mirrors(keeper)
        self.lossy = Lossy(self.record_own, self.journal)
        self.counts = Counts(self.tape, self.journal, self.ownership)
        self.stream = Stream(self.device.generator())
        self.origins = Origins()
        self.cells: list[weakref.ref[Cell]] = []  # made in this call
        self.parameters: dict[int, torch.Tensor] = {}  # seen in this call
        self.optimizers: dict[int, torch.optim.Optimizer] = {}  # stepped in this call
        self.updating: torch.optim.Optimizer | None = None  # the one whose step is running
        self.handed_over = False  # its delayed weights have had their last update
        self.copied_bytes = 0
        self.regions: list[CheckpointRegion] = []  # the checkpointed functions that are running
        self.torn = False  # an update has begun, and neither the call's end nor the next forward pass has come
        self.stepped = False  # an optimizer has, since the last forward pass began
        self.kernels_of = self.device.native.type  # a dry run may be for another kind of device
        self.staging = False  # the device is one of a layout's
        self.replicas: Replicas | None = None  # if other processes see other data
        self.exchange: Exchange | None = None  # if other processes have other experts
        self.on_meta: Callable[[Any], None] | None = None  # a dry run's way to take a module or tensor off `meta`

    @property
    def dry(self) -> bool:
        return self.on_meta is not None

    @property
    def on_trial(self) -> bool:
        """Whether the step is a dry run's or `tune`'s, and so is to change nothing."""
        return self.dry or type(self.lossy.watcher) is not Watcher

    def end_call(self, unit_stays_open: bool = False) -> None:
        self.journal.forget_before(self.tape.tick())
        self.journal.updates.clear()
        self.journal.release_gradients()
        self.ownership.end_call()
        self.cells, self.optimizers, self.updating = [], {}, None
        self.lossy.moments.clear()
        self.origins.stack.clear()
        self.torn = self.stepped = False
        if not unit_stays_open:
            self.tape.units[:] = [Unit()]
            self.forget_modules()

    def forget_modules(self) -> None:
        self.origins, self.parameters = Origins(), {}
        self.ownership.notes.clear()

    def enter_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers[id(optimizer)] = self.updating = optimizer
        self.handed_over, self.torn, self.stepped = False, True, True
        if not private.in_backward():
            self.tape.units[-1].phase = Phase.UPDATE
        self.journal.updates.append([self.tape.tick(), STILL_OPEN])
        self.journal.save_optimizer(optimizer)
        self.ownership.adopt_state(optimizer)
        if self.replicas is not None:
            self.replicas.before_update(optimizer)

    def leave_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.updating = None
        for span in reversed(self.journal.updates):
            if span[1] == STILL_OPEN:
                span[1] = self.tape.tick()
                break
        if self.staging:
            self.keeper.refresh_viewed()

    def record_own(self, target: Any, *args: Any) -> Any:
        known = facts(target)
        with private.unrecorded():
            call = self.take_apart(known, args, {}, own=True)
            signature = self.signature(target, known, call)
            assert signature is not None
            return self.record(signature, known, call, args, {})

    def record_usual(self, op: Any, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        """The short way, for an op seen before on ordinary tensors of ours. NotImplemented for any other.

        It builds the key that `take_apart` would, and nothing that only a new signature needs.
        """
        if not facts.usual or (kwargs and "device" in kwargs):
            return NotImplemented
        call, keeper = OpCall(False), self.keeper
        key, cells, written = call.key, call.cells, facts.written
        named = zip(facts.arguments, args)  # noqa: B905 (naming `strict` takes a slow path, once per op)
        for name, arg in [*named, *kwargs.items()] if kwargs else named:
            if kwargs and name in kwargs:
                key.append(name)
            kind = type(arg)
            if kind is Managed:
                cell = arg._cell
                if cell.keeper is not keeper or cell.mirrored or cell.version.value.coding or cell.newer is not None:
                    return NotImplemented
                if name in written:
                    call.written.append(len(cells))
                key.append(arg._layout)
                cells.append(cell)
                call.tensors.append(arg)
            elif kind in _CONSTANTS or (kind is list and all([type(item) in _CONSTANTS for item in arg])):
                self._take(call, arg, False, name in facts.scalars)
            else:
                return NotImplemented
        signature = self.shapes.known.get((id(op), private.current_flags(), *key)) if cells else None
        if signature is None:
            return NotImplemented
        self.tape.units[-1].seen += 1
        return self.record(signature, facts, call, args, kwargs or {})

    def take_apart(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any], own: bool = False) -> OpCall:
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
                self.mirrors.take_edits([cell])
            coded = cell.version.value.coding is not None and not (call.own and layout.dtype is torch.uint8)
            if coded or (written and cell.newer is not None and not call.own):
                cell = self.lossy.operand(cell, written)
        elif kind is list or kind is tuple:
            call.key.append((list, len(arg)))
            return [self._take(call, item, written, free) for item in arg]
        elif isinstance(arg, torch.Tensor):
            ownership = self.ownership
            native = ownership.native(arg)
            if not written and ((lent := ownership.lent_cell(arg)) is None or lent.shared_with_numpy):
                if arg.dim() == 0 or arg.device != self.device.reported:
                    return self._input(call, native.detach().clone(), (TensorLayout.of(arg)[:3], arg.device))
                if native.is_cpu and not private.storage(native).resizable():
                    # numpy, or another process, could overwrite this memory before the op runs.
                    return self._take(call, self.copy_in(native), written, free)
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

    def copy_in(self, values: torch.Tensor) -> Managed:
        """A device tensor with the values that a CPU tensor has now."""
        with private.unrecorded():
            tensor = on_host(self.keeper, values)
        self.copied_bytes += tensor._cell.version.nbytes
        self.cells.append(tensor._cell.version.cell)
        return tensor

    def signature(self, target: Any, facts: Facts, call: OpCall) -> Signature | None:
        flags = private.current_flags()
        key = id(target), flags, *call.key
        known = self.shapes.known.get(key)
        return known or self.shapes.learn(key, target, call.args, call.kwargs, flags, call.inputs, facts.returned)

    def record(
        self, signature: Signature, facts: Facts, call: OpCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        backward = private.in_backward()
        unit = self._unit(call, backward)
        operands = [cell.version for cell in call.cells]
        made: list[Version] = []
        returns = signature.returns
        if type(returns) is Result:
            returns = self._result(made, returns)
        else:
            returns = map_leaves(functools.partial(self._returned, made, facts, args, kwargs), returns)
        draw, undo = self._draw(facts, args, kwargs, call) if facts.random else (None, None)
        for region in self.regions:
            region.on_op(call.cells, call.written, made)
        origin = self.origins.current(backward)
        for i, cell in enumerate(call.cells):
            if cell.loan is not None and i not in call.written and not self.dry:
                self.ownership.fingerprints.on_read(cell, call.tensors[i], origin[1])
        written = tuple({call.cells[i]: i for i in call.written}.values()) if call.written else ()
        for i in written:
            cell = call.cells[i]
            self.lossy.watcher.before_change(cell)
            cell.version = Version(cell, cell.version.value)
            made.append(cell.version)
            self.note_write(cell)
            if cell.loan is not None and not (self.staging or self.dry):
                self.ownership.watch.on_write(cell, call.tensors[i])
        time, versions, count = self.tape.tick(), (*operands, *made), len(operands)
        if self.staging:
            unit.staged.append(Staged(unit, time, signature, versions, count, written, origin, draw, call.inputs))
        else:
            record = Record(unit, time, signature, versions, count, written, origin, draw is not None, unit.phase)
            unit.append(record, call.inputs, draw)
        if undo is not None:
            self.journal.add(undo)
        if draw is not None and draw.generator is not self.stream.generator:
            # Nothing tells us when its owner reads or reseeds it, so it cannot be left behind.
            self.keeper.finish_draws()
            if draw.after is not None:  # a dry run draws nothing
                draw.generator.set_state(draw.after)
        for i in written:
            self._after_write(call.cells[i])
        if len(unit.records) + len(unit.staged) > MAX_UNIT_OPS or self.copied_bytes > MAX_COPIED_BYTES:
            self.copied_bytes = 0
            self.tape.start_unit(unit.phase)
            self.keeper.finish_all()
            self.cells = [cell for cell in self.cells if cell() is not None]
        return returns

    def _result(self, made: list[Version], result: Result) -> Managed:
        cell = Cell(self.keeper, result.value)
        self.lossy.watcher.on_result(cell)
        made.append(cell.version)
        self.cells.append(cell.version.cell)
        return wrap(cell, result.layout)

    def _returned(
        self, made: list[Version], facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any], leaf: Any
    ) -> Any:
        if type(leaf) is Same:
            return kwargs[leaf.argument] if leaf.argument in kwargs else args[facts.arguments.index(leaf.argument)]
        return self._result(made, leaf) if type(leaf) is Result else leaf

    def note_write(self, cell: Cell) -> None:
        cell.writes += 1
        self.torn |= cell.version.value.weight or (cell.loan is not None and self.tape.units[-1].phase is Phase.UPDATE)

    def is_default(self, generator: torch.Generator) -> bool:
        return self.stream.owns(generator) or private.same_generator(generator, torch.default_generator)

    def before_draw(self, generator: torch.Generator) -> Callable[[], object]:
        """Returns how to undo the draw."""
        for region in self.regions:
            region.on_draw(self.is_default(generator))
        return self.stream.saved(generator)

    def _after_write(self, cell: Cell) -> None:
        if cell.shared_with_numpy:
            self.keeper.finish_all()
        elif cell.mirrored and not self.staging:
            self.mirrors.refresh([cell])
        elif cell.mirrored and self.updating is None:  # one sync serves a whole update
            self.keeper.refresh_viewed()

    def _draw(
        self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any], call: OpCall
    ) -> tuple[Draw | None, Callable[[], object] | None]:
        """With how to undo it."""
        if facts.dropout is not None:
            rate = args[facts.dropout] if facts.dropout < len(args) else kwargs.get("dropout_p", 0.0)
            if rate == 0:
                return None, None
        generator = next((item for item in call.inputs if type(item) is torch.Generator), self.stream.generator)
        undo = self.before_draw(generator)
        return self.stream.draw() if self.stream.owns(generator) else Draw(generator, None), undo

    def _unit(self, call: OpCall, backward: bool) -> Unit:
        """The micro-batch that an op belongs to.

        After backward, the next one starts when gradients are on and an op uses a weight, or nothing of
        this micro-batch, as in making the next batch.
        """
        unit = self.tape.units[-1]
        if backward:
            if not torch.is_grad_enabled():  # otherwise it is part of a loss, as a gradient penalty is
                unit.phase = Phase.BACKWARD
        elif unit.phase is not Phase.FORWARD:
            unit.phase = Phase.UPDATE
            unrelated = all(unit.number not in (cell.version.unit, cell.version.staged) for cell in call.cells)
            if torch.is_grad_enabled() and (unrelated or any(t.requires_grad and t.is_leaf for t in call.tensors)):
                self.tape.start_unit()
        return self.tape.units[-1]
