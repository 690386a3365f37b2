"""The response cache. A model's `y` counts its calls, so two replies with one `y` show a hit."""

import itertools
import threading

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as grpc_client
from fastapi.testclient import TestClient

import tensorgate
from tensorgate.api import cache
from tensorgate.api.cache import request_key
from tensorgate.contract import Request
from tests.gates import (
    HOLD,
    HOLD_AGAIN,
    RAISE,
    Gate,
    infer_later,
    metric,
    outputs,
    predict_later,
    tensor,
    wait_for_queue,
)
from tests.runtimes.triton.composed import (
    NATIVE_COUNT,
    streamed,
    write_ensemble,
    write_python,
    y_from,
)
from tests.support import Server, eventually, write_model

CACHE = "[cache]"
TRITON_CACHE = "response_cache { enable: true }"
TENSORS = """
class M(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]
"""
COUNTER = f"""{TENSORS}
    y = np.zeros(1, np.int64)

    def predict(self, inputs):
        inputs["x"][...] = 0  # Neither this nor the reused output may reach the cache.
        self.y += 1
        return dict(y=self.y)
"""
CALLER = f"""{TENSORS}
    def predict(self, inputs, context):
        try:
            y = context.infer(self.parameters["callee"], inputs)["y"]
        except Exception:
            return dict(y=[-1])
        y += 100
        return dict(y=y)
"""
TRITON_COUNTER = """
class TritonPythonModel:
    calls = itertools.count(1)

    def execute(self, requests):
        return [answer(next(self.calls)) for _ in requests]
"""

_unused = itertools.count(1000)


def write_caller(repository, name, callee, config=""):
    write_model(repository, name, CALLER, config=f'parameters.callee = "{callee}"\n{config}')


def turn_on_for_ensemble(folder):
    with (folder / "config.pbtxt").open("a") as config:
        config.write(TRITON_CACHE)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    models = folder / "models"
    write_model(models, "counter", COUNTER, config=CACHE)
    write_model(models, "plain", COUNTER)
    write_model(models, "stream", NATIVE_COUNT, config=CACHE)
    write_caller(models, "caller", "counter")
    (gate := Gate(models, "gated")).write(config=f"max_queue_size = 1\n{CACHE}")
    in_thread = 'execution = "thread"'
    write_python(models, "triton", TRITON_COUNTER, TRITON_CACHE, in_thread)
    write_python(
        models, "sequence", TRITON_COUNTER, TRITON_CACHE + "sequence_batching {}", in_thread
    )
    (step := Gate(models, "step")).write()
    write_caller(models, "middle", "step")
    write_caller(models, "top", "middle", CACHE)
    write_caller(models, "hopeful", "late", CACHE)
    flags = "--grpc-port=0", "--model-control-mode=explicit", "--load-model=*", "--triton-metrics"
    with Server(folder, models, *flags) as server:
        yield server, models, gate, step


def v2(server, model, x, **body):
    return outputs(server.infer(model, inputs=[tensor("x", [x])], **body))["y"][0]


def tfserving(server, model, x):
    return server.predict(model, instances=[x]).raise_for_status().json()["predictions"][0]


def chunked(server, model, x):
    """The fast path does not take this."""
    body = iter([b'{"instances": [%d]}' % x])
    return server.http.post(f"/v1/models/{model}:predict", content=body).json()["predictions"][0]


def grpc(server, model, x):
    given = grpc_client.InferInput("x", [1], "INT64").set_data_from_numpy(np.array([x]))
    with grpc_client.InferenceServerClient(server.grpc_address) as client:
        return client.infer(model, [given]).as_numpy("y")[0]


def load(server, model):
    server.http.post(f"/v2/repository/models/{model}/load").raise_for_status()


def key(inputs=None, outputs=("y",), **fields):
    return request_key(
        Request({"x": np.int32([1, 2])} if inputs is None else inputs, outputs, **fields)
    )


def texts(*items):
    return {"x": np.array(items, object)}


