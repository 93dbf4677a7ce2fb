"""Hand a whole model to a device's owner, and take it back."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.nn.parameter import is_lazy

from partitioner.driver.devices import OWNERS, any_in_call, owner_of
from partitioner.driver.owner import Owner
from partitioner.driver.weights import hugging_face, loading
from partitioner.driver.weights.constructing import construct, hand_to, named_tensors
from partitioner.driver.weights.filling import Filler
from partitioner.driver.weights.initialising import initialise
from partitioner.driver.weights.lost_values import check_attributes, check_constructors
from partitioner.passes.ir.graph import Value
from partitioner.runtime import private
from partitioner.runtime.backends.device import Limits
from partitioner.runtime.machine.staging import stage
from partitioner.runtime.memory.buffers import Buffer
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.tensors.companions import companions, is_packed
from partitioner.trace.tensors.entries import StateEntry
from partitioner.trace.tensors.ownership import follow
from partitioner.trace.tensors.storage import Cell, Version
from partitioner.trace.tensors.tensor import Managed, wrap
from partitioner.trace.tensors.turning import become
from partitioner.trace.tensors.wrappers import wrapped_weights


def _refuse_in_call(what: str) -> None:
    if any_in_call():
        raise UnsupportedError(f"partitioner.{what} cannot be called inside a compiled step. Call it between steps.")


def place(
    model: torch.nn.Module,
    owner: Owner,
    dtype: torch.dtype | None = None,
    weights: loading.Weights | None = None,
    limits: Limits | None = None,
) -> None:
    """`limits` say how much of the model may stay in RAM, and where the rest goes. The default is the latest."""
    _refuse_in_call("place")
    for name, tensor in named_tensors(model):
        known = isinstance(tensor, Managed | StateEntry) or owner.device.native_tensor(tensor) is not None
        if not (known or private.is_flattenable(tensor)) or tensor.layout is not torch.strided:
            raise UnsupportedError(f"{name} is not a plain dense tensor, so it cannot be placed.")
    on_meta = any(tensor.is_meta for _, tensor in named_tensors(model))
    if weights is not None and not on_meta:
        raise ValueError('weights= is for a model built under torch.device("meta"), and this one has values already.')
    if any(isinstance(t, Managed) and (dtype or t._cell.keeper is not owner) for _, t in named_tensors(model)):
        release(model)
    if limits is not None:
        owner.finish_all()
        with private.unrecorded():
            owner.device.impose(limits)
    if dtype is not None and not (weights is not None and hugging_face.is_one(model)):
        hugging_face.cast(model, dtype)
    if on_meta:
        _fill(model, owner, dtype, weights)
    ownership = owner.recorder.ownership
    sharers: dict[int, list[tuple[str, torch.Tensor]]] = {}  # tensors that share a storage go on sharing it
    _place_packed(model, owner)
    with private.unrecorded():
        for name, tensor in named_tensors(model):
            if isinstance(tensor, StateEntry):
                source = tensor._source
                become(tensor, source if source._cell.keeper is owner else tensor._values())
            if is_lazy(tensor):  # the first call shapes it, on the device, and takes it over
                tensor.data = torch.empty(0, dtype=tensor.dtype, device=owner.device.reported)
            elif not isinstance(tensor, Managed) and not private.is_flattenable(tensor):
                sharers.setdefault(private.storage_address(ownership.native(tensor)), []).append((name, tensor))
        ownership.referrers.look_again()
        for group in sharers.values():
            _place_group(owner, group)
        ownership.referrers.look_again()


def _packed(name: str, module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """A layer's quantized weights, each followed by the tensors that belong to it."""
    own = (*module.named_parameters(name, recurse=False), *module.named_buffers(name, recurse=False))
    found = [
        (key, t)
        for key, tensor in own
        if is_packed(tensor)
        for key, t in [(key, tensor), *companions(tensor, key, module)]
    ]
    return [(key, tensor) for key, tensor in found if not private.is_flattenable(tensor)]


