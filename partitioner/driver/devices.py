"""The devices that this process has opened, each with its owner."""

from __future__ import annotations

import threading

import torch

from partitioner.driver.owner import Owner
from partitioner.runtime.backends.cpu import CpuDevice
from partitioner.runtime.backends.cuda import CudaDevice
from partitioner.runtime.backends.virtual import VirtualDevice
from partitioner.runtime.distributed.locality import take_own_card

OWNERS: dict[str, Owner] = {}


def owner_of(name: str) -> Owner:
    """Opens the device if it is new. `name` is what `parse_device` returns."""
    if name == "cuda":
        take_own_card()
        name = f"cuda:{torch.cuda.current_device()}"
    if name not in OWNERS:
        kind, _, index = name.partition(":")
        if kind == "cuda":
            take_own_card(int(index))
        device = CudaDevice(int(index)) if kind == "cuda" else CpuDevice() if kind == "cpu" else VirtualDevice()
        OWNERS.setdefault(name, Owner(device))
    return OWNERS[name]


def calling_owner() -> Owner | None:
    """The one whose compiled call this thread is inside."""
    return next((owner for owner in list(OWNERS.values()) if owner.caller == threading.get_ident()), None)


def any_in_call() -> bool:
    return calling_owner() is not None
