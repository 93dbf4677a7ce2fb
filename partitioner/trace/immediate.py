"""Ops that cannot wait on the tape."""

from __future__ import annotations

from typing import Any

import torch

from partitioner.passes.ir.graph import Value
from partitioner.passes.ir.op_info import Facts
from partitioner.runtime import private
from partitioner.runtime.machine.machine import Machine
from partitioner.runtime.spec.tensor_layout import TensorLayout, rounded
from partitioner.trace.recorder import Recorder
from partitioner.trace.shapes import flatten, map_leaves
from partitioner.trace.tensors.storage import Cell, Version
from partitioner.trace.tensors.tensor import Managed, read, wrap, written_tensors


def settled(recorder: Recorder, tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor, once no op on the tape is still to read or write it."""
    cell = recorder.ownership.lent_cell(tensor)
    if cell is not None:
        recorder.keeper.finish_all()
        recorder.ownership.forget(cell)
    return tensor


def _announce(recorder: Recorder, written: list[torch.Tensor]) -> None:
    for region in recorder.call.regions if written else ():
        region.repeatable = False
    for tensor in written:
        if not private.dispatches(type(tensor)) and tensor.layout is torch.strided and not tensor.is_meta:
            recorder.lossy.watcher.before_write(private.storage(tensor))


def _before_draw(recorder: Recorder, args: tuple[Any, ...], default: torch.Generator) -> None:
    generator = next((arg for arg in args if isinstance(arg, torch.Generator)), default)
    recorder.journal.add(recorder.before_draw(generator))


def as_written(recorder: Recorder, op: Any, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An op that is none of the device's business, or one on scalars such as an optimizer's step count."""
    if facts.random:
        if recorder.stream.pending and recorder.stream.generator.device.type == "cpu":
            recorder.keeper.finish_draws()
        _before_draw(recorder, (*args, *kwargs.values()), torch.default_generator)
    if facts.written:
        written = written_tensors(facts, args, kwargs)
        recorder.journal.save_scalars([t for t in written if t.dim() == 0])
        _announce(recorder, written)
    return op(*args, **kwargs)


def on_cpu(recorder: Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], plain: bool = False) -> Any:
    """An op whose result, or its size, depends on data. No budget could be promised for it on the device."""
    cells = [
        t._cell if isinstance(t, Managed) else recorder.ownership.lent_cell(t)
        for t in private.tree_tensors((args, kwargs))
    ]
    recorder.keeper.sync([cell.version for cell in cells if cell is not None])

    def values(leaf: Any) -> Any:
        if isinstance(leaf, Managed):
            return read(leaf)
        return recorder.ownership.native(leaf).cpu() if isinstance(leaf, torch.Tensor) else leaf

    def returned(leaf: Any) -> Any:
        if plain or not isinstance(leaf, torch.Tensor):
            return leaf
        recorder.tape.units[-1].shaped_by_data = True
        return recorder.copy_in(leaf)

    with private.unrecorded():
        result = op(*map_leaves(values, args), **{k: map_leaves(values, v) for k, v in kwargs.items()})
    return map_leaves(returned, result)


