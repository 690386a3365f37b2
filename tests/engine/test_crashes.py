"""What a crash or a hang costs, with real processes."""

import os
import signal

import pytest

from tensorgate.ipc.spawn import backoff_s
from tests.gates import (
    HOLD,
    SEGFAULT,
    Gate,
    children_of,
    factor,
    is_running,
    metric,
    outputs,
    predict_later,
    wait_for_queue,
)
from tests.support import Server, eventually, write_model

PROCESS = 'execution = "process"\n'
FORKER = """
class Forker(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def predict(self, inputs):
        if inputs["x"][0] < 0:
            os._exit(7)
        if (pid := os.fork()) == 0:
            time.sleep(100)
            os._exit(0)
        return {"y": [pid]}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashes")
    (folder / "models").mkdir()
    with Server(folder, folder / "models", "--model-control-mode=explicit") as server:
        yield server, folder / "models"


@pytest.fixture
def gate(site, tmp_path):
    gate = Gate(site[1], tmp_path.name)
    yield gate
    site[0].http.post(f"/v2/repository/models/{gate.name}/unload")
    eventually(lambda: not children_of(site[0].process.pid), "its processes to end")


def load(server, gate, config=""):
    """Return the pid of the model's process."""
    gate.write(config=PROCESS + config)
    assert server.http.post(f"/v2/repository/models/{gate.name}/load").status_code == 200
    return gate.events("loading")[-1]["pid"]


def end(pid):
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))


def test_a_segfault_costs_its_call_and_those_queued_are_served(server, gate):
    load(server, gate)
    with gate.held(server) as (held,):
        pending = []
        for value in (SEGFAULT, 2, SEGFAULT, 3):
            pending.append(predict_later(server, gate.name, [value]))
            wait_for_queue(server, gate.name, len(pending))
    replies = [request.reply() for request in (held, *pending)]
    assert [reply.status_code for reply in replies] == [200, 500, 200, 500, 200]
    assert f"signal {int(signal.SIGSEGV)}" in replies[1].text
    assert metric(server, "restarts_total", model=gate.name) == 2


def test_a_kill_costs_the_running_call_which_is_not_run_again(server, gate):
    pid = load(server, gate)
    with gate.held(server) as (held,):
        queued = predict_later(server, gate.name, [5])
        wait_for_queue(server, gate.name, 1)
        end(pid)
        reply = held.reply()
        assert outputs(queued.reply())["y"] == [5]
    assert reply.status_code == 500
    assert "memory runs out" in reply.text
    assert gate.calls() == [[HOLD], [5]]


def test_a_hang_is_killed_at_the_model_s_timeout(server, gate):
    pid = load(server, gate, "timeout_s = 1")
    with gate.held(server) as (held,):
        assert held.reply().status_code == 504
        eventually(lambda: not is_running(pid))
        eventually(lambda: factor(server, gate.name) == 1)


def test_a_kill_while_idle_costs_nothing(server, gate):
    end(load(server, gate))
    assert factor(server, gate.name) == 1
    end(gate.last_pid())
    eventually(lambda: metric(server, "restarts_total", model=gate.name) == 2)


def test_a_call_that_the_child_never_read_is_given_to_the_next(server, gate):
    pid = load(server, gate)
    os.kill(pid, signal.SIGSTOP)
    first = predict_later(server, gate.name, [5])
    second = predict_later(server, gate.name, [6])
    eventually(lambda: metric(server, "held_bytes") == 2 * len('{"inputs": {"x": [5]}}'))
    wait_for_queue(server, gate.name, 1)
    end(pid)
    assert [outputs(request.reply())["y"] for request in (first, second)] == [[5], [6]]


def test_a_child_that_cannot_restart_is_retried_while_callers_get_503(server, gate):
    pid = load(server, gate)
    with gate.marker("fail-load"):
        end(pid)
        reply = predict_later(server, gate.name, [1]).reply()
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        assert server.http.get(f"/v2/models/{gate.name}/ready").status_code == 400
        eventually(lambda: len(gate.events("loading")) >= 3)
    eventually(lambda: factor(server, gate.name) == 1)


def test_backoff_starts_at_nothing_and_doubles_to_a_ceiling():
    assert [backoff_s(n) for n in (1, 2, 3, 4, 8, 10**6)] == [0, 0.1, 0.2, 0.4, 5, 5]


def test_a_restart_that_finds_other_files_loads_them_like_any_others(server, gate):
    pid = load(server, gate, "[[warmup]]\ninputs = { x = [7] }")
    gate.write(factor=9)
    assert factor(server, gate.name) == 1
    gate.forget()
    end(pid)
    assert factor(server, gate.name) == 9
    assert gate.calls() == [[7], [1]]

    (gate.write() / "model.py").write_text("def (")
    end(gate.last_pid())
    assert predict_later(server, gate.name, [1]).reply().status_code == 503
    gate.write(factor=4)
    eventually(lambda: factor(server, gate.name) == 4)


def test_a_crash_while_loading_is_a_failed_load(server, gate):
    write_model(gate.repository, gate.name, "os._exit(9)", config=PROCESS)
    reply = server.http.post(f"/v2/repository/models/{gate.name}/load")
    assert "exited with status 9" in reply.text


def test_a_model_s_own_children_neither_hide_its_death_nor_outlive_it(server, gate):
    write_model(gate.repository, gate.name, FORKER, config=PROCESS + "timeout_s = 600")
    server.http.post(f"/v2/repository/models/{gate.name}/load")
    forked = factor(server, gate.name)
    assert is_running(forked)
    assert "exited with status 7" in predict_later(server, gate.name, [-1]).reply().text
    eventually(lambda: not is_running(forked))


def test_a_stuck_thread_fails_liveness_and_refuses_traffic_until_it_returns(serve, repository):
    gate = Gate(repository)
    gate.write(config="timeout_s = 1")
    Gate(repository, "other").write()
    server = serve(repository, "--stuck-timeout-s=0.2")
    with gate.held(server) as (held,):
        assert held.reply().status_code == 504
        eventually(lambda: server.http.get("/v2/health/live").status_code == 503)
        reply = predict_later(server, "m", [1]).reply()
        assert reply.status_code == 503
        assert "stuck" in reply.text
        assert factor(server, "other") == 1
    eventually(lambda: server.http.get("/v2/health/live").status_code == 200)
    eventually(lambda: factor(server) == 1)
