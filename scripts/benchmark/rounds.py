"""Contestants take short turns, so that a slow spell of the machine falls on all of them."""

import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from typing import Protocol

from scripts.benchmark import wrk
from scripts.benchmark.errors import InvalidRun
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
            started = time.perf_counter()
            self.check()
            one_each_s = (time.perf_counter() - started) * self.workload.connections
            seconds = max(seconds, math.ceil(one_each_s * _FEWEST_REPLIES))
            tree = ProcessTree(self.server.pid)
            tree.reset_peak()
            before_s = tree.cpu_s()
            load = self.load(seconds)
            cpu_us = (tree.cpu_s() - before_s) / load.requests * 1e6
            # This one also waits out the requests that wrk abandoned, before the next turn.
            self.check()
            return Turn(load.per_s, load.p50_ms, load.p99_ms, cpu_us, tree.peak_mb())

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (InvalidRun, OSError) as error:
            where = f"{self.server.name} on {self.workload.name} as {self.workload.form}"
            raise InvalidRun(f"{where}: {error}\n{self.server.log_tail}") from None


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
