"""The responses to one request, on their way from a model to whoever asked."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from tensorgate.contract import Outcome
from tensorgate.engine.queue import Job
from tensorgate.errors import ResourceExhausted, Unavailable

_MOST_UNREAD = 8
_LOOSELY_UNREAD, _LOOSE_BYTES = 256, 16 << 20
_RESPONSE_BYTES = 1024  # About what a response takes beside its tensors' values.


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
        self._reader_waits: Callable[[], bool] | None = None
        self._size = self._max_size = 0

    def bound_loosely(self, reader_waits: Callable[[], bool], max_size: int) -> None:
        """For a reader that may wait for this stream's model, and so must not hold it back then.

        Call `wake` when it begins to wait. Past `max_size` unread bytes, the stream fails.
        """
        self._reader_waits, self._max_size = reader_waits, max_size
        self._size = sum(map(_size_of, self._unread))

    def wake(self) -> None:
        self._changed.set()

    def _is_full(self) -> bool:
        if self._reader_waits is None:
            return self._is_bounded and len(self._unread) >= _MOST_UNREAD
        most_bytes = min(_LOOSE_BYTES, self._max_size)
        is_full = len(self._unread) >= _LOOSELY_UNREAD or self._size >= most_bytes
        return is_full and not self._reader_waits()

    async def put(self, outcomes: Sequence[Outcome]) -> bool:
        """False once the reader has left."""
        if self._has_ended:
            return False
        if self._reader_waits:
            if self._size > self._max_size and self._reader_waits():
                limit = f"{self._max_size} bytes (max_held_size)"
                self.end(ResourceExhausted(f"a stream's unread responses passed {limit}"))
                return False
            self._size += sum(map(_size_of, outcomes))
        self._unread.extend(outcomes)
        self._changed.set()
        while self._is_full() and not self._has_ended:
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
        if self._reader_waits and self._unread:
            self._size -= _size_of(self._unread[0])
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


def _size_of(outcome: Outcome) -> int:
    arrays = outcome.values() if isinstance(outcome, dict) else ()
    sizes = (sum(map(len, x.flat), x.nbytes) if x.dtype.hasobject else x.nbytes for x in arrays)
    return sum(sizes, _RESPONSE_BYTES)
