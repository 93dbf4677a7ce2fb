"""Run a model's constructor or initialisers as a compiled call, so that the values go to disk as they are made."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from partitioner.driver.owner import Owner
from partitioner.driver.plans.account import Account
from partitioner.options import parse_options
from partitioner.plan import Stats
from partitioner.runtime import private
from partitioner.runtime.machine.staging import stage_parts
from partitioner.trace.tensors import contents
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import Managed, wrap
from partitioner.trace.tensors.turning import become

ROOM_BYTES, HOST_BYTES = 64 << 20, 16 << 20  # the room grows to what the largest op needs


def named_tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    prefix = type(model).__name__
    yield from model.named_parameters(prefix)
    yield from model.named_buffers(prefix)


def little_room(owner: Owner) -> Account:
    device = owner.device
    budget = ROOM_BYTES + device.own.nbytes + device.outside_bytes()
    host_budget = budget if device.shares_host else HOST_BYTES + device.pool.in_use()
    options = parse_options(budget, host_budget=host_budget, spill_dir=device.disk.directory)
    account = owner.accounts.open(options, Stats(), lambda plan: None)
    account.grows = True
    return account


def construct(build: Callable[[], torch.nn.Module], owner: Owner) -> torch.nn.Module:
    """The model that `build` makes, with the tensors that it makes on the owner's device being the owner's."""
    made: list[torch.nn.Module] = []

    def work() -> None:
        made.append(build())
        for _, tensor in named_tensors(made[0]):
            if isinstance(tensor, Managed):
                tensor._cell.lasting = True

    owner.calls.run_aside(little_room(owner), work)
    for name, tensor in named_tensors(made[0]):
        if isinstance(tensor, Managed) and tensor._cell.loan is None:
            version, tensor._cell.home = tensor._cell.version, tensor._cell.home or tensor.device
            weight = version.value.weight or isinstance(tensor, torch.nn.Parameter)
            version.value = replace(version.value, label=name, weight=weight)
    return made[0]


def hand_to(owner: Owner, model: torch.nn.Module) -> None:
    """Move a model from the owner that built it, as `Module.to` would, which leaves other attributes behind."""
    cells: dict[Cell, Cell] = {}
    with private.unrecorded():
        for name, tensor in named_tensors(model):
            if isinstance(tensor, Managed) and (old := tensor._cell).keeper is not owner:
                if old not in cells:
                    cells[old] = new = Cell(owner, old.version.value)
                    parts = contents.parts(old.keeper.device, old.version)
                    stage_parts(owner.device, new.version, parts, to_disk=old.version.disk is not None)
                    new.home = old.home
                become(tensor, wrap(cells[old], tensor._layout), name)
    for module in model.modules():
        for tensor in private.tree_tensors(dict(vars(module))):
            if isinstance(tensor, Managed) and tensor._cell.keeper is not owner:
                tensor._cell.keeper.give_back(tensor)
