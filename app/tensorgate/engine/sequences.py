"""Keeps each sequence in one slot of one instance, in order, until it ends or idles out."""

import asyncio
import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorgate.contract import SequenceRules, SequenceStep
from tensorgate.engine.queue import Job
from tensorgate.errors import InvalidInput
from tensorgate.util.text import shorten


class Slot(NamedTuple):
    """Where a sequence runs. These sort so that new sequences spread over the instances."""

    number: int
    instance: int


@dataclass(eq=False)
class _Sequence:
    id: int | str
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    slot: Slot | None = None
    is_open: bool = False
    requests: int = 0
    expiry: asyncio.TimerHandle | None = None


class Sequences:
    """The open sequences of one version."""

    def __init__(self, rules: SequenceRules, instances: int) -> None:
        self.waiting = 0
        """Requests whose sequence has no slot yet."""

        self._idle_s = rules.idle_s
        self._free = [Slot(slot, x) for slot in range(rules.slots) for x in range(instances)]
        self._room = asyncio.Semaphore(len(self._free))
        self._known: dict[int | str, _Sequence] = {}

    def __contains__(self, sequence_id: int | str) -> bool:
        return sequence_id in self._known

    @property
    def are_open(self) -> bool:
        return bool(self._known)

    async def submit(self, step: SequenceStep, enqueue: Callable[[Slot], Job]) -> Job:
        sequence = self._known.setdefault(step.id, _Sequence(step.id))
        sequence.requests += 1
        self.waiting += 1
        if sequence.expiry:
            sequence.expiry.cancel()
        try:
            async with sequence.turn:
                if not (step.starts or sequence.is_open):
                    raise InvalidInput(
                        f"sequence {shorten(repr(step.id))} has not started, or has ended or "
                        "expired; its first request needs sequence_start"
                    )
                if sequence.slot is None:
                    await self._room.acquire()
                    sequence.slot = heapq.heappop(self._free)
                job = enqueue(sequence.slot)
                sequence.is_open = not step.ends
        except BaseException:
            self._leave(sequence)
            raise
        finally:
            self.waiting -= 1
        job.future.add_done_callback(lambda future: self._leave(sequence, future.cancelled()))
        return job

    def forget(self, instance: int) -> None:
        """The instance has lost its state."""
        for sequence in list(self._known.values()):
            if sequence.slot and sequence.slot.instance == instance:
                self._close(sequence)

    def _leave(self, sequence: _Sequence, was_abandoned: bool = False) -> None:
        sequence.requests -= 1
        if was_abandoned or not sequence.is_open:  # With a request missing, its state is unknown.
            self._close(sequence)
        elif not sequence.requests:
            loop = asyncio.get_running_loop()
            sequence.expiry = loop.call_later(self._idle_s, self._close, sequence)

    def _close(self, sequence: _Sequence) -> None:
        sequence.is_open = False
        if not sequence.requests and self._known.get(sequence.id) is sequence:
            del self._known[sequence.id]
            if sequence.slot:
                heapq.heappush(self._free, sequence.slot)
                self._room.release()
