import asyncio
import contextlib
import errno
import logging
import os
import resource
import socket

import httpx
import pytest
import uvloop

from tensorgate.http.wire import acceptor
from tensorgate.http.wire.shared import SharedState
from tensorgate.ipc.spawn import memory_file
from tests.gates import Gate, factor, outputs
from tests.http.fixtures import connect, read_reply
from tests.support import PATIENCE_S, eventually


class Busy:
    def __init__(self, accepted):
        self.accepted = accepted

    async def run(self):
        await asyncio.Event().wait()

    def idle_since(self):
        return None


async def spread(held_before, callers, running=2):
    """How many connections each of two workers holds after a burst of callers."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        memory = stack.enter_context(memory_file())
        held = []
        for index, count in enumerate(held_before):
            counts = acceptor.ConnectionCounts(os.dup(memory.fileno()), 2, index)
            held.append(set())
            if index < running:
                listeners = {listener.dup(): lambda accepted: Busy(stack.enter_context(accepted))}
                worker = acceptor.Acceptor(listeners, 100, SharedState(1, 1, None), counts)
                stack.callback(worker.close)
                worker.connections.update(Busy(None) for _ in range(count))
                held[index] = worker.connections
            counts.post(count)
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


@pytest.mark.parametrize(
    ("soft", "hard", "asked", "raised_to", "limit"),
    [
        (256, 256, None, 256, 128),
        (1024, 1024, 5000, 1024, 768),
        (1024, 4096, None, 4096, 3072),
        (1024, 1 << 30, 10, 65_536, 10),
        (1024, resource.RLIM_INFINITY, 100_000, 200_000, 100_000),
    ],
)
def test_the_limit_follows_the_open_files(monkeypatch, caplog, soft, hard, asked, raised_to, limit):
    limits = [(soft, hard)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, pair: limits.append(pair))
    monkeypatch.setattr(acceptor, "log", logging.getLogger(__name__))
    assert acceptor.connection_limit(asked) == limit
    assert limits[-1] == (raised_to, hard)
    assert ("allows only 768" in caplog.text) == (asked == 5000)


PROBE = b"GET /v2 HTTP/1.1\r\n\r\n"


def metrics_port(server):
    return int(server.wait_for_log(r"metrics are also on port (\d+)")[1])


@pytest.mark.parametrize("workers", [1, 2])
def test_idle_connections_keep_out_neither_callers_nor_a_new_version(repository, serve, workers):
    (gate := Gate(repository)).write()
    setup = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))"
    flags = f"--workers={workers}", "--metrics-port=0", "--poll-interval-s=0.05"
    server = serve(repository, *flags, "--client-timeout-s=600", setup=setup)
    with contextlib.ExitStack() as stack:
        with gate.held(server) as (running,):
            for port in [server.port, metrics_port(server)] * 150:
                stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            assert server.http.get("/v2/health/live").status_code == 200
        assert outputs(running.reply())["y"] == [-1]
        gate.write(2)
        eventually(lambda: factor(server) == 2, "the new version")
    assert 1 <= server.log.count("limit of 64 connections") <= workers
    assert "Too many open files" not in server.log


def test_a_busy_connection_gives_its_turn_to_a_caller_that_waits(serve):
    server = serve("--demo", "--max-connections=1")
    with connect(server) as busy, connect(server) as waiting:
        waiting.sendall(PROBE)

        def is_closed():
            with contextlib.suppress(ConnectionError):
                busy.sendall(PROBE)
                return read_reply(busy)[0] != 200
            return True

        eventually(is_closed, "the busy connection to be closed")
        busy.close()
        assert read_reply(waiting)[0] == 200


def test_the_metrics_listener_is_told_apart_though_it_has_the_same_port(serve):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--http-port={port}", f"--metrics-port={port}", "--metrics-host=127.0.0.2"
    server = serve("--demo", *flags)
    assert server.predict("half_plus_two", instances=[2]).json() == {"predictions": [3.0]}
    assert server.http.get("/v2/health/ready").status_code == 200
    url = f"http://127.0.0.2:{port}"
    with httpx.Client(base_url=url, timeout=PATIENCE_S, trust_env=False) as client:
        assert client.get("/metrics").status_code == 200
        refused = client.post("/v1/models/half_plus_two:predict", json={"instances": [2]})
        assert refused.json() == {"error": "this port serves only /metrics"}
