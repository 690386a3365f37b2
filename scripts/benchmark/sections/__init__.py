"""The parts of a run. Each measures one thing, and gives its tables as Markdown."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from scripts.benchmark import chart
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
    docs: Path | None = None
    """The folder for charts, if the results are published."""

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

    def publish_chart(self, file: str, title: str, panels: chart.Panels) -> str:
        """Return the Markdown that shows it, if the results are published."""
        if not self.docs:
            return ""
        (self.docs / file).write_text(chart.draw(title, panels), "utf-8")
        return f"![{title}]({file})\n\n"

    def take_turns(self, title: str, contestants: Mapping[str, Contestant]) -> Turns:
        return take_turns(title, contestants, self.rounds, self.seconds)
