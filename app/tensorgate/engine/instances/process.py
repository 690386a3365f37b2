"""`execution = "process"`: the instance's thread feeds a child, and replaces it when it dies.

That thread alone uses the child, except that the event loop may kill it.
"""

import logging
from collections import deque
from concurrent.futures import Future
from time import monotonic

from tensorgate.contract import Description, Outcome
from tensorgate.engine.instances.base import Owner
from tensorgate.engine.instances.child import ModelChild
from tensorgate.engine.instances.overlap import Dispatcher
from tensorgate.engine.instances.runner import has_lost_device
from tensorgate.engine.instances.thread import ThreadInstance
from tensorgate.engine.queue import Job
from tensorgate.errors import DeadlineExceeded, Fault, LoadFailure, ModelFailure, Reason
from tensorgate.ipc.spawn import STEADY_AFTER_S, backoff_s, blocking_pair
from tensorgate.repository.fingerprint import fingerprint
from tensorgate.repository.layout import file_to_load, model_folder
from tensorgate.runtimes.environments.interpreter import Interpreter
from tensorgate.runtimes.faults import as_load_failure
from tensorgate.telemetry.logs import fields
from tensorgate.util.text import quote

log = logging.getLogger("tensorgate")

_CHECK_EVERY_S = 0.25
_WATCH_EVERY_S = 0.05
# A quick model is sent this much waiting work at once, so that it does not idle between calls.
_AHEAD_S, _AHEAD_CALLS, _AHEAD_BYTES = 0.004, 16, 1 << 20


