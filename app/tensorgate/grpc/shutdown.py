"""Stops a gRPC server without failing its callers.

When grpcio stops, it cancels each call that has arrived and has not yet reached its handler. So we
first hold back the replies. Callers then wait and send nothing new, and grpcio stops in that pause.
By the time that they have their replies, they have been told to connect elsewhere.
"""

import asyncio
from typing import Any

_PAUSE_S = 0.03
_MOST_PAUSES = 16  # Some callers do not wait for replies.


class Shutdown:
    """What one server's calls need to know of its end. The event loop owns it."""

    def __init__(self) -> None:
        self.has_begun = False
        self.arrivals = 0
        self.waits: set[asyncio.Timeout] = set()
        """The streams' waits for their next requests."""

        self.may_reply = asyncio.Event()
        """Once it has begun, a call waits for this before it ends."""

    async def run(self, server: Any, grace_s: float) -> None:
        self.has_begun = True
        for wait in self.waits:
            wait.reschedule(0)
        for _ in range(_MOST_PAUSES):
            before = self.arrivals
            await asyncio.sleep(_PAUSE_S)
            if self.arrivals == before:
                break
        asyncio.get_running_loop().call_later(_PAUSE_S, self.may_reply.set)
        await server.stop(grace_s)
