"""On-demand mode, on real servers with one worker and with two."""

import itertools
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

import tensorgate
from tensorgate import create_app
from tests.gates import (
    Gate,
    children_of,
    factor,
    infer_later,
    metric,
    outputs,
    predict_later,
    statuses,
)
from tests.grpc.support import call, connect, failure_of, infer, infer_request, message_class
from tests.runtimes.triton.composed import (
    DOUBLE,
    NATIVE_COUNT,
    NATIVE_DOUBLE,
    events,
    streamed,
    write_ensemble,
    write_python,
    y_from,
)
from tests.support import Server, eventually, write_model

ON_DEMAND = "--model-control-mode=on-demand"
CALLER = """
class Caller(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def predict(self, inputs, context):
        return {"y": context.infer("double0", inputs)["y"] + 1}
"""
CALLS_AS_IT_LOADS = """
class TritonPythonModel:
    def initialize(self, args):
        pb.load_model("double0")
        self.y = y_of(call("double0", np.array([21])).exec())

    def execute(self, requests):
        return [answer(self.y) for _ in requests]
"""
CHAT = """
class Chat(Model):
    inputs = [TensorSpec("messages", "BYTES", [-1, 2])]
    outputs = [TensorSpec("text", "BYTES", [1]), TensorSpec("finish_reason", "BYTES", [1])]

    def predict(self, inputs):
        yield {"text": ["hello"], "finish_reason": ["stop"]}
"""
ENDLESS = """
class Endless(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def predict(self, inputs):
        while True:
            time.sleep(0.01)
            yield {"y": [7]}
"""
_numbers = itertools.count()


@pytest.fixture(scope="module", params=[1, 2], ids=["one-worker", "two-workers"])
def site(request, tmp_path_factory):
    """It has room for one model, so that every change of model is an eviction."""
    repository = tmp_path_factory.mktemp("on-demand") / "models"
    for number in range(4):
        write_model(repository, f"double{number}", NATIVE_DOUBLE)
    write_model(repository, "caller", CALLER)
    write_model(repository, "count", NATIVE_COUNT)
    write_model(repository, "chat", CHAT)
    write_model(repository, "endless", ENDLESS)
    write_python(repository, "eager", CALLS_AS_IT_LOADS, toml='execution = "thread"')
    steps = ("double0", "x", "a"), ("double1", "a", "b"), ("double2", "b", "y")
    write_ensemble(repository, "chain", *steps)
    flags = "--max-loaded-models=1", "--poll-interval-s=0.05", "--max-queue-size=8", "--grpc-port=0"
    with Server(
        repository.parent, repository, ON_DEMAND, *flags, f"--workers={request.param}"
    ) as x:
        yield x, repository, request.param


@pytest.fixture
def add_gate(site):
    """Add a gated model to the running server's repository."""
    server, repository, _ = site

    def add(versions=(1,), config=None):
        gate = Gate(repository.with_name("draft"), f"g{next(_numbers)}")
        for version in versions:
            gate.write(version, config)
        (gate.repository / gate.name).rename(repository / gate.name)
        gate.repository = repository
        eventually(lambda: ready(server, gate.name) == 200, "the model to be listed")
        return gate

    return add


def ready(server, model):
    return server.http.get(f"/v2/models/{model}/ready").status_code


def loaded(client):
    rows = client.post("/v2/repository/index", json={"ready": True}).json()
    return {row["name"] for row in rows}


def wait_for_waiters(server, count):
    eventually(lambda: metric(server, "on_demand_waiting_requests") == count, f"{count} to wait")


def test_callers_at_once_share_one_load(site, add_gate):
    server, _, workers = site
    gate = add_gate()
    assert not gate.events("loading")
    with gate.marker("hold-load"):
        pending = [send(server, gate.name, [3]) for send in (predict_later, infer_later) * 3]
        wait_for_waiters(server, 6)
        assert server.http.get("/v2/health/ready").status_code == ready(server, gate.name) == 200
    assert [outputs(x.reply())["y"] for x in pending] == [[3]] * 6
    assert len(gate.events("loading")) == workers


def test_a_split_holds_from_the_first_answer(server, add_gate):
    gate = add_gate(config="traffic = { 1 = 0, 2 = 100 }")
    slow = Gate(gate.repository.with_name("draft"), f"{gate.name}-slow")
    slow.write(2).rename(gate.repository / gate.name / "2")
    with slow.marker("hold-load"):
        pending = predict_later(server, gate.name, [1])
        eventually(lambda: slow.events("loading"))
        assert metric(server, "on_demand_waiting_requests") == 1
    assert outputs(pending.reply())["y"] == [2]


