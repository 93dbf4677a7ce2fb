"""Record one op for many rows of tensors, as a `foreach` op or an optimizer's update does for each parameter."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from partitioner.trace.recorder import Recorder
from partitioner.trace.tape import Taped
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import Managed


class RowRecorder:
    """A model has few shapes. The first row of each goes through the recorder, and the others repeat its record."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._known: dict[Hashable, tuple[Taped, Sequence[Any]]] = {}
        # With gradients on, any op may start a micro-batch.
        self._repeats = not torch.is_grad_enabled()

    def record(
        self, tensors: Sequence[Any], usual_way: Callable[[], Any], inputs: Sequence[Any] | None = None
    ) -> tuple[Any, Any] | None:
        """`tensors` are the row's operands in order, with None for those that it lacks. All else is as in other rows.

        The run-time numbers are too, unless it has its own `inputs`. If it is repeated, this gives the first row's
        signature and the cells of the results. Otherwise it calls `usual_way`.
        """
        recorder, cells, layouts = self._recorder, [], list[Any]()
        for tensor in tensors:
            if type(tensor) is Managed and tensor._cell.keeper is recorder.keeper:
                cells.append(tensor._cell)
                layouts.append(tensor._layout)
            elif tensor is None:
                layouts.append(None)
            else:
                usual_way()
                return None
        key, origins = tuple(layouts), recorder.origins
        if (known := self._known.get(key)) is not None:
            first, made, before = known[0], list[Cell](), origins.replayed
            origins.replayed = first.origin
            repeated = recorder.repeat(first.as_precedent, cells, inputs or known[1], first.phase, made)
            origins.replayed = before
            if repeated:
                return first.signature, made
        began, versions = recorder.tape.time, [cell.version for cell in cells]
        usual_way()
        exact = all(version.value.coding is None for version in versions)
        if self._repeats and exact and (record := recorder.precedent(began, versions)) is not None:
            self._known[key] = record, recorder.tape.units[-1].last_inputs
        return None
