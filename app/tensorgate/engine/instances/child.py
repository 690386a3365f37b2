"""The parent's end of a `child_main`."""

import contextlib
import socket
import subprocess
from collections.abc import Iterable
from time import monotonic

from tensorgate.contract import Description, Outcome
from tensorgate.engine.instances import child_main
from tensorgate.engine.instances.child_main import pack_request, unpack_outcome
from tensorgate.engine.instances.runner import InstanceSetup
from tensorgate.engine.queue import Job
from tensorgate.errors import LoadFailure
from tensorgate.ipc.pipe import Deadline, TensorPipe
from tensorgate.ipc.spawn import how_it_ended, kill, memory_file, spawn
from tensorgate.runtimes.environments.interpreter import Interpreter

_TRUSTED_FOR_S = 0.005  # A child that answered this lately is taken to be alive, unasked.


class ModelChild:
    """A child process that holds one model, as its parent sees it."""

    def __init__(
        self,
        setup: InstanceSetup,
        client: socket.socket,
        logging: tuple[str, str],
        python: Interpreter | None,
    ) -> None:
        command, env = (python.command, python.variables) if python else ([], None)
        with memory_file() as memory:
            descriptors = client.fileno(), memory.fileno()
            self._config = child_main.ChildConfig(setup, *descriptors, *logging)
            self.process, connection = spawn(
                child_main.__name__, *descriptors, command=command, env=env
            )
            self._pipe = TensorPipe(connection, is_parent=True)
            self._pipe.share(memory.fileno())
        self.born_at = self._heard_at = monotonic()

    @property
    def has_ended(self) -> bool:
        return monotonic() - self._heard_at > _TRUSTED_FOR_S and self.process.poll() is not None

    def load(self, deadline: Deadline) -> Description | LoadFailure:
        self._pipe.deadline = deadline
        self._pipe.send(self._config)
        answer: Description | LoadFailure = self._pipe.receive()
        return answer

    def begin(self, calls: Iterable[list[Job]], deadline: Deadline) -> None:
        self._pipe.deadline = deadline
        self._pipe.send([[pack_request(job.request) for job in jobs] for jobs in calls])

    def next_outcomes(self) -> tuple[list[Outcome], bool]:
        """Those of one call, and whether the child has gone on to the next."""
        packed, goes_on = self._pipe.receive()
        self._heard_at = monotonic()
        return list(map(unpack_outcome, packed)), goes_on

    def end(self, timeout_s: float) -> str:
        """Let the child unload and leave, kill it if it does not, and say how it ended."""
        self._wait_at_most(timeout_s)
        with contextlib.suppress(OSError):
            self._pipe.send(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_s)
        kill(self.process)
        self._pipe.close()
        return how_it_ended(self.process.wait())

    def _wait_at_most(self, seconds: float) -> None:
        due = monotonic() + seconds
        self._pipe.deadline = lambda: due
