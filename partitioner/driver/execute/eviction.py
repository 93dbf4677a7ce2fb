"""Make room by moving out, least recently used first, the values that the next schedule does not touch."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection

import torch

from partitioner.driver.plans.account import Account
from partitioner.driver.plans.runnable import Runnable
from partitioner.driver.plans.segments import place_of
from partitioner.passes.compile import Compiled, compile_graph
from partitioner.passes.cost.model import Costs
from partitioner.passes.ir.graph import Graph, Value
from partitioner.passes.ir.policy import LINEAR, Place
from partitioner.passes.schedule.residency import NEVER
from partitioner.report.parts import Part
from partitioner.runtime.backends.device import Device
from partitioner.runtime.machine.machine import Machine
from partitioner.runtime.memory.buffers import Slot
from partitioner.runtime.spec.errors import format_bytes
from partitioner.runtime.spec.sizes import pooled_bytes
from partitioner.trace.tensors.storage import Version

_LOG = logging.getLogger(__name__)


def _host_bytes(slot: Slot) -> int:
    host = slot.host
    return 0 if host is None else pooled_bytes(host.nbytes) + (pooled_bytes(host.copy[1].nbytes) if host.copy else 0)


def other_host_bytes(device: Device, slots: Collection[Slot]) -> int:
    """What the host holds beside `slots`."""
    if not device.pool.in_use():
        return 0
    if 2 * device.pool.in_use() <= device.host_room:  # far from the limit, work in flight may as well count
        return max(0, device.pool.in_use() - sum(map(_host_bytes, slots)))
    return sum(_host_bytes(slot) for slot in device.held if slot not in slots)


def evict_lingering(device: Device, account: Account, spared: Collection[Slot]) -> int:
    """What the last update left on the device only to be done sooner leaves, whether or not a schedule uses it."""
    due = {slot for ref in account.lingering if (slot := ref()) and slot.device is not None and slot not in spared}
    account.lingering = []
    return _evict_values(device, account, NEVER, set(device.held) - due) if due else 0


def evict(device: Device, account: Account, nbytes: int, spared: Collection[Slot]) -> int:
    """Free `nbytes` of the device. Returns what was freed."""
    copies = device.experts.shed(nbytes)
    return copies + _evict_values(device, account, nbytes - copies, spared)


def _evict_values(device: Device, account: Account, nbytes: int, spared: Collection[Slot]) -> int:
    def size(slot: Slot) -> int:
        return slot.device.charged if slot.device is not None and slot.device.tally is device.own else 0

    victims, freed = _victims(device, nbytes, spared, size)
    _LOG.debug("evicting %d idle values, of %s, from the device", len(victims), format_bytes(freed))
    others = other_host_bytes(device, set(victims))
    compiled = _plan(account, victims, [place_of(slot) for slot in victims], max(0, device.host_room - others))
    idle, cells = device.own.nbytes - freed, {i: v.cell for i, v in enumerate(victims) if isinstance(v, Version)}
    account.parts.append(Part(compiled, idle + device.others_bytes(), others, idle_bytes=idle, cells=cells))
    _run(device, compiled, victims)
    return freed


def evict_from_host(device: Device, account: Account, nbytes: int, spared: Collection[Slot]) -> None:
    victims, freed = _victims(device, nbytes, spared, _host_bytes)
    _LOG.debug("evicting %d idle values, of %s, from the host to the disk", len(victims), format_bytes(freed))
    _run(device, _plan(account, victims, [place_of(slot)._replace(device=False) for slot in victims], 0), victims)


def _victims(
    device: Device, nbytes: int, spared: Collection[Slot], size: Callable[[Slot], int]
) -> tuple[list[Slot], int]:
    victims: list[Slot] = []
    freed = 0
    for slot in list(device.held):
        if freed < nbytes and slot not in spared and size(slot):
            victims.append(slot)
            freed += size(slot)
    return victims, freed


def _plan(account: Account, victims: list[Slot], places: list[Place], host_room: int) -> Compiled:
    names = frozenset(range(len(victims)))
    labels = (slot.value.label if isinstance(slot, Version) else "" for slot in victims)
    graph = Graph({i: Value(victims[i].nbytes, torch.uint8, label) for i, label in enumerate(labels)}, (), names, names)
    return compile_graph(graph, dict(enumerate(places)), LINEAR, 0, Costs(account.planner.hardware), host_room)


def _run(device: Device, compiled: Compiled, victims: list[Slot]) -> None:
    if compiled.footprint.disk_growth_bytes:
        device.disk.file.reserve(compiled.footprint.disk_growth_bytes)
    machine = Machine(device)
    try:
        Runnable(compiled, 0, 0).run_checked(machine, lambda name, _: victims[name], (), ())
    except BaseException as error:
        machine.abandon(error)
        raise
