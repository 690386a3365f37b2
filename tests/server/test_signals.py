"""SIGHUP ends the server as SIGTERM does, unless it is ignored."""

import signal

import pytest

from tests.gates import Gate, factor
from tests.support import PATIENCE_S, Server


@pytest.mark.parametrize("workers", [1, 2])
def test_a_hang_up_drains_and_unloads(repository, workers):
    gate = Gate(repository)
    gate.write()
    setup = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)"  # Even under nohup.
    with Server(repository.parent, repository, f"--workers={workers}", setup=setup) as server:
        with gate.held(server) as (held,):
            server.process.send_signal(signal.SIGHUP)
            server.wait_for_log("shutting down")
        assert held.reply().status_code == 200
        assert server.process.wait(PATIENCE_S) == 0
    assert len(gate.events("unload")) == workers


def test_a_hang_up_stays_ignored_under_nohup(repository):
    Gate(repository).write()
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        server = Server(repository.parent, repository)
    finally:
        signal.signal(signal.SIGHUP, previous)
    with server:
        server.process.send_signal(signal.SIGHUP)
        assert [factor(server), factor(server)] == [1, 1]
        assert "shutting down" not in server.log