def on_device(
    recorder: Recorder, op: Any, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any], nbytes: int | None = None
) -> Any:
    """An op with sparse or nested operands, without a shape function, or that may raise. It returns `nbytes`."""
    keeper, device = recorder.keeper, recorder.device
    written = written_tensors(facts, args, kwargs)
    for tensor in private.tree_tensors((args, kwargs)):
        if isinstance(tensor, Managed) and (written or tensor._cell.version.value.coding is not None):
            recorder.lossy.make_exact(tensor._cell)
    _announce(recorder, written)
    if written or facts.random:
        keeper.finish_all()
    if facts.random:
        _before_draw(recorder, (*args, *kwargs.values()), recorder.stream.generator)
    cells: dict[int, tuple[Cell, TensorLayout]] = {}
    for tensor in private.tree_tensors((args, kwargs)):
        if isinstance(tensor, Managed):
            cells[id(tensor)] = tensor._cell, tensor._layout
        elif recorder.ownership.lent_cell(tensor):
            cells[id(tensor)] = recorder.ownership.borrow(tensor)
        elif tensor.layout is torch.sparse_coo:
            for part in private.sparse_parts(tensor):
                settled(recorder, part)
    versions = [cell.version for cell, _ in cells.values()]
    guess = 0 if written else max((version.value.size for version in versions), default=0)
    keeper.sync(versions, on_device=True, spare_bytes=guess if nbytes is None else nbytes)

    def operand(leaf: Any) -> Any:
        if id(leaf) in cells:
            cell, layout = cells[id(leaf)]
            return cell.version[layout]
        if isinstance(leaf, torch.device) and leaf.type == device.reported.type:
            return device.native
        return recorder.ownership.native(leaf) if isinstance(leaf, torch.Tensor) else leaf

    grad_enabled = torch.is_grad_enabled()

    def run(*real_args: Any, **real_kwargs: Any) -> Any:
        # Some kernels save less for backward when no operand seems to want a gradient.
        for given, real in zip(flatten(args), flatten(real_args), strict=True):
            if id(given) in cells and given.requires_grad:
                real.requires_grad_()
        with private.below_autograd(), torch.set_grad_enabled(grad_enabled):
            return op(*real_args, **real_kwargs)

    with private.unrecorded():
        targets = {cells[id(tensor)][0] for tensor in written if id(tensor) in cells}
        real_kwargs = {name: map_leaves(operand, arg) for name, arg in kwargs.items()}
        result = Machine(device).call(
            run, tuple(map_leaves(operand, list(args))), real_kwargs, [c.version for c in targets]
        )
        for cell in targets:  # its copies on the host and the disk are now stale, and go with the old version
            old, cell.version = cell.version, Version(cell, cell.version.value)
            cell.version.device, old.device = old.device, None
            device.note(cell.version)
            recorder.note_write(cell)
        recorder.mirrors.refresh(targets)
        named = {**dict(zip(facts.arguments, args, strict=False)), **kwargs}
        if len(facts.returned) == 1 and facts.returned[0]:
            return named[facts.returned[0]]
        if not isinstance(result, tuple):
            return _take(recorder, result)
        names = facts.returned if any(facts.returned) else [None] * len(result)
        fresh = [i for i, name in enumerate(names) if not name and i != facts.sizes_result]
        taken = dict(zip(fresh, _take(recorder, [result[i] for i in fresh]), strict=True))
        return tuple(named[name] if name else taken.get(i, result[i]) for i, name in enumerate(names))


def _take(recorder: Recorder, results: Any) -> Any:
    """Room is made for all of them at once, since none could be moved while the caller holds it."""
    device = recorder.device

    def is_ours(leaf: Any) -> bool:
        here = isinstance(leaf, torch.Tensor) and leaf.device == device.native
        return here and leaf.layout is torch.strided and not (leaf.is_quantized or leaf.is_nested)

    def unshared(leaf: Any) -> Any:
        """One that stays the user's must not share memory with an operand either."""
        if not isinstance(leaf, torch.Tensor) or leaf.device != device.native:
            return leaf
        alone = is_ours(leaf) and not (private.aliases(leaf) or private.holders(leaf) or leaf.storage_offset())
        return leaf if alone else leaf.clone()

    def owned(leaf: Any) -> Any:
        if not is_ours(leaf):
            return leaf
        storage = private.storage(leaf)
        cell = Cell(recorder.keeper, Value(storage.nbytes(), leaf.dtype))
        cell.version.device = device.take(storage, storage.nbytes())
        device.note(cell.version)
        recorder.call.cells.append(cell.version.cell)
        return wrap(cell, TensorLayout.of(leaf))

    results = map_leaves(unshared, results)
    sizes = (rounded(private.storage(leaf).nbytes()) for leaf in flatten(results) if is_ours(leaf))
    recorder.keeper.sync((), spare_bytes=sum(sizes))
    return map_leaves(owned, results)
