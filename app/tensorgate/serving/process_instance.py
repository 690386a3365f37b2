"""`execution = "process"`: the instance's thread feeds a child, and replaces it when it dies.

That thread alone uses the child, except that `abort` may kill it.
"""

import contextlib
import logging
import socket
import subprocess
from concurrent.futures import Future
from time import monotonic
from typing import Any

from tensorgate.errors import DeadlineExceeded, LoadFailure, ModelFailure
from tensorgate.inference import Description, Outcome
from tensorgate.logs import fields
from tensorgate.runtimes.faults import as_load_failure
from tensorgate.serving import model_process
from tensorgate.serving.channel import Channel
from tensorgate.serving.children import STEADY_AFTER_S, backoff_s, how_it_ended, kill, spawn
from tensorgate.serving.desk import Desk
from tensorgate.serving.fingerprint import fingerprint
from tensorgate.serving.instance import Owner
from tensorgate.serving.job_queue import Job
from tensorgate.serving.thread_instance import ThreadInstance
from tensorgate.wording import quote

log = logging.getLogger("tensorgate")

_LOOK_EVERY_S = 0.25


class _Child:
    def __init__(self, backchannel: socket.socket) -> None:
        self.process, connection = spawn(model_process.__name__, backchannel.fileno())
        self.born_at = monotonic()
        self._channel = Channel(connection)

    def ask(self, message: object, patience_s: float, desk: Desk | None = None) -> Any:
        """With `desk`, the time starts afresh after each response, and each call to a model."""
        started_at = monotonic()
        self._channel.send(message, started_at + patience_s)
        while desk and not self._channel.has_news(started_at + patience_s):
            if (started_at := desk.silent_since(started_at)) + patience_s <= monotonic():
                raise TimeoutError
        return self._channel.receive(started_at + patience_s)

    def end(self, patience_s: float) -> str:
        """Let the child unload and leave, kill it if it does not, and say how it ended."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._channel.send(None, monotonic() + patience_s)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience_s)
        kill(self.process)
        self._channel.close()
        return how_it_ended(self.process.wait())


class ProcessInstance(ThreadInstance):
    def __init__(self, owner: Owner, index: int, log_level: str, log_format: str) -> None:
        super().__init__(owner, index)
        self._logging = log_level, log_format
        self._child: _Child | None = None
        self._aborted = False
        self._failures_in_a_row = 0
        self._reloads: dict[str, Future[None]] = {}

    def abort(self) -> None:
        self._aborted = True
        if child := self._child:
            child.process.kill()

    def _serve(self) -> None:
        try:
            self._started.set_result(self._start_child())
            while not self._aborted and self._step():
                pass
        finally:
            self._end_child(self._owner.load_timeout_s)

    def _step(self) -> bool:
        if self._child and self._child.process.poll() is not None:
            self._lose_child()
        if self._child is None:
            return self._restart()
        jobs = self._next_jobs(_LOOK_EVERY_S)
        if jobs:
            self._call(self._child, jobs)
        return jobs is not None

    def _start_child(self) -> Description:
        owner = self._owner
        try:
            ours, theirs = socket.socketpair()
            self.desk = owner.open_desk(ours)
            with theirs:
                orders = model_process.Orders(self._setup, theirs.fileno(), *self._logging)
                self._child = _Child(theirs)
            if self._aborted:
                self._child.process.kill()
            answer = self._child.ask(orders, owner.load_timeout_s)
        except (OSError, EOFError) as error:
            ending = self._end_child(1) or f"could not start ({error})"
            if isinstance(error, TimeoutError):
                ending = f"did not answer within {owner.load_timeout_s:g} s"
            raise LoadFailure(f"{owner.load.location}: the model's process {ending}") from None
        except Exception as error:  # Such as an answer that cannot be read; a retry may work.
            answer = as_load_failure(error, owner.load.location)
        if not isinstance(answer, Description):
            self._end_child(1)
            raise answer
        return answer

    def _end_child(self, patience_s: float) -> str:
        ending = self._child.end(patience_s) if self._child else ""
        self._child = None
        return ending

    def _call(self, child: _Child, jobs: list[Job]) -> None:
        owner, started_at = self._owner, monotonic()
        name = quote(owner.load.name)
        requests = [job.request for job in jobs]
        outcomes: list[Outcome]
        self.desk.begin(jobs)
        try:
            # The model's own timeout: a caller's shorter one must not be able to kill it.
            outcomes = child.ask(requests, owner.timeout_s, self.desk)
            self._failures_in_a_row = 0
        except TimeoutError:
            child.process.kill()
            self._lose_child(f"was killed after a call of {owner.timeout_s:g} s")
            message = f"model {name} did not answer within {owner.timeout_s:g} s"
            outcomes = [DeadlineExceeded(message) for _ in jobs]
        except MemoryError:  # Half of a message may be left in the channel.
            child.process.kill()
            self._lose_child("was killed, as the server had no memory for its call")
            outcomes = [ModelFailure(f"no memory for a call to model {name}") for _ in jobs]
        except (OSError, EOFError) as error:
            ending = self._lose_child()
            # A reset, unlike an end of file, means that the child died with the call unread.
            may_run_again = all(not job.was_returned and job.instance is None for job in jobs)
            if isinstance(error, ConnectionError) and may_run_again:
                for job in jobs:
                    job.was_returned, job.desk = True, None
                owner.queue.put_back(jobs)
                return
            outcomes = [ModelFailure(f"the process of model {name} {ending}") for _ in jobs]
        self.desk.running = []
        owner.finish(jobs, outcomes, started_at)

    def _lose_child(self, ending: str = "") -> str:
        self._owner.queue.leave(self._wake)
        if self._child and monotonic() - self._child.born_at > STEADY_AFTER_S:
            self._failures_in_a_row = 0
        observed = self._end_child(1)
        self._failures_in_a_row += 1
        if not self._aborted:
            log.error("the process of model %r %s", self._owner.load.name, ending or observed)
            self._owner.forget_sequences(self._index)
        return observed

    def _restart(self) -> bool:
        """Try once. False if the version has closed and needs no more work from this instance."""
        owner = self._owner
        due = monotonic() + backoff_s(self._failures_in_a_row)
        while not owner.queue.closed and (left := due - monotonic()) > 0:
            self._sleep(min(left, _LOOK_EVERY_S))
        if owner.queue.closed:
            return False
        if self.problem:  # Sequences that began here since must not wait on it for ever.
            owner.forget_sequences(self._index)
        if (found := fingerprint(owner.load.location)) != owner.load.fingerprint:
            self._await_reload(found)
            return True
        try:
            self._start_child()
        except LoadFailure as failure:
            self._failures_in_a_row += 1
            self.problem = "its process cannot be restarted"
            extra = fields(trace=failure.trace)
            log.error("could not restart model %r: %s", owner.load.name, failure, extra=extra)
        else:
            self.problem = ""
            owner.count_restart()
        return True

    def _await_reload(self, found: str) -> None:
        """Other files must not answer under this load's name; they get a load of their own."""
        if found not in self._reloads:
            self._reloads = {found: self._owner.reload_changed_files()}
        elif self._reloads[found].done():
            self.problem = "its process ended, and the files that replaced its own do not load"
        self._sleep(_LOOK_EVERY_S)
