"""One timed run of h2load, as a gRPC client."""

import re
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.wrk import Load

_SUMMARY = re.compile(
    r"(?P<done>\d+) succeeded, (?P<failed>\d+) failed, (?P<errored>\d+) errored"
    r".*\((?P<data>\d+)\) data",
    re.DOTALL,
)
_PREFIX = struct.Struct(">?I")  # Whether a message is compressed, and its length.


def run(url: str, message: bytes, reply_size: int, connections: int, seconds: int) -> Load:
    """Each connection makes one call at a time. A right reply has `reply_size` bytes."""
    command = ["h2load", url, f"--clients={connections}", f"--duration={seconds}"]
    command += ["--header=content-type: application/grpc", "--header=te: trailers"]
    with tempfile.TemporaryDirectory() as folder:
        body, log = Path(folder, "body"), Path(folder, "log")
        body.write_bytes(_PREFIX.pack(False, len(message)) + message)
        command += [f"--data={body}", f"--log-file={log}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds + 60)
        if done.returncode or not (summary := _SUMMARY.search(done.stdout)):
            raise InvalidRun(f"h2load failed: {done.stdout}{done.stderr}")
        latencies_us = [int(line.split()[2]) for line in log.read_text().splitlines()]
    calls, failed, errored, data = map(int, summary.groups())
    # h2load reads no gRPC status, and a failed call has HTTP status 200. But it has no message.
    failed += max(0, calls - data // (_PREFIX.size + reply_size))
    if failed or errored:
        raise InvalidRun(f"{max(failed, errored)} calls failed during timing")
    if not calls:
        raise InvalidRun(f"no reply in {seconds} s")
    p50_ms, p99_ms = np.percentile(latencies_us, [50, 99]) / 1e3
    return Load(calls, calls / seconds, p50_ms, p99_ms)