def _place_packed(model: torch.nn.Module, owner: Owner) -> None:
    """Only their own code can move them, and it may quantize as it does. So they pass the device a layer at a time."""
    device = owner.device.reported
    for name, module in model.named_modules(prefix=type(model).__name__):
        place_wrapped(module, name, owner)
        if all(isinstance(tensor, Managed | StateEntry) for _, tensor in _packed(name, module)):
            continue
        private.convert_own(module, lambda tensor: tensor.to(device) if is_packed(tensor) else tensor)
        _place_weights(owner, _packed(name, module))


def place_wrapped(module: torch.nn.Module, name: str, owner: Owner) -> None:
    """The weights that one module keeps in a kernel library's objects."""
    _place_weights(owner, wrapped_weights(module, name, owner.device.reported))


def _place_weights(owner: Owner, weights: list[tuple[str, torch.Tensor]]) -> None:
    sharers: dict[int, dict[int, tuple[str, torch.Tensor]]] = {}
    with private.unrecorded():
        for key, tensor in weights:
            if not isinstance(tensor, Managed):
                address = private.storage_address(owner.recorder.ownership.native(tensor))
                sharers.setdefault(address, {})[id(tensor)] = key, tensor
        for group in sharers.values():
            _place_group(owner, list(group.values()), weight=True)


def build(
    constructor: Callable[[], torch.nn.Module], owner: Owner, dtype: torch.dtype | None, limits: Limits | None
) -> torch.nn.Module:
    """The constructor runs where it would without us, so that it draws the same numbers."""
    _refuse_in_call("place")
    builder = owner if torch.get_default_device().type == owner.device.reported.type else owner_of("cpu")
    owner.finish_all()
    with private.unrecorded():
        owner.device.impose(limits or owner.device.limits)

    def work() -> torch.nn.Module:
        model = constructor()
        if dtype is not None:
            hugging_face.cast(model, dtype)
        return model

    with builder.accounts.aside():
        builder.device.impose(builder.device.limits._replace(spill_dir=owner.device.limits.spill_dir))
        model = construct(work, builder)
        hand_to(owner, model)
    place(model, owner)
    return model


def _fill(model: torch.nn.Module, owner: Owner, dtype: torch.dtype | None, weights: loading.Weights | None) -> None:
    """Give the tensors on `meta` their values, on disk. A step brings back what its budgets have room for."""
    empty = {name: tensor for name, tensor in named_tensors(model) if tensor.is_meta}
    storages: dict[torch.UntypedStorage, str] = {}
    for name, tensor in empty.items():
        if (other := storages.setdefault(private.storage(tensor), name)) != name:
            raise UnsupportedError(f"{name} and {other} are views of one tensor on meta. Tie them, or make them apart.")
    sizes = (t.numel() * (dtype if dtype and t.is_floating_point() else t.dtype).itemsize for t in empty.values())
    owner.device.disk.file.reserve(sum(sizes) if weights is None else 0)  # a checkpoint's values may stay in its files
    filler = Filler(owner)
    with filler.all_or_nothing():
        if weights is None:
            inside = {module for part in hugging_face.outermost(model) for module in part.modules()}
            check_attributes(model, inside)
            check_constructors(m for m in model.modules() if m not in inside and any(p.is_meta for p in m.parameters()))
            for part in hugging_face.outermost(model):
                if any(param.is_meta for param in part.parameters()):
                    hugging_face.initialise(part, filler, dtype)
            if rest := {name: tensor for name, tensor in empty.items() if tensor.is_meta}:
                initialise(model, filler, rest, check=True)
        else:
            loading.load(model, filler, weights, dtype)
        check_attributes(model)


