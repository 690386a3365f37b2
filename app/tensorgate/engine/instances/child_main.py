"""The child of a `process` instance. It holds one model and answers its parent's calls.

The parent sends `ChildConfig`, then lists of calls, and then closes the pipe. The child answers the
first with a description or a failure, and each call with its outcomes, the time, and whether it
goes on to the list's next. What the model asks of the server goes over a second socket, so that any
of its threads may ask at any time.
"""

import contextlib
import faulthandler
import gc
import logging
import os
import pickle
import signal
import socket
import sys
from dataclasses import dataclass, fields
from operator import attrgetter
from time import monotonic
from typing import Any, TypeAlias

import numpy as np

from tensorgate.contract import Outcome, Request, Tensors
from tensorgate.engine.instances.runner import Driver, InstanceSetup, ModelRunner, has_lost_device
from tensorgate.errors import Fault, LoadFailure
from tensorgate.ipc.buffers import SharedBuffers
from tensorgate.ipc.forks import isolate_forks
from tensorgate.ipc.pipe import TensorPipe
from tensorgate.ipc.rpc import BlockingRpcClient, ConnectionClosed
from tensorgate.ipc.spawn import adopt
from tensorgate.runtimes.base import holds_one_model
from tensorgate.runtimes.server_client import ServerClient, Services
from tensorgate.telemetry import logs
from tensorgate.tensors.datatypes import BF16, Array, object_array
from tensorgate.util.host import reuse_large_buffers
from tensorgate.util.text import shorten

# After this, the rest of a list goes back to the queue, where what has been given up is dropped.
_LONGEST_LIST_S = 0.02
STRINGS_AT_ONCE = 1 << 14
_MOST_FORWARDED = 16
_LONGEST_FORWARDED = 2000
_FORWARD_TIMEOUT_S = 1.0


@dataclass(frozen=True, slots=True)
class ChildConfig:
    """The parent's first message."""

    setup: InstanceSetup
    services_fd: int
    memory_fd: int
    log_level: str
    log_format: str


def main(connection: socket.socket) -> None:
    # A service manager signals every process; this one leaves when its parent has drained.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    isolate_forks()
    holds_one_model.set()
    faulthandler.enable()
    reuse_large_buffers()
    gc.freeze()
    pipe = TensorPipe(connection)
    with contextlib.suppress(EOFError, ConnectionError):
        config: ChildConfig = pipe.receive()
        pipe.buffers = SharedBuffers(config.memory_fd, is_parent=False)
        os.close(config.memory_fd)
        logs.configure(config.log_level, config.log_format)
        server = ServerClient(BlockingRpcClient(adopt(config.services_fd)).submit, may_block=True)
        logging.getLogger("tensorgate").addFilter(_WarningForwarder(server))
        try:
            _serve(connection, pipe, ModelRunner(config.setup, server), server)
        except LoadFailure as failure:
            pipe.send(failure)
    logs.flush()
    with contextlib.suppress(OSError, ValueError, AttributeError):  # It is full, closed or None.
        sys.stdout.flush()
    os._exit(0)  # Threads that the model left running must not hold the process.


class _WarningForwarder(logging.Filter):
    """Has the server log a runtime's first warnings with the model's name, which `check` needs."""

    def __init__(self, server: ServerClient) -> None:
        super().__init__()
        self._server = server
        self._left = _MOST_FORWARDED

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING and self._left > 0:
            self._left -= 1
            with contextlib.suppress(OSError, Fault):  # On a failure or a timeout, log it here.
                message = shorten(record.getMessage(), _LONGEST_FORWARDED)
                self._server.tell(Services.log_warning, message).result(_FORWARD_TIMEOUT_S)
                return False
        return True


def _serve(
    connection: socket.socket, pipe: TensorPipe, model: ModelRunner, server: ServerClient
) -> None:
    driver = Driver(model)
    try:
        pipe.send(driver.run(model.start()))
        if model.overlaps:
            with contextlib.suppress(ConnectionClosed):
                driver.run_overlapping(model, server)
        while not model.overlaps:
            driver.idle_until_readable(connection)
            _answer(pipe.receive(), pipe, model, driver)
    finally:
        driver.run(model.close())
        driver.close()


def _answer(calls: list[list[Any]], pipe: TensorPipe, model: ModelRunner, driver: Driver) -> None:
    due = monotonic() + _LONGEST_LIST_S
    goes_on = True
    while goes_on:
        # Nothing here holds the inputs, so the answer can free their shared memory.
        outcomes = driver.run(model.run(list(map(unpack_request, calls.pop(0)))))
        now = monotonic()
        goes_on = bool(calls) and now < due and not has_lost_device(outcomes)
        pipe.send((list(map(pack_outcome, outcomes)), now, goes_on))


_BF16_CODE = "E"  # NumPy can neither make a buffer of this dtype nor find it by its code.

Packed: TypeAlias = list[tuple[str, str, tuple[int, ...], Any]]

_all_but_inputs = attrgetter(*(field.name for field in fields(Request)[1:]))


def pack_request(request: Request) -> tuple[Packed, tuple[Any, ...]]:
    """As plain tuples, which pickle several times faster than the objects do."""
    return _pack(request.inputs), _all_but_inputs(request)


def unpack_request(packed: tuple[Packed, tuple[Any, ...]]) -> Request:
    return Request(_unpack(packed[0]), *packed[1])


def pack_outcome(outcome: Outcome) -> Packed | Outcome:
    """Faults, and outputs that have parameters, are rare enough to be pickled as they are."""
    return _pack(outcome) if type(outcome) is dict else outcome


def unpack_outcome(packed: Packed | Outcome) -> Outcome:
    return _unpack(packed) if isinstance(packed, list) else packed


def _pack(tensors: Tensors) -> Packed:
    packed: Packed = []
    for name, array in tensors.items():
        code, flat = array.dtype.char, array.ravel()
        if code == _BF16_CODE:
            flat = flat.view(np.uint16)
        data = _pack_strings(flat) if code == "O" else pickle.PickleBuffer(flat.data)
        packed.append((name, code, array.shape, data))
    return packed


def _pack_strings(strings: Array) -> list[Any]:
    """Many go in slices: pickle keeps a table of all that it sees, and lets no other thread run."""
    if len(strings) <= STRINGS_AT_ONCE:
        return [strings.tolist()]
    starts = range(0, len(strings), STRINGS_AT_ONCE)
    return [pickle.dumps(strings[start : start + STRINGS_AT_ONCE].tolist()) for start in starts]


def _unpack_strings(slices: list[Any]) -> Array:
    strings: list[bytes | None] = []
    for data in slices:
        strings += data if type(data) is list else pickle.loads(data)
    return object_array(strings)


def _unpack(packed: Packed) -> Tensors:
    tensors = {}
    for name, code, shape, data in packed:
        dtype = BF16.dtype if code == _BF16_CODE else code
        flat = _unpack_strings(data) if code == "O" else np.frombuffer(data, dtype)
        tensors[name] = flat.reshape(shape)
    return tensors
