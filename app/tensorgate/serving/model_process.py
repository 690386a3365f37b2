"""The child of a `process` instance. It holds one model and answers its parent's calls.

The parent sends `Orders`, then lists of requests, then None. The child answers the first with a
description or a failure, and each list with outcomes. What the model asks of the server goes over
a second socket, so that any of its threads may ask at any time.
"""

import contextlib
import faulthandler
import os
import signal
import socket
import sys
from dataclasses import dataclass

from tensorgate import logs
from tensorgate.errors import LoadFailure
from tensorgate.runtimes.backchannel import Backchannel
from tensorgate.serving.channel import Channel
from tensorgate.serving.children import adopt
from tensorgate.serving.link import BlockingLink
from tensorgate.serving.loaded_model import Driver, LoadedModel, Setup


@dataclass(frozen=True, slots=True)
class Orders:
    setup: Setup
    backchannel_fd: int
    log_level: str
    log_format: str


def main(connection: socket.socket) -> None:
    # A service manager signals every process; this one leaves when its parent has drained.
    signal.signal(signal.SIGTERM, lambda *_: None)
    faulthandler.enable()
    channel = Channel(connection)
    with contextlib.suppress(EOFError, ConnectionError):
        orders: Orders = channel.receive()
        logs.configure(orders.log_level, orders.log_format)
        server = Backchannel(BlockingLink(adopt(orders.backchannel_fd)).submit, may_block=True)
        try:
            _serve(channel, LoadedModel(orders.setup, server))
        except LoadFailure as failure:
            channel.send(failure)
    sys.stdout.flush()
    os._exit(0)  # Threads that the model left running must not hold the process.


def _serve(channel: Channel, model: LoadedModel) -> None:
    driver = Driver(model)
    try:
        channel.send(driver.run(model.start()))
        while (requests := channel.receive()) is not None:
            channel.send(driver.run(model.run(requests)))
            del requests  # Not to be held while the next one is awaited.
    finally:
        driver.run(model.close())
        driver.close()
