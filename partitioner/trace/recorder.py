"""Turn each aten op into a record on the tape, and tensors that have no values yet."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from partitioner.passes.ir.graph import Phase
from partitioner.passes.ir.op_info import Facts, facts
from partitioner.runtime import private
from partitioner.runtime.spec.draws import Draw
from partitioner.trace.arguments import ArgumentReader, OpCall
from partitioner.trace.call import CallState
from partitioner.trace.conduct import Conduct
from partitioner.trace.counts import Counts
from partitioner.trace.exchange import Exchange
from partitioner.trace.generators import Stream
from partitioner.trace.journal import Journal
from partitioner.trace.origins import Origins
from partitioner.trace.replicas import Replicas
from partitioner.trace.shapes import Shapes, map_leaves
from partitioner.trace.signatures import Result, Same, Signature
from partitioner.trace.tape import Precedent, Record, Staged, Tape, Taped, Unit
from partitioner.trace.tensors.lossy import Lossy
from partitioner.trace.tensors.mirrors import Mirrors
from partitioner.trace.tensors.ownership import Ownership
from partitioner.trace.tensors.storage import Cell, Keeper, Version, Watcher
from partitioner.trace.tensors.tensor import Managed, on_host, wrap

# Past either limit the tape runs, so that a step that never syncs cannot fill host memory with it.
MAX_UNIT_OPS = 100_000
MAX_COPIED_BYTES = 1 << 30
STILL_OPEN = 1 << 62  # the end of an optimizer step that has not returned
_NO_DRAW = None, None


class Recorder:
    """Writes a device's ops on its tape. It also holds the parts of the tracer that the hooks share."""

    def __init__(self, keeper: Keeper) -> None:
        self.keeper, self.device = keeper, keeper.device
        self.tape = Tape()
        self.journal = Journal(self.tape)
        self.shapes = Shapes(self.device.native)
        self.ownership = Ownership(keeper)
        self.mirrors = Mirrors(keeper)
        self.lossy = Lossy(self.record_own, self.journal)
        self.counts = Counts(self.tape, self.journal, self.ownership)
        self.arguments = ArgumentReader(keeper, self.ownership, self.mirrors, self.lossy, self.copy_in)
        self.stream = Stream(self.device.generator())
        self.call = CallState()
        # Storages with views that replay has left without a common version counter.
        self.aliased: weakref.WeakSet[Cell] = weakref.WeakSet()
        # These two last as long as a unit, which may span calls.
        self.origins = Origins()
        self.parameters: dict[int, torch.Tensor] = {}  # that have been seen, by their ids
        self.conduct = Conduct(self.ownership, self.device.native.type)
        self.staging = False  # the device is one of a layout's
        self.replicas: Replicas | None = None  # if other processes see other data
        self.exchange: Exchange | None = None  # if other processes have other experts

    @property
    def on_trial(self) -> bool:
        """Whether the step is a dry run's or `tune`'s, and so is to change nothing."""
        return self.conduct.undone or type(self.lossy.watcher) is not Watcher

    def end_call(self) -> None:
        self.journal.forget_before(self.tape.tick())
        self.journal.updates.clear()
        self.journal.release_gradients()
        self.ownership.end_call()
        self.lossy.moments.clear()
        self.lossy.masters.clear()
        self.origins.stack.clear()
        self.call = CallState()
        if not self.tape.left_open:
            self.tape.units[:] = [Unit()]
            self.forget_modules()

    def forget_modules(self) -> None:
        self.origins, self.parameters = Origins(), {}
        self.ownership.notes.clear()

    def enter_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        call = self.call
        call.end_direct()
        call.optimizers[id(optimizer)] = call.updating = optimizer
        call.handed_over, call.torn, call.stepped = False, True, True
        if not private.in_backward():
            self.tape.units[-1].phase = Phase.UPDATE
        self.journal.updates.append([self.tape.tick(), STILL_OPEN])
        self.journal.save_optimizer(optimizer)
        self.ownership.adopt_state(optimizer)
        if self.replicas is not None:
            self.replicas.before_update(optimizer)

    def leave_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.call.updating = None
        for span in reversed(self.journal.updates):
            if span[1] == STILL_OPEN:
                span[1] = self.tape.tick()
                break
        if self.staging:
            self.keeper.refresh_viewed()

    def record_own(self, target: Any, *args: Any) -> Any:
        known = facts(target)
        with private.unrecorded():
            call = self.arguments.take_apart(known, args, {}, own=True)
            signature = self.signature(target, known, call)
            assert signature is not None
            return self.record(signature, known, call, args, {})

    def record_usual(self, op: Any, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        """The short way, for an op seen before on ordinary tensors of ours. NotImplemented for any other."""
        call = self.arguments.take_usual(facts, args, kwargs)
        if call is None or (signature := self.shapes.known.get((id(op), private.current_flags(), *call.key))) is None:
            return NotImplemented
        return self.record(signature, facts, call, args, kwargs or {})

    def copy_in(self, values: torch.Tensor) -> Managed:
        """A device tensor with the values that a CPU tensor has now."""
        with private.unrecorded():
            tensor = on_host(self.keeper, values)
        self.call.copied_bytes += tensor._cell.version.nbytes
        self.call.cells.append(tensor._cell.version.cell)
        return tensor

    def signature(self, target: Any, facts: Facts, call: OpCall) -> Signature | None:
        flags = private.current_flags()
        key = id(target), flags, *call.key
        known = self.shapes.known.get(key)
        return known or self.shapes.learn(key, target, call.args, call.kwargs, flags, call.inputs, facts.returned)

    def record(
        self, signature: Signature, facts: Facts, call: OpCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if call.written and not call.own and self.aliased:
            self._tell_aliases([call.cells[i] for i in call.written])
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
        for region in self.call.regions:
            region.on_op(call.cells, call.written, made)
        origin = self.origins.current(backward)
        for i, cell in enumerate(call.cells):
            if cell.loan is not None and i not in call.written:
                self.conduct.on_plain_read(cell, call.tensors[i], origin[1])
        written = tuple({call.cells[i]: i for i in call.written}.values()) if call.written else ()
        for i in written:
            cell = call.cells[i]
            made.append(self._write(cell))
            if cell.loan is not None and not self.staging:
                self.conduct.on_plain_write(cell, call.tensors[i])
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
        self.keep_short()
        return returns

    def repeat(self, like: Precedent, cells: list[Cell], inputs: Sequence[Any], phase: Phase, made: list[Any]) -> bool:
        """`record`, for an op like an earlier one. It adds the cells of its results to `made`.

        It declines unless the unit is in that `phase` already and the operands are ordinary.
        """
        tape, call = self.tape, self.call
        unit, versions = tape.units[-1], []
        signature, written, random = like
        if unit.phase is not phase:
            return False
        for cell in cells:
            version = cell.version
            if cell.loan is not None or cell.mirrored or version.value.coding is not None:
                return False
            versions.append(version)
        for i in written:
            if cells[i].newer is not None or cells[i] in self.aliased or cells.count(cells[i]) > 1:
                return False
        for result in signature.results:
            if result is not None:
                cell = Cell(self.keeper, result.value)
                self.lossy.watcher.on_result(cell)
                made.append(cell)
                versions.append(cell.version)
                call.cells.append(cell.version.cell)
        draw, undo = self._next_draw(self.stream.generator) if random else _NO_DRAW
        for region in call.regions:
            region.on_op(cells, written, versions[len(cells) :])
        for i in written:
            versions.append(self._write(cells[i]))
        tape.time += 1
        origin: Any = self.origins.replayed
        if self.staging:
            unit.staged.append(
                Staged(unit, tape.time, signature, tuple(versions), len(cells), written, origin, draw, inputs)
            )
        else:
            record = Record(unit, tape.time, signature, tuple(versions), len(cells), written, origin, random, phase)
            unit.append(record, inputs, draw)
        if undo is not None:
            self.journal.add(undo)
        return True

    def precedent(self, began: int, operands: Sequence[Version]) -> Taped | None:
        """The last op, if it can be repeated: making it from these is all that has happened since `began`."""
        unit = self.tape.units[-1]
        if (record := unit.last) is None or record.time != began + 1 or record.reads != tuple(operands):
            return None
        usual = not any(isinstance(item, torch.Tensor | torch.Generator) for item in unit.last_inputs)
        once = len(set(operands)) == len(operands) or not record.written  # else it does not say which are written
        return record if usual and once and self.tape.time == record.time + record.random else None

    def _write(self, cell: Cell) -> Version:
        self.lossy.watcher.before_change(cell)
        cell.version = Version(cell, cell.version.value)
        self.note_write(cell)
        return cell.version

    def before_backward_op(self) -> None:
        unit = self.tape.units[-1]
        if len(unit.records) >= unit.start_at and unit.phase is Phase.BACKWARD and private.in_backward():
            self.keeper.start_early()

    def keep_short(self) -> None:
        unit = self.tape.units[-1]
        if len(unit.records) + len(unit.staged) > MAX_UNIT_OPS or self.call.copied_bytes > MAX_COPIED_BYTES:
            self.call.copied_bytes = 0
            self.tape.start_unit(unit.phase)
            self.keeper.finish_all()
            self.call.cells = [cell for cell in self.call.cells if cell() is not None]

    def _tell_aliases(self, written: list[Cell]) -> None:
        """So that autograd raises, as in eager, if backward needs what is about to be overwritten."""
        for cell in written:
            if cell in self.aliased:
                self.keeper.catch_up("a write")
                views = (reference() for reference in cell.wrappers)
                torch.autograd.graph.increment_version([t for t in views if isinstance(t, Managed) and t._cell is cell])

    def _result(self, made: list[Version], result: Result) -> Managed:
        cell = Cell(self.keeper, result.value)
        self.lossy.watcher.on_result(cell)
        made.append(cell.version)
        self.call.cells.append(cell.version.cell)
        return wrap(cell, result.layout)

    def _returned(
        self, made: list[Version], facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any], leaf: Any
    ) -> Any:
        if type(leaf) is Same:
            return kwargs[leaf.argument] if leaf.argument in kwargs else args[facts.arguments.index(leaf.argument)]
        return self._result(made, leaf) if type(leaf) is Result else leaf

    def note_write(self, cell: Cell) -> None:
        cell.writes += 1
        updated_in_place = cell.loan is not None and self.tape.units[-1].phase is Phase.UPDATE
        self.call.torn |= cell.version.value.weight or updated_in_place

    def is_default(self, generator: torch.Generator) -> bool:
        return self.stream.owns(generator) or private.same_generator(generator, torch.default_generator)

    def before_draw(self, generator: torch.Generator) -> Callable[[], object]:
        """Returns how to undo the draw."""
        for region in self.call.regions:
            region.on_draw(self.is_default(generator))
        return self.stream.saved(generator)

    def _after_write(self, cell: Cell) -> None:
        if self.conduct.undone:
            return
        if cell.shared_with_numpy:
            self.keeper.finish_all()
        elif cell.mirrored and not self.staging:
            self.mirrors.refresh([cell])
        elif cell.mirrored and self.call.updating is None:  # one sync serves a whole update
            self.keeper.refresh_viewed()

    def _draw(
        self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any], call: OpCall
    ) -> tuple[Draw | None, Callable[[], object] | None]:
        """With how to undo it."""
        if facts.dropout is not None:
            rate = args[facts.dropout] if facts.dropout < len(args) else kwargs.get("dropout_p", 0.0)
            if rate == 0:
                return None, None
        return self._next_draw(next((i for i in call.inputs if type(i) is torch.Generator), self.stream.generator))

    def _next_draw(self, generator: torch.Generator) -> tuple[Draw, Callable[[], object]]:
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
