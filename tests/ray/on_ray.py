"""Tests against a real Ray cluster. `test_ray.py` runs them in a namespace with only loopback."""

import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import ray
from ray import serve
from ray.serve.scripts import cli as serve_command

from tensorgate.ray import build
from tests.conformance import run
from tests.gates import HOLD, Gate, factor, is_running, outputs, predict_later, statuses
from tests.ray.loopback_only import has_only_loopback
from tests.runtimes.triton.folders import X_TO_Y, write_python
from tests.support import PATIENCE_S, ROOT, eventually, write_model

SUITES = [ROOT / "tests/conformance" / name for name in ("v2", "tfserving")]
URL = "http://127.0.0.1:8000"
START_S = 240

THREADS = """
import gc

from tensorgate.engine.version import Version

class Threads(Model):
    inputs = [TensorSpec("x", "INT64", None)]
    outputs = [TensorSpec("y", "INT64", [2])]

    def predict(self, inputs):
        gc.unfreeze()  # Ray hides what was made at start-up from the collector.
        (threads,) = {x.threads for x in gc.get_objects() if type(x) is Version}
        return {"y": [threads, int(os.environ["OMP_NUM_THREADS"])]}
"""
STREAM = """
class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        sender.send(respond(y=np.float32([1])))
        while not (Path(__file__).parents[3] / "go-on").exists():
            time.sleep(0.005)
        sender.send(respond(y=np.float32([2])), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def cluster():
    assert has_only_loopback(), "run these through tests/ray/test_ray.py"
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    # It ends with the namespace.
    ray.init("local", num_cpus=6, include_dashboard=False, object_store_memory=100 << 20)


@pytest.fixture(scope="module")
def server(cluster, tmp_path_factory):
    """Two replicas, with the conformance models, two gated ones and one that runs sequences."""
    repository = tmp_path_factory.mktemp("ray") / "models"
    run.write_models(repository, [suite / "models.json" for suite in SUITES], "native")
    gate, hasty = Gate(repository), Gate(repository, "hasty")
    gate.write(config="max_batch_size = 64")
    hasty.write(config="timeout_s = 2")
    (cached := Gate(repository, "cached")).write(config="[cache]")
    split = Gate(repository, "split")
    split.write(1)
    split.write(2)
    split.write(3, "traffic = { 1 = 50, 2 = 50 }\nshadow = 3")
    write_python(repository, "sequences", config=X_TO_Y + "sequence_batching {}")
    (repository / "sequences/model.toml").write_text('execution = "thread"')
    arguments = {
        "repository": repository,
        "num_replicas": 2,
        "health_check_period_s": 0.5,
        "graceful_shutdown_wait_loop_s": 0.1,
        "poll_interval_s": 0.5,
        "stuck_timeout_s": 0.5,
        "shutdown_timeout_s": 2,
        "log_predictions": repository.with_name("predictions"),
    }
    serve.run(build(arguments), name="main")
    with httpx.Client(base_url=URL, timeout=PATIENCE_S, trust_env=False) as http:
        yield SimpleNamespace(http=http, port=8000, gate=gate, hasty=hasty, cached=cached)


def running_replicas(application):
    time.sleep(0.2)  # Asking more often slows the controller down.
    deployments = serve.status().applications[application].deployments.values()
    return sum(deployment.replica_states.get("RUNNING", 0) for deployment in deployments)


def answering_pids(server, without=None):
    """Wait for two replicas to answer."""
    pids = set()

    def both_answer():
        time.sleep(0.1)  # Leaves the CPU to a replica that is starting.
        reply = predict_later(server, "m", [1]).reply()
        pids.update(outputs(reply)["pid"] if reply.is_success else ())
        return len(pids - {without}) == 2

    eventually(both_answer, "two replicas", START_S)
    return pids - {without}


def test_the_conformance_cases_pass(server):
    assert len(answering_pids(server)) == running_replicas("main") == 2
    lines = [x for suite in SUITES for x in (suite / "cases.jsonl").read_bytes().splitlines()]
    faults = {case["id"]: run.faults(URL, case, peer=False) for case in map(json.loads, lines)}
    assert len(faults) > 250
    assert {name: found for name, found in faults.items() if found} == {}


def test_the_replicas_share_a_prediction_log(server):
    def logged_pids():
        files = server.gate.repository.with_name("predictions").glob("*.jsonl")
        lines = [json.loads(x) for file in files for x in file.read_bytes().split(b"\n")[:-1]]
        return {values[0] for x in lines for name, _, values in x["outputs"] if name == "pid"}

    pids = answering_pids(server)
    eventually(lambda: logged_pids() >= pids, "lines from both replicas")


def test_a_key_keeps_its_version_in_every_replica(server):
    def answers(key):
        body, headers = {"inputs": {"x": [1]}}, {"X-Routing-Key": key}
        replies = [
            server.http.post("/v1/models/split:predict", json=body, headers=headers)
            for _ in range(10)
        ]
        return {(x.headers["X-Model-Version"], outputs(x)["pid"][0]) for x in replies}

    by_key = [answers(f"user-{number}") for number in range(10)]
    assert any(len(found) == 2 for found in by_key)
    assert {"".join({version for version, _ in found}) for found in by_key} == {"1", "2"}
    eventually(lambda: 'result="different",version="3"' in server.http.get("/metrics").text)


def test_each_replica_has_a_response_cache(server):
    pids = {outputs(predict_later(server, "cached", [1]).reply())["pid"][0] for _ in range(10)}
    assert len(server.cached.calls()) == len(pids) <= 2


def test_a_request_has_one_id(server):
    for headers in ({}, {"X-Request-ID": "mine"}):
        reply = server.http.post("/v1/models/m:predict", json={"inputs": [1]}, headers=headers)
        (identity,) = reply.headers.get_list("X-Request-ID")
        assert identity == headers.get("X-Request-ID", identity)


def test_the_batcher_sees_more_than_rays_default_of_five(server):
    def depth():
        line = 'tensorgate_queue_depth{model="m"} '
        return float(server.http.get("/metrics").text.partition(line)[2].split()[0])

    with server.gate.marker("hold"):
        waiting = [predict_later(server, "m", [HOLD]) for _ in range(100)]
        eventually(lambda: depth() > 5, "a queue")
    assert all(request.reply().is_success for request in waiting)
    assert max(map(len, server.gate.calls())) > 5


@pytest.mark.parametrize("verb", ["load", "unload"])
def test_the_load_api_is_refused(server, verb):
    reply = server.http.post(f"/v2/repository/models/m/{verb}")
    assert reply.status_code == 501
    assert "would reach only one replica" in reply.json()["error"]


def test_sequences_are_refused(server):
    state, reason = statuses(server, "sequences")[1]
    assert state == "UNAVAILABLE"
    assert "may arrive at any replica" in reason


def test_every_replica_follows_the_repository(server):
    server.gate.forget()
    server.gate.write(2)
    eventually(lambda: len({x["pid"] for x in server.gate.events("unload")}) == 2, "both to move")
    assert {factor(server) for _ in range(10)} == {2}


def test_service_goes_on_while_a_killed_replica_returns(server):
    victim, survivor = answering_pids(server)
    replies, done = [], threading.Event()

    def keep_calling():
        while not done.wait(0.1):  # More would take the CPU that the new replica needs.
            replies.append(predict_later(server, "m", [1]).reply())

    def the_next(count):
        start = len(replies)
        eventually(lambda: len(replies) >= start + count, "replies")
        return replies[start:]

    server.gate.forget()
    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_calling) for _ in range(3)]
        try:
            with server.gate.marker("hold-load"):
                the_next(20)
                os.kill(victim, signal.SIGKILL)
                (loading,) = eventually(lambda: server.gate.events("loading"), "a start", START_S)
                # The newcomer is held in its load, and must be sent nothing yet.
                assert {outputs(reply)["pid"][0] for reply in the_next(40)} == {survivor}
            assert answering_pids(server, without=victim) == {survivor, loading["pid"]}
        finally:
            done.set()
        for caller in callers:
            caller.result()
    failed = [(reply.status_code, reply.text) for reply in replies if not reply.is_success]
    assert len(failed) <= len(callers), failed  # Only those that were inside the victim.


def test_a_stuck_replica_is_replaced(server):
    before = answering_pids(server)
    with server.hasty.held(server) as (request,):
        assert request.reply().status_code == 504
        stuck = server.hasty.last_pid()
        eventually(lambda: not is_running(stuck), "Ray to end the replica", START_S)
    assert len(answering_pids(server, without=stuck) & before) == 1


@pytest.fixture(scope="module")
def from_the_config_file(cluster, tmp_path_factory):
    """A second application, beside the first."""
    repository = tmp_path_factory.mktemp("config") / "models"
    write_model(repository, "threads", THREADS)
    (gate := Gate(repository)).write()
    decoupled = X_TO_Y + "model_transaction_policy { decoupled: true }"
    write_python(repository, "stream", STREAM, decoupled)
    text = (ROOT / "deploy/ray-serve.yaml").read_text().replace("/srv/models", str(repository))
    text = text.replace("num_cpus: 2", "num_cpus: 3")  # Unlikely to be the machine's count.
    (config := repository.with_name("serve.yaml")).write_text(text)
    serve_command(["run", str(config), "--non-blocking"], standalone_mode=False)
    eventually(lambda: running_replicas("models"), "the replica", START_S)
    with httpx.Client(base_url=f"{URL}/models", timeout=PATIENCE_S, trust_env=False) as http:
        eventually(lambda: http.get("/v2/health/ready").is_success, "the route")
        yield SimpleNamespace(http=http, gate=gate, folder=repository.parent)


def test_it_serves_under_its_route_prefix(from_the_config_file):
    http = from_the_config_file.http
    assert http.get("/v1/models").json() == {"models": ["m", "stream", "threads"]}
    assert outputs(http.post("/v1/models/m:predict", json={"inputs": {"x": [7]}}))["y"] == [7]
    assert http.get("/docs").is_success
    assert http.get("/openapi.json").json()["paths"]
    assert http.get("/ui").is_success
    assert "threads" in http.get("/ui/api/state").text


def test_threads_follow_the_replicas_cpus(from_the_config_file):
    reply = from_the_config_file.http.post("/v1/models/threads:predict", json={"inputs": 0})
    assert reply.json() == {"outputs": [3, 3]}


def test_a_models_process_streams_through_the_proxy(from_the_config_file):
    path = "/v2/models/stream/generate_stream"
    with from_the_config_file.http.stream("POST", path, json={"x": 0}) as reply:
        events = (json.loads(x.removeprefix("data: ")) for x in reply.iter_lines() if x)
        assert next(events)["y"] == 1
        (from_the_config_file.folder / "go-on").touch()
        assert [event["y"] for event in events] == [2]


def test_models_unload_when_the_application_is_deleted(from_the_config_file):
    serve.delete("models")
    assert len(from_the_config_file.gate.events("unload")) == 1


def test_a_replica_loads_and_evicts_on_demand(cluster, tmp_path):
    gates = [Gate(tmp_path / "models", name) for name in "ab"]
    for gate in gates:
        gate.write()
    settings = {"model_control_mode": "on-demand", "max_loaded_models": 1}
    application = build({"repository": tmp_path / "models", **settings})
    serve.run(application, name="lazy", route_prefix="/lazy")
    with httpx.Client(base_url=f"{URL}/lazy", timeout=PATIENCE_S, trust_env=False) as http:
        eventually(lambda: http.get("/v1/models/a").is_success, "the route")
        for name in "aba":
            reply = http.post(f"/v1/models/{name}:predict", json={"inputs": {"x": [7]}})
            assert outputs(reply)["y"] == [7]
        assert "tensorgate_on_demand_evictions_total 2" in http.get("/metrics").text
    assert [len(gate.events("loading")) for gate in gates] == [2, 1]


def test_a_failed_start_gives_the_reason(cluster, tmp_path):
    application = build({"repository": tmp_path / "absent", "max_constructor_retry_count": 1})
    with pytest.raises(RuntimeError):
        serve.run(application, name="absent", route_prefix="/absent")
    status = serve.status().applications["absent"].deployments["tensorgate"]
    assert f"{tmp_path}/absent does not exist" in status.message
