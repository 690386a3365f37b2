"""The responses to one request, on their way from a model to whoever asked."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable

from tensorgate.contract import Outcome
from tensorgate.engine.queue import Job
from tensorgate.errors import Unavailable

_MOST_UNREAD = 8


class Stream:
    """A queue of one request's responses, with one writer and one reader."""

    def __init__(
        self, job: Job, version: int, is_bounded: bool, on_end: Callable[[], None]
    ) -> None:
        """If it `is_bounded`, the model waits for a reader that has fallen behind."""
        self.job = job
        self.version = version
        self._is_bounded = is_bounded
        self._on_end = on_end
        self._unread: deque[Outcome] = deque()
        self._has_ended = self._ends_with_response = False
        self._changed = asyncio.Event()

    async def put(self, outcomes: Iterable[Outcome]) -> bool:
        """False once the reader has left."""
        if self._has_ended:
            return False
        self._unread.extend(outcomes)
        self._changed.set()
        while self._is_bounded and len(self._unread) >= _MOST_UNREAD and not self._has_ended:
            await self._change()
        return not self._has_ended

    def end(self, *last: Outcome) -> None:
        if not self._has_ended:
            self._has_ended, self._ends_with_response = True, bool(last)
            self._unread.extend(last)
            self._changed.set()
            self._on_end()

    def end_with_job(self, streams: bool) -> None:
        """A model that streams may go on after its call; any other's answer is the one response."""
        outcome = None if self.job.future.cancelled() else self.job.future.result()
        if outcome is None:
            self.end(Unavailable("the version was unloaded before the request ran"))
        elif not (streams and isinstance(outcome, dict)):
            self.end(outcome)

    async def get(self) -> Outcome | None:
        """None after the last."""
        while not self._unread and not self._has_ended:
            await self._change()
        self._changed.set()
        return self._unread.popleft() if self._unread else None

    @property
    def has_given_final(self) -> bool:
        """Whether what `get` last gave was marked as the final response."""
        return self._ends_with_response and not self._unread

    def close(self) -> None:
        """The reader leaves, which cancels whatever is still to come."""
        if not self._has_ended:  # A call may outlast its last response, and is not abandoned then.
            self.job.future.cancel()
        self.end()
        self._unread.clear()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
