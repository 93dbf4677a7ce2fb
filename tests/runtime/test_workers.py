"""The thread that asks for an update takes part in it, and is left as it was."""

import signal
import sys

import pytest

from partitioner.runtime.workers import Workers


def flushes():
    return sys.float_info.min / 2 == 0


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_waits_for_every_tile(threads):
    done, handler = [], signal.getsignal(signal.SIGINT)
    jobs = [lambda: signal.raise_signal(signal.SIGINT), *[lambda: done.append(flushes())] * 20]
    with pytest.raises(KeyboardInterrupt):
        Workers(threads).run_tiles(jobs)
    assert done == [True] * 20
    assert signal.getsignal(signal.SIGINT) is handler and not flushes()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_tiles_error_reaches_the_caller_once(threads):
    workers, done = Workers(threads), []
    with pytest.raises(ZeroDivisionError):
        workers.run_tiles([int, lambda: 1 / 0, int])
    workers.run_tiles([lambda: done.append(1)] * 5)
    assert done == [1] * 5
