"""What the soak does to a server while the callers call it."""

import random
from pathlib import Path
from typing import Protocol

from scripts.soak_test.server import Server
from scripts.soak_test.transports import Call


class Scenario(Protocol):
    """A repository and its changes. One thread makes them; the callers use the last three."""

    folder: Path
    flags: list[str]
    """For the server."""

    has_kills: bool
    """Whether the processes of its model `process` are to be killed now and then."""

    def change(self, server: Server) -> None:
        """Make the next change, and wait until it has taken effect."""

    def settle(self, server: Server) -> None:
        """With no traffic, bring the server to the same state each time, to be measured."""

    def summary(self, server: Server) -> str:
        """What has happened since the last summary."""

    def pick_model(self, chance: random.Random) -> str: ...

    def last_change(self, model: str) -> int:
        """Identifies the model's last change that has taken effect."""

    def may_answer(self, call: Call, version: int, since: int) -> bool:
        """`since` is what `last_change` gave before the call was sent."""
