"""Improve the policy for one form of a graph, by simulating one change at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from partitioner.passes.constants import (
    FIRST_DRAFTS,
    HEADROOM_TRANSFERS,
    LATER_DRAFTS,
    MAX_PACES,
    MIN_RAM_GAIN,
    NEAR_BEST,
    PRICING_TOLERANCE,
)
from partitioner.passes.ir.policy import Policy
from partitioner.passes.solver.proposals import Draft, Proposals


class Judge(Protocol):
    """What simulates policies, and has only so much time for it."""

    def time(self, policy: Policy) -> float: ...

    def hopeful(self, estimate: float) -> bool: ...


class _Setting(NamedTuple):
    """What a policy is made from."""

    draft: Draft
    piece_share: float
    headroom: float = HEADROOM_TRANSFERS
    pace: float = 1.0


class Climb:
    """Each trial changes one thing in the best setting so far, if the linear programme leaves hope of a gain."""

    def __init__(
        self, judge: Judge, proposals: Proposals, level: int, first: tuple[float, float], piece_shares: Sequence[float]
    ) -> None:
        self.judge, self.proposals, self.level, self.piece_shares = judge, proposals, level, piece_shares
        self.seconds, self.leader = math.inf, _Setting(proposals.draft(*first), piece_shares[0])
        self._estimates, self._drafted = {first: self.leader.draft.seconds}, {first}
        self._try(self.leader)

    def _try(self, setting: _Setting) -> bool:
        """Whether it was no slower than the leader."""
        policy = self.proposals.policy(setting.draft, setting.headroom, setting.pace)
        seconds = self.judge.time(replace(policy, form=self.level, piece_share=setting.piece_share))
        if seconds < self.seconds:
            self.seconds, self.leader = seconds, setting
        return seconds == self.seconds

    def _change(self, setting: _Setting) -> bool:
        return self.judge.hopeful(min(self._estimates.values())) and self._try(setting)

    def _redraft(self, setting: tuple[float, float], ties: bool = True) -> None:
        """A draft that ties with the leader's estimate is seldom better, so it may be put off."""
        if setting in self._drafted or not self.judge.hopeful(0.0):
            return
        if setting not in self._estimates:
            self._estimates[setting] = self.proposals.estimate(*setting)
        estimate = self._estimates[setting]
        tied = math.isclose(estimate, self.leader.draft.seconds, rel_tol=PRICING_TOLERANCE)
        if self.judge.hopeful(estimate) and (ties or not tied):
            self._drafted.add(setting)
            self._try(self.leader._replace(draft=self.proposals.draft(*setting)))

    def try_paces(self) -> None:
        """What a schedule loses against its estimate may be swaps that the link or Python had no time for."""
        draft, pace = self.leader.draft, self.leader.pace
        for _ in range(MAX_PACES):
            before, pace = pace, self.proposals.pace_without(draft, pace, self.seconds - draft.seconds)
            if pace == before or not self._change(self.leader._replace(pace=pace)):
                return

    def finish(self) -> None:
        for share in self.piece_shares[1:]:
            if not self._change(self.leader._replace(piece_share=share)):
                break
        for setting in FIRST_DRAFTS:
            self._redraft(setting)
        for ties in (False, True):
            for margin, cpu_share in LATER_DRAFTS:
                self._redraft((margin, self.leader.draft.setting[1] and cpu_share), ties)
        self._change(self.leader._replace(headroom=0.0))
        self.try_paces()
        self._change(self.leader._replace(headroom=0.0, pace=0.0))

    def save_ram(self) -> None:
        setting = self.leader.draft.setting
        if self.proposals.save_ram(*setting, NEAR_BEST / 2) < 1 - MIN_RAM_GAIN:
            self._try(self.leader._replace(draft=self.proposals.draft(*setting)))
