"""Give every replica the first one's buffers at the end of a step, so that none drifts with its own part of the batch.

DDP sends them all before each forward pass, which trains in the same way. We send those that some replica has changed.
"""

from __future__ import annotations

import weakref

import torch

from partitioner.driver.job.retaping import digest_of
from partitioner.replicated import Replicated
from partitioner.runtime import private
from partitioner.runtime.distributed.network import Network
from partitioner.runtime.spec.errors import PeerError
from partitioner.trace.recorder import Recorder
from partitioner.trace.tensors.storage import Cell
from partitioner.trace.tensors.tensor import Managed

_WHAT = "the end of a step, where buffers are made alike"


class Buffers:
    """The buffers of a replica's modules, and their broadcast from the first replica."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._alike: weakref.WeakKeyDictionary[Cell, int] = weakref.WeakKeyDictionary()  # as of this many writes

    def make_alike(self, network: Network, replicated: Replicated | None) -> None:
        """While the step is still being recorded."""
        buffers = {
            f"{prefix}.{name}": (buffer, name not in private.unsaved_buffers(module))
            for module, prefix in self._recorder.origins.modules.items()
            if replicated is None or replicated.shares_buffers(module)
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.layout is torch.strided and not buffer.is_meta
        }
        changed = {name for name, (buffer, _) in buffers.items() if self._has_changed(buffer)}
        forms = {name: (buffer.dtype, buffer.shape) for name, (buffer, _) in buffers.items()}
        with private.unrecorded():
            if network.agree("all", digest_of([network.mesh.rank]) if changed else 0, _WHAT):
                return
            told = network.everyone("all", (changed, forms), _WHAT)
        for name in sorted(set().union(*(names for names, _ in told))):
            theirs = {others.get(name) for _, others in told}
            if len(theirs) == 1:
                self._send(network, buffers[name][0])
                self._take_over(buffers[name][0])
            elif None not in theirs and buffers[name][1]:  # one that is not saved is a cache, sized by the batch
                raise PeerError(
                    f"the buffer {name} has different shapes or dtypes in different processes, so it cannot be kept "
                    "alike. Give it a fixed size, or register it with persistent=False if it is a cache."
                )

    def _has_changed(self, buffer: torch.Tensor) -> bool:
        """Only of a tensor of ours do we see every write."""
        ours = isinstance(buffer, Managed) and buffer._cell.loan is None and not buffer._cell.mirrored
        return not ours or self._alike.get(buffer._cell) != buffer._cell.writes  # type: ignore[attr-defined]

    def _send(self, network: Network, buffer: torch.Tensor) -> None:
        keeper = self._recorder.keeper
        with torch.no_grad():
            values = buffer.detach().cpu()
        with private.unrecorded():
            if isinstance(values, Managed):
                values = values._values()
            else:
                keeper.finish_all()
            first = values.clone(memory_format=torch.contiguous_format)
            network.broadcast(first.view(-1).view(torch.uint8), _WHAT, "replicas")
        # Through `.data`, so that a graph that is kept does not take it for a change.
        buffer.data.copy_(first if buffer.device != keeper.device.reported else self._recorder.copy_in(first))
        keeper.finish_all()
        with private.unrecorded():
            if (cell := self._recorder.ownership.lent_cell(buffer)) is not None:
                self._recorder.ownership.forget(cell)

    def _take_over(self, buffer: torch.Tensor) -> None:
        """Once `_send` has let go of its memory. Then it is sent again only if it is written."""
        if self._recorder.ownership.adopt(buffer) and isinstance(buffer, Managed):
            buffer._cell.lasting, self._alike[buffer._cell] = True, buffer._cell.writes
