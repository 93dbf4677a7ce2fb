"""Take the lossy options that outlast a step: have them priced on a finished micro-batch, then apply them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, MutableMapping
from typing import NamedTuple

import torch

from partitioner.driver.constants import REPRICE_GROWTH
from partitioner.driver.plans.history import Expectation
from partitioner.driver.plans.planner import Planner
from partitioner.passes.ir.graph import Graph
from partitioner.passes.solver.lossy import (
    CODED_DTYPES,
    DELAYED,
    LASTING,
    MASTER8,
    STATE8,
    WEIGHT_FORMATS,
    Change,
    Outcome,
    choose_changes,
    offers,
)
from partitioner.passes.solver.variants import PLAIN, Forms
from partitioner.runtime import private
from partitioner.runtime.spec.coding import FULL_STATE, MIN_CODED_NUMEL, STATE_BLOCK, Coding, split_coding
from partitioner.runtime.spec.updates import BOOKS
from partitioner.trace.recorder import Recorder
from partitioner.trace.tape import Unit
from partitioner.trace.tensors import contents
from partitioner.trace.tensors.lossy import LossyChoices
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import Managed, is_whole


class _Finished(NamedTuple):
    """A micro-batch that has run, and on which the lossy options are still to be priced."""

    expectation: Expectation
    cells: dict[int, Cell | None]  # of its weights, by name
    room: int
    micro_batches: int  # since the last update


class Precision:
    """One compiled step's choices."""

    def __init__(self, planner: Planner, recorder: Recorder) -> None:
        self.planner, self.options, self.recorder = planner, planner.options, recorder
        allowed = any(option in self.options.allow for option in LASTING) and not self.options.spreads  # the job does
        self.choices = LossyChoices(allowed, self.options.delay_after)
        self.choices.on_sight = self._see
        self._parameters: weakref.WeakKeyDictionary[Cell, tuple[str, weakref.ref[Managed]]] = (
            weakref.WeakKeyDictionary()
        )
        self._tables: weakref.WeakSet[Cell] = weakref.WeakSet()
        self._priced: weakref.WeakKeyDictionary[Cell, dict[str, int]] = weakref.WeakKeyDictionary()  # at what size
        self._finished: list[_Finished] = []

    def _see(self, item: torch.nn.Module | Managed) -> None:
        """A module or a parameter is about to be used. What `keep` names takes effect before that."""
        if not self.choices.allowed:
            return
        if isinstance(item, torch.nn.Module):
            tables = (m for m in item.modules() if isinstance(m, torch.nn.Embedding | torch.nn.EmbeddingBag))
            weights: list[torch.Tensor] = [param for table in tables for param in table.parameters(recurse=False)]
            for weight in weights:
                if self.recorder.ownership.adopt(weight, weight=True) and isinstance(weight, Managed):
                    self._tables.add(weight._cell)
            return
        cell = item._cell
        known = self._parameters.get(cell)
        name = cell.version.value.label or (known[0] if known else f"parameter{len(self._parameters)}")
        self._parameters[cell] = name, weakref.ref(item)
        if kept := {option for option in LASTING if self.options.keeps(option, name) and self._suits(option, cell)}:
            self.choices.options.setdefault(cell, set()).update(kept)
            self.recorder.conduct.at_once(self._code_weight, cell)

    def _suits(self, option: str, cell: Cell) -> bool:
        known = self._parameters.get(cell)
        param = known[1]() if known else None
        if known is None or param is None or not self.options.allows(option, known[0], parameter=True):
            return False
        if option == DELAYED:
            return param.requires_grad and is_whole(param)
        large = param.numel() >= MIN_CODED_NUMEL and param.dtype in CODED_DTYPES
        if option == MASTER8:  # a delay has a whole copy of the weight anyway
            form = param.dtype == torch.bfloat16 or (param.dtype == torch.float32 and cell not in self._tables)
            return large and form and param.requires_grad and not self.options.allows(DELAYED, known[0], parameter=True)
        if option == STATE8:
            return large and param.requires_grad and not getattr(param, FULL_STATE, False)
        optimizers = self.recorder.keeper.known_optimizers()
        trained = param.requires_grad or cell.updates or any(optimizer.state.get(param) for optimizer in optimizers)
        return large and param.dim() > 1 and is_whole(param) and not trained and cell not in self._tables

    def finished(self, expectation: Expectation, unit: Unit, room: int) -> None:
        if not expectation.priced:
            expectation.priced = True
            versions = ((name, ref()) for name, ref in enumerate(unit.versions))
            cells = {name: version.cell() for name, version in versions if version and version.value.weight}
            self._finished.append(_Finished(expectation, cells, room, self.planner.micro_batches))

    def settle(self) -> None:
        """Between steps, with nothing on the tape."""
        while self._finished:
            expectation, weights, room, micro_batches = self._finished.pop()  # the one with the update comes first
            graph = expectation.forms(self.planner.conditions).graphs[PLAIN]
            cells = {graph.storage[name]: cell for name, cell in weights.items() if name in graph.values}
            self.decide(graph, cells, room, micro_batches, self.choices.options, self._priced)
        for cell, options in list(self.choices.options.items()):
            self._code_weight(cell)
            if MASTER8 in options and cell in self.recorder.lossy.masters:
                self._split(cell)
            moments = self.recorder.lossy.moments.get(cell, ()) if STATE8 in options else ()
            for moment, book in zip(moments, BOOKS, strict=False):
                if moment._cell.version.value.coding is None and moment._cell.version.present:
                    with private.unrecorded():
                        coding = Coding(book, STATE_BLOCK, moment.numel(), moment.dtype)
                        contents.encode(self.recorder.device, moment._cell, coding)

    def decide(
        self,
        graph: Graph,
        cells: Mapping[int, Cell | None],
        room: int,
        micro_batches: int,
        taken: MutableMapping[Cell, set[str]],
        priced: weakref.WeakKeyDictionary[Cell, dict[str, int]],
    ) -> set[Change]:
        """The changes that a micro-batch should have, of those that its graph does not show yet. They join `taken`."""
        if not self.choices.allowed:
            return set()
        size = sum(graph.sizes.values())
        settled, offered = set(), []
        for change in offers(graph):
            option, cell = change.option, cells.get(change.name)
            if cell is None or not self._suits(option, cell):
                continue
            if option in taken.get(cell, ()):
                settled.add(change)
            elif size > REPRICE_GROWTH * priced.setdefault(cell, {}).get(option, 0):
                priced[cell][option] = size
                offered.append(change)

        def outcome(trial: Graph) -> Outcome:
            return self.planner.solver.price(Forms(trial, self.planner.conditions.host_room), room)

        chosen = choose_changes(graph, settled, offered, outcome, micro_batches) if offered else settled
        for option, name in chosen:
            cell = cells[name]
            assert cell is not None
            taken.setdefault(cell, set()).add(option)
        return chosen

    def _split(self, cell: Cell) -> None:
        """Splitting twice changes nothing, so one that a write has made whole is simply split again."""
        version = cell.version
        if version.value.coding is None and version.present:
            with private.unrecorded():
                self.recorder.lossy.watcher.before_change(cell)
                contents.encode(self.recorder.device, cell, split_coding(version.nbytes // torch.float32.itemsize))

    def _code_weight(self, cell: Cell) -> None:
        options, version = self.choices.options[cell], cell.version
        wanted = [option for option in WEIGHT_FORMATS if option in options]
        if not wanted or version.value.coding is not None or not version.present:
            return
        options.difference_update(wanted)
        if cell.was_coded and not self.options.keeps(wanted[-1], self._parameters[cell][0]):
            return  # something writes to it, and coding it after each write would pile up errors
        with private.unrecorded():
            coding = contents.fitted_coding(self.recorder.device, version, *WEIGHT_FORMATS[wanted[-1]])
            if coding is not None and self._suits(wanted[-1], cell):
                self.recorder.lossy.watcher.before_change(cell)
                contents.encode(self.recorder.device, cell, coding)
                cell.was_coded = True
                options.add(wanted[-1])

    def listed(self, taken: Mapping[Cell, set[str]] | None = None) -> dict[str, list[str]]:
        """The names of the parameters that have each option."""
        names: dict[str, list[str]] = {option: [] for option in LASTING}
        chosen = self.choices.options if taken is None else taken
        for cell, (name, _) in self._parameters.items() if chosen else ():
            for option in _in_force(chosen.get(cell, set())):
                if self._suits(option, cell) or cell.version.value.coding is not None:
                    names[option].append(name)
        return {option: found for option, found in names.items() if found}


def _in_force(options: set[str]) -> Iterable[str]:
    narrowest = [option for option in WEIGHT_FORMATS if option in options][-1:]
    return [*options.difference(WEIGHT_FORMATS), *narrowest]
