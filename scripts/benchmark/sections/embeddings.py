"""MiniLM through OpenAI's embeddings route, against Infinity.

A request can take seconds, so a turn is a fixed number of sentences, and all their replies count.
"""

import http.client
import json
import random
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scripts.benchmark import report
from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.process import ServerProcess
from scripts.benchmark.rounds import Turn, Turns, ratio
from scripts.benchmark.sections import Plan
from scripts.benchmark.servers.text import Infinity, OnOnnx, OnTransformers
from scripts.benchmark.usage import ProcessTree


class Traffic(NamedTuple):
    callers: int
    sentences: int
    """In each request."""
    requests: int
    """In a turn, for each of --seconds."""


SERVERS = (OnTransformers, Infinity, OnOnnx)
TRAFFIC = {
    "text-1": Traffic(callers=1, sentences=1, requests=64),
    "text-32": Traffic(callers=32, sentences=1, requests=256),
    "text-bulk": Traffic(callers=4, sentences=32, requests=12),
}
_TEXT = """
the a of and to in for with on at from by over under after before city river market school garden
train letter doctor teacher window winter morning music story water paper company team road house
opens closes finds builds carries writes reads follows changes needs keeps shows small large early
late quiet bright green old new often never slowly together again
"""
_WORDS = _TEXT.split()
_TOLERANCE = 1e-4  # Enough for another order of sums, and too little for half precision.


def sentences(seed: str) -> Iterator[str]:
    choose = random.Random(seed)
    while True:
        yield " ".join(choose.choices(_WORDS, k=choose.randint(4, 120)))


@dataclass
class Callers:
    """Every server gets the same sentences in the same round, and new ones in the next."""

    server: ServerProcess
    traffic: Traffic
    texts: Iterator[str]
    known: dict[str, np.ndarray]
    """Each sentence's vector from the first server that embedded it. The others must agree."""

    def warm_up(self) -> None:
        self._send(max(self.traffic.callers, 8 // self.traffic.sentences))

    def take_turn(self, seconds: int) -> Turn:
        return self._send(self.traffic.requests * seconds)

    def _send(self, count: int) -> Turn:
        size = self.traffic.sentences
        requests = [[next(self.texts) for _ in range(size)] for _ in range(count)]
        waiting, tree = iter(requests), ProcessTree(self.server.pid)
        tree.reset_peak()
        before_s, started = tree.cpu_s(), time.perf_counter()
        try:
            with ThreadPoolExecutor(self.traffic.callers) as pool:
                callers = [pool.submit(self._call, waiting) for _ in range(self.traffic.callers)]
            took_s, cpu_s = time.perf_counter() - started, tree.cpu_s() - before_s
            replies = [reply for caller in callers for reply in caller.result()]
            for texts, body, _ in replies:
                check(texts, body, self.known)
        except (InvalidRun, OSError, http.client.HTTPException) as error:
            raise InvalidRun(f"{self.server.name}: {error}\n{self.server.log_tail}") from None
        p50_ms, p99_ms = np.percentile([wait_s for *_, wait_s in replies], [50, 99]) * 1e3
        total = count * size
        return Turn(total / took_s, p50_ms, p99_ms, cpu_s / total * 1e6, tree.peak_mb())

    def _call(self, waiting: Iterator[list[str]]) -> list[tuple[list[str], bytes, float]]:
        replies, headers = [], {"Content-Type": "application/json"}
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.port, 120)) as connection:
            for texts in waiting:
                request, started = json.dumps({"input": texts}).encode(), time.perf_counter()
                connection.request("POST", "/v1/embeddings", request, headers)
                reply = connection.getresponse()
                body = reply.read()
                if reply.status != 200:
                    raise InvalidRun(f"status {reply.status}: {body[:300]!r}")
                replies.append((texts, body, time.perf_counter() - started))
        return replies


def check(texts: list[str], body: bytes, known: dict[str, np.ndarray]) -> None:
    vectors = np.array([item["embedding"] for item in json.loads(body)["data"]])
    if vectors.shape != (len(texts), 384):
        raise InvalidRun(f"wrong reply: {body[:300]!r}")
    for text, vector in zip(texts, vectors, strict=True):
        if not np.allclose(vector, known.setdefault(text, vector), rtol=0, atol=_TOLERANCE):
            raise InvalidRun(f"its vector differs from another server's, for {text!r}")


def run(plan: Plan) -> str:
    results = {}
    with ExitStack() as stack:
        kinds = [kind for kind in SERVERS if kind.name in plan.servers]
        running = [stack.enter_context(kind(plan.peers).start(plan.scratch)) for kind in kinds]
        for name, traffic in TRAFFIC.items():
            if name in plan.workloads:
                known: dict[str, np.ndarray] = {}
                callers = {x.name: Callers(x, traffic, sentences(name), known) for x in running}
                results[name] = plan.take_turns(name, callers)
    return summary(results)


def summary(results: Mapping[str, Turns]) -> str:
    def lead(turns: Turns, name: str) -> str:
        peer = turns.get(Infinity.name)
        return f"{ratio(turns[name], peer):.2f}x" if peer else "not run"

    return report.table(
        "Embeddings against Infinity",
        "Latency is for a request, and CPU time for a sentence.",
        ["workload", "server", "over Infinity", "sentences a second", *report.TURN_COLUMNS[1:]],
        [
            [workload, name, lead(turns, name), *report.turn_cells(each)]
            for workload, turns in results.items()
            for name, each in turns.items()
        ],
    )
