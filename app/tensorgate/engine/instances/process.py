"""`execution = "process"`: the event loop feeds a child, and replaces it when it dies.

Calls go out and come back in plain callbacks. One task starts, watches and ends the children.
"""

import asyncio
import contextlib
import logging
import math
from concurrent.futures import Future
from functools import partial
from time import monotonic

from tensorgate.contract import Description, Outcome
from tensorgate.engine.instances.base import Instance, Owner
from tensorgate.engine.instances.child import ModelChild
from tensorgate.engine.instances.runner import has_lost_device
from tensorgate.engine.queue import Job
from tensorgate.errors import DeadlineExceeded, Fault, LoadFailure, ModelFailure, Reason
from tensorgate.ipc.spawn import STEADY_AFTER_S, backoff_s, blocking_pair
from tensorgate.repository.fingerprint import fingerprint
from tensorgate.repository.layout import file_to_load, model_folder
from tensorgate.runtimes.environments.interpreter import Interpreter
from tensorgate.runtimes.faults import as_load_failure, cause_of
from tensorgate.telemetry.logs import fields
from tensorgate.util.aio import in_background, on_lasting_thread
from tensorgate.util.text import quote

log = logging.getLogger("tensorgate")

_CHECK_EVERY_S = 0.25
_WATCH_EVERY_S = 1.0
_GRACE_S = 0.05  # If the event loop was held up, an answer may be waiting to be read.
# A quick model is sent this much waiting work at once, so that it does not idle between calls.
_AHEAD_S, _AHEAD_CALLS, _AHEAD_BYTES = 0.004, 16, 1 << 20


class _DeviceLost(Exception):
    """The child can no longer use its GPU."""


