"""What surrounds the command: its streams and its variables."""

import contextlib
import os
import re
import subprocess
import sys

import httpx
import pytest

from tests.support import PATIENCE_S


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("redirection", [">/dev/full", ">&-", ""])
def test_standard_output_may_be_full_closed_or_unread(redirection):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writing, b"x" * 4096)
    os.set_blocking(writing, True)
    script = f'exec "$0" -m tensorgate serve --demo --host=127.0.0.1 --http-port=0 {redirection}'
    with subprocess.Popen(
        ["sh", "-c", script, sys.executable],
        env=os.environ | {"PREDICT_PROBA": "True"},
        stdout=writing,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            log = ""
            while "ready, serving" not in log:
                log += next(process.stderr)
            url = re.search(r"listening on (\S+)", log)[1]
            assert httpx.get(f"{url}/v2/health/ready", trust_env=False).status_code == 200
            process.terminate()
            assert process.wait(PATIENCE_S) == 0
        finally:
            process.kill()
            os.close(reading)
            os.close(writing)
    assert "PREDICT_PROBA has no effect here" in log
