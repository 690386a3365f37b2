import pytest

from tests.gates import (
    HOLD,
    Gate,
    factor,
    infer_later,
    metric,
    outputs,
    predict_later,
    wait_for_queue,
)
from tests.support import Server, eventually

EXECUTIONS = ["thread", "process"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overload")
    gates = {name: Gate(folder / "models", name) for name in EXECUTIONS}
    for name, gate in gates.items():
        gate.write(config=f'execution = "{name}"\nmax_queue_size = 2')
    with Server(folder, folder / "models") as server:
        yield server, gates


@pytest.fixture
def server(site):
    return site[0]


@pytest.fixture(params=EXECUTIONS)
def gate(site, request):
    gate = site[1][request.param]
    gate.forget()
    return gate


def test_a_full_queue_refuses_with_retry_after_and_spares_other_models(server, gate):
    with gate.held(server) as held:
        queued = [predict_later(server, gate.name, [value]) for value in (1, 2)]
        wait_for_queue(server, gate.name, 2)
        for send in (predict_later, infer_later):
            refused = send(server, gate.name, [3]).reply()
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert "max_queue_size" in refused.text
        (other,) = set(EXECUTIONS) - {gate.name}
        assert factor(server, other) == 1
    assert [outputs(request.reply())["y"] for request in held + queued] == [[HOLD], [1], [2]]


def test_expired_and_abandoned_requests_free_their_room_and_never_run(server, gate):
    with gate.held(server) as (held,):
        expired = infer_later(server, gate.name, [1], parameters={"timeout": 50_000})
        assert expired.reply().status_code == 504
        abandoned = predict_later(server, gate.name, [2])
        wait_for_queue(server, gate.name, 1)
        abandoned.hang_up()
        wait_for_queue(server, gate.name, 0)
    assert held.reply().status_code == 200
    assert factor(server, gate.name) == 1
    assert gate.calls() == [[HOLD], [1]]
    eventually(lambda: metric(server, "held_bytes") == 0)


def test_a_caller_s_short_timeout_does_not_kill_the_model(server, gate):
    with gate.marker("hold"):
        hasty = infer_later(server, gate.name, [HOLD], parameters={"timeout": 300_000})
        assert hasty.reply().status_code == 504
    assert factor(server, gate.name) == 1
    assert metric(server, "restarts_total", model=gate.name) == 0
