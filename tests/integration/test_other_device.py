import os
import subprocess
import sys

import pytest

from support import TESTS


@pytest.mark.slow
def test_everything_that_takes_a_target_also_passes_on_a_device_other_than_cpu():
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"],
        cwd=TESTS.parent,
        env={**os.environ, "TEST_OTHER_DEVICE": "1", "TEST_SEEDS": "100:102"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
