"""Record a step without running it. Its Python runs, and everything that it did to tensors is then undone."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from partitioner.driver.dry_run.rehearsal import Rehearsal
from partitioner.driver.execute import recovery, results
from partitioner.driver.job.process import Job
from partitioner.driver.job.retaping import Retaped
from partitioner.driver.plans.account import Account, Request, split
from partitioner.passes.ir.graph import Input, Ref, Value
from partitioner.report.parts import SyncPoint
from partitioner.runtime import private
from partitioner.runtime.machine.staging import download
from partitioner.runtime.memory.buffers import Buffer
from partitioner.runtime.spec.arguments import HERE, ShapeOf
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.runtime.system import collector_paused
from partitioner.trace.hooks.as_cuda import as_cuda
from partitioner.trace.origins import user_line
from partitioner.trace.recorder import Recorder
from partitioner.trace.shapes import flatten, map_leaves, meta_tensor
from partitioner.trace.tape import Taped
from partitioner.trace.tensors.storage import Cell, Version
from partitioner.trace.tensors.tensor import wrap
from partitioner.trace.tensors.turning import exchange

MAX_ASSUMED_BYTES = 1 << 20  # a larger value that depends on weights is not worked out from assumed ones


class DryRun:
    def __init__(self, recorder: Recorder, job: Job | None) -> None:
        self.recorder, self.device = recorder, recorder.device
        self._job = job and job.for_dry_run()
        self._retaped: list[Retaped] = []
        self.assumptions: dict[str, None] = {}
        self._syncs: defaultdict[int, dict[SyncPoint, None]] = defaultdict(dict)  # by unit
        self._from_meta: list[tuple[torch.Tensor, TensorLayout]] = []
        self._known: dict[Version, tuple[Buffer, bool]] = {}  # its bytes, and whether they were assumed
        self._makers: dict[Version, tuple[Taped, Any]] = {}

    @contextlib.contextmanager
    def rehearsal(self, account: Account, record: Callable[[], Any], arguments: Any) -> Iterator[Rehearsal]:
        recorder, first = self.recorder, 0
        if account.absent:
            record = as_cuda(account.planner.hardware.capability)(record)
        with recorder.ownership.on_trial(), self._undone(account.absent):
            for tensor in private.tree_tensors(arguments):
                self._leave_meta(tensor)
            result = record()
            if recorder.optimizers:  # the first step makes the optimizer's state, so the second is the steady one
                del result
                results.mark_lasting(recorder)
                self._retape(account, ())
                recorder.tape.start_unit()
                recorder.forget_modules()
                self.assumptions.clear()
                first = len(recorder.tape.units) - 1
                result = record()
            results.mark_lasting(recorder)
            returned = [cell.version for cell in results.cells_to_return(recorder, result, escaped=True)]
            request = Request(returned, deliver=True, everything=True, close=True)
            with collector_paused():
                self._retape(account, returned)
                work = split(recorder.tape, request, account.planner, first)
            notes, on_meta = list(self.assumptions), bool(self._from_meta)
            yield Rehearsal(recorder, account, work, self._syncs, notes, on_meta, self._job)

    def _retape(self, account: Account, needed: Sequence[Version]) -> None:
        if self._job is not None:
            with private.unrecorded():
                self._retaped.append(self._job.retape(account, needed))
                self._retaped[-1].code_state(None)

    def note_sync(self) -> None:
        unit = self.recorder.tape.units[-1]
        if unit.records or unit.staged:
            self._syncs[unit.number][SyncPoint(user_line(), len(unit.records) or None)] = None

    @contextlib.contextmanager
    def _undone(self, absent: bool) -> Iterator[None]:
        recorder = self.recorder
        start = recorder.tape.tick()
        states = [(g, g.get_state()) for g in (torch.default_generator, recorder.stream.generator)]
        recorder.on_meta, native = self._leave_meta, recorder.kernels_of
        recorder.kernels_of = "cuda" if absent else native
        try:
            yield
        finally:
            recorder.on_meta, recorder.kernels_of = None, native
            self._known.clear()
            self._makers.clear()
            while self._retaped:
                self._retaped.pop().undo()
            recovery.cancel_from(recorder, start)
            for generator, state in states:
                generator.set_state(state)
            with private.unrecorded():
                for tensor, layout in self._from_meta:
                    exchange(tensor, meta_tensor(layout))

    def _leave_meta(self, item: Any) -> None:
        with private.unrecorded():
            for tensor in [item] if isinstance(item, torch.Tensor) else [*item.parameters(), *item.buffers()]:
                if tensor.is_meta:
                    layout = TensorLayout.of(tensor)
                    value = Value(layout.end_bytes, layout.dtype, weight=isinstance(tensor, torch.nn.Parameter))
                    exchange(tensor, wrap(Cell(self.recorder.keeper, value), layout))
                    self._from_meta.append((tensor, layout))

    def read(self, version: Version, layout: TensorLayout) -> torch.Tensor:
        """A value that the step's Python needs: computed if it depends on inputs alone, and otherwise assumed."""
        if not version.present:
            self.note_sync()
        for unit in self.recorder.tape.units:
            self._makers.update((v, (r, unit.inputs[r.index])) for r in unit.pending for v in r.makes if not self._job)
            self._makers.update((v, (op, op.inputs)) for op in unit.staged for v in op.makes)
        with private.unrecorded():
            buffer, assumed = self._evaluate(version)
            values = buffer.view(layout).clone()
        if assumed:
            shown = values.item() if values.numel() == 1 else f"a {layout} of placeholders"
            self.assumptions[f"assumed {shown} for the value read at {user_line()}"] = None
        return values

    def _evaluate(self, wanted: Version) -> tuple[Buffer, bool]:
        tainted: set[Version] = set()  # what depends on weights, random numbers or `meta`
        for version, (record, _) in self._makers.items():
            if record.random or any(v in tainted or self._is_unknown(v) for v in record.reads):
                tainted.add(version)
        todo = [wanted]
        while todo:
            version = todo[-1]
            if version in self._known:
                todo.pop()
                continue
            if version not in self._makers:
                self._known[version] = self._placeholder(version) if self._is_unknown(version) else self._real(version)
                continue
            record, inputs = self._makers[version]
            if version in tainted and (record.random or _too_much(version, record)):
                # A flag that a kernel sets in place, as a GradScaler's, is taken to stay as it was.
                before = next((old for old, new in record.writes if new is version and old.nbytes <= 8), None)
                if before is None or before in self._known:
                    self._known[version] = (self._known[before][0], True) if before else self._placeholder(version)
                else:
                    todo.append(before)
            elif missing := [v for v in record.reads if v not in self._known]:
                todo += missing
            else:
                self._compute(record, inputs)
        return self._known[wanted]

    def _is_unknown(self, version: Version) -> bool:
        return version not in self._makers and (version.value.weight or not version.present)

    def _real(self, version: Version) -> tuple[Buffer, bool]:
        loan = version.device if version.value.lent else None
        if loan is not None:
            return Buffer(loan.storage.cpu(), loan.nbytes, loan.base), False
        data = download(self.device, version, TensorLayout.flat(torch.uint8, version.nbytes))
        return Buffer(data.untyped_storage(), version.nbytes), False

    @staticmethod
    def _placeholder(version: Version) -> tuple[Buffer, bool]:
        dtype = version.value.dtype
        data = torch.full(
            (version.nbytes // dtype.itemsize,), int(dtype.is_floating_point or dtype is torch.bool), dtype=dtype
        )
        return Buffer(data.untyped_storage(), version.nbytes), True

    def _compute(self, record: Taped, inputs: Any) -> None:
        buffers = {version: self._known[version][0] for version in record.reads}
        assumed = any(self._known[version][1] for version in record.reads)
        for old, new in record.writes:
            buffers[old] = Buffer(buffers[old].storage.clone(), buffers[old].nbytes, buffers[old].base)
            self._known[new] = buffers[old], assumed

        def real(arg: Any) -> Any:
            if type(arg) is Ref:
                return buffers[record.reads[arg.value]].view(arg.layout)
            if type(arg) is Input:
                item = inputs[arg.position]
                return item.cpu() if isinstance(item, torch.Tensor) else item
            return meta_tensor(arg.layout) if type(arg) is ShapeOf else torch.device("cpu") if arg is HERE else arg

        signature = record.signature
        returned = signature.target(
            *map_leaves(real, signature.args), **{k: map_leaves(real, v) for k, v in signature.kwargs.items()}
        )
        made = [(r, t) for r, t in zip(signature.results, flatten(returned), strict=False) if r is not None]
        for version, (result, tensor) in zip(record.makes, made, strict=False):
            buffer = Buffer(torch.zeros(version.nbytes, dtype=torch.uint8).untyped_storage(), version.nbytes)
            buffer.view(result.layout).copy_(tensor)
            self._known[version] = buffer, assumed


def _too_much(version: Version, record: Taped) -> bool:
    """Whether to assume a value outright. Tests and counts on assumed numbers are worked out, to agree with them."""
    return version.value.dtype.is_floating_point or any(v.nbytes > MAX_ASSUMED_BYTES for v in record.reads)
