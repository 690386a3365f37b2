"""The parts of a run. Each measures one thing, and gives its tables as Markdown."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from scripts.benchmark.rounds import Contestant, Turns, take_turns
from scripts.benchmark.servers import BASELINES, SERVERS
from scripts.benchmark.servers.base import Server


@dataclass(frozen=True)
class Plan:
    rounds: int
    seconds: int
    workloads: Collection[str]
    servers: Collection[str]
    peers: Path
    scratch: Path
    baseline: Path | None = None
    """The interpreter of another installation of Tensorgate."""

    @property
    def setups(self) -> dict[str, Server]:
        """Every server by name, in the order of their turns."""
        found = {}
        for name, kind in SERVERS.items():
            found[name] = kind(self.peers)
            if self.baseline and name in BASELINES:
                found[BASELINES[name]] = twin = kind(self.peers)
                twin.name, twin.python = BASELINES[name], self.baseline
        return found

    def take_turns(self, title: str, contestants: Mapping[str, Contestant]) -> Turns:
        return take_turns(title, contestants, self.rounds, self.seconds)
