"""The server under test, on loopback, and what its processes use."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

TIMEOUT_S = 60


class SoakFailure(Exception):
    """The server broke a promise."""


def wait_for(condition: Callable[[], T | None], what: str) -> T:
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise SoakFailure(f"waited {TIMEOUT_S} s for {what}")
        time.sleep(0.02)
    return result


def is_changing(index_row: dict[str, Any]) -> bool:
    return index_row.get("state") in ("LOADING", "UNLOADING")


@dataclass(frozen=True)
class Usage:
    """Summed over the server's processes."""

    memory_mib: float
    open_files: int
    threads: int


class Server:
    def __init__(self, repository: Path, log: Path, flags: list[str]) -> None:
        self._log = log
        self.port, self.grpc_address = 0, ""
        flags = ["--http-port=0", "--grpc-port=0", "--poll-interval-s=0.05", *flags]
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tensorgate", "serve", str(repository), *flags],
                env={k: v for k, v in os.environ.items() if not k.startswith("TENSORGATE_")},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def wait_until_ready(self) -> None:
        def port() -> re.Match[str] | None:
            text = self._log.read_text("utf-8", "replace")
            if self._process.poll() is not None:
                raise SoakFailure(f"the server ended:\n{text}")
            return re.search(r"listening on http://[\d.]+:(\d+).*ready, serving", text, re.DOTALL)

        self.port = int(wait_for(port, "the server to start")[1])
        (self.grpc_address, *_) = re.findall(r"gRPC is on (\S+:\d+)", self._log.read_text("utf-8"))

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)

    def _read(self, method: str, path: str) -> str:
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path)
            return connection.getresponse().read().decode()

    def index(self) -> list[dict[str, Any]]:
        return list(json.loads(self._read("POST", "/v2/repository/index")))

    def metric(self, name: str) -> float:
        values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self._read("GET", "/metrics"), re.M)
        return sum(map(float, values))

    def pids(self) -> list[int]:
        """The server's process and all that descend from it."""
        parents = {}
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError, IndexError):  # It has just ended.
                parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
        family = [self._process.pid]
        for member in family:
            family += [pid for pid, parent in parents.items() if parent == member]
        return family

    def usage(self) -> Usage:
        pages = files = threads = 0
        for pid in self.pids():
            folder = Path(f"/proc/{pid}")
            pages += int((folder / "statm").read_text().split()[1])
            files += len(list((folder / "fd").iterdir()))
            threads += len(list((folder / "task").iterdir()))
        return Usage(pages * os.sysconf("SC_PAGE_SIZE") / 2**20, files, threads)

    def stop(self) -> int:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(TIMEOUT_S)
        self._process.kill()
        return self._process.wait()
