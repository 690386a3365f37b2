"""A version's bounded queue. The event loop puts and instances take, each under the one lock."""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import takewhile
from time import monotonic
from typing import TypeAlias

from tensorgate.contract import Outcome, Request

Wake: TypeAlias = Callable[[], object]


@dataclass(slots=True, eq=False)
class Job:
    """One request in a version's queue, and the future that gets its outcome."""

    request: Request
    future: "asyncio.Future[Outcome | None]"
    """Its result is None if the version closed before the job could run."""

    deadline: float
    queued_at: float
    rows: int = 0
    merge_key: Hashable | None = None
    instance: int | None = None
    """The one instance that may take it, for a job of a sequence."""

    services: object = None
    """The `ModelServices` of the instance that is running this job."""

    started_at: float = 0.0
    ended_at: float = 0.0
    was_returned: bool = False
    rank: float = 0
    """Its priority level, and a half more once it has been delayed. The lowest runs first."""


class JobQueue:
    """The jobs that wait for one version. It also decides which of them share a call."""

    def __init__(self, max_rows: int = 0, delay_s: float = 0) -> None:
        self.closed = False
        self.max_rows = max_rows
        self.delay_s = delay_s
        self._jobs: deque[Job] = deque()
        self._idle: dict[Wake, None] = {}  # An ordered set.
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._jobs)

    def put(self, job: Job) -> None:
        with self._lock:
            self._jobs.append(job)
            while job.instance is not None and self._idle:  # Any of them may be the one.
                self._wake_one()

    def put_by_rank(self, job: Job, max_size: int = 0) -> bool:
        """False if `max_size` jobs of its level are waiting."""
        with self._lock:
            if max_size and sum(int(x.rank) == int(job.rank) for x in self._jobs) >= max_size:
                return False
            behind = takewhile(lambda x: x.rank > job.rank, reversed(self._jobs))
            self._jobs.insert(len(self._jobs) - len(list(behind)), job)
            return True

    def announce(self) -> None:
        """Call this after `put`; once is enough for several, as each instance wakes the next."""
        with self._lock:
            self._wake_one()

    def put_back(self, jobs: list[Job]) -> None:
        with self._lock:
            self._jobs.extendleft(reversed(jobs))
            self._wake_one()

    def withdraw(self, job: Job) -> bool:
        """False if it was not waiting."""
        with self._lock:
            if was_waiting := job in self._jobs:
                self._jobs.remove(job)
            return was_waiting

    def take_all(self, instance: int | None = None) -> list[Job]:
        """With `instance`, only the jobs that are meant for it."""
        with self._lock:
            jobs = [job for job in self._jobs if instance in (None, job.instance)]
            self._jobs = deque(job for job in self._jobs if instance not in (None, job.instance))
        return jobs

    def close(self) -> None:
        """Instances finish what is queued, and then leave."""
        with self._lock:
            self.closed = True
            while self._idle:
                self._wake_one()

    def leave(self, wake: Wake) -> None:
        """An instance stops waiting; another must get any wake-up that was meant for it."""
        with self._lock:
            self._idle.pop(wake, None)
            self._wake_one()

    def take(self, wake: Wake, instance: int = 0) -> list[Job] | float | None:
        """Return the next call's jobs, or how long to wait for `wake`, or None to leave."""
        with self._lock:
            jobs, now = self._jobs, monotonic()
            # An expired job needs no outcome, as the API's sweep fails its call.
            while jobs and (jobs[0].deadline <= now or jobs[0].future.done()):
                jobs.popleft()
            if jobs and jobs[0].instance is not None:
                taken = self._take_own(instance, now)
            else:
                taken = self._take_batch(now) if jobs else math.inf
            if taken == math.inf and self.closed:
                return None
            if isinstance(taken, float):
                self._idle[wake] = None
            else:
                self._idle.pop(wake, None)
                if jobs:
                    self._wake_one()
            return taken

    def _take_own(self, instance: int, now: float) -> list[Job] | float:
        for job in self._jobs:
            if job.instance == instance and job.deadline > now and not job.future.done():
                self._jobs.remove(job)
                return [job]
        return math.inf

    def _take_batch(self, now: float) -> list[Job] | float:
        oldest = self._jobs[0]
        if oldest.merge_key is None:
            return [self._jobs.popleft()]
        batch, room, is_full = [], self.max_rows, False
        for job in self._jobs:
            if job.merge_key == oldest.merge_key and job.deadline > now and not job.future.done():
                is_full = is_full or job.rows >= room
                if job.rows <= room:
                    batch.append(job)
                    room -= job.rows
                if not room:
                    break
        if not batch:  # The oldest was abandoned this instant.
            return 0.0
        if self.delay_s and not is_full and not self.closed and (due := self._due()) > now:
            # What can never be merged gains nothing by waiting behind the batch.
            lone = (job for job in self._jobs if job.merge_key is None and job.deadline > now)
            batch = [job for job in lone if not job.future.done()][:1]
            if not batch:
                return due - now
        for job in batch:
            self._jobs.remove(job)
        return batch

    def _due(self) -> float:
        """When the oldest job's delay ends. It may use half of any waiting job's time at most."""
        halfway = min(job.queued_at + job.deadline for job in self._jobs) / 2
        first = self._jobs[0]
        oldest = min(job.queued_at for job in self._jobs) if first.rank else first.queued_at
        return min(oldest + self.delay_s, halfway)

    def _wake_one(self) -> None:
        if self._idle:
            self._idle.popitem()[0]()
