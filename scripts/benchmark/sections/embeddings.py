"""MiniLM through OpenAI's embeddings route, against Infinity.

A request can take seconds, so a turn is a fixed number of sentences, and all their replies count.
"""

import json
import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scripts.benchmark import report
from scripts.benchmark.callers import send_all
from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.process import ServerProcess
from scripts.benchmark.rounds import Turn, Turns, ratio
from scripts.benchmark.sections import Plan
from scripts.benchmark.servers.text import Infinity, OnOnnx, OnTransformers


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
        bodies = [json.dumps({"input": texts}).encode() for texts in requests]
        with self.server.blamed("embeddings"):
            turn, replies = send_all(
                self.server, "/v1/embeddings", bodies, self.traffic.callers, items_each=size
            )
            for texts, reply in zip(requests, replies, strict=True):
                check(texts, reply, self.known)
        return turn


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
    def cells(turns: Turns, name: str) -> list[str]:
        if name not in turns:
            return ["not run", ""]
        peer = turns.get(Infinity.name)
        return [report.rate(turns[name]), report.lead(ratio(turns[name], peer)) if peer else ""]

    return report.table(
        "Embeddings against Infinity",
        "Sentences a second. The p99 is for a request.",
        ["workload", "Infinity", "ours on PyTorch", "ratio", "ours on ONNX Runtime", "ratio"],
        [
            [
                workload,
                cells(turns, Infinity.name)[0],
                *cells(turns, OnTransformers.name),
                *cells(turns, OnOnnx.name),
            ]
            for workload, turns in results.items()
        ],
    )