def test_requests_that_differ_have_different_keys():
    x, long = np.int32([1, 2]), np.zeros(5000)
    values = [
        1,
        1.0,
        True,
        "1",
        [1],
        {"a": 1},
        {"a": True},
        0.0,
        -0.0,
        long,
        np.eye(1, 5000, 2500)[0],
    ]
    keys = [
        key(),
        *(key({"x": x.view(dtype)}) for dtype in ("uint32", "float32", "int64", "int16")),
        *(key({"x": x.view(dtype)}) for dtype in ("float16", ml_dtypes.bfloat16)),
        *(key({"x": x.reshape(shape)}) for shape in ([1, 2], [2, 1])),
        *(key({"x": np.zeros(shape, np.int32)}) for shape in ([], [1], [0], [0, 1], [1, 0])),
        key({"x": x[::-1]}),
        key({"z": x}),
        key({}),
        key({"x": x, "z": x}),
        key({"z": x, "x": x}),
        *(key(texts(*x)) for x in ([b"ab", b"c"], [b"a", b"bc"], [b""], [None], [b"None"])),
        *(key(outputs=x) for x in (("y", "z"), ("z", "y"), ("yz",))),
        *(key(parameters={"p": value}) for value in values),
        key(signature="other"),
        key(protocol="v2"),
        key(priority=1),
        key(timeout_s=1.0),
    ]
    assert len(set(keys)) == len(keys)


def test_a_new_field_of_a_request_must_be_put_in_the_key_or_left_out():
    hashed = {"inputs", "outputs", "signature", "parameters", "protocol", "priority", "timeout_s"}
    left_out = {"id", "deadline", "call_id", "sequence", "regions", "row_numbers", "routing_key"}
    assert set(Request.__slots__) == hashed | left_out


def test_equal_requests_have_one_key():
    assert key(id="a", deadline=1) == key(id="b", deadline=2)
    assert key(parameters={"a": 1, "b": 2}) == key(parameters={"b": 2, "a": 1})
    assert key({"x": np.frombuffer(np.int32([1, 2]).tobytes(), np.int32)}) == key()
    assert key({"x": np.eye(3, k=1).T}) == key({"x": np.eye(3, k=-1)})
    assert key(texts(*[b"same"] * 2)) == key(texts(b"same", b"SAME".lower()))


@pytest.mark.parametrize("first", [v2, tfserving, chunked, grpc])
def test_every_dialect_and_transport_shares_an_answer(server, first):
    x = next(_unused)
    y = first(server, "counter", x)
    assert first(server, "counter", next(_unused)) == y + 1
    assert [send(server, "counter", x) for send in (v2, tfserving, chunked, grpc)] == [y] * 4
    assert v2(server, "counter", x, parameters={"p": 1}) == y + 2


def test_a_hit_takes_the_fast_path_and_has_its_own_ids(server):
    y = v2(server, "counter", 1, id="first")
    before = metric(server, "fast_path_requests_total")
    body = {"id": "second", "inputs": [tensor("x", [1])]}
    reply = server.http.post("/v2/models/counter/infer", json=body, headers={"X-Request-ID": "r"})
    assert (outputs(reply), reply.json()["id"]) == ({"y": [y]}, "second")
    assert reply.headers["x-request-id"] == "r"
    assert metric(server, "fast_path_requests_total") == before + 1


def test_a_model_that_writes_to_a_nested_result_changes_nothing(server):
    x = next(_unused)
    y = v2(server, "caller", x)
    assert [v2(server, "caller", x), v2(server, "caller", x)] == [y, y]
    assert v2(server, "counter", x) == y - 100


def test_only_a_model_that_asks_has_a_cache_or_its_series(server):
    assert v2(server, "plain", 1) != v2(server, "plain", 1)
    lines = server.http.get("/metrics").text.splitlines()
    assert not [x for x in lines if "_cache_" in x and ('"plain"' in x or '"stream"' in x)]


def test_a_failure_is_not_kept(site):
    server, _, gate, _ = site
    for _ in range(2):
        assert predict_later(server, "gated", [RAISE]).reply().status_code == 500
    assert gate.calls().count([RAISE]) == 2


