"""What a schedule's checked run has shown of its kernels, which later runs may take for granted."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class FirstRun:
    """Steps go by their positions in the schedule."""

    irregular: set[int] = field(default_factory=set)  # a result was not a new tensor, laid out just as foretold
    listed: set[int] = field(default_factory=set)  # its results came in a list or a tuple
    launches: dict[int, int] = field(default_factory=dict)  # the number of steps in each joined launch, by its first