class ProcessInstance(Instance):
    """An instance whose model runs in a child process."""

    def __init__(self, owner: Owner, index: int, log_level: str, log_format: str) -> None:
        super().__init__(owner, index)
        self._logging = log_level, log_format
        self._loop = asyncio.get_running_loop()
        self._child: ModelChild | None = None
        self._python: Interpreter | None = None
        self._aborted = False
        self._takes_jobs = self._may_send_ahead = False
        self._calls: list[list[Job]] = []
        """What the child was sent. The first is running, and the rest have not begun."""

        self._started_at = 0.0
        self._call_s = _AHEAD_S
        self._delay: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._failures_in_a_row = 0
        self._reloads: dict[str, Future[None]] = {}

    def abort(self) -> None:
        self._aborted = True
        if child := self._child:
            child.process.kill()

    def silent_since(self) -> float | None:
        return None

    # Calls.

    def _wake(self) -> None:
        self._loop.call_soon(self._feed)  # The queue is locked now.

    def _feed(self) -> None:
        if self._calls or not self._takes_jobs:
            return
        if self._delay:
            self._delay.cancel()
            self._delay = None
        taken = self._owner.queue.take(self._wake, self._index)
        if isinstance(taken, list):
            assert self._child
            self._calls, self._started_at = [taken], monotonic()
            if self._may_send_ahead and self._owner.queue:
                self._add_those_waiting()
            self.services.begin(taken)
            self._child.send(self._calls.copy())
        elif taken is None:
            self._stop_taking_jobs()
        elif taken < math.inf:
            self._delay = self._loop.call_later(taken, self._feed)

    def _add_those_waiting(self) -> None:
        calls, queue, size = self._calls, self._owner.queue, 0
        for _ in range(1, min(_AHEAD_CALLS, int(_AHEAD_S / self._call_s))):
            size += sum(x.nbytes for job in calls[-1] for x in job.request.inputs.values())
            taken = queue.take(self._wake) if queue and size < _AHEAD_BYTES else None
            if not isinstance(taken, list):
                break
            calls.append(taken)

    def _answer(self, outcomes: list[Outcome], ended_at: float, goes_on: bool) -> None:
        calls, started_at = self._calls, self._started_at
        self._owner.deliver(calls.pop(0), outcomes, started_at, ended_at)
        self._failures_in_a_row, self._started_at = 0, ended_at
        self._call_s = max(ended_at - started_at, 1e-6)
        self.services.begin(calls[0] if goes_on else [])
        if not goes_on:
            if calls:
                self._put_calls_back()
            self._check_device(outcomes)
            self._feed()

    def _finish(self, jobs: list[Job], outcomes: list[Outcome], started_at: float) -> None:
        """For calls that overlap."""
        if isinstance(outcomes[0], dict):
            self._failures_in_a_row = 0
        self._check_device(outcomes)
        self._owner.deliver(jobs, outcomes, started_at, monotonic())

    def _check_device(self, outcomes: list[Outcome]) -> None:
        if has_lost_device(outcomes) and self._child:
            self._child.fail(_DeviceLost())

    def _put_calls_back(self) -> None:
        self._owner.queue.put_back([job for jobs in self._calls for job in jobs])
        self._calls = []

    def _stop_taking_jobs(self) -> None:
        self._takes_jobs = False
        self._owner.queue.leave(self._wake)
        self._changed.set()

    # The children.

    def _launch(self) -> None:
        self._task = asyncio.create_task(self._live())

    async def _live(self) -> None:
        owner, failure = self._owner, None
        try:
            description = await self._start_child()
            # Nothing may wait behind a call here while another instance could run it.
            self._may_send_ahead = owner.spec.config.instances == 1 and not (
                description.streams or description.sequences or description.batching.queue
            )
            self._started.set_result(description)
            while not self._aborted and await self._step():
                pass
        except asyncio.CancelledError:  # The event loop is closing.
            self.abort()
            raise
        except Exception as error:
            failure = as_load_failure(error, owner.spec.location)
        finally:
            self._stop_taking_jobs()
            await self._end_child(owner.load_timeout_s)
            if self._python:  # Dropping it may delete an unpacked environment.
                with contextlib.suppress(RuntimeError):  # No thread can be started.
                    await in_background(partial(setattr, self, "_python", None))
            self._end(failure)

    async def _step(self) -> bool:
        """Serve with the child until it is lost, or try to start one. False once drained."""
        if (child := self._child) is None:
            return await self._restart()
        dispatcher = self.services.dispatcher  # With one, the child asks for its calls itself.
        if not child.error:
            self._changed.clear()
            self._takes_jobs = not dispatcher
            self._feed()
            await self._watch(child)
        if not child.error or (dispatcher and dispatcher.has_drained):
            return False
        await self._lose_child(child, child.error)
        return True

    async def _watch(self, child: ModelChild) -> None:
        """Returns when the child has failed, or has no more to do."""
        dispatcher, was_overdue = self.services.dispatcher, False
        while not (self._changed.is_set() or (dispatcher and dispatcher.has_drained)):
            # A process that it has started may hold a dead child's socket open.
            is_dead, left_s = child.process.poll() is not None, self._time_left_s(child)
            is_overdue = is_dead or left_s <= 0
            if is_overdue and was_overdue:
                child.fail(EOFError() if is_dead else TimeoutError())
            was_overdue = is_overdue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GRACE_S if is_overdue else min(left_s, _WATCH_EVERY_S)):
                    await self._changed.wait()

    def _time_left_s(self, child: ModelChild) -> float:
        """By the model's own timeout: a caller's shorter one must not be able to kill it."""
        since = None
        if dispatcher := self.services.dispatcher:
            since = dispatcher.cancelled_since
        elif self._calls:
            since = self.services.silent_since(max(self._started_at, child.transferred_at))
        return self._owner.timeout_s - (monotonic() - since if since else 0)

    async def _start_child(self) -> Description:
        owner = self._owner
        try:
            if owner.spec.config.python and not self._python:
                await in_background(self._find_python)
            ours, theirs = blocking_pair()
            self._open_services(ours)
            with theirs:
                callbacks = self._answer, self._stop_taking_jobs
                self._child = await on_lasting_thread(
                    lambda: ModelChild(self._setup, theirs, self._logging, self._python, *callbacks)
                )
            if self._aborted:
                self._child.process.kill()
            turn = self.services.load_turn
            turn.start_clock()
            try:
                answer = await self._child.load(lambda: monotonic() + turn.left_s)
            finally:
                turn.end()
        except (OSError, EOFError) as error:
            ending = await self._end_child(1) or f"could not start ({error})"
            if isinstance(error, TimeoutError):
                raise self._load_timed_out() from None
            failure = LoadFailure(f"{owner.spec.location}: the model's process {ending}")
            failure.__cause__ = error  # It may be a lack of descriptors or memory.
            raise as_load_failure(failure, owner.spec.location) from None
        except Exception as error:  # Such as an answer that cannot be read; a retry may work.
            answer = as_load_failure(error, owner.spec.location)
        if not isinstance(answer, Description):
            await self._end_child(1)
            raise answer
        return answer

    def _find_python(self) -> None:
        spec, timeout_s = self._owner.spec, self._owner.load_timeout_s
        file_to_load(spec)  # A version that is refused must start no program.
        self._python = Interpreter(spec.config.python, model_folder(spec.location), timeout_s)

    async def _end_child(self, timeout_s: float) -> str:
        ending = await self._child.end(timeout_s) if self._child else ""
        self._child = None
        return ending

    async def _lose_child(self, child: ModelChild, error: BaseException) -> None:
        owner, limit = self._owner, f"{self._owner.timeout_s:g} s"
        if monotonic() - child.born_at > STEADY_AFTER_S:
            self._failures_in_a_row = 0
        self._failures_in_a_row += 1
        has_died = isinstance(error, EOFError | ConnectionError)
        ending = await self._end_child(1 if has_died else 0)
        if isinstance(error, TimeoutError) and self.services.dispatcher:
            ending = f"was killed, as a cancelled call still ran after {limit}"
        elif isinstance(error, TimeoutError):
            ending = f"was killed after a call of {limit}"
        elif isinstance(error, _DeviceLost):
            ending = "was killed, as it could no longer use its GPU"
        elif not has_died:  # Half of a message may be left in the pipe.
            ending = f"was killed, as a call could not be passed to it or back: {cause_of(error)}"
        if not self._aborted:
            log.error("the process of model %r %s", owner.spec.name, ending)
            owner.forget_sequences(self._index)
        if self._calls:
            self._fail_running_call(error, ending)
            self._put_calls_back()

    def _fail_running_call(self, error: BaseException, ending: str) -> None:
        owner, name, jobs = self._owner, quote(self._owner.spec.name), self._calls[0]
        self.services.running = []
        # A reset, unlike an end of file, means that the child died with the call unread.
        may_run_again = all(not job.was_returned and job.instance is None for job in jobs)
        if isinstance(error, ConnectionError) and may_run_again:
            for job in jobs:
                job.was_returned, job.services = True, None
            return
        fault: Fault = ModelFailure(f"the process of model {name} {ending}", reason=Reason.CRASHED)
        if isinstance(error, TimeoutError):
            fault = DeadlineExceeded(f"model {name} did not answer within {owner.timeout_s:g} s")
        elif isinstance(error, MemoryError):
            fault = ModelFailure(f"no memory for a call to model {name}")
        owner.deliver(self._calls.pop(0), [fault] * len(jobs), self._started_at, monotonic())

    async def _restart(self) -> bool:
        """Try once. False if the version has closed and needs no more work from this instance."""
        owner = self._owner
        due = monotonic() + backoff_s(self._failures_in_a_row)
        while not owner.queue.closed and (left := due - monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(min(left, _CHECK_EVERY_S))
        if owner.queue.closed:
            return False
        if self.problem:  # Sequences that began here since must not wait on it for ever.
            owner.forget_sequences(self._index)
        try:
            found = await in_background(partial(fingerprint, owner.spec.location))
            if found != owner.spec.fingerprint:
                await self._await_reload(found)
                return True
            await self._start_child()
        except Exception as error:
            failure = as_load_failure(error, owner.spec.location)
            self._failures_in_a_row += 1
            self.problem = "its process cannot be restarted"
            extra = fields(trace=failure.trace)
            log.error("could not restart model %r: %s", owner.spec.name, failure, extra=extra)
        else:
            self.problem = ""
            owner.count_restart()
        return True

    async def _await_reload(self, found: str) -> None:
        """Other files must not answer as this version; they are loaded as a new one."""
        if found not in self._reloads:
            self._reloads = {found: self._owner.reload_changed_files()}
        elif self._reloads[found].done():
            self.problem = "its process ended, and the files that replaced its own do not load"
        await asyncio.sleep(_CHECK_EVERY_S)