def test_waiting_has_a_bound_and_ends_when_the_caller_leaves(site, add_gate):
    server, _, workers = site
    gate = add_gate()
    with gate.marker("hold-load"):
        pending = [predict_later(server, gate.name, [1]) for _ in range(8 * workers + 1)]
        eventually(lambda: 'status="503"' in server.http.get("/metrics").text)
        assert metric(server, "on_demand_waiting_requests") <= 8 * workers
        assert metric(server, "held_bytes") > 0
        for request in pending:
            request.hang_up()
        wait_for_waiters(server, 0)
        assert metric(server, "held_bytes") == 0
    assert factor(server, gate.name) == 1
    assert gate.calls() == [[1]]


def test_a_busy_model_is_not_evicted_and_its_metrics_go_when_it_is(server, add_gate):
    busy, other = add_gate(), add_gate()
    with busy.held(server) as (held,):
        evictions = metric(server, "on_demand_evictions_total")
        pending = predict_later(server, other.name, [5])
        eventually(lambda: metric(server, "on_demand_models", stage="waiting") == 1)
        assert not busy.events("unload")
        assert not other.events("loading")
    assert outputs(held.reply())["y"] == [-1]
    assert outputs(pending.reply())["y"] == [5]
    assert busy.events("unload")
    assert metric(server, "on_demand_evictions_total") == evictions + 1
    assert f'"{busy.name}"' not in server.http.get("/metrics").text


def test_a_model_that_is_never_idle_is_drained_for_one_that_waits(server, add_gate):
    busy, other = add_gate(), add_gate()
    with busy.held(server) as (held,):
        pending, later = predict_later(server, other.name, [5]), []
        wait_for_waiters(server, 1)

        def is_held_back():
            if metric(server, "on_demand_waiting_requests") == 1:
                later.append(predict_later(server, busy.name, [2]))
                later.pop(0).hang_up() if len(later) > 2 else None
                return False
            return True

        eventually(is_held_back, "a new request to be held back")
    assert [outputs(x.reply())["y"] for x in (held, pending, later[-1])] == [[-1], [5], [2]]
    for request in later:
        request.hang_up()


def test_no_request_fails_among_many_callers_of_different_models(server):
    expected = {"chain": 8, "caller": 3, **{f"double{number}": 2 for number in range(4)}}

    def keep_calling(first):
        for name in (list(expected) * 2)[first : first + 6]:
            assert outputs(predict_later(server, name, [1]).reply())["y"] == [expected[name]]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(keep_calling, range(6)))
    eventually(lambda: len(loaded(server.http)) <= 1, "the limit to hold again")


def test_an_open_stream_keeps_its_model(server):
    assert streamed(server, "count", 3) == [0, 1, 2]
    with events(server, "endless", 0) as stream:
        assert next(stream) == 7
        with connect(server.grpc_address) as channel:
            assert failure_of(infer, channel, [1], "double3", 0.2)[0] == "DEADLINE_EXCEEDED"
        eventually(lambda: metric(server, "on_demand_models", stage="waiting") == 0)
        assert next(stream) == 7
        assert loaded(server.http) == {"endless"}
    assert y_from(server, "double3", 4) == 8


def test_openais_routes_and_grpc_streams_load_their_models(server):
    body = {"model": "chat", "messages": [{"role": "user", "content": "hi"}]}
    assert "chat" in [x["id"] for x in server.http.get("/openai/v1/models").json()["data"]]
    for streams in (False, True):
        assert factor(server, "double0") == 2
        reply = server.http.post("/v1/chat/completions", json={**body, "stream": streams})
        assert '"content":"hello"' in reply.text
    names = ["double1", "double2", "double1"]
    with connect(server.grpc_address) as channel:
        method = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        replies = list(method(infer_request([1], name) for name in names))
    read = message_class("inference.ModelStreamInferResponse").FromString
    assert [(x.error_message, x.infer_response.model_name) for x in map(read, replies)] == [
        ("", name) for name in names
    ]


