"""Run updates: on the tape inside a compiled step, and otherwise at once."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from partitioner.driver.owner import Owner
from partitioner.passes.solver.lossy import CODED_DTYPES, MASTER8
from partitioner.runtime import private
from partitioner.runtime.kernels import updates_cpu
from partitioner.runtime.kernels.updates import together, twin
from partitioner.runtime.spec.updates import Update
from partitioner.runtime.workers import Job
from partitioner.trace.hooks.optimizers import record_updates
from partitioner.trace.tensors.tensor import Managed


def has_master8(param: torch.Tensor) -> bool:
    """Whether the compiled step that is using a parameter has taken that option for it."""
    keeper = param._cell.keeper if isinstance(param, Managed) else None
    return isinstance(keeper, Owner) and keeper.recorder.lossy.choices.has(param, MASTER8)


def run(updates: Sequence[Update]) -> None:
    recording, threads = private.recording(), torch.get_num_threads()
    recorded: list[Update] = []
    jobs: list[Job] = []
    for update in updates:
        kinds = {Managed if isinstance(tensor, Managed) else type(tensor) for tensor in update.tensors}
        param = update.param
        if recording and kinds == {Managed}:
            recorded.append(update)
        elif recording or not kinds <= {torch.Tensor, torch.nn.Parameter} or update.weight.dtype not in CODED_DTYPES:
            twin(*update)
        elif param.is_cpu:
            jobs += [job for _, job in updates_cpu.tiles(*update.detached(), threads=threads)]
        elif param.is_cuda:
            together([update.detached()])
        else:
            twin(*update)
    if recorded:
        assert isinstance(recorded[0].param, Managed)
        recorded[0].param._cell.keeper.record(functools.partial(record_updates, updates=recorded))
    if jobs:
        updates_cpu.run_jobs(jobs)
    torch.autograd.graph.increment_version([update.weight for update in updates])