class ProcessInstance(ThreadInstance):
    """An instance whose model runs in a child process."""

    def __init__(self, owner: Owner, index: int, log_level: str, log_format: str) -> None:
        super().__init__(owner, index)
        self._logging = log_level, log_format
        self._child: ModelChild | None = None
        self._python: Interpreter | None = None
        self._aborted = False
        self._may_send_ahead = False
        self._call_s = _AHEAD_S
        self._failures_in_a_row = 0
        self._reloads: dict[str, Future[None]] = {}

    def abort(self) -> None:
        self._aborted = True
        if child := self._child:
            child.process.kill()

    def _serve(self) -> None:
        try:
            description = self._start_child()
            # Nothing may wait behind a call here while another instance could run it.
            self._may_send_ahead = self._owner.spec.config.instances == 1 and not (
                description.streams or description.sequences or description.batching.queue
            )
            self._started.set_result(description)
            while not self._aborted and self._step():
                pass
        finally:
            self._end_child(self._owner.load_timeout_s)
            self._python = None

    def _step(self) -> bool:
        if self._child and self._child.has_ended:
            self._lose_child()
        if self._child is None:
            return self._restart()
        if dispatcher := self.services.dispatcher:
            return self._watch(self._child, dispatcher)
        jobs = self._next_jobs(_CHECK_EVERY_S)
        if jobs:
            self._call(self._child, self._with_those_waiting(jobs))
        return jobs is not None

    def _watch(self, child: ModelChild, dispatcher: Dispatcher) -> bool:
        """A child whose calls overlap asks for them itself. This only kills it if it is stuck."""
        limit_s, since = self._owner.timeout_s, dispatcher.cancelled_since
        if since is not None and monotonic() - since > limit_s:
            child.process.kill()
            self._lose_child(f"was killed, as a cancelled call still ran after {limit_s:g} s")
            return True
        self._sleep(_WATCH_EVERY_S)
        return not dispatcher.has_drained

    def silent_since(self) -> float | None:
        return None

    def _finish(self, jobs: list[Job], outcomes: list[Outcome], started_at: float) -> None:
        """For calls that overlap. This runs on the event loop."""
        if has_lost_device(outcomes) and (child := self._child):
            child.process.kill()
        elif isinstance(outcomes[0], dict):
            self._failures_in_a_row = 0
        self._owner.finish(jobs, outcomes, started_at)

    def _start_child(self) -> Description:
        owner = self._owner
        try:
            if (path := owner.spec.config.python) and not self._python:
                file_to_load(owner.spec)  # A version that is refused must start no program.
                folder = model_folder(owner.spec.location)
                self._python = Interpreter(path, folder, owner.load_timeout_s)
            ours, theirs = blocking_pair()
            self._open_services(ours)
            with theirs:
                self._child = ModelChild(self._setup, theirs, self._logging, self._python)
            if self._aborted:
                self._child.process.kill()
            turn = self.services.load_turn
            turn.start_clock()
            try:
                answer = self._child.load(lambda: monotonic() + turn.left_s)
            finally:
                turn.end()
        except (OSError, EOFError) as error:
            ending = self._end_child(1) or f"could not start ({error})"
            if isinstance(error, TimeoutError):
                raise self._load_timed_out() from None
            failure = LoadFailure(f"{owner.spec.location}: the model's process {ending}")
            failure.__cause__ = error  # It may be a lack of descriptors or memory.
            raise as_load_failure(failure, owner.spec.location) from None
        except Exception as error:  # Such as an answer that cannot be read; a retry may work.
            answer = as_load_failure(error, owner.spec.location)
        if not isinstance(answer, Description):
            self._end_child(1)
            raise answer
        return answer

    def _end_child(self, timeout_s: float) -> str:
        ending = self._child.end(timeout_s) if self._child else ""
        self._child = None
        return ending

    def _with_those_waiting(self, jobs: list[Job]) -> deque[list[Job]]:
        calls, queue, size = deque([jobs]), self._owner.queue, 0
        if self._may_send_ahead and queue:
            for _ in range(1, min(_AHEAD_CALLS, int(_AHEAD_S / self._call_s))):
                size += sum(x.nbytes for job in calls[-1] for x in job.request.inputs.values())
                taken = queue.take(self._wake) if queue and size < _AHEAD_BYTES else None
                if not isinstance(taken, list):
                    break
                calls.append(taken)
        return calls

    def _call(self, child: ModelChild, calls: deque[list[Job]]) -> None:
        """The first of `calls` is always the one that runs. The rest have not begun."""
        owner, services, count = self._owner, self.services, len(calls)
        started_at = began_at = monotonic()

        def deadline() -> float:
            """The model's own timeout: a caller's shorter one must not be able to kill it."""
            return services.silent_since(started_at) + owner.timeout_s

        try:
            services.begin(calls[0])
            child.begin(calls, deadline)
            goes_on = True
            while goes_on:
                outcomes, goes_on = child.next_outcomes()
                jobs = calls.popleft()
                services.begin(calls[0] if goes_on else [])
                owner.finish(jobs, outcomes, started_at)
                self._failures_in_a_row, started_at = 0, monotonic()
            self._call_s = max(started_at - began_at, 1e-6) / (count - len(calls))
            if has_lost_device(outcomes):
                child.process.kill()
                self._lose_child("was killed, as it could no longer use its GPU")
        except (OSError, EOFError, MemoryError) as error:
            self._fail(child, calls, error, started_at)
        if calls:
            owner.queue.put_back([job for jobs in calls for job in jobs])

    def _fail(
        self, child: ModelChild, calls: deque[list[Job]], error: Exception, started_at: float
    ) -> None:
        """Leaves in `calls` what may run in another child."""
        owner, name, jobs = self._owner, quote(self._owner.spec.name), calls[0]
        kind: type[Fault] = ModelFailure
        reason = Reason.OTHER
        if isinstance(error, TimeoutError):
            child.process.kill()
            self._lose_child(f"was killed after a call of {owner.timeout_s:g} s")
            kind = DeadlineExceeded
            message = f"model {name} did not answer within {owner.timeout_s:g} s"
        elif isinstance(error, MemoryError):  # Half of a message may be left in the channel.
            child.process.kill()
            self._lose_child("was killed, as the server had no memory for its call")
            message = f"no memory for a call to model {name}"
        else:
            message = f"the process of model {name} {self._lose_child()}"
            reason = Reason.CRASHED
        self.services.running = []
        # A reset, unlike an end of file, means that the child died with the call unread.
        may_run_again = all(not job.was_returned and job.instance is None for job in jobs)
        if isinstance(error, ConnectionError) and may_run_again:
            for job in jobs:
                job.was_returned, job.services = True, None
        else:
            owner.finish(calls.popleft(), [kind(message, reason=reason) for _ in jobs], started_at)

    def _lose_child(self, ending: str = "") -> str:
        self._owner.queue.leave(self._wake)
        if self._child and monotonic() - self._child.born_at > STEADY_AFTER_S:
            self._failures_in_a_row = 0
        observed = self._end_child(1)
        self._failures_in_a_row += 1
        if not self._aborted:
            log.error("the process of model %r %s", self._owner.spec.name, ending or observed)
            self._owner.forget_sequences(self._index)
        return observed

    def _restart(self) -> bool:
        """Try once. False if the version has closed and needs no more work from this instance."""
        owner = self._owner
        due = monotonic() + backoff_s(self._failures_in_a_row)
        while not owner.queue.closed and (left := due - monotonic()) > 0:
            self._sleep(min(left, _CHECK_EVERY_S))
        if owner.queue.closed:
            return False
        if self.problem:  # Sequences that began here since must not wait on it for ever.
            owner.forget_sequences(self._index)
        try:
            if (found := fingerprint(owner.spec.location)) != owner.spec.fingerprint:
                self._await_reload(found)
                return True
            self._start_child()
        except LoadFailure as failure:
            self._failures_in_a_row += 1
            self.problem = "its process cannot be restarted"
            extra = fields(trace=failure.trace)
            log.error("could not restart model %r: %s", owner.spec.name, failure, extra=extra)
        else:
            self.problem = ""
            owner.count_restart()
        return True

    def _await_reload(self, found: str) -> None:
        """Other files must not answer as this version; they are loaded as a new one."""
        if found not in self._reloads:
            self._reloads = {found: self._owner.reload_changed_files()}
        elif self._reloads[found].done():
            self.problem = "its process ended, and the files that replaced its own do not load"
        self._sleep(_CHECK_EVERY_S)
