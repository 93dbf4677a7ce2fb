"""Put a script's ops on the tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from partitioner.passes.ir.graph import Phase
from partitioner.passes.ir.op_info import aten, facts
from partitioner.runtime import private, private_autograd
from partitioner.runtime.private_autograd import as_the_mode
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.recorder import Recorder
from partitioner.trace.replay.scripts import Script, ScriptOp, Use
from partitioner.trace.shapes import flatten, map_leaves
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import Managed, wrap

_BACKWARD = Phase.BACKWARD
Register = Any  # a cell, or a plain tensor


def tensor_of(register: Register, layout: TensorLayout | None) -> torch.Tensor:
    return register if layout is None else wrap(register, layout)


def play(
    recorder: Recorder,
    script: Script,
    registers: list[Register],
    phase: Phase,
    arguments: Sequence[torch.Tensor] = (),
    cast: Callable[[ScriptOp], Cell] | None = None,
) -> None:
    """`registers` has the script's inputs, and is given what it makes. `arguments` are those inputs as tensors."""
    repeat = recorder.repeat
    for like, reads, inputs, step in script.plays:
        if phase is _BACKWARD:
            recorder.before_backward_op()
        if like is not None:
            cells = [registers[i] for i in reads]
            if (
                as_the_mode(repeat, like, cells, inputs, phase, registers)
                if like.random
                else repeat(like, cells, inputs, phase, registers)
            ):
                continue
        if step.cached:
            assert cast is not None
            registers.append(cast(step))
        else:
            _through_the_recorder(recorder, step, registers, arguments)
    recorder.call.replayed += len(script.plays)


def record(recorder: Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One op, as if it had come through autograd."""
    result = as_the_mode(recorder.record_usual, op, facts(op), args, kwargs)
    if result is not NotImplemented:
        return result
    with private.below_autograd(), private_autograd.no_autocast():
        return op(*args, **kwargs)


def _through_the_recorder(
    recorder: Recorder, step: ScriptOp, registers: list[Register], arguments: Sequence[torch.Tensor]
) -> None:
    """For an op that cannot just be repeated, as when an operand is plain, coded or mirrored."""

    def operand(leaf: Any) -> Any:
        if type(leaf) is not Use:
            return leaf
        if leaf.number < len(arguments) and type(arguments[leaf.number]) is Managed:
            return arguments[leaf.number]  # the recorder asks whether it is a weight
        return tensor_of(registers[leaf.register], leaf.layout)

    kwargs = {name: map_leaves(operand, arg) for name, arg in step.kwargs.items()}
    results = flatten(record(recorder, step.op, map_leaves(operand, step.args), kwargs))
    for place, use in step.fresh:
        registers.append(results[place] if use.layout is None else _as_promised(recorder, results[place], use.layout))


def _as_promised(recorder: Recorder, result: torch.Tensor, layout: TensorLayout) -> Cell:
    """The rest of the script counts on this layout, even if the recorder has learned of a better one since."""
    if not (isinstance(result, Managed) and result._layout == layout):
        options = {"dtype": layout.dtype, "device": recorder.device.reported}
        room = record(recorder, aten.empty.memory_format, ([layout.end_bytes // layout.dtype.itemsize],), options)
        result = record(recorder, aten.copy_.default, (wrap(room._cell, layout), result), {})
    assert isinstance(result, Managed)
    return result._cell
