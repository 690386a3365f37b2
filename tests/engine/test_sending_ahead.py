"""A model's process is sent several waiting calls at once. Each still stands or falls alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

from tensorgate import create_app
from tensorgate.engine.instances import process
from tests.gates import HOLD, HOLD_AGAIN, SEGFAULT, Gate, tensor
from tests.http.fixtures import total
from tests.support import eventually


@pytest.fixture
def gate(repository, monkeypatch):
    monkeypatch.setattr(process, "_AHEAD_S", 1e6)  # Any call counts as quick.
    gate = Gate(repository)
    gate.write(config='execution = "process"')
    return gate


@pytest.fixture
def client(gate):
    with TestClient(create_app(gate.repository)) as client:
        yield client


def gather_behind_a_held_call(client, gate, pool, requests):
    def send(value, parameters=None):
        body = {"inputs": [tensor("x", [value])], "parameters": parameters}
        return client.post("/v2/models/m/infer", json=body).status_code

    with gate.marker("hold"):
        pool.submit(send, HOLD)
        eventually(gate.calls)
        statuses = []
        for request in requests:
            statuses.append(pool.submit(send, *request))
            eventually(lambda: total(client, "tensorgate_queue_depth") == len(statuses))
    return statuses


def test_a_crash_costs_only_the_call_that_was_running(client, gate):
    values = [1, 2, SEGFAULT, 3, 4]
    with ThreadPoolExecutor(8) as pool:
        statuses = gather_behind_a_held_call(client, gate, pool, [(x,) for x in values])
    assert [status.result() for status in statuses] == [200, 200, 500, 200, 200]
    assert gate.calls() == [[value] for value in (HOLD, *values)]


def test_what_expires_behind_a_slow_call_is_not_run(client, gate):
    requests = [(HOLD_AGAIN,), (2,), (1, {"timeout": 3_000_000})]
    with ThreadPoolExecutor(8) as pool, gate.marker("hold-again"):
        statuses = gather_behind_a_held_call(client, gate, pool, requests)
        eventually(lambda: [HOLD_AGAIN] in gate.calls())
        assert total(client, "tensorgate_queue_depth") == 0
        assert statuses[2].result() == 504
    assert [status.result() for status in statuses] == [200, 200, 504]
    assert gate.calls() == [[HOLD], [HOLD_AGAIN], [2]]
