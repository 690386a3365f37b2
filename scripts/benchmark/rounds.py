"""Contestants take short turns, so that a slow spell of the machine falls on all of them."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from statistics import median
from typing import Protocol

import numpy as np

from scripts.benchmark import wrk
from scripts.benchmark.process import ServerProcess
from scripts.benchmark.usage import ProcessTree
from scripts.benchmark.workloads import Workload

WARM_UP_S = 0.5
_FEWEST_REPLIES = 3  # On each connection; a very slow server's turn is made longer.


@dataclass(frozen=True)
class Turn:
    per_s: float
    p50_ms: float
    p99_ms: float
    cpu_us: float
    """For one request."""
    peak_mb: float


Turns = Mapping[str, Sequence[Turn]]
"""By contestant, in the order of the rounds."""


class Contestant(Protocol):
    def warm_up(self) -> None: ...

    def take_turn(self, seconds: int) -> Turn: ...


@dataclass(frozen=True)
class UnderLoad:
    server: ServerProcess
    workload: Workload

    def check(self) -> None:
        workload = self.workload
        workload.check(*self.server.request("POST", workload.path, *workload.request))

    def load(self, seconds: int) -> wrk.Load:
        return wrk.run(self.server.port, self.workload, seconds)

    def one_reply_each_s(self) -> float:
        """About how long it takes to answer every connection once."""
        started = time.perf_counter()
        self.check()
        return (time.perf_counter() - started) * self.workload.connections

    def warm_up(self) -> None:
        """Also the proof that replies are right when requests overlap, which wrk cannot give."""
        end = time.perf_counter() + WARM_UP_S

        def keep_checking(_: int) -> None:
            self.check()
            while time.perf_counter() < end:
                self.check()

        with self._blamed(), ThreadPoolExecutor(self.workload.connections) as pool:
            list(pool.map(keep_checking, range(self.workload.connections)))

    def take_turn(self, seconds: int) -> Turn:
        with self._blamed():
            seconds = max(seconds, math.ceil(self.one_reply_each_s() * _FEWEST_REPLIES))
            tree = ProcessTree(self.server.pid)
            tree.reset_peak()
            before_s = tree.cpu_s()
            load = self.load(seconds)
            cpu_us = (tree.cpu_s() - before_s) / load.requests * 1e6
            # This one also waits out the requests that wrk abandoned, before the next turn.
            self.check()
            return Turn(load.per_s, load.p50_ms, load.p99_ms, cpu_us, tree.peak_mb())

    def _blamed(self) -> AbstractContextManager[None]:
        return self.server.blamed(f"{self.workload.name} as {self.workload.form}")


@dataclass(frozen=True)
class Loop:
    """A call in this process. Its rate and CPU time are for a row, and its latencies for a call."""

    call: Callable[[], object]
    rows: int
    fewest_rows: int = 0
    """In a turn, for each of its seconds."""

    def warm_up(self) -> None:
        self.take_turn(0.2)

    def take_turn(self, seconds: float) -> Turn:
        rows, cpu_before_s, marks = 0, time.process_time(), [time.perf_counter()]
        while marks[-1] - marks[0] < seconds or rows < self.fewest_rows * seconds:
            self.call()
            rows += self.rows
            marks.append(time.perf_counter())
        cpu_us = (time.process_time() - cpu_before_s) / rows * 1e6
        p50_ms, p99_ms = np.percentile(np.diff(marks), [50, 99]) * 1e3
        time.sleep(0.1)  # A library's threads spin for a while after a call, into the next turn.
        return Turn(rows / (marks[-1] - marks[0]), p50_ms, p99_ms, cpu_us, peak_mb=math.nan)


def take_turns(
    title: str, contestants: Mapping[str, Contestant], rounds: int, seconds: int
) -> Turns:
    for contestant in contestants.values():
        contestant.warm_up()
    turns: dict[str, list[Turn]] = {name: [] for name in contestants}
    order = list(contestants)
    for index in range(rounds):
        for name in order:
            turns[name].append(contestants[name].take_turn(seconds))
        order.reverse()  # Neighbours stay neighbours, and a steady drift favours neither.
        rates = ", ".join(f"{name} {each[-1].per_s:,.0f}" for name, each in turns.items())
        print(f"{title}, round {index + 1}: {rates}", file=sys.stderr)
    return turns


def typical(turns: Sequence[Turn], figure: str = "per_s") -> float:
    return median(getattr(turn, figure) for turn in turns)


def ratio(these: Sequence[Turn], those: Sequence[Turn], figure: str = "per_s") -> float:
    """The median of each round's own ratio, in which the machine's speed at the time cancels."""
    pairs = zip(these, those, strict=True)
    return median(getattr(this, figure) / getattr(that, figure) for this, that in pairs)


def hardest(turns: Turns, ours: str, peers: Iterable[str]) -> str | None:
    """The peer against which our ratio is lowest, if any of them ran."""
    present = [name for name in peers if name in turns]
    return min(present, key=lambda name: ratio(turns[ours], turns[name]), default=None)
