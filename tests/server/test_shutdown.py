import signal
import socket

import httpx
import pytest

from tests.gates import HOLD, Gate, factor, is_running, outputs, predict_later, wait_for_queue
from tests.support import PATIENCE_S, eventually


def is_refusing(server):
    try:
        socket.create_connection(("127.0.0.1", server.port), PATIENCE_S).close()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize(("workers", "execution"), [(1, "thread"), (1, "process"), (2, "process")])
def test_requests_in_flight_finish_and_then_models_unload(serve, repository, workers, execution):
    gate = Gate(repository)
    gate.write(config=f'execution = "{execution}"')
    server = serve(repository, f"--workers={workers}")
    with gate.held(server) as pending:
        if workers == 1:
            pending.append(predict_later(server, "m", [HOLD]))
            wait_for_queue(server, "m", 1)
        server.process.terminate()
        eventually(lambda: is_refusing(server), "the port to close")
        assert gate.last_pid() not in [event["pid"] for event in gate.events("unload")]
    assert all(outputs(request.reply())["y"] == [HOLD] for request in pending)
    assert server.process.wait(PATIENCE_S) == 0
    assert len(gate.events("unload")) == workers
    assert not any(is_running(event["pid"]) for event in gate.events("loading"))
    assert "ERROR" not in server.log


@pytest.mark.parametrize("workers", [1, 2])
def test_readiness_turns_false_while_the_port_still_answers(serve, repository, workers):
    Gate(repository).write()
    server = serve(repository, f"--workers={workers}", "--drain-delay-s=600")
    server.process.terminate()
    eventually(lambda: server.http.get("/v2/health/ready").status_code == 503)
    assert httpx.get(f"{server.url}/v2/health/live", trust_env=False).status_code == 200
    assert factor(server) == 1
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(PATIENCE_S) == 128 + signal.SIGINT


@pytest.mark.parametrize(("workers", "execution"), [(1, "thread"), (2, "process")])
def test_a_call_that_outlasts_the_time_gets_503_and_the_server_ends(
    serve, repository, workers, execution
):
    gate = Gate(repository)
    gate.write(config=f'execution = "{execution}"')
    server = serve(repository, f"--workers={workers}", "--shutdown-timeout-s=0.3")
    with gate.held(server) as (held,):
        server.process.terminate()
        assert held.reply().status_code == 503
        assert server.process.wait(PATIENCE_S) == 0
        eventually(lambda: not is_running(gate.last_pid()))


@pytest.mark.parametrize(("workers", "execution"), [(1, "inline"), (1, "process"), (2, "thread")])
def test_a_signal_during_a_load_ends_the_server(serve, repository, workers, execution):
    gate = Gate(repository)
    gate.write(config=f'execution = "{execution}"')
    with gate.marker("hold-load"):
        server = serve(repository, f"--workers={workers}", ready=False)
        eventually(lambda: gate.events("loading"))
        assert server.stop() == 0
    assert "ERROR" not in server.log
