"""`execution = "thread"`: the instance's own thread loads, runs and unloads the model."""

import contextlib
import math
import queue
import threading
from time import monotonic

from tensorgate.engine.instances.base import Instance, Owner
from tensorgate.engine.instances.runner import Driver, ModelRunner
from tensorgate.engine.queue import Job
from tensorgate.runtimes.faults import as_call_fault, as_load_failure


class ThreadInstance(Instance):
    """An instance that runs on a thread of its own."""

    def __init__(self, owner: Owner, index: int) -> None:
        super().__init__(owner, index)
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._async_driver: Driver | None = None

    def _launch(self) -> None:
        # A daemon, because a stuck call must not keep the process from ending.
        name = f"model {self._owner.spec.name}"
        threading.Thread(target=self._live, name=name, daemon=True).start()

    def _live(self) -> None:
        failure = None
        try:
            self._serve()
        except BaseException as error:
            failure = as_load_failure(error, self._owner.spec.location)
        self._owner.queue.leave(self._wake)
        self._end(failure)

    def _serve(self) -> None:
        self.services.load_turn.enter()
        model = ModelRunner(self._setup, self.services.client())
        driver = Driver(model)
        self._async_driver = driver if model.is_async else None
        try:
            self._started.set_result(driver.run(model.start()))
            if model.overlaps:
                driver.run_overlapping(model, self.services.client())
            while self._run(model, driver, self._next_jobs(math.inf)):
                pass
        finally:
            driver.run(model.close())
            driver.close()

    def _run(self, model: ModelRunner, driver: Driver, jobs: list[Job] | None) -> bool:
        """A function of its own, so that no request is held while the thread waits."""
        if jobs:
            self.busy_since = started_at = monotonic()
            self.services.begin(jobs)
            try:
                outcomes = driver.run(model.run([job.request for job in jobs]))
            except BaseException as error:  # An async model can stop its own event loop.
                outcomes = [as_call_fault(error, self._owner.spec.name) for _ in jobs]
            self.busy_since, self.services.running = None, []
            self._finish(jobs, outcomes, started_at)
        return jobs is not None

    def _next_jobs(self, timeout_s: float) -> list[Job] | None:
        """Jobs; or none, after a wait; or None, once the queue is closed and empty."""
        taken = self._owner.queue.take(self._wake, self._index)
        if not isinstance(taken, float):
            return taken
        self._sleep(min(taken, timeout_s))
        return []

    def _wake(self) -> None:
        if driver := self._async_driver:
            driver.wake()
        else:
            self._wake_ups.put(None)

    def _sleep(self, seconds: float) -> None:
        if driver := self._async_driver:
            driver.idle(seconds)
        elif seconds == math.inf:
            self._wake_ups.get()
        else:
            with contextlib.suppress(queue.Empty):
                self._wake_ups.get(timeout=seconds)
