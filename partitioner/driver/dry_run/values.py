"""The values that a step's Python reads in a dry run, where no op runs on the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from partitioner.driver.calls.values import Values
from partitioner.passes.ir.graph import Input, Ref
from partitioner.passes.schedule.residency import NEVER
from partitioner.report.parts import SyncPoint
from partitioner.runtime import private
from partitioner.runtime.machine.staging import download
from partitioner.runtime.memory.buffers import Buffer
from partitioner.runtime.spec.arguments import HERE, ShapeOf
from partitioner.runtime.spec.errors import UnsupportedError
from partitioner.runtime.spec.tensor_layout import TensorLayout
from partitioner.trace.origins import own_line, user_line
from partitioner.trace.recorder import Recorder
from partitioner.trace.shapes import flatten, map_leaves, meta_tensor
from partitioner.trace.tape import Taped
from partitioner.trace.tensors.storage import Cell, Version
from partitioner.trace.tensors.tensor import Managed

MAX_ASSUMED_BYTES = 1 << 20  # a larger value that depends on weights is not worked out from assumed ones


class AssumedValues(Values):
    """A value is computed on the CPU if it depends on inputs alone, and is otherwise assumed. The tape never runs."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.assumptions: dict[str, None] = {}  # for the plan's notes
        self.syncs: defaultdict[int, dict[SyncPoint, None]] = defaultdict(dict)  # that a real call would have, by unit
        self.held_up: set[int] = set()  # the units with a sync that needs more than the step's inputs
        self._known: dict[Version, tuple[Buffer, bool]] = {}  # its bytes, and whether they were assumed
        self._makers: dict[Version, tuple[Taped, Any]] = {}

    def forget(self) -> None:
        self._known.clear()
        self._makers.clear()

    def sync(self, versions: Sequence[Version], on_device: bool, spare_bytes: int) -> None:
        if on_device:
            refusal = self.recorder.shapes.refusal
            raise UnsupportedError(
                f"{user_line()} has an op that only running it can describe: it is sparse, has no fake kernel, "
                "or is about to raise. dry_run cannot plan it; call the step, and read its plan."
                + (f" PyTorch says of {refusal}" if refusal else "")
            )

    def finish_all(self) -> None:
        pass

    def finish_draws(self) -> None:
        self._note_sync()
        self.recorder.stream.skip()

    def start_early(self) -> None:
        self.recorder.tape.units[-1].start_at = NEVER

    def room_to_run_directly(self, absent_bytes: int) -> int:
        return 0

    def settle_plain_tensors(self) -> None:
        pass

    def refresh_viewed(self) -> None:
        pass

    def mirror(self, tensor: Managed, exposed: bool = True, gather: bool = True) -> torch.Tensor:
        return self.read(tensor._cell, tensor._layout)

    def state_entry(self, tensor: Managed) -> torch.Tensor:
        return self.mirror(tensor)

    def _note_sync(self) -> None:
        unit = self.recorder.tape.units[-1]
        if unit.records or unit.staged:
            self.syncs[unit.number][SyncPoint(own_line(), len(unit.records) + len(unit.staged))] = None

    def read(self, cell: Cell, layout: TensorLayout, may_map: bool = False) -> torch.Tensor:
        version = self.recorder.lossy.operand(cell, written=False).version
        if not version.present:
            self._note_sync()
        for unit in self.recorder.tape.units:
            if not self.recorder.staging:
                self._makers.update((v, (r, unit.inputs[r.index])) for r in unit.pending for v in r.makes)
            self._makers.update((v, (op, op.inputs)) for op in unit.staged for v in op.makes)
        with private.unrecorded():
            buffer, assumed = self._evaluate(version)
            values = buffer.view(layout).clone()
        if assumed:
            self.held_up.add(self.recorder.tape.units[-1].number)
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
        data = download(self.recorder.device, version, TensorLayout.flat(torch.uint8, version.nbytes))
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
