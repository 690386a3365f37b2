import contextlib
import os
import signal

import pytest

from tests.gates import (
    Gate,
    children_of,
    factor,
    is_running,
    metric,
    outputs,
    predict_later,
    statuses,
    traffic,
)
from tests.support import eventually, write_model

TWO = "--workers=2"
POLL = "--poll-interval-s=0.05"


@pytest.fixture
def gate(repository):
    gate = Gate(repository)
    gate.write(1)
    return gate


def workers(server):
    return children_of(server.process.pid)


@contextlib.contextmanager
def paused(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def factors_by_worker(server):
    """Ask each worker in turn, by pausing the others."""
    found = []
    for pid in (pids := workers(server)):
        with paused(*set(pids) - {pid}):
            found.append(factor(server))
    return found


def replaced(server, restarts):
    eventually(lambda: server.log.count("starting another") >= restarts, "the loss to be seen")
    eventually(lambda: metric(server, "workers") == 2, "a new worker")
    assert metric(server, "restarts_total", kind="worker") == restarts


def test_all_workers_load_before_any_publishes_and_all_discard_if_one_fails(serve, gate):
    server = serve(gate.repository, TWO, "--model-control-mode=explicit")
    first, second = workers(server)
    route = "/v2/repository/models/m"
    assert server.http.post(f"{route}/load").status_code == 200
    assert factors_by_worker(server) == [1, 1]

    gate.write(2)
    with gate.marker(f"fail-load-{second}"), traffic(server) as seen:
        assert server.http.post(f"{route}/load").status_code == 400
        eventually(lambda: {"event": "unload", "pid": first, "factor": 2} in gate.events("unload"))
    assert seen == {1}

    assert server.http.post(f"{route}/load").status_code == 200
    assert factors_by_worker(server) == [2, 2]
    assert server.http.post(f"{route}/unload").status_code == 200
    assert factors_by_worker(server) == [None, None]


def test_rollouts_fail_no_request(serve, gate):
    server = serve(gate.repository, TWO, POLL)
    with traffic(server) as seen:
        for version in range(2, 6):
            gate.write(version)
            eventually(lambda version=version: version in seen)
    eventually(lambda: len(gate.events("unload")) == len(gate.events("loading")) - 2)
    assert factors_by_worker(server) == [5, 5]


def test_a_killed_worker_catches_up_before_it_accepts_and_totals_never_fall(serve, gate):
    server = serve(gate.repository, TWO, POLL)
    assert factors_by_worker(server) == [1, 1]
    eventually(lambda: metric(server, "requests_total", model="m") == 2)
    victim, survivor = workers(server)
    with gate.marker("hold-load"):
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: len(gate.events("loading")) == 3)
        assert metric(server, "workers") == 1
        assert metric(server, "requests_total", model="m") == 2
        for _ in range(10):
            assert outputs(predict_later(server, "m", [1]).reply())["pid"] == [survivor]
    replaced(server, 1)
    assert factors_by_worker(server) == [1, 1]
    eventually(lambda: metric(server, "requests_total", model="m") == 14)


def test_a_wedged_worker_is_replaced_and_does_not_hold_up_a_rollout(serve, gate):
    server = serve(gate.repository, TWO, POLL, "--stuck-timeout-s=4")
    os.kill(victim := workers(server)[0], signal.SIGSTOP)
    gate.write(2)
    replaced(server, 1)
    assert not is_running(victim)
    eventually(lambda: factors_by_worker(server) == [2, 2])


# The supervisor's clock is a day ahead once a file exists, and notes each reading there.
JUMPING_CLOCK = """
import os, time
from tensorgate.server import supervisor

def monotonic():
    if not os.path.exists({file!r}):
        return time.monotonic()
    with open({file!r}, "a") as readings:
        readings.write(".")
    return time.monotonic() + 86400

supervisor.monotonic = monotonic
"""


def test_a_pause_of_the_whole_server_is_no_worker_s_fault(serve, gate):
    jump = gate.folder / "jump"
    server = serve(gate.repository, TWO, setup=JUMPING_CLOCK.format(file=str(jump)))
    before = workers(server)
    with paused(*before):
        with paused(server.process.pid):
            jump.touch()
        eventually(lambda: len(jump.read_text()) > 20, "the supervisor to check its workers")
    assert metric(server, "workers") == 2
    assert workers(server) == before


def test_a_worker_with_a_stuck_thread_is_replaced(serve, gate):
    gate.write(config="timeout_s = 1")
    server = serve(gate.repository, TWO, "--stuck-timeout-s=3")
    with gate.held(server) as (held,):
        stuck = gate.last_pid()
        assert held.reply().status_code == 504
        replaced(server, 1)
    assert not is_running(stuck)
    eventually(lambda: factors_by_worker(server) == [1, 1])  # A busy machine may time one out.


def test_a_new_worker_never_serves_other_files_than_the_rest(serve, gate):
    server = serve(gate.repository, TWO, "--model-control-mode=none")
    gate.write(factor=9)
    os.kill(workers(server)[0], signal.SIGKILL)
    replaced(server, 1)
    assert factors_by_worker(server) == [9, 9]


def test_a_version_that_crashes_every_worker_fails_and_the_old_one_returns(serve, gate):
    server = serve(gate.repository, TWO, POLL)
    write_model(gate.repository, "m", "os._exit(9)", 2)
    replaced(server, 2)
    assert "every worker died" in statuses(server)[2][1]
    assert factors_by_worker(server) == [1, 1]


@pytest.mark.parametrize("count", [1, 2])
def test_nothing_outlives_a_killed_parent(serve, gate, count):
    gate.write(config='execution = "process"')
    server = serve(gate.repository, f"--workers={count}")
    family = {*workers(server), *(event["pid"] for event in gate.events("loading"))}
    assert len(family) == (1 if count == 1 else 4)
    with gate.held(server) as (held,):
        server.process.kill()
        eventually(lambda: not any(map(is_running, family)), "the children to end")
        held.hang_up()
