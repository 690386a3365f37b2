"""An instance is one copy of a model that pulls jobs from its version's queue.

This is the interface behind `execution = "thread" | "inline" | "process"`.
"""

import asyncio
import logging
import socket
from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Protocol

from tensorgate.contract import Description, Outcome
from tensorgate.engine.instances.overlap import Dispatcher
from tensorgate.engine.instances.runner import InstanceSetup, has_lost_device
from tensorgate.engine.instances.services import ModelServices
from tensorgate.engine.queue import Job, JobQueue
from tensorgate.errors import LoadFailure
from tensorgate.repository.wanted import VersionSpec
from tensorgate.telemetry.logs import fields
from tensorgate.util.host import release_memory

log = logging.getLogger("tensorgate")

_LONG_WAIT_S = 30.0


class Owner(Protocol):
    """The version, as its instances see it. Other threads may use only its data and `finish`."""

    spec: VersionSpec
    queue: JobQueue
    threads: int
    timeout_s: float
    load_timeout_s: float
    refuses_pickles: bool
    trusts_hub_code: bool

    def finish(self, jobs: list[Job], outcomes: list[Outcome], started_at: float) -> None: ...

    def deliver(
        self, jobs: list[Job], outcomes: list[Outcome], started_at: float, ended_at: float
    ) -> None: ...

    def open_services(self, child: socket.socket | None = None) -> ModelServices:
        """With `child`, the services answer on that socket."""

    def forget_sequences(self, instance: int) -> None:
        """No request can count on the state that this instance had any more."""

    def count_restart(self) -> None: ...

    def reload_changed_files(self) -> Future[None]:
        """Done when the files that are there now have taken over, or failed to."""


class Instance(ABC):
    """One copy of a model, with the thread, task or process that runs it."""

    def __init__(self, owner: Owner, index: int) -> None:
        self._owner = owner
        self._index = index
        self._setup = InstanceSetup(
            owner.spec,
            index,
            owner.threads,
            owner.load_timeout_s,
            owner.refuses_pickles,
            owner.trusts_hub_code,
        )
        self._open_services()
        self._started: Future[Description] = Future()
        self._stopped: Future[None] = Future()
        # Running futures cannot be cancelled, so a waiter that gives up leaves them settable.
        self._started.set_running_or_notify_cancel()
        self._stopped.set_running_or_notify_cancel()

        self.busy_since: float | None = None
        """When the running call began, if that call cannot be killed."""

        self.problem = ""
        """Why this instance takes no jobs for now."""

        self.is_broken = False
        """Set when only a restart of the server's process can make this instance work again."""

    def _open_services(self, child: socket.socket | None = None) -> None:
        self.services = services = self._owner.open_services(child)
        if (limit := self._setup.concurrency) > 1:
            services.dispatcher = Dispatcher(self._owner.queue, self._index, limit, self._finish)

    def silent_since(self) -> float | None:
        """Since when a call that cannot be killed has shown no progress."""
        if dispatcher := self.services.dispatcher:
            return dispatcher.cancelled_since
        busy_since = self.busy_since
        return None if busy_since is None else self.services.silent_since(busy_since)

    async def start(self) -> Description:
        """Load and warm up, or raise LoadFailure. Then serve until the queue closes."""
        owner, turn = self._owner, self.services.load_turn
        notice = asyncio.get_running_loop().call_later(
            _LONG_WAIT_S, log.info, "model %r waits for other models to load", owner.spec.name
        )
        try:
            await turn.take()
            if owner.queue.closed:  # The version is being unloaded.
                raise LoadFailure(f"{owner.spec.location}: it was unloaded before it had loaded")
            self._launch()
        except BaseException:
            turn.end()
            self._stopped.set_result(None)
            raise
        finally:
            notice.cancel()
        # Not in a `finally`: a load whose waiter has left still runs, and so keeps its turn.
        self._started.add_done_callback(lambda _: turn.end())
        started = asyncio.wrap_future(self._started)
        try:
            while not started.done():
                if (left_s := self.services.load_turn.left_s) <= 0:
                    owner.queue.close()  # The instances that wait behind this one need not load.
                    turn.end()
                    raise self._load_timed_out()
                await asyncio.wait([started], timeout=left_s)
            return started.result()
        finally:
            started.cancel()

    def _load_timed_out(self) -> LoadFailure:
        location, limit_s = self._owner.spec.location, self._owner.load_timeout_s
        return LoadFailure(f"{location}: still loading after {limit_s:g} s (load_timeout_s)")

    async def stopped(self) -> None:
        await asyncio.wrap_future(self._stopped)

    @abstractmethod
    def _launch(self) -> None: ...

    def _finish(self, jobs: list[Job], outcomes: list[Outcome], started_at: float) -> None:
        """Deliver the outcomes of a call that ran in this process."""
        if has_lost_device(outcomes):
            self.is_broken, self.problem = True, "its GPU cannot be used until the server restarts"
        self._owner.finish(jobs, outcomes, started_at)

    def _end(self, failure: LoadFailure | None) -> None:
        """The last step of an instance, outside any `except` block."""
        if failure and not self._started.done():
            release_memory()  # A model that failed half way is cycles, which may hold its weights.
            self._started.set_exception(failure)
        elif failure:
            self.problem = "its instance has failed"
            log.error("an instance failed: %s", failure, extra=fields(trace=failure.trace))
        self._stopped.set_result(None)

    def abort(self) -> None:
        """Stop at once, where that is possible."""
        if dispatcher := self.services.dispatcher:
            dispatcher.cancel_all()
