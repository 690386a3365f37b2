"""One timed run of wrk."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.workloads import Workload

_SCRIPT = Path(__file__).with_name("wrk.lua")


@dataclass(frozen=True)
class Load:
    requests: int
    per_s: float
    p50_ms: float
    p99_ms: float


def run(port: int, workload: Workload, seconds: int) -> Load:
    body, headers = workload.request
    command = ["wrk", "--threads=1", f"--connections={workload.connections}"]
    command += [f"--duration={seconds}s", "--timeout=30s", f"--script={_SCRIPT}"]
    command += [f"--header={name}: {value}" for name, value in headers.items()]
    with tempfile.NamedTemporaryFile() as file:
        file.write(body)
        file.flush()
        command += [f"http://127.0.0.1:{port}{workload.path}", "--", file.name]
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds + 60)
    if done.returncode:
        raise InvalidRun(f"wrk failed: {done.stdout}{done.stderr}")
    summary = json.loads(done.stdout.splitlines()[-1])
    if errors := {kind: count for kind, count in summary["errors"].items() if count}:
        raise InvalidRun(f"errors during timing: {errors}")
    if not summary["requests"]:
        raise InvalidRun(f"no reply in {seconds} s")
    return Load(
        requests=summary["requests"],
        per_s=summary["requests"] / summary["duration_us"] * 1e6,
        p50_ms=summary["p50_us"] / 1e3,
        p99_ms=summary["p99_us"] / 1e3,
    )
