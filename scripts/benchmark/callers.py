"""A fixed list of requests, sent by threads. Unlike wrk, it counts and keeps every reply."""

import http.client
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.process import ServerProcess
from scripts.benchmark.rounds import Turn
from scripts.benchmark.usage import ProcessTree


def send_all(
    server: ServerProcess,
    path: str,
    bodies: Sequence[bytes],
    callers: int,
    content_type: str = "application/json",
    items_each: int = 1,
) -> tuple[Turn, list[bytes]]:
    """The replies are in the order of the bodies. The rate and CPU time are for an item."""
    replies, waits_s = [b""] * len(bodies), []

    def call(waiting: Iterator[tuple[int, bytes]]) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", server.port, 120)) as connection:
            for index, body in waiting:
                sent = time.perf_counter()
                connection.request("POST", path, body, {"Content-Type": content_type})
                reply = connection.getresponse()
                replies[index] = reply.read()
                waits_s.append(time.perf_counter() - sent)
                if reply.status != 200:
                    raise InvalidRun(f"status {reply.status}: {replies[index][:300]!r}")

    tree = ProcessTree(server.pid)
    tree.reset_peak()
    before_s, started = tree.cpu_s(), time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(call, [enumerate(bodies)] * callers))  # They share one iterator.
    took_s, cpu_s = time.perf_counter() - started, tree.cpu_s() - before_s
    p50_ms, p99_ms = np.percentile(waits_s, [50, 99]) * 1e3
    items = len(bodies) * items_each
    return Turn(items / took_s, p50_ms, p99_ms, cpu_s / items * 1e6, tree.peak_mb()), replies
