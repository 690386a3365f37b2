"""What tests share: a real server on loopback, models written to disk, and gates for races."""

import os
import re
import signal
import ssl
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[1]
PATIENCE_S = 40

# httpx would otherwise read every root certificate for each client.
_NO_ROOTS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

_RUN_MAIN = "\nimport runpy\nrunpy.run_module('tensorgate', run_name='__main__')"
_PRELUDE = """\
import os
import time
from pathlib import Path

import numpy as np

from tensorgate import InvalidInput, Model, TensorSpec

"""


def eventually(condition, what="the condition", patience_s=PATIENCE_S):
    """Wait until `condition()` is true, and return it."""
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def write_model(repository, name, source, version=1, config=None):
    """Write `<name>/<version>/model.py`, with the usual imports, and return its folder."""
    folder = Path(repository) / name / str(version)
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder.parent / "model.toml").write_text(textwrap.dedent(config), "utf-8")
    (folder / "model.py").write_text(_PRELUDE + textwrap.dedent(source), "utf-8")
    return folder


class Server:
    """A `tensorgate` process on a free loopback port. Its output goes to a file in `folder`.

    `setup` is Python code that the process runs first.
    """

    def __init__(self, folder, *arguments, env=None, command=("serve", "--http-port=0"), setup=""):
        program = ("-c", textwrap.dedent(setup) + _RUN_MAIN) if setup else ("-m", "tensorgate")
        self._log_file = Path(folder) / f"server-{time.monotonic_ns()}.log"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TENSORGATE_")}
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each start compiles every module.
        if command[0] in ("triton", "tfserving"):  # Or each would want the same default port.
            inherited["TENSORGATE_GRPC_PORT"] = "0"
        with self._log_file.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, *program, *command, *map(str, arguments)],
                env={**inherited, "TENSORGATE_HOST": "127.0.0.1", **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self.url = ""
        self.http = None

    @property
    def log(self):
        return self._log_file.read_text("utf-8", "replace")

    @property
    def port(self):
        return httpx.URL(self.url).port

    @property
    def grpc_address(self):
        """For a server that was given --grpc-port=0."""
        return self.wait_for_log(r"gRPC is on (\S+:\d+)")[1]

    def wait_for_log(self, pattern):
        def found():
            has_ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_ended, f"the server ended:\n{self.log}"
            return match

        return eventually(found, f"{pattern!r} in the log")

    def wait_until_listening(self):
        self.url = self.wait_for_log(r"listening on (https?://[\w.:]+)")[1]
        self.http = httpx.Client(
            base_url=self.url, timeout=PATIENCE_S, trust_env=False, verify=_NO_ROOTS
        )
        return self

    def wait_until_ready(self):
        self.wait_until_listening().wait_for_log("ready, serving")
        return self

    def predict(self, model, **body):
        return self.http.post(f"/v1/models/{model}:predict", json=body)

    def infer(self, model, **body):
        return self.http.post(f"/v2/models/{model}/infer", json=body)

    def stop(self):
        if self.http:
            self.http.close()
        self.process.send_signal(signal.SIGTERM)
        try:
            return self.process.wait(PATIENCE_S)
        finally:
            self.process.kill()
            self.process.wait()

    def __enter__(self):
        try:
            return self.wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_):
        self.stop()
