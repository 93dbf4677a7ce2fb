import os
import subprocess
import sys

import pytest

from support import TESTS


@pytest.mark.slow
@pytest.mark.parametrize("part", [["tests/passes"], ["tests", "--ignore=tests/passes"]], ids=["passes", "the rest"])
def test_the_quick_tests_that_take_a_target_also_pass_on_a_device_other_than_cpu(part):
    """The slow ones would take too long here. They run on the stand-in's `cuda`, which is not the CPU either."""
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "-m", "not slow", *part],
        cwd=TESTS.parent,
        env={**os.environ, "TEST_OTHER_DEVICE": "1", "TEST_SEEDS": "100:102"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
