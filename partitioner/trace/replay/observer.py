"""Write a script by watching the recorder at work."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from partitioner.passes.ir.op_info import CAST, Facts, aten, facts
from partitioner.runtime import private
from partitioner.trace.recorder import Recorder
from partitioner.trace.replay.scripts import Play, Script, ScriptOp, Use
from partitioner.trace.shapes import flatten, map_leaves
from partitioner.trace.tape import Taped
from partitioner.trace.tensors.tensor import Managed

# Given a cast's operand and options, it gives the result if that is one that autocast keeps.
CachedCast = Callable[[torch.Tensor, dict[str, Any]], torch.Tensor | None]

_AS_VIEWS = {
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.t_.default: aten.t.default,
    aten.transpose_.default: aten.transpose.int,
}


class Observer(private.DispatchMode):
    """Sits above the recorder's mode. It tells tensors apart by identity, so two that share a storage stay two."""

    def __init__(self, recorder: Recorder, inputs: Iterable[torch.Tensor] = (), cast: CachedCast | None = None) -> None:
        super().__init__()
        self.script = Script()
        self.tensors: list[torch.Tensor] = []  # by number
        self.uses: dict[int, Use] = {}  # by id
        self.registers = 0
        self._recorder, self._tape, self._cast = recorder, recorder.tape, cast
        for tensor in inputs:
            self.know(tensor)

    def know(self, tensor: torch.Tensor, register: int | None = None, root: int | None = None) -> Use:
        """Without a `register` it takes the next."""
        number, layout = len(self.tensors), tensor._layout if isinstance(tensor, Managed) else None
        if register is None:
            register, self.registers = self.registers, self.registers + 1
        self.tensors.append(tensor)
        use = self.uses[id(tensor)] = Use(number, register, layout, number if root is None else root)
        return use

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, script = kwargs or {}, self.script
        step = ScriptOp(op, map_leaves(self._use, args), {k: map_leaves(self._use, v) for k, v in kwargs.items()}, None)
        known, began, registers = facts(op), self._tape.time, self.registers
        if known.reshapes_in_place and self._has_made(step.args[0]):
            return self._reshape(step, args, kwargs)
        uses = [leaf for leaf in flatten([*step.args[known.like :], *step.kwargs.values()]) if type(leaf) is Use]
        tensors: list[Any] = [self.tensors[use.number] for use in uses]
        versions = [tensor._cell.version for tensor in tensors if isinstance(tensor, Managed)]
        result = self._cast(args[0], kwargs) if op is CAST and self._cast else None
        step.cached = result is not None
        if not step.cached:
            result = op(*args, **kwargs)
        base = step.args[0] if known.view and type(step.args[0]) is Use else None
        step.results = map_leaves(lambda leaf: self._result(leaf, base), result)
        fresh = enumerate(flatten(step.results))
        step.fresh = tuple([(i, use) for i, use in fresh if type(use) is Use and use.register >= registers])
        script.steps.append(step)
        if step.cached:
            script.plays.append(Play(None, (), (), step))
        elif base is None or base.layout is None:
            last = self._tape.units[-1].last
            record = last if last is not None and last.time > began else None
            script.reusable &= _is_repeatable(known, step, record)
            usual = len(versions) == len(uses) and all(use.layout for use in (*uses, *(use for _, use in step.fresh)))
            if usual and (record := self._recorder.precedent(began, versions)) is not None:
                reads, inputs = tuple([use.register for use in uses]), self._tape.units[-1].last_inputs
                script.plays.append(Play(record.as_precedent, reads, inputs, step))
            else:
                script.plays.append(Play(None, (), (), step))
        return result

    def _has_made(self, use: Any) -> bool:
        return type(use) is Use and any(use.root == new.root for step in self.script.steps for _, new in step.fresh)

    def _reshape(self, step: ScriptOp, args: Any, kwargs: dict[str, Any]) -> Any:
        """Of a tensor that the call has made, as `matmul` squeezes its result. To the script that makes a view."""
        call, before = self._recorder.call, step.args[0]
        try:
            call.reshaping_inside = True
            tensor = step.op(*args, **kwargs)
        finally:
            call.reshaping_inside = False
        if step.op not in _AS_VIEWS:
            step.args, step.kwargs = (before, tensor.shape, tensor.stride(), tensor.storage_offset()), {}
        step.op = _AS_VIEWS.get(step.op, aten.as_strided.default)
        step.results = self.know(tensor, before.register, before.root)
        self.script.steps.append(step)
        self.script.reusable = False
        return tensor

    def _use(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        self.script.reusable &= id(leaf) in self.uses
        return self.uses.get(id(leaf), leaf)

    def _result(self, leaf: Any, base: Use | None) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) in self.uses:
            return self.uses[id(leaf)]
        if base is None:
            return self.know(leaf)
        return self.know(leaf, None if base.layout is None else base.register, base.root)


def _is_repeatable(known: Facts, step: ScriptOp, record: Taped | None) -> bool:
    """Whether an op's results have the same layouts, and lead to the same ops, whatever its operands hold."""
    if known.reshapes_in_place or step.op is aten.as_strided.default:  # that of a plain tensor has its offset
        return False
    if known.needs_values:
        indices = flatten(step.args[1]) if step.op is aten.index.Tensor else None
        positions = indices is not None and all(i is None or _holds_positions(i) for i in indices)
        return record is not None and (positions or step.kwargs.get("output_size") is not None)
    return record is not None or all(type(leaf) is Use and leaf.layout is None for leaf in flatten(step.results))


def _holds_positions(index: Any) -> bool:
    return type(index) is Use and index.layout is not None and index.layout.dtype in (torch.int64, torch.int32)