def test_a_hit_needs_no_room_in_the_queue(site):
    server, _, gate, _ = site
    assert v2(server, "gated", 7) == 7
    with gate.held(server) as (running,):
        waiting = infer_later(server, "gated", [8])
        wait_for_queue(server, "gated", 1)
        assert [send(server, "gated", 7) for send in (v2, grpc)] == [7, 7]
        assert infer_later(server, "gated", [9]).reply().status_code == 503
        with pytest.raises(grpc_client.InferenceServerException, match="max_queue_size"):
            grpc(server, "gated", 9)
    assert [outputs(x.reply())["y"] for x in (running, waiting)] == [[HOLD], [8]]


def test_streams_and_sequences_are_never_cached(server):
    for words in ("streams", "runs sequences"):
        assert f"the response cache has no effect on a model that {words}" in server.log
    assert streamed(server, "stream", 2) == streamed(server, "stream", 2) == [0, 1]
    step = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
    for model in ("sequence", "counter"):
        assert y_from(server, model, 1, **step) != y_from(server, model, 1, **step)
    assert streamed(server, "counter", 1) != streamed(server, "counter", 1)


def test_tritons_statistics_and_metrics(server):
    assert [v2(server, "triton", x) for x in (5, 5, 6, 5, 6)] == [1, 1, 2, 1, 2]
    (row,) = server.http.get("/v2/models/triton/stats").json()["model_stats"]
    counts = {name: pair["count"] for name, pair in row["inference_stats"].items()}
    expected = {"success": 5, "queue": 5, "compute_infer": 2, "cache_hit": 3, "cache_miss": 2}
    assert counts.items() >= expected.items()
    assert (row["inference_count"], row["execution_count"]) == (2, 2)
    with grpc_client.InferenceServerClient(server.grpc_address) as client:
        stats = client.get_inference_statistics("triton").model_stats[0].inference_stats
        assert client.get_model_config("triton").config.response_cache.enable
    assert (stats.cache_hit.count, stats.cache_miss.count, stats.cache_hit.ns > 0) == (3, 2, True)
    lines = server.http.get("/metrics").text.replace(".0\n", "\n").splitlines()
    for name, count in (("cache_num_hits_per_model", 3), ("inference_request_success", 5)):
        assert f'nv_{name}{{model="triton",version="1"}} {count}' in lines
    assert [metric(server, f"cache_{x}_total", model="triton") for x in ("hits", "misses")] == [
        3,
        2,
    ]


def test_a_reload_or_unload_frees_the_answers(site):
    server, models, *_ = site
    (gate := Gate(models, "reloaded")).write(config=CACHE)
    load(server, "reloaded")
    assert v2(server, "reloaded", 3) == 3
    gate.write(factor=20)
    load(server, "reloaded")
    assert v2(server, "reloaded", 3) == 60
    assert metric(server, "cache_bytes", model="reloaded") > 0
    server.http.post("/v2/repository/models/reloaded/unload").raise_for_status()
    eventually(lambda: metric(server, "cache_bytes", model="reloaded") == 0)


def test_a_callers_answers_go_when_a_model_behind_it_changes(site):
    server, _, _, step = site
    step.write(factor=2)
    load(server, "step")
    eventually(lambda: v2(server, "top", 3) and metric(server, "cache_hits_total", model="top"))
    step.forget()
    load(server, "plain")  # This one is not behind it.
    assert (v2(server, "top", 3), step.calls()) == (206, [])
    step.write(factor=30)
    load(server, "step")
    assert v2(server, "top", 3) == 290


def test_an_answer_from_a_step_that_was_replaced_meanwhile_is_not_kept(site):
    server, _, _, step = site
    step.write(factor=400)
    load(server, "step")
    with step.marker("hold-again"):
        old = infer_later(server, "top", [HOLD_AGAIN])
        eventually(lambda: [HOLD_AGAIN] in step.calls())
        step.write(factor=5000)
        load(server, "step")
    assert outputs(old.reply())["y"] == [200 + 400 * HOLD_AGAIN]
    assert v2(server, "top", HOLD_AGAIN) == 200 + 5000 * HOLD_AGAIN


