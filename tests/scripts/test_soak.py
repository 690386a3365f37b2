import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.heavy
@pytest.mark.timeout(900)  # Past the soak's own bounds, so that it is the one to clean up.
@pytest.mark.parametrize(("workers", "swaps"), [(1, 100), (2, 10)])
def test_the_short_soak_passes(workers, swaps):
    options = [f"--workers={workers}", f"--swaps={swaps}"]
    command = [sys.executable, "-m", "scripts.soak_test", *options]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{swaps} swaps ({swaps // 5} broken)" in result.stdout
