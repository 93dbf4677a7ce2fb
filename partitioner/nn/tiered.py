"""An embedding table with any 64-bit keys, which may be larger than RAM."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import numbers
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn import functional

from partitioner import files, saved_tables
from partitioner.driver import patch_table, probes
from partitioner.driver.devices import calling_owner
from partitioner.layouts import Layout
from partitioner.nn.checks import number, whole_number
from partitioner.nn.table_gradients import Gradient, Rows, TableUpdate, Waiting, joined, on_trial, values_of
from partitioner.options import parse_budget, parse_directory
from partitioner.runtime import system
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.tables.rows import OPTIMIZERS, Array, Rates, Spec, distinct
from partitioner.trace.tensors.tensor import Managed

if TYPE_CHECKING:
    from partitioner.runtime.tables.table import Table

MAX_WIDTH = 1 << 16
_MODES = ("sum", "mean", "max")
_KEYS = (torch.int64, torch.uint64, torch.int32, torch.uint32)


def _tables() -> Any:
    return importlib.import_module("partitioner.runtime.tables.table")  # it loads RocksDB


class TieredEmbeddingBag(torch.nn.Module):
    """A `torch.nn.EmbeddingBag` that takes any 64-bit keys, and may be larger than RAM.

    A batch's rows go to the device that its keys are on, frequent rows stay in RAM, and the rest are on disk. The rows
    are updated when an optimizer that has the table's parameters steps, or by `step`.

    Args:
        embedding_dim: The size of a row, up to 65,536.
        mode: "sum", "mean" or "max".
        optimizer: "adagrad" keeps one sum for a row, "adam" keeps a step count for each row, and "sgd" keeps nothing.
            Only the rows that were used move.
        lr: The learning rate. It is an attribute too, which you may change, as are the next two.
        betas: Adam's rates of decay.
        eps: The term that keeps a denominator from zero.
        init_scale: New weights are uniform within this of zero. The default is one over the root of `embedding_dim`.
        seed: A new row depends only on this and its key. Give each table its own.
        ram_budget: The RAM for the cache and RocksDB's buffers, in each process that holds rows. They take at least 4
            MiB, and a batch's rows are extra. It is not part of a step's `host_budget`.
        spill_dir: The folder for the working copy. The default is the one for spill files.
        layout: The step's layout, to shard the table by key over the job's processes.

    Example:
        >>> table = partitioner.nn.TieredEmbeddingBag(8, mode="sum", ram_budget="16MiB")
        >>> table(torch.tensor([[3, 2**40], [7, 3]])).sum().backward()
        >>> table.step()
    """

    embedding_dim: int
    mode: str
    lr: float
    betas: tuple[float, float]
    eps: float
    probe: torch.nn.Parameter
    _dtype: torch.dtype
    _lookups: int
    _distinct: int
    _waiting: Waiting
    _copy: torch.Tensor | None = None

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: str = "mean",
        optimizer: str = "adagrad",
        lr: float = 0.05,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        init_scale: float | None = None,
        seed: int = 0,
        ram_budget: int | str = "1GiB",
        spill_dir: str | os.PathLike[str] | None = None,
        layout: Layout | None = None,
    ) -> None:
        super().__init__()
        for name, given, known in (("mode", mode, _MODES), ("optimizer", optimizer, OPTIMIZERS)):
            if given not in known:
                raise ValueError(f"there is no {name} {str(given)[:60]!r}. {files.choices(str(given), known)}")
        if not isinstance(seed, numbers.Integral) or not 0 <= seed < 1 << 63:
            raise ValueError(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}.")
        if not isinstance(layout, Layout | None):
            raise TypeError(f"layout must be a partitioner.Layout, not a {type(layout).__name__}.")
        self.embedding_dim, self.mode = whole_number("embedding_dim", embedding_dim, MAX_WIDTH), mode
        self.lr, self.betas, self.eps = lr, betas, eps
        self._rates()
        scale = embedding_dim**-0.5 if init_scale is None else number("init_scale", init_scale)
        ram = parse_budget(ram_budget, "ram_budget").resolve(system.system_bytes()[0]) or system.share_bytes()
        spec, tables = Spec(self.embedding_dim, optimizer, int(seed), scale), _tables()
        spreads = layout is not None and layout._mesh().world + layout.servers > 1
        line = tables.jobs_line(layout.servers) if layout and spreads else tables.own_line()
        self._table: Table = tables.Table(tables.Setup(spec, ram, parse_directory(spill_dir)), line)
        device = "cpu" if torch.get_default_device().type == "meta" else None  # no checkpoint would give it values
        self.probe = torch.nn.Parameter(torch.zeros(2, dtype=torch.float32, device=device))
        self._dtype = torch.get_default_dtype()
        self._lookups = self._distinct = 0
        self._start()

    def _start(self) -> None:
        patch_table.install()
        setattr(self.probe, probes.MARK, True)
        self._waiting = Waiting(self)

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        """The rows and the probe stay in float32. A cast changes what the table returns."""
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device="cpu")).dtype
        result = super()._apply(lambda tensor: _in_float32(fn, tensor), *args, **kwargs)  # type: ignore[no-untyped-call]
        setattr(self.probe, probes.MARK, True)
        return result

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The table as an optimizer's one group, which lets a `GradScaler` step it."""
        return [{"params": [self.probe], "lr": self.lr}]

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, mode={self.mode!r}, optimizer={self._table.spec.optimizer!r}, lr={self.lr}"

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Look up bags of rows, and reduce each bag to one.

        Args:
            input: The keys, as a matrix with one bag in each row, or as a vector with `offsets`.
            offsets: Where each bag starts in that vector.
            per_sample_weights: A factor for each key, with `mode="sum"`.
        """
        owner = calling_owner()
        if owner is not None and owner.recorder.replicas is not None and not self._table.shared:
            owner.recorder.conduct.at_once(_refuse_unshared)  # a dry run trains nothing
        self._catch_up()
        keys, places = distinct(_keys(input))
        weights = np.zeros((_padded(len(keys)), self.embedding_dim), np.float32)
        weights[: len(keys)] = self._table.look_up(keys)
        self._lookups, self._distinct = self._lookups + len(places), self._distinct + len(keys)
        rows = _on_device(weights, input.device)
        if torch.is_grad_enabled() and self.probe.requires_grad:
            rows = Rows.apply(self, keys, [rows], self.probe)  # type: ignore[no-untyped-call]
        rows = rows.to(self._dtype)
        positions = torch.from_numpy(places).view(input.shape).to(input.device)
        offsets = None if offsets is None else offsets.long()
        return functional.embedding_bag(positions, rows, offsets, mode=self.mode, per_sample_weights=per_sample_weights)

    def prefetch(self, input: torch.Tensor) -> None:
        """Start bringing a later batch's rows into RAM. Call it after this batch's forward.

        Args:
            input: The later batch's keys.
        """
        self._table.warm(distinct(_keys(input))[0])

    def step(self, grad_scale: float | None = None) -> None:
        """Apply and forget the gradients since the last step. It returns while that goes on.

        Args:
            grad_scale: A factor for the gradients. Without it they are unscaled and clipped as the model's were.
        """
        given, waiting = None if grad_scale is None else number("grad_scale", float(grad_scale)), self._waiting
        probes.note_step()
        rates, weighed = self._rates(), []
        for update in (*waiting.due, TableUpdate(waiting.open, self.probe.grad)):
            for gradient, factor in zip(update.gradients, update.factors(strict=given is None), strict=True):
                if not gradient.skipped and (factor or gradient.passed):
                    weighed.append((gradient, (factor or 1.0) if given is None else given))
        if self._update(weighed, rates):
            waiting.open = ()
        waiting.become(by_hand=True)
        self.zero_grad()

    def _catch_up(self) -> None:
        """Apply what optimizers have stepped for. The first time that waits, in case the user calls `step`."""
        waiting = self._waiting
        waiting.check_probe()
        while waiting.due and not waiting.by_hand:
            update, rates = waiting.due[0], self._rates()
            weighed = [pair for pair in zip(update.gradients, update.factors(), strict=True) if pair[1]]
            rest = waiting.due[1:]
            self._update(weighed, rates._replace(lr=rates.lr * update.schedule), rest)
            waiting.become(due=rest, follows=True)

    def _update(self, weighed: list[tuple[Gradient, float]], rates: Rates, rest: tuple[TableUpdate, ...] = ()) -> bool:
        """False in a trial, which changes nothing."""
        if on_trial():
            return False
        keys, values = joined(weighed, self.embedding_dim)
        if not (finite := bool(np.isfinite(values).all())):
            warnings.warn("a TieredEmbeddingBag skips a step whose gradients are not finite.", stacklevel=1)
        self._waiting.due = rest  # for good, whatever becomes of the step
        self._table.update(keys, values, finite, rates)
        return True

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients without applying them, unless an optimizer that steps the table has applied them.

        Args:
            set_to_none: As for any module.
        """
        self._waiting.take()
        if self._waiting.by_hand:
            self._waiting.become(due=())

    def hit_rates(self, reset: bool = False) -> dict[str, float]:
        """Say where lookups have found their rows.

        Args:
            reset: Start counting afresh afterwards.

        Returns:
            The shares that repeated a key of their batch ("device"), came from "ram" or "disk", or were "new".
        """
        served = self._table.served(reset)
        again = 1 - self._distinct / self._lookups if self._lookups else 0.0
        if reset:
            self._lookups = self._distinct = 0
        return {"device": again} | {t: (1 - again) * served[t] / max(served.total(), 1) for t in ("ram", "disk", "new")}

    def _rates(self) -> Rates:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError("betas must be a pair of numbers.")
        if not number("eps", self.eps):
            raise ValueError("eps must be more than 0, or a row with no gradient would become NaN.")
        first, second = (number("betas", beta, below=1) for beta in self.betas)
        return Rates(number("lr", self.lr), first, second, float(self.eps))

    def get_extra_state(self) -> torch.Tensor:
        self._catch_up()
        return saved_tables.copy_of(self._table) if self._copy is None else self._copy

    def set_extra_state(self, state: Any) -> None:
        saved_tables.load(self._table, state)
        self._waiting.take()
        self._waiting.become(due=())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The probe is left out. With `keep_vars` the entry is the table itself, and otherwise a copy of its rows."""
        patch_table.install_late()
        self._catch_up()
        destination[prefix + saved_tables.ENTRY] = self._table if keep_vars else self.get_extra_state()

    def _load_from_state_dict(
        self, state: Any, prefix: str, _: Any, strict: bool, missing: list[str], unexpected: list[str], *rest: Any
    ) -> None:
        own = prefix + saved_tables.ENTRY
        unexpected += [key for key in state if key.startswith(prefix) and key != own]
        if own in state:
            self.set_extra_state(state[own])
        else:
            missing.append(own)

    @contextlib.contextmanager
    def _gathered(self) -> Iterator[None]:
        """Every process enters this. Inside it, one may take the state dict alone."""
        self._catch_up()
        self._copy = saved_tables.copy_of(self._table) if self._table.shared else None
        try:
            yield
        finally:
            self._copy = None

    def __getstate__(self) -> dict[str, Any]:
        if self._table.shared:
            raise UnsupportedError(
                "a TieredEmbeddingBag that processes share cannot be copied or pickled. Save it with "
                "partitioner.checkpoint.save."
            )
        self._catch_up()
        state = {name: item for name, item in super().__getstate__().items() if name != "_waiting"}  # type: ignore[no-untyped-call]
        return state | {"_table": (*self._table.setup[1:], _Unchanging([self.get_extra_state()]))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        (ram, directory, [data]), tables = state["_table"], _tables()
        entry = saved_tables.entry_from(data)
        self._table = tables.Table(tables.Setup(saved_tables.spec_of(entry), ram, directory), tables.own_line())
        saved_tables.load(self._table, entry)
        self._start()
        self._waiting.mark_as_copy()


class _Unchanging(list[torch.Tensor]):
    """Rows that have been copied already."""

    def __deepcopy__(self, memo: Any) -> _Unchanging:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)


def serve(layout: Layout) -> None:
    """In a server, hold rows for the job's tables. It returns when the processes that train have ended.

    Args:
        layout: The job's layout, which has `servers`.

    Example:
        >>> layout = partitioner.Layout(data=4, servers=2)
        >>> if layout.is_server:  # doctest: +SKIP
        ...     partitioner.nn.serve(layout)
    """
    if not layout.is_server:
        raise ValueError("only the last layout.servers processes of a job serve. Call this where layout.is_server.")
    _tables().jobs_line(layout.servers).rounds.serve()


def _in_float32(convert: Any, tensor: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = convert(tensor)
    return result if result.dtype is torch.float32 else tensor.to(result.device)


def _on_device(weights: Array, device: torch.device) -> torch.Tensor:
    """Under `compile` they wait on the host until the plan fetches them, and have the module's name there."""
    rows, owner = torch.from_numpy(weights), calling_owner()
    if owner is None or owner.device.reported != device:
        return rows.to(device)
    copy: Managed = owner.record(lambda recorder: recorder.copy_in(rows))
    label = ".".join([*owner.recorder.origins.stack[-1:], "rows"])
    copy._cell.version.value = dataclasses.replace(copy._cell.version.value, label=label)
    return copy


def _padded(count: int) -> int:
    """One of four sizes in each doubling, so that steps share plans."""
    unit = 1 << max(count.bit_length() - 3, 4)
    return max(-(-count // unit), 1) * unit


def _keys(input: torch.Tensor) -> Array:
    if not isinstance(input, torch.Tensor) or input.dtype not in _KEYS:
        kind = input.dtype if isinstance(input, torch.Tensor) else type(input).__name__
        raise TypeError(f"a table's keys must be a tensor of 32- or 64-bit integers, not {kind}.")
    return values_of(input).astype(np.int64).ravel()


def _refuse_unshared() -> None:
    raise UnsupportedError("each process would train a table of its own. Give the table the step's layout=.")
