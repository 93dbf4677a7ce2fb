"""The record that all views of one storage share, and its versions."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from partitioner.passes.ir.graph import Value
from partitioner.passes.parallel.states import Spread
from partitioner.runtime.backends.device import Device
from partitioner.runtime.memory.buffers import DeviceBuffer, Slot
from partitioner.runtime.spec.tensor_layout import TensorLayout


class Version(Slot):
    """A storage between two writes. Its memory goes when neither its cell nor the tape refers to it.

    One that is spread over a job's processes has no memory. Its `piece` has this process's part, if there is one.
    """

    __slots__ = ("cell", "name", "piece", "spread", "staged", "unit", "value")

    def __init__(self, cell: Cell, value: Value) -> None:
        # As `Slot` begins, written out because there is one of these for each result of each op.
        self.nbytes, self.on_cpu = value.nbytes, False
        self.device = self.host = self.disk = self.packed = None
        self.cell = weakref.ref(cell)
        self.value = value
        self.unit = -1  # the last micro-batch that used it
        self.name = -1  # its number there
        self.staged = -1  # the last micro-batch that staged an op on it
        self.spread: Spread | None = None
        self.piece: Version | None = None

    @property
    def alive(self) -> bool:
        """Whether some tensor stands for it."""
        cell = self.cell()
        return cell is not None and (cell.version.piece or cell.version) is self


class Cell:
    """A storage. It lives exactly as long as some tensor views it."""

    __slots__ = (
        "__weakref__", "home", "keeper", "lasting", "lingers", "loan", "mirrored", "newer", "updates", "version",
        "was_coded", "wrappers", "writes",
    )  # fmt: skip

    def __init__(self, keeper: Keeper, value: Value) -> None:
        self.keeper = keeper
        self.version = Version(self, value)
        self.wrappers: list[weakref.ref[Any]] = []
        self.lasting = False  # a weight, gradient or optimizer state: it stays ours between calls
        self.lingers = False  # a large result of a compiled model, or what a loss has made of one
        self.loan: DeviceBuffer | None = None  # the user's memory, if that is what it views
        self.mirrored = False  # the user may hold a plain copy that stands for it
        self.home: torch.device | None = None  # where `release` puts it
        self.newer: Any = None  # of a weight whose update is delayed: the tensor that has had it
        self.updates = 0  # of a weight, counted where a lossy option is allowed
        self.was_coded = False
        self.writes = 0  # by the user's ops

    @property
    def latest(self) -> Version:
        """With any delayed update."""
        version: Version = self.version if self.newer is None else self.newer._cell.version
        return version

    @property
    def shared_with_numpy(self) -> bool:
        """Whether a write must happen at once, because someone may be watching the memory."""
        return self.loan is not None and not self.loan.storage.resizable() and self.loan.storage.device.type == "cpu"


class Watcher:
    """Hears of what a step is about to change. This one does nothing."""

    def before_change(self, cell: Cell) -> None:
        pass

    def before_write(self, storage: torch.UntypedStorage) -> None:
        """Of a plain tensor's memory."""

    def on_parameter(self, param: torch.Tensor) -> None:
        pass

    def on_result(self, cell: Cell) -> None:
        pass


class Keeper(Protocol):
    """What the tracer needs from the driver."""

    device: Device

    def sync(self, versions: Sequence[Version], *, on_device: bool = False, spare_bytes: int = 0) -> None:
        """Run what `versions` depend on, so that each is present."""

    def finish_all(self) -> None:
        """Run everything recorded so far, and leave no value dropped."""

    def start_early(self) -> None:
        """Before a module's call, or an op of backward: a chance to run what is recorded, while recording goes on."""

    def catch_up(self, cause: str) -> None:
        """Give replayed calls their real history."""

    def room_to_run_directly(self, absent_bytes: int) -> int:
        """The bytes that plain tensors may take in all, once the tape has been run to its end. Zero if none.

        `absent_bytes` are of the weights that are not on the device, and that may be needed there.
        """

    def finish_draws(self) -> None:
        """Run every random op recorded so far."""

    def read(self, cell: Cell, layout: TensorLayout, may_map: bool = False) -> torch.Tensor:
        """The values of a view, as a new CPU tensor. With `may_map` its memory may be a file's."""

    def run_outside(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op that no recording saw."""

    def record(self, action: Callable[[Any], Any]) -> Any:
        """The result of `action`, which is given the recorder to put ops of our own on. Between calls they run."""

    def drain(self) -> None:
        """Give the weights every update that was delayed."""

    def known_optimizers(self) -> list[torch.optim.Optimizer]: ...

    def stays_spread(self, cell: Cell) -> bool:
        """Whether reading it involves other processes, and leaves this one with no more than its piece."""

    def mirror(self, tensor: Any, exposed: bool = True, gather: bool = True) -> torch.Tensor:
        """A plain CPU tensor that behaves as if it shared the memory of one of ours. See `Mirrors.plain`."""

    def add_viewer(self, cell: Cell, viewer: object) -> None:
        """Learn of something that shows the cell's mirror for as long as it lives."""

    def refresh_viewed(self) -> None:
        """Under a layout, after a write: bring the mirrors that have viewers up to date."""

    def rebind(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        """`tensor.data = source`."""

    def give_back(self, tensor: Any) -> None:
        """Make one of our tensors plain, on the device. Others that view its memory go on doing so."""
