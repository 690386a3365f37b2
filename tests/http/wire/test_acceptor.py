import asyncio
import contextlib
import errno
import logging
import os
import socket

import pytest
import uvloop

from tensorgate.http.wire import acceptor
from tensorgate.ipc.spawn import memory_file


async def spread(held_before, callers, running=2):
    """How many connections each of two workers holds after a burst of callers."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        memory = stack.enter_context(memory_file())
        held = [[None] * count for count in held_before]
        for place, connections in enumerate(held):

            async def adopt(accepted, connections=connections):
                connections.append(stack.enter_context(accepted))

            board = acceptor.ConnectionCounts(os.dup(memory.fileno()), 2, place)
            board.post(len(connections))
            if place < running:
                stack.callback(acceptor.Acceptor(listener.dup(), board, connections, adopt).close)
        for _ in range(callers):
            stack.enter_context(socket.create_connection(listener.getsockname()))
        async with asyncio.timeout(20):
            while sum(map(len, held)) < sum(held_before) + callers:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
        return list(map(len, held))


@pytest.fixture(autouse=True)
def _posts_stay_fresh(monkeypatch):
    monkeypatch.setattr(acceptor, "_FRESH_FOR_S", 60)


@pytest.mark.parametrize(("before", "after"), [((0, 0), [4, 4]), ((6, 0), [7, 7])])
def test_the_worker_with_fewer_connections_takes_the_next(monkeypatch, before, after):
    monkeypatch.setattr(acceptor, "_GIVE_WAY_S", 60)
    assert uvloop.run(spread(before, callers=8)) == after


def test_callers_wait_while_descriptors_run_out_and_the_log_says_so_once(monkeypatch, caplog):
    accept, failures = socket.socket.accept, [errno.EMFILE] * 3

    def accept_in_the_end(listener):
        if failures:
            raise OSError(failures.pop(), "Too many open files")
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", accept_in_the_end)
    monkeypatch.setattr(acceptor, "log", logging.getLogger(__name__))
    assert uvloop.run(spread((0, 0), callers=2, running=1)) == [2, 0]
    assert caplog.text.count("Too many open files") == 1


def test_a_worker_that_does_not_accept_holds_up_nobody():
    assert uvloop.run(spread((0, 0), callers=8, running=1)) == [8, 0]
