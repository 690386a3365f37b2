"""A running server."""

import http.client
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from scripts.benchmark.errors import InvalidRun

_TIMEOUT_S = 120
# The caller's settings must not tune, or reach into, any server.
_NOT_INHERITED = (
    "TENSORGATE_",
    "MLSERVER_",
    "KSERVE_",
    "UVICORN_",
    "OTEL_",
    "INFINITY_",
    "PYTHONPATH",
)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


class ServerProcess:
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        env: Mapping[str, str],
        folder: Path,
        ports: Sequence[int],
    ) -> None:
        self.name = name
        self.port, self.grpc_port = ports
        self._log = folder / "server.log"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        self._started = time.perf_counter()
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env={**inherited, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.pid = self._process.pid
        self.ready_s = float("nan")

    @property
    def log_tail(self) -> str:
        return self._log.read_text("utf-8", "replace")[-2000:]

    @contextmanager
    def blamed(self, workload: str) -> Iterator[None]:
        """Name this server in a failure, and show the end of its log."""
        try:
            yield
        except (InvalidRun, OSError, http.client.HTTPException) as error:
            raise InvalidRun(f"{self.name} on {workload}: {error}\n{self.log_tail}") from None

    def request(
        self, method: str, path: str, body: bytes | None = None, headers: Any = ()
    ) -> tuple[int, Any, bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=_TIMEOUT_S)
        with closing(connection):
            connection.request(method, path, body, dict(headers))
            reply = connection.getresponse()
            return reply.status, reply.headers, reply.read()

    def wait_until(self, is_ready: Callable[[Self], bool]) -> None:
        while not is_ready(self):
            is_late = time.perf_counter() - self._started > _TIMEOUT_S
            if is_late or self._process.poll() is not None:
                raise InvalidRun(f"{self.name} did not become ready:\n{self.log_tail}")
            time.sleep(0.01)
        self.ready_s = time.perf_counter() - self._started

    def answers(self, path: str) -> bool:
        try:
            return self.request("GET", path)[0] == 200
        except OSError:
            return False

    def stop(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