def _place_group(owner: Owner, group: list[tuple[str, torch.Tensor]], weight: bool = False) -> None:
    """One that is on the device already stays as it is, if something that cannot follow shares its memory."""
    ownership, tensors = owner.recorder.ownership, [tensor for _, tensor in group]
    moves = tensors[0].device != owner.device.reported  # which leaves its aliases behind, as `Module.to` does
    followers = [] if moves else ownership.followers(tensors, None)
    if followers is None:
        return
    natives = list(map(ownership.native, tensors))
    layouts = [TensorLayout.of(native) for native in natives]
    start = min(layout.offset * layout.dtype.itemsize for layout in layouts)
    start -= start % max(layout.dtype.itemsize for layout in layouts)
    nbytes = max(0, max(layout.end_bytes for layout in layouts) - start)
    source = private.tensor_over(private.storage(natives[0]), torch.uint8)
    weight |= isinstance(group[0][1], torch.nn.Parameter)
    cell = Cell(owner, Value(nbytes, layouts[0].dtype, weight=weight))
    stage(owner.device, cell.version, source[start : start + nbytes])
    cell.home = group[0][1].device
    del natives, source
    for (name, tensor), layout in zip(group, layouts, strict=True):
        grad, tensor.grad = tensor.grad, None
        become(tensor, wrap(cell, layout._replace(offset=layout.offset - start // layout.dtype.itemsize)), name)
        if grad is not None and grad.layout is not torch.strided:
            grad = grad.to(tensor.device)
        elif grad is not None and not isinstance(grad, Managed):
            _place_group(owner, [(f"{name}.grad", grad)])
        tensor.grad = grad
    follow(followers)


def release(model: torch.nn.Module) -> None:
    _refuse_in_call("release")
    for owner in OWNERS.values():
        owner.catch_up("release")
    optimizers = [optimizer for owner in OWNERS.values() for optimizer in owner.calls.optimizers]
    storages: dict[Cell, torch.Tensor] = {}
    with private.unrecorded():
        inner = [tensor for name, module in model.named_modules() for _, tensor in _packed(name, module)]
        for device in {owner.device.reported for owner in OWNERS.values()}:
            inner += [tensor for module in model.modules() for _, tensor in wrapped_weights(module, "", device)]
        for tensor in [*(tensor for _, tensor in named_tensors(model)), *inner]:
            home = (tensor._cell.home if isinstance(tensor, Managed) else None) or tensor.device
            grad, tensor.grad = tensor.grad, None
            states = [optimizer.state[tensor] for optimizer in optimizers if tensor in optimizer.state]
            parts = (part for state in private.tree_tensors(states) for part in private.flattened(state))
            for item in (tensor, grad, *parts):
                if isinstance(item, Managed):
                    become(item, _plain(item, home, storages))
            tensor.grad = grad
    for job in filter(None, (owner.player.job for owner in OWNERS.values())):
        job.forget(storages)
    with private.unrecorded():
        for cell, data in storages.items():
            _leave_views(cell, data)
    storages.clear()
    for owner in OWNERS.values():
        owner.device.streams.drain()
        owner.device.trim()


def _plain(tensor: Managed, home: torch.device, storages: dict[Cell, torch.Tensor]) -> torch.Tensor:
    cell, layout = tensor._cell, tensor._layout
    device = cell.keeper.device
    if cell.loan is not None:
        return device.user_tensor(cell.loan.view(layout))
    native = device.native if home == device.reported else home
    nbytes = cell.version.value.exact.nbytes
    if cell not in storages:
        whole = wrap(cell, TensorLayout.flat(torch.uint8, nbytes))
        storages[cell] = (whole._mirror() if cell.mirrored and native.type == "cpu" else whole._values()).to(native)
    values = Buffer(private.storage(storages[cell]), nbytes).view(layout)
    return device.user_tensor(values) if home == device.reported else values


def _leave_views(cell: Cell, data: torch.Tensor) -> None:
    """Whatever still views a released tensor, such as a state dict, goes on sharing its memory."""
    owner = cell.keeper
    if isinstance(owner, Owner) and data.device == owner.device.native:
        owner.recorder.mirrors.forget(cell)
        cell.version = Version(cell, cell.version.value.exact)
        owner.recorder.ownership.lend_at(cell, private.storage(data))
