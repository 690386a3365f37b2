"""The child of a `process` instance. It holds one model and answers its parent's calls.

The parent sends a `Setup`, then lists of requests, then None. The child answers the first with a
description or a failure, and each list with outcomes; before any answer it may send a
`NestedCall` and wait for that call's outcome.
"""

import contextlib
import faulthandler
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from tensorgate import logs
from tensorgate.errors import Fault, LoadFailure, ModelFailure
from tensorgate.inference import Outcome, Tensors
from tensorgate.runtimes.base import CallModel
from tensorgate.serving.channel import Channel
from tensorgate.serving.loaded_model import Driver, LoadedModel
from tensorgate.serving.plan import Load


@dataclass(frozen=True, slots=True)
class Setup:
    load: Load
    threads: int
    log_level: str
    log_format: str


@dataclass(frozen=True, slots=True)
class NestedCall:
    model: str
    inputs: Tensors


def main(connection: socket.socket) -> None:
    # A service manager signals every process; this one leaves when its parent has drained.
    signal.signal(signal.SIGTERM, lambda *_: None)
    faulthandler.enable()
    channel = Channel(connection)
    with contextlib.suppress(EOFError, ConnectionError):
        setup: Setup = channel.receive()
        logs.configure(setup.log_level, setup.log_format)
        try:
            _serve(channel, LoadedModel(setup.load, setup.threads))
        except LoadFailure as failure:
            channel.send(failure)
    sys.stdout.flush()
    os._exit(0)  # Threads that the model left running must not hold the process.


def _serve(channel: Channel, model: LoadedModel) -> None:
    driver = Driver(model)
    try:
        with _calls_through(channel) as call_model:
            description = driver.run(model.start(call_model))
        channel.send(description)
        while _answer_one_call(channel, model, driver):
            pass
    finally:
        driver.run(model.close())
        driver.close()


def _answer_one_call(channel: Channel, model: LoadedModel, driver: Driver) -> bool:
    if (requests := channel.receive()) is None:
        return False
    with _calls_through(channel) as call_model:
        outcomes = driver.run(model.run(requests, call_model))
    channel.send(outcomes)
    return True


@contextlib.contextmanager
def _calls_through(channel: Channel) -> Iterator[CallModel]:
    """The model's threads take turns on the channel, and only while the parent is listening."""
    turn = threading.Lock()
    is_open = True

    def call_model(model: str, inputs: Tensors) -> Tensors:
        with turn:
            if not is_open:
                raise ModelFailure("context.infer was called after its request had ended")
            channel.send(NestedCall(model, inputs))
            outcome: Outcome = channel.receive()
        if isinstance(outcome, Fault):
            raise outcome
        return outcome

    try:
        yield call_model
    finally:
        with turn:
            is_open = False
