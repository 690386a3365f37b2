"""Asks a model that has a readiness check of its own. The event loop owns all of this.

The model runs its check on a thread apart from its calls, so a probe never waits behind one.
"""

import asyncio

_TIMEOUT_S = 5.0


class Readiness:
    """What one instance last said. It is never asked before its first report."""

    def __init__(self) -> None:
        self.is_ready = True
        self.has_check = False
        self._asked, self._answered = asyncio.Event(), asyncio.Event()

    def report(self, is_ready: bool) -> None:
        if self.has_check or not self._asked.is_set():  # Otherwise it has been closed.
            self.is_ready, self.has_check = is_ready, True
            self._asked.clear()
            self._answered.set()

    async def wait_until_asked(self) -> bool:
        await self._asked.wait()
        return self.has_check

    async def check(self) -> None:
        """Probes that come while a check runs share its answer."""
        if self.has_check:
            self._answered.clear()
            self._asked.set()
            try:
                await asyncio.wait_for(self._answered.wait(), _TIMEOUT_S)
            except TimeoutError:
                self.is_ready = False

    def close(self) -> None:
        self.has_check = False
        self._asked.set()
        self._answered.set()