def test_an_answer_made_after_a_failed_call_is_not_kept(site):
    server, models, *_ = site
    assert v2(server, "hopeful", 3) == -1
    Gate(models, "late").write()
    load(server, "late")
    assert v2(server, "hopeful", 3) == 103


def test_an_ensemble_is_cached_only_while_its_step_has_no_split(site):
    server, models, *_ = site
    for version in (1, 2):
        source = f"{TENSORS}    def predict(self, _): return dict(y=[{version}])"
        write_model(models, "part", source, version)

    def answers(traffic):
        (models / "part/model.toml").write_text(f'versions = "all"\ntraffic = {{ {traffic} }}')
        load(server, "part")
        load(server, "ensemble")
        before = metric(server, "cache_hits_total", model="ensemble")
        seen = {v2(server, "ensemble", 1) for _ in range(30)}
        return seen, metric(server, "cache_hits_total", model="ensemble") - before

    write_ensemble(models, "ensemble", ("part", "x", "y"))
    turn_on_for_ensemble(models / "ensemble")
    assert answers("1 = 100, 2 = 0") == ({1}, 29)
    assert answers("1 = 50, 2 = 50") == ({1, 2}, 0)
    assert answers("1 = 0, 2 = 100") == ({2}, 29)


def test_each_version_has_its_own_answers_and_a_shadows_hits_are_not_counted(site):
    server, models, *_ = site
    gate = Gate(models, "rollout")
    for version in (1, 2, 3):
        gate.write(version, f'traffic = {{ 1 = 50, 2 = 50 }}\nshadow = "3"\n{CACHE}')
    load(server, "rollout")
    for _ in range(20):
        reply = infer_later(server, "rollout", [1]).reply()
        assert outputs(reply)["y"] == [int(reply.headers["x-model-version"])]
    eventually(lambda: metric(server, "shadow_requests_total", model="rollout") == 20)
    assert (
        sum(metric(server, f"cache_{x}_total", model="rollout") for x in ("hits", "misses")) == 20
    )


def test_a_large_request_is_hashed_off_the_event_loop(repository, monkeypatch):
    threads = []

    def noting_key(request):
        threads.append(threading.current_thread().name)
        return request_key(request)

    monkeypatch.setattr(cache, "request_key", noting_key)
    write_model(repository, "m", COUNTER, config=CACHE)
    with tensorgate.load(repository) as models:
        assert [models.infer("m", {"x": np.arange(1 << 20)})["y"][0] for _ in "ab"] == [1, 1]
    assert [name.partition("_")[0] for name in threads] == ["codec"] * 2


@pytest.mark.parametrize(
    ("config", "usual", "most"),
    [('[cache]\nsize = "4KiB"', "1MiB", 4096), (CACHE, "2kB", 2000), ("cache.size = 4096", 0, 0)],
)
def test_the_size_is_the_models_or_else_the_servers(repository, config, usual, most):
    write_model(repository, "m", COUNTER, config=config)
    with TestClient(tensorgate.create_app(repository, response_cache_size=usual)) as client:
        for x in range(20):
            client.post("/v1/models/m:predict", json={"instances": [x]}).raise_for_status()
        _, _, rest = client.get("/metrics").text.partition('tensorgate_cache_bytes{model="m"} ')
    assert most / 2 <= float(rest.partition("\n")[0] or 0) <= most


def test_each_worker_has_a_cache_and_the_counts_are_totals(repository, serve):
    (gate := Gate(repository)).write(config=CACHE)
    server = serve(repository, "--workers=2")
    for _ in range(12):
        assert outputs(predict_later(server, "m", [3]).reply())["y"] == [3]
    misses = len({call["pid"] for call in gate.events("call")})
    assert (len(gate.calls()), metric(server, "cache_misses_total")) == (misses, misses)
    (row,) = server.http.get("/v2/models/m/stats").json()["model_stats"]
    assert row["inference_stats"]["cache_hit"]["count"] == 12 - misses
