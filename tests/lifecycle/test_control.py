"""Start-up rules and the repository API."""

import pytest

from tests.gates import Gate, factor, predict_later, served, statuses, traffic
from tests.support import PATIENCE_S, eventually, write_model

BROKEN = "raise RuntimeError('no weights')"
EXPLICIT = "--model-control-mode=explicit"


def ask(server, verb, name="m"):
    return server.http.post(f"/v2/repository/models/{name}/{verb}")


@pytest.mark.parametrize("workers", [1, 2])
def test_live_at_once_and_ready_when_every_model_has_loaded_or_failed(serve, repository, workers):
    gate = Gate(repository)
    gate.write(1)
    write_model(repository, "m", BROKEN, 2)
    write_model(repository, "bad", BROKEN)
    with gate.marker("hold-load"):
        server = serve(repository, f"--workers={workers}", ready=False).wait_until_listening()
        assert server.http.get("/v2/health/live").status_code == 200
        eventually(lambda: gate.events("loading"))
        assert server.http.get("/v2/health/ready").status_code == 503
        assert predict_later(server, "m", [1]).reply().status_code == 503
    server.wait_for_log("ready, serving")
    assert server.http.get("/v2/health/ready").status_code == 200
    assert factor(server) == 1
    assert "no weights" in statuses(server)[2][1]
    assert "no weights" in predict_later(server, "bad", [1]).reply().text
    assert [ask(server, verb).status_code for verb in ("load", "unload")] == [503, 503]
    assert factor(server) == 1


@pytest.mark.parametrize(
    ("has_sound_model", "flags"),
    [(False, []), (False, ["--workers=2"]), (True, ["--exit-on-error"])],
)
def test_failures_that_end_the_start(serve, repository, has_sound_model, flags):
    write_model(repository, "bad", BROKEN)
    if has_sound_model:
        Gate(repository).write()
    server = serve(repository, *flags, ready=False)
    assert server.process.wait(PATIENCE_S) == 1
    assert "no weights" in server.log.partition("models failed to load:")[2]


@pytest.mark.parametrize("execution", ["thread", "process"])
def test_a_load_that_hangs_fails_at_its_timeout(serve, repository, execution):
    gate = Gate(repository)
    gate.write(config=f'execution = "{execution}"')
    with gate.marker("hold-load"):
        server = serve(repository, "--load-timeout-s=0.5", ready=False)
        assert server.process.wait(PATIENCE_S) == 1
    assert "0.5 s" in server.log


def test_explicit_mode_loads_and_unloads_on_request(serve, repository):
    gate = Gate(repository)
    gate.write(1)
    Gate(repository, "first").write()
    server = serve(repository, EXPLICIT, "--load-model=first", "--poll-interval-s=0.01")
    index = server.http.post("/v2/repository/index").json()
    assert index == [{"name": "first", "version": "1", "state": "READY"}, {"name": "m"}]
    assert factor(server) is None

    assert ask(server, "load").status_code == 200
    with traffic(server):
        gate.write(2)
        with gate.marker("fail-load"):
            refused = ask(server, "load")
        assert (refused.status_code, served(server)) == (400, [1])
        assert "told not to load" in refused.text
        assert ask(server, "load").status_code == 200
        assert factor(server) == 2

    assert ask(server, "unload").status_code == 200
    assert sorted(event["factor"] for event in gate.events("unload")) == [1, 2]
    assert factor(server) is None
    ready = server.http.post("/v2/repository/index", json={"ready": True}).json()
    assert [row["name"] for row in ready] == ["first"]


def test_a_load_cannot_reach_outside_the_repository(serve, repository, tmp_path):
    outside = Gate(tmp_path / "elsewhere")
    folder = outside.write().parent
    outside.repository = repository
    outside.name = ".hidden"
    outside.write()
    server = serve(repository, EXPLICIT)
    names = ["%2e%2e", "..%2felsewhere%2fm", str(folder).replace("/", "%2f"), ".hidden", "m%00"]
    assert {ask(server, "load", name).status_code for name in names} == {404}
    assert not outside.events("loading")
