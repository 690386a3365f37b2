"""The two replies in which KServe's v1 protocol differs from TF-Serving's."""

from fastapi.testclient import TestClient

from tensorgate import create_app
from tests.gates import HOLD, Gate
from tests.support import eventually, write_model


def test_the_status_gains_kserves_keys(repository):
    Gate(repository).write()
    write_model(repository, "m", "raise RuntimeError('broken')", version=2)
    with TestClient(create_app(repository)) as client:
        plain = client.get("/v1/models/m").json()
    assert list(plain) == ["model_version_status"]
    with TestClient(create_app(repository, kserve_status=True)) as client:
        assert client.get("/v1/models/m").json() == plain | {"name": "m", "ready": True}
        assert client.get("/v1/models/m/versions/2").json()["ready"] is False
        assert client.get("/v1/models/absent").status_code == 404


def test_the_root_is_a_liveness_probe_that_needs_no_key(repository):
    (gate := Gate(repository)).write()
    settings = {"api_keys": ["k"], "timeout_s": 1, "stuck_timeout_s": 0.05}
    key = {"Authorization": "Bearer k"}
    with TestClient(create_app(repository, kserve_status=True, **settings)) as client:
        assert client.get("/").json() == {"status": "alive"}
        with gate.marker("hold"):
            client.post("/v1/models/m:predict", json={"inputs": {"x": [HOLD]}}, headers=key)
            eventually(lambda: client.get("/").status_code == 503, "the thread to count as stuck")
            assert client.get("/v1/models/m", headers=key).json()["ready"] is False
