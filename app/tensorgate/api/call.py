"""The inference requests in flight: their deadlines, their callers' presence, their bytes.

Most requests end within a millisecond, so none gets a timer or a task of its own. One sweep looks
at those that last, and interrupts a request by cancelling its task.
"""

import asyncio
from time import monotonic

from starlette.types import Receive

from tensorgate.engine.engine import Engine
from tensorgate.errors import DeadlineExceeded, Fault, HungUp, Unavailable, UploadTimeout
from tensorgate.util.text import quote

_SWEEP_EVERY_S = 0.005
_SLOW_UPLOAD_S = 2.0


class Exchange:
    __slots__ = (
        "allowed_s",
        "awaited",
        "deadline",
        "held",
        "interruption",
        "listener",
        "loop",
        "receive",
        "started_at",
        "task",
        "uploaded_at",
    )

    def __init__(self, receive: Receive, started_at: float) -> None:
        self.receive = receive
        self.loop = asyncio.get_running_loop()
        self.task = asyncio.current_task(self.loop)
        self.started_at = self.deadline = started_at
        self.uploaded_at = 0.0
        self.awaited = ""
        """The name of the model, once the body is in."""
        self.held = 0
        self.allowed_s = 0.0
        """The time that the model has, for its answer or for each response of a stream."""
        self.interruption: Fault | None = None
        self.listener: asyncio.Task[None] | None = None

    def allow(self, seconds: float, since: float) -> None:
        self.allowed_s, self.deadline = seconds, since + seconds

    def interrupt(self, fault: Fault) -> None:
        if self.interruption is None and self.task:
            self.interruption = fault
            self.task.cancel()

    def take_interruption(self) -> Fault | None:
        """On CancelledError: the fault, or None if someone else has cancelled the task."""
        if self.interruption and self.task and not self.task.uncancel():
            return self.interruption
        return None


class Exchanges:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._settings = engine.settings
        self._first_patience_s = min(self._settings.client_timeout_s, self._settings.timeout_s)
        self._open: dict[Exchange, None] = {}  # Oldest first.
        self._sweeping_on: asyncio.AbstractEventLoop | None = None

    def open(self, receive: Receive, started_at: float) -> Exchange:
        exchange = Exchange(receive, started_at)
        exchange.deadline += self._first_patience_s
        self._open[exchange] = None
        if self._sweeping_on is not exchange.loop:
            self._sweeping_on = exchange.loop
            exchange.loop.call_later(_SWEEP_EVERY_S, self._sweep)
        return exchange

    def close(self, exchange: Exchange) -> None:
        del self._open[exchange]
        self._engine.held_bytes -= exchange.held
        if exchange.listener:
            exchange.listener.cancel()

    def note_progress(self, exchange: Exchange, now: float) -> None:
        """An upload may neither stall nor trickle for ever."""
        exchange.deadline = min(
            now + self._settings.client_timeout_s, exchange.started_at + self._settings.timeout_s
        )

    def hold(self, exchange: Exchange, size: int) -> None:
        """Count bytes that have arrived; a length that is only promised takes no room."""
        limit = self._settings.max_held_size
        if self._engine.held_bytes + size > limit:
            self._drop_slow_uploads(exchange, limit - size)
            if self._engine.held_bytes + size > limit:
                raise Unavailable(
                    f"the server is holding its limit of {limit.human_readable()} of requests "
                    "(max_held_size); try again shortly"
                )
        exchange.held += size
        self._engine.held_bytes += size

    def interrupt_all(self, fault: Fault) -> None:
        for exchange in self._open:
            exchange.interrupt(fault)

    def _drop_slow_uploads(self, newcomer: Exchange, target: int) -> None:
        for exchange in self._open:
            if self._engine.held_bytes <= target:
                return
            is_slow = exchange.started_at < newcomer.started_at - _SLOW_UPLOAD_S
            if is_slow and exchange.held and not exchange.uploaded_at:
                exchange.interrupt(UploadTimeout("the upload was slow, and its room was needed"))
                self._engine.held_bytes -= exchange.held
                exchange.held = 0

    def _sweep(self) -> None:
        now = monotonic()
        for exchange in self._open:
            if now >= exchange.deadline:
                exchange.interrupt(_too_late(exchange))
            elif 0 < exchange.uploaded_at < now - _SWEEP_EVERY_S and exchange.listener is None:
                exchange.listener = asyncio.create_task(_listen_for_hang_up(exchange))
        if self._open:
            asyncio.get_running_loop().call_later(_SWEEP_EVERY_S, self._sweep)
        else:
            self._sweeping_on = None


def _too_late(exchange: Exchange) -> Fault:
    if not exchange.uploaded_at:
        seconds = exchange.deadline - exchange.started_at
        return UploadTimeout(f"only {exchange.held} bytes of the body came in {seconds:.3g} s")
    seconds = exchange.allowed_s
    return DeadlineExceeded(
        f"model {quote(exchange.awaited)} did not answer within the timeout of {seconds:.3g} s"
    )


async def _listen_for_hang_up(exchange: Exchange) -> None:
    if (await exchange.receive())["type"] == "http.disconnect":
        exchange.interrupt(HungUp("the caller left"))
