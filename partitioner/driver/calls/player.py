"""Run the tape, under the account that is in force and with the executor that the layout needs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from partitioner.driver.calls.accounts import Accounts
from partitioner.driver.execute import lingering, recovery
from partitioner.driver.execute.executor import Executor
from partitioner.driver.job.executor import JobExecutor
from partitioner.driver.job.process import Job
from partitioner.layouts import Automatic, Layout
from partitioner.options import Options
from partitioner.runtime import private
from partitioner.runtime.distributed.network import Network
from partitioner.runtime.spec.errors import BudgetError
from partitioner.trace.recorder import Recorder
from partitioner.trace.replicas import Replicas
from partitioner.trace.tensors.storage import Cell, Version

MAX_PARTS = 10_000  # schedules that a plan remembers


class TapePlayer:
    """The ways to run the tape that compiled calls, syncs and ops between calls share."""

    def __init__(self, recorder: Recorder, accounts: Accounts) -> None:
        self.recorder, self.accounts = recorder, accounts
        self.executor = Executor(recorder)
        self.job: Job | None = None

    def take_layout(self, options: Options, dry: bool = False) -> None:
        """Before a step of the user's. A dry run needs no other process."""
        recorder, job = self.recorder, self.job
        mesh = options.layout and options.layout._mesh(dry, options.rank)
        if (mesh if options.spreads else None) == (job and job.mesh):
            return
        if isinstance(options.layout, Automatic) and job is not None and job.placements:
            return  # it has been chosen
        if job is not None:
            job.check_unused()
        recorder.keeper.finish_all()
        job = self.job = Job(recorder, mesh) if mesh and options.spreads else None
        self.executor = JobExecutor(recorder, job) if job else Executor(recorder)
        recorder.staging = recorder.mirrors.under_layout = job is not None
        recorder.replicas = Replicas(recorder.keeper) if job and job.mesh.data * job.mesh.shard > 1 else None
        recorder.exchange = job.exchange() if job else None

    def network_of(self, layout: Layout) -> Network:
        """Before the layout has been taken, or after."""
        chosen = self.job if isinstance(layout, Automatic) else None
        return chosen.network if chosen else self.recorder.device.network_for(layout._mesh())

    def run(self, needed: Sequence[Version] = (), **request: Any) -> None:
        """In the middle of a step. It takes the arguments of `Executor.run`. After one refusal, all are refused."""
        call = self.recorder.call
        if call.refusal is not None:
            raise call.refusal
        try:
            self.executor.run(self.accounts.current, needed, **request)
        except BudgetError as error:
            call.refusal = error if call.thread is not None else None
            raise

    def deliver(self, cells: list[Cell], keep_open: bool, large: Collection[Cell] = ()) -> None:
        """Run all of the tape, and leave the values of `cells` on the device. The `large` ones can wait."""
        versions, account = [cell.version for cell in cells], self.accounts.current
        put_off = lingering.to_put_off(self.recorder.tape.units[-1], large if keep_open else ())
        self.executor.run(account, versions, deliver=True, everything=True, keep_open=keep_open, put_off=put_off)

    def leave_open(self, wanted: bool) -> None:
        """The user may now write to plain tensors unseen, so no recipe may go on reading one."""
        recorder, tape = self.recorder, self.recorder.tape
        recipes = tape.units[-1].recipes if wanted else []
        with private.unrecorded():
            lent = {version for record in recipes for version in record.versions if version.value.lent}
            tape.left_open = wanted and all(map(recorder.ownership.detach_from_user, lent))
        if wanted and not tape.left_open:
            recorder.keeper.finish_all()

    def run_what_is_left(self) -> bool:
        """Ops recorded before the one that failed. If one of them fails too, give up on them all and return False."""
        tape = self.recorder.tape
        if any(unit.pending or unit.staged or unit.recipes for unit in tape.units):
            try:
                self.executor.run(self.accounts.current, everything=True)
            except Exception:
                recovery.cancel_from(self.recorder, min((r.time for r in tape.waiting()), default=tape.tick()))
                return False
        return True

    def end_call(self) -> None:
        """Forget the call's state. Its account stays in force if its unit was left open."""
        self.recorder.end_call()
        if not self.recorder.tape.left_open:
            self.accounts.current = self.accounts.stray
