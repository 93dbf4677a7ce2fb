"""Bring a device inside a step's budgets, and report the peaks that it measures from then on."""

from __future__ import annotations

import warnings

from partitioner.driver.execute.eviction import evict, evict_from_host
from partitioner.driver.plans.account import Account
from partitioner.plan import Stats
from partitioner.runtime.backends.device import Device
from partitioner.runtime.spec.errors import format_bytes


class Meter:
    """Writes a device's measured peaks into a step's `stats`, and warns if one is over its budget."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._measuring: Stats | None = None

    def survey(self, account: Account) -> None:
        """Before a budget is first checked, or when the allocator is past it: learn what others' tensors hold."""
        if self._measuring is not account.stats or self.device.allocator.reserved_bytes() > account.budget:
            self.device.allocator.survey()

    def start(self, account: Account, outside: int) -> None:
        """Shed what is over the budget already, as on a first call. The peak counts from there."""
        device = self.device
        if self._measuring is account.stats:
            self.read(account)  # what happened since the last schedule counts too
        excess = device.own.nbytes + outside - account.budget
        cached = device.allocator.reserved_bytes() > account.budget
        if excess > 0:
            self._shed(account, excess + account.reserve_bytes(device) * device.allocator.fragments)
        device.allocator.gather()
        if cached:
            device.allocator.release_cache()
            if device.allocator.reserved_bytes() > account.budget:
                self.empty(account)
        if (host_excess := device.pool.in_use() - device.host_room) > 0:
            evict_from_host(device, account, host_excess, ())
        if excess > 0 or cached or self._measuring is not account.stats:
            self._measuring = account.stats
            device.reset_peak()
        if host_excess > 0 or device.pool.most_held > device.host_room or not account.stats.plans_built:
            device.pool.reset_peak()

    def empty(self, account: Account) -> None:
        """Move every value off the device. They come back side by side, which ends any fragmentation."""
        if self.device.own.nbytes:
            self._shed(account, self.device.own.nbytes)
        self.device.allocator.release_cache()
        self.device.allocator.survey()

    def _shed(self, account: Account, nbytes: int) -> None:
        evict(self.device, account, nbytes, ())
        account.parts.pop()

    def read(self, account: Account) -> None:
        stats, peak, reserved = account.stats, self.device.peak_bytes(), self.device.reserved_peak_bytes()
        if reserved > max(account.budget, stats.reserved_peak_bytes):
            warnings.warn(
                f"the device's memory peaked at {format_bytes(reserved)}, over the budget of "
                f"{format_bytes(account.budget)}: code outside the step, or an op that could not be stopped, took "
                "memory that no plan can see.",
                RuntimeWarning,
                stacklevel=2,
            )
        stats.peak_bytes = max(stats.peak_bytes, peak)
        stats.reserved_peak_bytes = max(stats.reserved_peak_bytes, reserved)
        host_peak = self.device.host_peak_bytes()
        if host_peak > max(account.host_budget, stats.host_peak_bytes):
            over = f"{format_bytes(host_peak)}, over the host_budget of {format_bytes(account.host_budget)}"
            warnings.warn(f"host memory peaked at {over}. This is a bug in partitioner.", RuntimeWarning, stacklevel=2)
        stats.host_peak_bytes = max(stats.host_peak_bytes, host_peak)
