"""The calls in flight: their deadlines, and the byte budget that they share.

Most calls end within a millisecond, so none gets a timer of its own. One sweep looks at those that
last. The event loop owns all of this.
"""

import asyncio
import math
from collections.abc import Callable
from time import monotonic

from tensorgate.config.settings import Settings
from tensorgate.errors import Fault, TooLarge, Unavailable, UploadTimeout

SWEEP_EVERY_S = 0.005
_SLOW_TRANSFER_S = 2.0


class Interruptible:
    """The part of a call that the sweep and the byte budget look at."""

    held = 0
    """Its share of the byte budget, of which `held_for_reply` is a part."""

    held_for_reply = 0

    deadline = math.inf
    transfer_began_at = math.inf
    """Finite while it waits for its caller to send the request or to read the reply."""

    interruption: Exception | None = None
    task: "asyncio.Task[object] | None" = None
    """The task that is running it, if one is."""

    remind_at = math.inf
    reminder: Callable[[], object] | None = None
    """Called once: at `remind_at`, or when it is interrupted while no task is running it."""

    def timeout_fault(self) -> Fault:
        raise NotImplementedError

    def interrupt(self, error: Exception) -> None:
        """Make the call fail with `error`, at whichever step it is."""
        if self.interruption is None:
            self.interruption = error
            if self.task:
                self.task.cancel()
            else:
                self.remind()

    def remind(self) -> None:
        reminder, self.reminder, self.remind_at = self.reminder, None, math.inf
        if reminder:
            reminder()


class InFlightCalls:
    """One worker's unfinished calls."""

    def __init__(self, settings: Settings) -> None:
        self.held = 0
        self._limit = int(settings.max_held_size)
        self._limit_text = settings.max_held_size.human_readable()
        self._calls: dict[Interruptible, None] = {}  # Oldest first.
        self._next_sweep: asyncio.TimerHandle | None = None

    def add(self, call: Interruptible) -> None:
        self._calls[call] = None
        if self._next_sweep is None:
            self._schedule_sweep()

    def remove(self, call: Interruptible) -> None:
        del self._calls[call]
        self.held -= call.held

    def interrupt_all(self, fault: Fault) -> None:
        for call in list(self._calls):
            call.interrupt(fault)

    def close(self) -> None:
        """The event loop is about to end. The next call starts the sweep again, on its own loop."""
        if self._next_sweep:
            self._next_sweep.cancel()
        self._next_sweep = None

    def hold(self, call: Interruptible, size: int) -> None:
        """Charge `size` more bytes to a request, or raise."""
        if self.held + size > self._limit:
            if call.held + size <= self._limit:
                self._drop_slow_transfers(call, self._limit - size)
            self.check_room(call, size)
        call.held += size
        self.held += size

    def check_room(self, call: Interruptible, size: int) -> None:
        """Raise unless a request could take `size` more bytes. Any thread may call this."""
        if call.held + size > self._limit:
            raise TooLarge(
                f"once decoded, the request would take {call.held + size} bytes, past the limit of "
                f"{self._limit_text} (max_held_size); send less at a time"
            )
        if self.held + size > self._limit:
            raise self._full()

    def hold_reply(self, call: Interruptible, size: int) -> None:
        """Charge a reply of `size` bytes, in place of any smaller one before it.

        The reply exists already, so it may pass the limit, unless other replies have done so.
        """
        if (more := size - call.held_for_reply) > 0:
            self._drop_slow_transfers(call, self._limit + call.held)
            if self.held - call.held > self._limit:
                raise self._full()
            call.held_for_reply = size
            call.held += more
            self.held += more

    def hold_until_task_ends(self, size: int) -> None:
        """Charge a reply whose call has ended, for a library that sends it in the current task."""

        def release(_: object) -> None:
            self.held -= size

        task = asyncio.current_task()
        assert task
        self.held += size
        task.add_done_callback(release)

    def _full(self) -> Fault:
        return Unavailable(
            f"the server is holding its limit of {self._limit_text} of requests and replies "
            "(max_held_size); try again shortly"
        )

    def _drop_slow_transfers(self, newcomer: Interruptible, target: int) -> None:
        if self.held <= target:
            return
        long_ago = min(monotonic(), newcomer.transfer_began_at) - _SLOW_TRANSFER_S
        for call in list(self._calls):
            if call.held and call.transfer_began_at < long_ago and self.held > target:
                call.interrupt(UploadTimeout("the upload was slow, and its room was needed"))
                self.held -= call.held
                call.held = 0

    def _schedule_sweep(self) -> None:
        self._next_sweep = asyncio.get_running_loop().call_later(SWEEP_EVERY_S, self._sweep)

    def _sweep(self) -> None:
        self._next_sweep, now = None, monotonic()
        if self._calls:
            self._schedule_sweep()
        for call in list(self._calls):
            if now >= call.deadline:
                call.interrupt(call.timeout_fault())
            elif now >= call.remind_at:
                call.remind()
