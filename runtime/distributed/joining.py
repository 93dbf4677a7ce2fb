"""Join the other processes of a job, and tell the end of one of them from any other error."""

from __future__ import annotations

import contextlib
import datetime
import functools
import math
import os
import re
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from partitioner.runtime.spec.errors import PeerError

TIMEOUT_SECONDS = 1800
# Gloo raises a plain RuntimeError for everything, and NCCL and the store have one class each, so only the words tell.
_SILENCE = re.compile(
    r"time(d )?out|connection (was likely )?(closed|reset|refused)|socket (unexpectedly )?closed|broken pipe"
    r"|pair is not connected|remote process exited|communicator was aborted|has not started",
    re.IGNORECASE,
)


def timeout() -> datetime.timedelta:
    text = os.environ.get("PARTITIONER_TIMEOUT", "").strip()
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text or TIMEOUT_SECONDS)) < math.inf:
            return datetime.timedelta(seconds=seconds)
    raise ValueError(f"PARTITIONER_TIMEOUT={text[:60]!r} is not a number of seconds, such as 600.")


@contextlib.contextmanager
def talking(what: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, PeerError):
            raise
        if not _SILENCE.search(str(error)):
            error.add_note(f"partitioner: raised in {what}")
            raise
        raise PeerError(
            f"another process has ended, or did not join in {what} within {timeout().total_seconds():g} seconds "
            "(PARTITIONER_TIMEOUT). Every process must make the same calls, and read the same tensors in the same "
            "places. If one has died, restart the job from its last checkpoint."
        ) from error


def place_in_job() -> tuple[int, int]:
    """This process's rank, and how many there are. It need not have joined them yet."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def join_job(servers: int = 0) -> None:
    """The default group leaves out the job's last processes, which are `servers`."""
    if not dist.is_initialized():
        with talking("the job"):
            store, rank, world = _meeting_with_servers() if servers else _meeting()
            dist.init_process_group("gloo", store=store, rank=rank, world_size=world - servers, timeout=timeout())


def rows_group(servers: int) -> Any:
    """Every process, servers too, for the tables' own use."""
    with talking("setting up a table"):
        if not servers:
            join_job()
            return dist.new_group(timeout=timeout(), backend="gloo")
        store, rank, world = _meeting_with_servers()
        if rank < world - servers:
            join_job(servers)
        return dist.ProcessGroupGloo(dist.PrefixStore("rows", store), rank, world, timeout())  # type: ignore[attr-defined]


def _meeting() -> tuple[Any, int, int]:
    store, rank, world = next(rendezvous("env://", timeout=timeout()))
    return dist.PrefixStore(f"attempt {_attempt(store, rank, world)}", store), rank, world  # type: ignore[attr-defined]


@functools.cache
def _meeting_with_servers() -> tuple[Any, int, int]:
    if dist.is_initialized():
        raise ValueError("with servers, the job must be joined by partitioner. Leave out init_process_group.")
    return _meeting()


def _attempt(store: Any, rank: int, world: int) -> int:
    """A number that no earlier start of the job had.

    Torchrun's store outlives a restart, and still has the addresses of the processes that died. Its own count of
    restarts may differ between machines.
    """
    if rank:
        attempt = int(store.get(f"answer {rank} {store.add(f'asked {rank}', 1)}"))
        store.set(f"heard {rank} {attempt}", "")
        return attempt
    attempt, deadline = int(store.add("attempts", 1)), time.monotonic() + timeout().total_seconds()
    for other in range(1, world):
        while not store.check([f"heard {other} {attempt}"]):
            if time.monotonic() > deadline:
                raise RuntimeError(f"process {other} has not started")
            store.set(f"answer {other} {store.add(f'asked {other}', 0)}", str(attempt))
            time.sleep(0.005)
    return attempt
