"""Decide what happens to each op: recorded, answered from metadata, or run at once."""

from __future__ import annotations

import functools
import math
import weakref
from typing import Any

import torch

from partitioner.passes.ir.op_info import CAST, Facts, aten, facts
from partitioner.runtime import private
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace import immediate, sparse
from partitioner.trace.origins import user_line
from partitioner.trace.recorder import Recorder
from partitioner.trace.rows import RowRecorder
from partitioner.trace.shapes import OutResized, flatten, map_leaves, meta_tensor
from partitioner.trace.tensors.tensor import Managed, is_whole, read, repoint, wrap, written_tensors

_STAND_INS = {aten._efficientzerotensor.default: aten.zeros.default}  # that one returns no memory
RECORD_STREAM = aten.record_stream.default
_AS_STRIDED = aten.as_strided.default
_MASKS = (torch.bool, torch.uint8)
_SAME_VIEW = frozenset(map(id, (aten.detach.default, aten.alias.default, aten.lift_fresh.default)))


def tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    found = []
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(arg, torch.Tensor):
            found.append(arg)
        elif type(arg) is list or type(arg) is tuple:
            found += [item for item in arg if isinstance(item, torch.Tensor)]
    return found


def dispatch(recorder: Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    op = _STAND_INS.get(op, op)
    known = facts(op)
    if known.view and isinstance(args[0], Managed):
        return view(recorder, op, args, kwargs)
    if known.view:
        return op(*args, **kwargs)
    if op is RECORD_STREAM:  # our own tensors never leave the compute stream
        with recorder.ownership.watch.opened():
            return None if isinstance(args[0], Managed) else op(*args)
    if known.reshapes_in_place:
        return _reshape_in_place(recorder, op, args, kwargs)
    if known.collective and recorder.staging and op.namespace == "c10d":
        return _users_collective(recorder, op, known, args)
    if known.collective:
        raise UnsupportedError(
            f"{user_line()} calls the collective {known.name}, which cannot be recorded. "
            "Call it between steps, on what the step returns."
        )
    tensors = tensors_in(args, kwargs)
    keeper = recorder.keeper
    usual = bool(tensors) and kwargs.get("device") is None
    for tensor in tensors:
        if not isinstance(tensor, Managed) or tensor._cell.keeper is not keeper:
            usual = False
    if not usual:
        result = _unusual(recorder, op, known, args, kwargs, tensors)
        if result is not NotImplemented:
            return result
    if known.per_item and (count := len(next(arg for arg in args if type(arg) in (list, tuple)))) > 1:
        return _item_by_item(recorder, op, args, kwargs, count)
    if known.may_resize and not all(t.numel() for t in written_tensors(known, args, kwargs)):
        result = recorder.conduct.at_once(_sizing_its_state, recorder, op, known, args, kwargs)
        if result is not NotImplemented:
            return result
    if known.needs_values:
        if op is aten.index.Tensor:
            args = args[0], _without_masks(recorder, args[0], args[1])
        elif kwargs.get("output_size") is None and not known.written:
            return immediate.on_cpu(recorder, op, args, kwargs)
    return _record(recorder, op, known, args, kwargs)


def _users_collective(recorder: Recorder, op: Any, known: Facts, args: tuple[Any, ...]) -> Any:
    """Under a layout one such as `all_reduce(loss)` is a sync: it runs at once, on copies that are then copied back."""
    copies = {id(tensor): _values(recorder, tensor) for tensor in private.tree_tensors(args)}
    with private.unrecorded():
        copies = {key: values.to(recorder.device.native, copy=True) for key, values in copies.items()}
        result = op(*private.tree_map_tensors(lambda tensor: copies[id(tensor)], args))
        private.wait_for(flatten(result)[-1])
    results = [arg for name, arg in zip(known.arguments, args, strict=False) if not name.startswith("input")]
    for tensor in () if "barrier" in known.name else private.tree_tensors(results):  # its tensor has no values
        with private.unrecorded():
            values = copies[id(tensor)].cpu()
        dispatch(recorder, aten.copy_.default, (tensor, recorder.copy_in(values)), {})
    return result


def _record(recorder: Recorder, op: Any, known: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = recorder.arguments.take_apart(known, args, kwargs)
    try:
        signature = recorder.signature(op, known, call)
    except OutResized as resized:
        for i in call.written:
            _resize(recorder, call.tensors[i], resized.layouts[i])
        return _record(recorder, op, known, args, kwargs)
    if signature is None:
        return immediate.on_device(recorder, op, known, args, kwargs)
    if (known.checks_values and not _is_given_a_range(known, args)) or kwargs.get("check_errors"):
        nbytes = sum(result.value.size for result in signature.results if result)
        result = recorder.conduct.at_once(immediate.on_device, recorder, op, known, args, kwargs, nbytes)
        if result is not NotImplemented:
            return result
    if not call.cells and not known.random and all(r is None or r.layout.shape == () for r in signature.results):
        tensors = tensors_in(args, kwargs)
        if all(not isinstance(t, Managed) for t in tensors) and (tensors or recorder.device.reported.type == "cpu"):
            return op(*args, **kwargs)  # a scalar from scalars, as in an optimizer's bookkeeping
    return recorder.record(signature, known, call, args, kwargs)


def _is_given_a_range(known: Facts, args: tuple[Any, ...]) -> bool:
    ends = [args[position] if position < len(args) else 0 for position in known.bounds]
    return bool(ends) and -math.inf < ends[0] < ends[1] < math.inf


def _sizing_its_state(recorder: Recorder, op: Any, known: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """No shape function tells what a kernel makes of an empty buffer, so it runs at once, on plain ones."""
    written, device = written_tensors(known, args, kwargs), recorder.device
    plain = {id(tensor): _values(recorder, tensor) for tensor in written}
    ours = [tensor for tensor in written if isinstance(tensor, Managed)]
    with private.unrecorded():
        plain |= {id(t): device.user_tensor(plain[id(t)].to(device.native, copy=True)) for t in ours}
    result = immediate.on_device(
        recorder, op, known, *private.tree_map_tensors(lambda t: plain.get(id(t), t), (args, kwargs))
    )
    for tensor in ours:
        if tensor.shape != plain[id(tensor)].shape:
            _resize(recorder, tensor, TensorLayout.of(plain[id(tensor)]))
        dispatch(recorder, aten.copy_.default, (tensor, plain[id(tensor)]), {})
    originals = {id(plain[id(tensor)]): tensor for tensor in ours}
    return map_leaves(lambda leaf: originals.get(id(leaf), leaf), result)


def _is_ours(recorder: Recorder, device: torch.device) -> bool:
    ours = recorder.device.reported
    if device.type != ours.type:
        return False
    return (torch.cuda.current_device() if device.index is None and ours.type == "cuda" else device.index or 0) == (
        ours.index or 0
    )


def _unusual(
    recorder: Recorder,
    op: Any,
    known: Facts,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    tensors: list[torch.Tensor],
) -> Any:
    """Ops with plain tensors or a device argument. Returns NotImplemented for those that can be recorded."""
    target = kwargs.get("device")
    here = [t for t in tensors if _is_ours(recorder, t.device)]
    foreign = [t for t in tensors if isinstance(t, Managed) and t._cell.keeper is not recorder.keeper]
    lands_here = bool(here) if target is None else _is_ours(recorder, target)
    if not tensors and target is None:
        lands_here = recorder.device.reported.type == "cpu" and "device" in known.arguments
    if foreign and (here or lands_here):
        raise UnsupportedError(
            f"{user_line()} uses a tensor that is placed on {foreign[0]._cell.keeper.device.name} in a step "
            f"compiled for {recorder.device.name}. Call partitioner.release on its model first."
        )
    if not here and not lands_here:
        return immediate.as_written(recorder, op, known, args, kwargs)
    if known.like and not lands_here:
        return op(meta_tensor(TensorLayout.of(args[0])), *args[1:], **kwargs)
    if any(t.layout is not torch.strided or t.is_nested for t in tensors) or kwargs.get("layout") not in (
        None,
        torch.strided,
    ):
        result = sparse.by_rows(recorder, op, args, kwargs, dispatch)
        return immediate.on_device(recorder, op, known, args, kwargs) if result is NotImplemented else result
    if op is CAST and not lands_here and _moves_state_to_the_cpu(args[0], kwargs):
        return args[0]._cell.keeper.read(args[0]._cell, args[0]._layout, may_map=True).detach()
    if op is CAST and not lands_here:
        return op(_values(recorder, args[0]), **{**kwargs, "non_blocking": False})
    if op is CAST and not here:
        return recorder.copy_in(op(args[0], **{**kwargs, "device": torch.device("cpu"), "non_blocking": False}))
    if op is aten.copy_.default and len(here) == 1:
        if here[0] is args[1]:
            return op(args[0], _values(recorder, args[1]))
        dispatch(recorder, op, (args[0], recorder.copy_in(args[1].cpu())), {})
        return args[0]
    unwatched = all(not isinstance(t, Managed) and recorder.ownership.lent_cell(t) is None for t in tensors)
    if unwatched and tensors and not known.random:
        only_scalars = all(t.dim() == 0 for t in tensors) and (known.written or known.per_item)
        if only_scalars or op is aten._local_scalar_dense.default:
            return immediate.as_written(recorder, op, known, args, kwargs)
    return NotImplemented


def _moves_state_to_the_cpu(tensor: torch.Tensor, kwargs: dict[str, Any]) -> bool:
    """As `model.cpu()` does with each weight. The copies go to files once they would pass the budget for RAM."""
    if not (isinstance(tensor, Managed) and tensor._cell.lasting and is_whole(tensor)) or any(tensor._layout[4:]):
        return False
    same = {"dtype": tensor.dtype, "layout": torch.strided, "memory_format": torch.preserve_format, "pin_memory": False}
    return kwargs["device"].type == "cpu" and all(kwargs.get(name) in (None, usual) for name, usual in same.items())


def _values(recorder: Recorder, tensor: torch.Tensor) -> torch.Tensor:
    return read(tensor) if isinstance(tensor, Managed) else immediate.settled(recorder, tensor)


def view(recorder: Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base: Managed = args[0]
    cell = base._cell
    layouts = base._layout if id(op) in _SAME_VIEW else recorder.shapes.view(op, base._layout, args[1:], kwargs)
    if op is _AS_STRIDED and cell.loan is None and layouts.end_bytes > cell.version.value.exact.nbytes:
        raise RuntimeError(f"as_strided: {layouts} reaches past the end of its storage")
    if torch.is_inference_mode_enabled() != base.is_inference():  # a view is of its base's kind
        with torch.inference_mode(base.is_inference()):
            return map_leaves(lambda layout: wrap(cell, layout), layouts)
    return wrap(cell, layouts) if type(layouts) is TensorLayout else map_leaves(lambda one: wrap(cell, one), layouts)


def _reshape_in_place(recorder: Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    name = facts(op).name
    if not isinstance(tensor, Managed):
        _before_reshaping(recorder)
        recorder.ownership.stop_watching(tensor)  # its version moves, though nothing is written
        if name == "set_" and isinstance(args[-1], Managed):
            recorder.keeper.rebind(tensor, args[-1])
            return tensor
        if name.startswith("resize"):  # it may move the memory
            immediate.settled(recorder, tensor)
        if op is aten.resize_as_.default:
            op, args = aten.resize_.default, (tensor, args[1].shape)
        with recorder.ownership.watch.opened():
            return op(*args, **kwargs)
    if op is aten.set_.source_Tensor:
        recorder.keeper.rebind(tensor, args[1])
    elif name == "set_":  # as unpickling does
        with private.unrecorded(), recorder.ownership.watch.opened():
            source = op(torch.empty(0, dtype=tensor.dtype, device=tensor.device), *args[1:], **kwargs)
        recorder.keeper.rebind(tensor, source)
    else:
        with private.unrecorded():
            rest = [meta_tensor(TensorLayout.of(arg)) if isinstance(arg, torch.Tensor) else arg for arg in args[1:]]
            layout = TensorLayout.of(op(meta_tensor(tensor._layout), *rest, **kwargs))
        _resize(recorder, tensor, layout)
    return tensor


def _before_reshaping(recorder: Recorder) -> None:
    if not recorder.call.reshaping_inside:
        recorder.keeper.catch_up("a change of shape")


def _resize(recorder: Recorder, tensor: torch.Tensor, layout: TensorLayout) -> None:
    """Give a tensor another layout, and a larger storage if that needs one."""
    _before_reshaping(recorder)
    if not isinstance(tensor, Managed):
        if tuple(tensor.shape) != layout.shape:
            immediate.settled(recorder, tensor).resize_(layout.shape).as_strided_(layout.shape, layout.stride)
        return
    cell = tensor._cell
    if cell.loan is None and layout.end_bytes > cell.version.value.exact.nbytes:
        recorder.lossy.make_exact(cell)
        old = TensorLayout.flat(layout.dtype, cell.version.nbytes)
        size = [layout.end_bytes // layout.dtype.itemsize]
        grown = dispatch(recorder, aten.empty.memory_format, (size,), {"dtype": layout.dtype, "device": tensor.device})
        if old.numel:
            dispatch(recorder, aten.copy_.default, (wrap(grown._cell, old), wrap(cell, old)), {})
        before, cell.version = cell.version, grown._cell.version  # every view of the storage follows
        cell.version.cell = weakref.ref(cell)
        if cell.lasting:
            recorder.journal.save_version(cell, before)
    if cell.lasting:  # after the ops, so that whatever cancels them undoes this too
        recorder.journal.add(functools.partial(repoint, tensor, cell, tensor._layout))
    repoint(tensor, cell, layout)


def _item_by_item(recorder: Recorder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], count: int) -> Any:
    """Split an op over lists, which would otherwise need every parameter on the device at once."""

    def item(arg: Any, i: int, name: str) -> Any:
        if type(arg) in (list, tuple) and len(arg) == count:
            return [arg[i]]
        return arg[i : i + 1] if name == "scalars" and isinstance(arg, torch.Tensor) else arg

    def record(i: int) -> None:
        own = tuple(item(arg, i, name) for name, arg in zip(names, args, strict=False))
        results.append(dispatch(recorder, op, own, {name: item(arg, i, name) for name, arg in kwargs.items()}))

    names, results, rows = facts(op).arguments, list[Any](), RowRecorder(recorder)
    # Each is a list with an item for each row, or one tensor for all. A list of numbers makes each row its own case.
    columns = [arg for arg in (*args, *kwargs.values()) if type(arg) in (list, tuple) or isinstance(arg, torch.Tensor)]
    alike = "scalars" not in names and all(isinstance(arg, torch.Tensor) or len(arg) == count for arg in columns)
    for i in range(count):
        if not alike:
            record(i)
        elif repeated := rows.record(
            [c if isinstance(c, torch.Tensor) else c[i] for c in columns], functools.partial(record, i)
        ):
            signature, cells = repeated
            made = [wrap(cell, one.layout) for cell, one in zip(cells, filter(None, signature.results), strict=True)]
            results.append(None if results[0] is None else made)
    recorder.keep_short()
    return None if results[0] is None else flatten(results)


def _without_masks(recorder: Recorder, tensor: torch.Tensor, indices: list[Any]) -> list[Any]:
    """Replace each mask by the positions it selects, as the kernel would. Only the mask needs a sync."""
    result: list[Any] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            result.append(index)
            continue
        shape = tensor.shape[len(result) : len(result) + index.dim()]
        if index.shape != shape:
            raise IndexError(f"The shape of the mask {list(index.shape)} does not match the indexed {list(shape)}")
        positions = dispatch(recorder, aten.nonzero.default, (index,), {})
        result += dispatch(recorder, aten.unbind.int, (positions, 1), {})
    return result