def test_a_failed_load_is_remembered_until_its_files_change(site, add_gate):
    server, _, workers = site
    gate = add_gate()
    with gate.marker("fail-load"):
        for _ in range(3):
            reply = predict_later(server, gate.name, [1]).reply()
            assert (reply.status_code, "told not to load" in reply.text) == (404, True)
            assert factor(server, "double0") == 2
        assert 1 <= len(gate.events("loading")) <= workers
    assert ready(server, gate.name) == 400
    assert "told not to load" in statuses(server, gate.name)[1][1]
    gate.write(factor=5)
    eventually(lambda: factor(server, gate.name) == 5)


def test_a_loaded_model_follows_its_files(server, add_gate):
    gate = add_gate()
    assert factor(server, gate.name) == 1
    gate.write(2)
    eventually(lambda: factor(server, gate.name) == 2)
    (gate.repository / gate.name / "model.toml").write_text("versions = [1]")
    eventually(lambda: factor(server, gate.name) == 1)
    shutil.rmtree(gate.repository / gate.name)
    eventually(lambda: ready(server, gate.name) == 404)
    assert predict_later(server, gate.name, [1]).reply().status_code == 404


def test_probes_and_lists_load_nothing_and_metadata_does(server, add_gate):
    gate, get = add_gate([1, 2, 3], "labels = { stable = 1 }"), server.http.get
    name = gate.name
    assert [ready(server, f"{name}/versions/{x}") for x in (1, 2, 3, 4)] == [200, 400, 200, 400]
    rows = get(f"/v1/models/{name}").json()["model_version_status"]
    assert [(x["version"], x["state"]) for x in rows] == [("3", "AVAILABLE"), ("1", "AVAILABLE")]
    assert name in get("/v1/models").json()["models"]
    assert {"name": name} in server.http.post("/v2/repository/index").json()
    assert get(f"/v2/models/{name}/stats").json() == {"model_stats": []}
    with connect(server.grpc_address) as channel:
        assert call(channel, "inference.GRPCInferenceService/ModelReady", name=name).ready
        assert not gate.events("loading")
        metadata = call(channel, "inference.GRPCInferenceService/ModelMetadata", name=name)
        assert metadata.versions == ["1", "3"]
        assert infer(channel, [4], "double1") == [8]
    for path in ("/v2/models/double2", "/v1/models/double3/metadata", "/v2/models/count/config"):
        assert get(path).status_code == 200


@pytest.mark.parametrize("name", ["double", "..", "%2E%2E", "double0%00"])
def test_an_unknown_name_evicts_nothing(server, name):
    assert factor(server, "double0") == 2
    assert predict_later(server, name, [1]).reply().status_code == 404
    assert "double0" in loaded(server.http)


def test_the_load_api_warms_up_and_unloads(server, add_gate):
    gate = add_gate()
    path = f"/v2/repository/models/{gate.name}"
    with gate.marker("fail-load"):
        assert "told not to load" in server.http.post(f"{path}/load").json()["error"]
    assert server.http.post(f"{path}/load").status_code == 200
    assert loaded(server.http) == {gate.name}
    assert server.http.post(f"{path}/unload").status_code == 200
    assert loaded(server.http) == set()
    assert factor(server, gate.name) == 1


def test_a_model_may_call_another_as_it_loads_also_in_a_new_worker(server):
    assert outputs(predict_later(server, "eager", [1]).reply())["y"] == [42]
    assert server.http.post("/v2/repository/models/double0/unload").status_code == 200
    for pid in (killed := children_of(server.process.pid)):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: server.log.count("starting another") == len(killed))
    assert outputs(predict_later(server, "eager", [1]).reply())["y"] == [42]


def app_on(repository, **settings):
    return TestClient(create_app(repository, model_control_mode="on-demand", **settings))


def predict(client, name):
    return client.post(f"/v1/models/{name}:predict", json={"inputs": {"x": [1]}})


def test_the_model_used_longest_ago_is_evicted(repository, monkeypatch):
    monkeypatch.setattr("tensorgate.lifecycle.on_demand._GRACE_S", 60)  # Unloading may be slow.
    for name in "abcd":
        write_model(repository, name, NATIVE_DOUBLE)
    with app_on(repository, max_loaded_models=3, load_model=["a", "b"]) as client:
        assert loaded(client) == {"a", "b"}
        for name in "cbad":
            assert predict(client, name).status_code == 200
        assert loaded(client) == {"a", "b", "d"}


