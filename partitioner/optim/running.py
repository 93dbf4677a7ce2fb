"""Run updates: on the tape inside a compiled step, and otherwise at once."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

import torch

from partitioner.passes.precision import CODED_DTYPES
from partitioner.runtime import private
from partitioner.runtime.kernels import updates_cpu
from partitioner.runtime.kernels.updates import Update, fused, needs_scratch, twin
from partitioner.runtime.workers import Job, Workers
from partitioner.trace.tensor import Managed
from partitioner.trace.updates import record_updates


@functools.lru_cache(maxsize=1)
def _workers(threads: int, process: int) -> Workers:
    return Workers(threads)


def run(updates: Sequence[Update]) -> None:
    recording, threads = private.recording(), torch.get_num_threads()
    recorded: list[Update] = []
    jobs: list[Job] = []
    for update in updates:
        kinds = {type(tensor) for tensor in update.tensors}
        param = update.param
        if recording and kinds == {Managed}:
            recorded.append(update)
        elif recording or not kinds <= {torch.Tensor, torch.nn.Parameter} or param.dtype not in CODED_DTYPES:
            twin(*update)
        elif param.is_cpu:
            jobs += [job for _, job in updates_cpu.tiles(*update.detached(), threads=threads)]
        elif param.is_cuda and (param.dtype == torch.float32 or not needs_scratch(param, update.first, update.shown)):
            fused(*update.detached())
        else:
            twin(*update)
    if recorded:
        assert type(recorded[0].param) is Managed
        recorded[0].param._cell.keeper.record(functools.partial(record_updates, updates=recorded))
    if jobs:
        workers = _workers(threads, os.getpid())
        try:
            workers.submit_tiles(jobs)
            workers.last.exception()
        finally:  # Ctrl-C must not leave half an update
            error = workers.drain()
        if error is not None:
            raise error
    torch.autograd.graph.increment_version([update.weight for update in updates])
