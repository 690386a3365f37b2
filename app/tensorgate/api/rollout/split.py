"""Chooses the version for a request that names none.

Each version draws a number for the request, weighted by its share, and the lowest wins (rendezvous
hashing). A routing key fixes the draws, so every worker and replica agrees with no shared state.
Raising one version's share lowers only its own draws, so callers only move towards it.
"""

import hashlib
import logging
import math
import random

from tensorgate.contract import Address, SequenceStep
from tensorgate.engine.engine import Engine
from tensorgate.engine.version import Version
from tensorgate.telemetry.logs import RateLimiter, fields

log = logging.getLogger("tensorgate")


def draw(model: str, version: int, share: float, key: bytes) -> float:
    """Exponentially distributed over keys, so a version's chance to be lowest is its share.

    Callers would change versions in an upgrade if this formula changed.
    """
    digest = hashlib.sha256(b"%b/%d/%b" % (model.encode(), version, key)).digest()
    uniform = (int.from_bytes(digest[:6]) + 0.5) / 2**48
    return -math.log(uniform) / share if share else math.inf


class TrafficSplit:
    """Routes one worker's calls. The event loop owns it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._random = random.Random()  # A model may seed the shared one.
        self._warnings = RateLimiter()

    def choose(self, address: Address, key: bytes) -> Version:
        """With no key, by chance. A version that cannot answer is passed over."""
        main = self._engine.find(address)
        traffic = self._engine.table.views[name := main.spec.name].traffic
        if not (traffic and address.is_plain):
            return main
        key = key or self._random.randbytes(8)
        serving = {version.spec.version: version for version in self._engine.shares(address)}
        for number in sorted(traffic, key=lambda x: draw(name, x, traffic[x], key)):
            if (version := serving.get(number)) and version.can_answer:
                return version
            if traffic[number] and (note := self._warnings.allow((name, number))) is not None:
                message = "model %r: version %d cannot answer, so its share goes to the others"
                log.warning(message, name, number, extra=fields(**note))
        return main

    def follow(self, address: Address, key: bytes, step: SequenceStep) -> Version:
        """The version that has this sequence open. For a new one, its id stands in for a key."""
        for number in self._engine.table.view(address.name).serving:
            version = self._engine.find(Address(address.name, number))
            if version.sequences and step.id in version.sequences:
                return version
        return self.choose(address, key or ascii(step.id).encode())
