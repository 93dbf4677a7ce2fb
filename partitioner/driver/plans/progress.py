"""Tell the user that a call which seems stuck is being planned."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from partitioner.driver import constants

_LOG = logging.getLogger(__name__)


@contextlib.contextmanager
def shown(work: str, ops: int) -> Iterator[None]:
    """The lines are warnings, since those are all that Python shows of a log that nobody has set up."""
    if ops < constants.PROGRESS_OPS:
        yield
        return
    ended, began = threading.Event(), time.monotonic()

    def report() -> None:
        wait = constants.PROGRESS_SECONDS
        while not ended.wait(wait):
            seconds, wait = time.monotonic() - began, 2 * wait
            _LOG.warning("partitioner is %s for %d ops, which later steps reuse: %.0f s so far", work, ops, seconds)

    threading.Thread(target=report, name="partitioner-progress", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
