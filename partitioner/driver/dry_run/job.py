"""A layout in a dry run, which needs no other process and moves no weight."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from partitioner.driver.job.process import Decision, Job
from partitioner.driver.job.retaping import Marks, Template, Whole
from partitioner.driver.plans.account import Account
from partitioner.runtime.spec.mesh import Mesh
from partitioner.trace.tensors.storage import Cell


class DryJob(Job):
    """It starts from what the real job has placed, and what it places itself is forgotten with it."""

    def __init__(self, real: Job, mesh: Mesh | None = None) -> None:
        super().__init__(real.recorder, mesh or real.mesh)
        self.placements, self._modules = real.placements.copy(), dict(real._modules)
        self._bucket_bytes, self._description = real._bucket_bytes, real._description

    def _marks(self, whole: Whole, template: Template) -> Marks:
        return Marks()

    def _agree(self, account: Account, whole: Whole, weights: Mapping[int, Cell], new: Mapping[int, Cell]) -> Decision:
        return self._decide(account, whole, weights, new)

    def _choose(self, account: Account, whole: Whole, by_inputs: bool) -> None:
        """The other processes are taken to have data of their own."""
        self.mesh = self._best_mesh(account, whole, self.mesh.world)._replace(rank=self.mesh.rank)

    def _keep_piece(self, *_: Any, **__: Any) -> bool:
        return True

    def _after_cutting(self) -> None:
        pass
