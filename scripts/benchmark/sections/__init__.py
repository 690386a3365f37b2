"""The parts of a run. Each measures one thing, and gives its tables as Markdown."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from scripts.benchmark.rounds import Contestant, Turns, take_turns


@dataclass(frozen=True)
class Plan:
    rounds: int
    seconds: int
    workloads: Collection[str]
    servers: Collection[str]
    peers: Path
    scratch: Path

    def take_turns(self, title: str, contestants: Mapping[str, Contestant]) -> Turns:
        return take_turns(title, contestants, self.rounds, self.seconds)
