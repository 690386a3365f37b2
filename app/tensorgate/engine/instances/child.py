"""The parent's end of a `child_main`.

The event loop owns it, and never waits for the child. A message that is too large for the loop has
the pipe to itself on a thread, until it has been sent or received.
"""

import asyncio
import contextlib
import math
import pickle
import socket
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from time import monotonic
from typing import Any

from tensorgate.contract import Description, Outcome
from tensorgate.engine.instances import child_main
from tensorgate.engine.instances.child_main import STRINGS_AT_ONCE, pack_request, unpack_outcome
from tensorgate.engine.instances.runner import InstanceSetup
from tensorgate.engine.queue import Job
from tensorgate.errors import LoadFailure
from tensorgate.ipc.buffers import SharedBuffers
from tensorgate.ipc.pickles import dumps
from tensorgate.ipc.pipe import Deadline, TensorPipe
from tensorgate.ipc.spawn import how_it_ended, kill, memory_file, spawn
from tensorgate.runtimes.environments.interpreter import Interpreter
from tensorgate.util.aio import in_background

_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 0.001, 0.05

_request_of = attrgetter("request")


class ModelChild:
    """A child process that holds one model, as its parent sees it."""

    def __init__(
        self,
        setup: InstanceSetup,
        client: socket.socket,
        logging: tuple[str, str],
        python: Interpreter | None,
        on_answer: Callable[[list[Outcome], float, bool], None],
        on_error: Callable[[], None],
    ) -> None:
        """This may block. The process is killed when the calling thread ends.

        `on_answer` gets a call's outcomes, when it ended, and whether the next has begun.
        """
        self._on_answer, self._on_error = on_answer, on_error
        command, env = (python.command, python.variables) if python else ([], None)
        with memory_file() as memory:
            buffers = SharedBuffers(memory.fileno(), is_parent=True)
            descriptors = client.fileno(), memory.fileno()
            self._config = child_main.ChildConfig(setup, *descriptors, *logging)
            self.process, self._socket = spawn(
                child_main.__name__, *descriptors, command=command, env=env
            )
        self._socket.setblocking(False)
        self._pipe = TensorPipe(self._socket, buffers)
        self._transfer: asyncio.Task[Any] | None = None
        self._is_listening = False
        self.error: BaseException | None = None
        """What has made this child useless."""

        self.born_at = self.transferred_at = monotonic()

    async def load(self, deadline: Deadline) -> Description | LoadFailure:
        def exchange() -> Any:
            self._pipe.deadline = deadline
            self._pipe.send(dumps(self._config))
            answer = pickle.loads(self._pipe.receive())
            self._pipe.deadline = None
            return answer

        self._transfer = asyncio.create_task(in_background(exchange))
        answer: Description | LoadFailure = await asyncio.shield(self._transfer)
        self._transfer = None
        self._set_listening(not self.error)
        return answer

    def send(self, calls: list[list[Job]]) -> None:
        """Only when the child has answered all that it was sent."""
        strings = 0
        for jobs in calls:
            for job in jobs:
                for array in job.request.inputs.values():
                    strings += array.size if array.dtype.hasobject else 0
        try:
            if strings > STRINGS_AT_ONCE:
                self._on_a_thread(lambda: self._pipe.send(_pack(calls)))
            elif rest := self._pipe.try_send(_pack(calls)):
                self._on_a_thread(partial(self._pipe.write, rest))
        except Exception as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        """No more answers are taken from it."""
        if not self.error:
            self.error = error.with_traceback(None)  # Its frames hold the requests.
            self._set_listening(False)
            self._on_error()

    async def end(self, timeout_s: float) -> str:
        """Let the child unload and leave, kill it if it does not, and say how it ended."""
        self.error = self.error or EOFError()
        self._set_listening(False)
        try:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # This also ends a transfer.
            await self._wait(timeout_s)
        finally:
            kill(self.process)
        await self._wait(math.inf)
        if self._transfer:
            await asyncio.gather(self._transfer, return_exceptions=True)
        self._socket.close()
        self._pipe.buffers = None
        return how_it_ended(self.process.returncode)

    async def _wait(self, timeout_s: float) -> None:
        due, wait_s = monotonic() + timeout_s, _SHORTEST_WAIT_S
        while self.process.poll() is None and monotonic() < due:
            await asyncio.sleep(wait_s)
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)

    def _set_listening(self, is_on: bool) -> None:
        loop = asyncio.get_running_loop()
        if is_on:
            loop.add_reader(self._socket.fileno(), self._read)
        elif self._is_listening:
            loop.remove_reader(self._socket.fileno())
        self._is_listening = is_on

    def _read(self, is_readable: bool = True) -> None:
        pipe = self._pipe
        try:
            if is_readable:
                pipe.read_ahead()
            while self._is_listening and pipe.has_message():
                self._on_answer(*self._receive())
            if self._is_listening and pipe.has_long_message():
                self._on_a_thread(self._receive)
        except BlockingIOError:  # It was not readable after all.
            pass
        except Exception as error:
            self.fail(error)

    def _receive(self) -> tuple[list[Outcome], float, bool]:
        packed, ended_at, goes_on = self._pipe.receive()
        return list(map(unpack_outcome, packed)), ended_at, goes_on

    def _on_a_thread(self, work: Callable[[], Any]) -> None:
        self._set_listening(False)
        self.transferred_at = monotonic()
        self._transfer = asyncio.create_task(in_background(work))
        self._transfer.add_done_callback(self._after_transfer)

    def _after_transfer(self, transfer: asyncio.Task[Any]) -> None:
        self._transfer = None
        if error := EOFError() if transfer.cancelled() else transfer.exception():
            self.fail(error)
        elif not self.error:
            self._set_listening(True)
            if answer := transfer.result():
                self._on_answer(*answer)
            self._read(is_readable=False)


def _pack(calls: list[list[Job]]) -> list[list[Any]]:
    return [list(map(pack_request, map(_request_of, jobs))) for jobs in calls]
