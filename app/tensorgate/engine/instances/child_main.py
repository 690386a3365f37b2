"""The child of a `process` instance. It holds one model and answers its parent's calls.

The parent sends `ChildConfig`, then lists of calls, and then closes the pipe. The child answers the
first with a description or a failure, and each call with its outcomes, the time, and whether it
goes on to the list's next. What the model asks of the server goes over a second socket, so that any
of its threads may ask at any time.
"""

import contextlib
import faulthandler
import gc
import io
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
from tensorgate.ipc.pickles import dumps, raw_buffer
from tensorgate.ipc.pipe import TensorPipe
from tensorgate.ipc.rpc import BlockingRpcClient, ConnectionClosed
from tensorgate.ipc.spawn import adopt
from tensorgate.runtimes.base import Outputs, holds_one_model
from tensorgate.runtimes.server_client import ServerClient, Services
from tensorgate.telemetry import logs
from tensorgate.tensors.datatypes import BF16, Array, object_array
from tensorgate.util.host import reuse_large_buffers
from tensorgate.util.text import shorten

# After this, the rest of a list goes back to the queue, where what has been given up is dropped.
_LONGEST_LIST_S = 0.02
STRINGS_AT_ONCE = 1 << 14
_LONGEST_IN_PICKLE, _LONGEST_TEXT_IN_PICKLE = 16 << 10, 256 << 10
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
        config: ChildConfig = pickle.loads(pipe.receive())
        pipe.buffers = SharedBuffers(config.memory_fd, is_parent=False)
        os.close(config.memory_fd)
        logs.configure(config.log_level, config.log_format)
        server = ServerClient(BlockingRpcClient(adopt(config.services_fd)).submit, may_block=True)
        logging.getLogger("tensorgate").addFilter(_WarningForwarder(server))
        try:
            _serve(connection, pipe, ModelRunner(config.setup, server), server)
        except LoadFailure as failure:
            pipe.send(dumps(failure))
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
        pipe.send(dumps(driver.run(model.start())))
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
        outcomes = driver.run(model.run_to_send(list(map(unpack_request, calls.pop(0)))))
        now = monotonic()
        goes_on = bool(calls) and now < due and not has_lost_device(outcomes)
        pipe.send((list(map(pack_outcome, outcomes)), now, goes_on))


_BF16_CODE = "E"  # NumPy cannot find this dtype by its code.

Packed: TypeAlias = list[tuple[str, str, tuple[int, ...], Any]]
PackedOutcome: TypeAlias = Packed | tuple[Packed, dict[str, Any]] | bytes

_all_but_inputs = attrgetter(*(field.name for field in fields(Request)[1:]))


def pack_request(request: Request) -> tuple[Packed, tuple[Any, ...]]:
    """As plain tuples, which pickle several times faster than the objects do."""
    return _pack(request.inputs), _all_but_inputs(request)


def unpack_request(packed: tuple[Packed, tuple[Any, ...]]) -> Request:
    return Request(_unpack(packed[0]), *packed[1])


def pack_outcome(outcome: Outcome) -> PackedOutcome:
    if type(outcome) is dict:
        return _pack(outcome)
    return (_pack(outcome), outcome.parameters) if isinstance(outcome, Outputs) else dumps(outcome)


def unpack_outcome(packed: PackedOutcome) -> Outcome:
    if isinstance(packed, list):
        return _unpack(packed)
    if isinstance(packed, tuple):
        return Outputs(_unpack(packed[0]), packed[1])
    fault: Fault = pickle.loads(packed)
    return fault


def _pack(tensors: Tensors) -> Packed:
    packed: Packed = []
    data: object
    for name, array in tensors.items():
        if (code := array.dtype.char) == "O":
            data = _pack_strings(array.ravel())
        elif array.nbytes <= _LONGEST_IN_PICKLE:
            data = bytearray(array.tobytes())
        else:
            data = raw_buffer(array)
        packed.append((name, code, array.shape, data))
    return packed


def _pack_strings(strings: Array) -> list[bytes | pickle.PickleBuffer]:
    """In slices, as pickle lets no other thread run."""
    slices = []
    for start in range(0, len(strings), STRINGS_AT_ONCE):
        pickler = pickle.Pickler(stream := io.BytesIO(), 5)
        pickler.fast = True  # It keeps no table of what it has seen, which halves the time.
        pickler.dump(strings[start : start + STRINGS_AT_ONCE].tolist())
        data = stream.getvalue()
        slices.append(pickle.PickleBuffer(data) if len(data) > _LONGEST_TEXT_IN_PICKLE else data)
    return slices


def _unpack_strings(slices: list[bytes]) -> Array:
    strings: list[bytes | None] = []
    for data in slices:
        strings += pickle.loads(data)
    return object_array(strings)


def _unpack(packed: Packed) -> Tensors:
    tensors = {}
    for name, code, shape, data in packed:
        if code == "O":
            tensors[name] = _unpack_strings(data).reshape(shape)
        else:
            tensors[name] = np.ndarray(shape, BF16.dtype if code == _BF16_CODE else code, data)
    return tensors
