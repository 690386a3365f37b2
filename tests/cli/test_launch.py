"""What surrounds the command: its streams and its variables."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import tensorgate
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


def test_kserves_async_mode_waits_for_the_folder(serve, tmp_path):
    server = serve(tmp_path / "late", ready=False, env={"MODEL_INIT_MODE": "async"})
    server.wait_for_log("waiting up to")
    (tmp_path / "late").symlink_to(Path(tensorgate.__file__).with_name("demo") / "half_plus_two")
    assert server.wait_until_ready().predict("late", instances=[2]).json() == {"predictions": [3]}