def test_an_open_sequence_keeps_its_model(repository):
    config = "sequence_batching { max_sequence_idle_microseconds: 100000000 }"
    write_python(repository, "steps", DOUBLE, config, 'execution = "thread"\ntimeout_s = 40')
    write_model(repository, "other", NATIVE_DOUBLE)

    def step(**flags):
        body = {"x": 1, "sequence_id": 1, **flags}
        assert client.post("/v2/models/steps/generate", json=body).json()["y"] == 2

    with app_on(repository, max_loaded_models=1, load_model=["steps"], timeout_s=1.5) as client:
        step(sequence_start=True)
        reply = predict(client, "other")
        assert (reply.status_code, "max_loaded_models" in reply.text) == (504, True)
        step(sequence_end=True)
        eventually(lambda: predict(client, "other").status_code == 200)


def test_a_failed_load_is_tried_again_after_the_interval_and_its_reason_can_be_hidden(repository):
    (gate := Gate(repository)).write()
    settings = {"load_retry_interval_s": 0.05, "hide_model_errors": True, "strict_readiness": True}
    with app_on(repository, **settings) as client:
        with gate.marker("fail-load"):
            assert predict(client, "m").json()["error"].endswith("see the server's log")
        assert "told" not in client.get("/v1/models/m").text
        assert client.get("/v2/health/ready").status_code == 200
        eventually(lambda: predict(client, "m").status_code == 200)


@pytest.mark.parametrize("mode", ["on-demand", "explicit"])
def test_a_renamed_model_answers_to_its_alias_and_is_known_by_it(repository, mode):
    write_model(repository, "other", NATIVE_DOUBLE)
    folder = write_model(repository, "folder", "raise RuntimeError('no weights')").parent
    (folder / "model-settings.json").write_text('{"name": "own"}')
    with TestClient(create_app(repository, model_control_mode=mode)) as client:
        if mode == "explicit":
            client.post("/v2/repository/models/own/load")
        assert "no weights" in predict(client, "folder").text
        assert client.get("/v2/models/folder/ready").status_code == 400
        assert client.get("/v2/models/neither/ready").status_code == 404


def test_a_request_that_names_no_model_does_not_depend_on_what_is_loaded(repository):
    write_model(repository, "a", NATIVE_DOUBLE)
    with app_on(repository, poll_interval_s=0.05) as client:
        assert client.post("/v1/models:predict", json={"instances": [1]}).status_code == 200
        write_model(repository, "b", NATIVE_DOUBLE)
        eventually(lambda: client.get("/v1/models").json()["models"] == ["a", "b"])
        assert client.post("/v1/models:predict", json={"instances": [1]}).status_code == 400


@pytest.mark.parametrize("command", ["triton", "tfserving"])
def test_the_other_commands_load_on_demand(serve, repository, tmp_path, command):
    for name in "ab":
        write_model(repository, name, NATIVE_DOUBLE)
    entries = (f'config {{ name: "{x}" base_path: "{repository / x}" }}' for x in "ab")
    (config := tmp_path / "models.config").write_text(
        f"model_config_list {{ {' '.join(entries)} }}"
    )
    flags = {
        "triton": (f"--model-repository={repository}", "--http-port=0", "--metrics-port=0"),
        "tfserving": (f"--model_config_file={config}", "--http-port=0"),
    }
    server = serve(*flags[command], ON_DEMAND, "--max-loaded-models=1", command=(command,))
    assert loaded(server.http) == set()
    assert [factor(server, name) for name in "ab"] == [2, 2]
    assert loaded(server.http) == {"b"}


def test_settings_that_cannot_be_honoured_are_refused(repository, monkeypatch):
    for name in "ab":
        write_model(repository, name, NATIVE_DOUBLE)
    with pytest.raises(ValueError, match="max_loaded_models needs model_control_mode"):
        create_app(repository, max_loaded_models=1)
    too_many = app_on(repository, max_loaded_models=1, load_model=["*"])
    with pytest.raises(ValueError, match="names 2 models, but --max-loaded-models is 1"), too_many:
        pass
    monkeypatch.setenv("TENSORGATE_MODEL_CONTROL_MODE", "on-demand")
    monkeypatch.setenv("TENSORGATE_MAX_LOADED_MODELS", "1")
    with tensorgate.load(repository) as models:
        assert models.infer("b", {"x": [2]})["y"].tolist() == [4]
