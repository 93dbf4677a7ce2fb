"""The owner of a device, which every one of our tensors on that device points to."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from partitioner.driver.calls.accounts import Accounts
from partitioner.driver.calls.compiled import ONE_AT_A_TIME, CompiledCalls
from partitioner.driver.calls.outside import OutsideOps
from partitioner.driver.calls.player import TapePlayer
from partitioner.driver.calls.values import RealValues, Values
from partitioner.driver.dry_run.recording import DryRun
from partitioner.driver.plans.account import Account
from partitioner.runtime import private
from partitioner.runtime.backends.device import Device
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.guard import Guard
from partitioner.trace.hooks.modes import Gates
from partitioner.trace.recorder import Recorder
from partitioner.trace.replay.graph import DeferredGraph
from partitioner.trace.tensors.storage import Cell, Version
from partitioner.trace.tensors.tensor import Managed
from partitioner.trace.tensors.turning import become


class Owner:
    """Joins the parts that serve one device, and is the tracer's `Keeper`, where each request is described.

    It takes the device's lock, and passes each request to the part that answers it.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.recorder = Recorder(self)
        self._lock = Guard(self._is_whole, self._before_handler)
        self.accounts = Accounts(self.recorder)
        self.player = TapePlayer(self.recorder, self.accounts)
        self.deferred = DeferredGraph(self.recorder, self._lock)
        self.calls = CompiledCalls(self.player, self._lock, self.deferred)
        self.real_values = RealValues(self.player, self._lock)
        self._values: Values = self.real_values  # a dry run puts its own here
        self._outside = OutsideOps(self.player, self._lock, self.deferred)

    @property
    def caller(self) -> int | None:
        """The thread whose call is in progress."""
        return self.recorder.call.thread

    @contextlib.contextmanager
    def recorded(
        self, account: Account, step: Callable[[], Any], arguments: Any, first: Callable[[], Any] | None
    ) -> Iterator[tuple[DryRun, Any]]:
        """Record a step without running it, and give its result too. All that it did is undone when this ends."""
        with self.dry_run(account) as dry:
            record = self.calls.record
            yield dry, dry.record(lambda: record(step), arguments, first and (lambda: record(first)))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """In a dry run: record whatever Python comes next, for a step that is no function."""
        with Gates(self.recorder, self._lock).recording(), self._lock.released():
            yield

    @contextlib.contextmanager
    def dry_run(self, account: Account) -> Iterator[DryRun]:
        recorder = self.recorder
        with ONE_AT_A_TIME, self._lock.deferring():
            self.catch_up("a dry run")
            self.accounts.take_choices(account)
            self.finish_all()
            recorder.shapes.refusal = ""
            with private.unrecorded():
                account.impose(self.device)
            dry = DryRun(recorder, account, self.player.job)
            recorder.call.thread, self._values = threading.get_ident(), dry.values
            try:
                with recorder.ownership.on_trial(), dry.undone():
                    yield dry
            finally:
                self._values, recorder.tape.left_open = self.real_values, False
                self.calls.forget_call()

    def _is_whole(self) -> bool:
        """Whether a signal's handler may run. Under a layout what it reads would involve the other processes."""
        return self.caller is None or not (self.recorder.call.torn or self.recorder.staging)

    def _before_handler(self) -> None:
        with self._lock:
            self._values.settle_plain_tensors()

    # Values

    def sync(self, versions: Sequence[Version], *, on_device: bool = False, spare_bytes: int = 0) -> None:
        with self._lock:
            self._values.sync(versions, on_device, spare_bytes)

    def finish_all(self) -> None:
        with self._lock:
            self._values.finish_all()

    def finish_draws(self) -> None:
        with self._lock:
            self._values.finish_draws()

    def start_early(self) -> None:
        with self._lock:
            self._values.start_early()

    def room_to_run_directly(self, absent_bytes: int) -> int:
        with self._lock:
            return self._values.room_to_run_directly(absent_bytes)

    @private.hidden_from_dynamo
    def read(self, cell: Cell, layout: TensorLayout, may_map: bool = False) -> torch.Tensor:
        with self._lock:
            return self._values.read(cell, layout, may_map)

    @private.hidden_from_dynamo
    def mirror(self, tensor: Managed, exposed: bool = True, gather: bool = True) -> torch.Tensor:
        with self._lock:
            return self._values.mirror(tensor, exposed, gather)

    @private.hidden_from_dynamo
    def state_entry(self, tensor: Managed) -> torch.Tensor:
        with self._lock:
            return self._values.state_entry(tensor)

    def add_viewer(self, cell: Cell, viewer: object) -> None:
        with self._lock:
            self.recorder.mirrors.add_viewer(cell, viewer)

    def refresh_viewed(self) -> None:
        with self._lock:
            self._values.refresh_viewed()

    def stays_spread(self, cell: Cell) -> bool:
        return self.recorder.staging and cell.lasting and not cell.version.present

    def catch_up(self, cause: str) -> None:
        self.deferred.catch_up(cause)

    # Ops that no recording sees

    def run_outside(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._outside.run_op(op, args, kwargs)

    @private.hidden_from_dynamo
    def record(self, action: Callable[[Recorder], Any]) -> Any:
        if self.caller == threading.get_ident():
            with self._lock, private.unrecorded():
                return action(self.recorder)
        return self._outside.run(functools.partial(action, self.recorder))

    def drain(self) -> None:
        if self.recorder.lossy.delayed:
            self.record(lambda recorder: recorder.lossy.drain())

    # Which tensors are ours

    def known_optimizers(self) -> list[torch.optim.Optimizer]:
        return [*self.calls.optimizers, *self.recorder.call.optimizers.values()]

    @private.hidden_from_dynamo
    def rebind(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        self.catch_up("a change of a tensor's data")
        with self._lock, private.unrecorded():
            undo = self.recorder.ownership.rebind(tensor, source, in_call=self.caller is not None)
            if self.caller is not None:
                self.recorder.journal.add(undo)
                self.recorder.call.torn |= isinstance(tensor, torch.nn.Parameter)

    @private.hidden_from_dynamo
    def take_over(self, tensor: torch.Tensor, label: str) -> bool:
        with self._lock:
            return self.recorder.ownership.adopt(tensor, label, weight=isinstance(tensor, torch.nn.Parameter))

    def take_over_state(self, optimizer: torch.optim.Optimizer) -> None:
        ownership = self.recorder.ownership
        with self._lock, private.no_function_modes():
            self.calls.optimizers.add(optimizer)
            ownership.referrers.look_again()
            ownership.adopt_state(optimizer)
            ownership.referrers.look_again()

    @private.hidden_from_dynamo
    def give_back(self, tensor: Managed) -> None:
        self.catch_up("a change of a tensor's data")
        with self._lock, private.unrecorded():
            become(tensor, self.recorder.ownership.lent_view(tensor))
