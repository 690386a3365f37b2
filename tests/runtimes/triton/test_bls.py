"""Business logic scripting: a TritonPythonModel calls other models."""

import pytest
from fastapi.testclient import TestClient

from tensorgate import create_app
from tests.gates import HOLD, RAISE, REFUSE, Gate, Pending, metric
from tests.runtimes.triton.composed import (
    DOUBLE,
    NATIVE_COUNT,
    NATIVE_DOUBLE,
    generate,
    noted,
    write_onnx_double,
    write_python,
    y_from,
)
from tests.support import Server, eventually, write_model

CALLER = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.run(x_of(request), **options(request)) for request in requests]

    def run(self, x, to, how="exec", note=None, wait_us=0):
        if how in ("load_model", "unload_model"):
            getattr(pb, how)(to)
            return answer(pb.is_model_ready(to))
        request = call(to, x, timeout=wait_us, parameters={"to": "caller"})
        if how in ("cancel", "drop"):
            self.responses = request.exec(decoupled=True)
            first = next(self.responses)
            self.responses.cancel() if how == "cancel" else delattr(self, "responses")
            return first
        if how == "both":
            first, second = request.exec(decoupled=True), request.exec(decoupled=True)
            return answer([y_of(response)[0] for response in (*second, *first)])
        responses = list(request.exec(decoupled=True)) if how == "iterate" else [request.exec()]
        if not responses[-1].has_error():
            return answer(np.concatenate(list(map(y_of, responses))))
        error = responses[-1].error()
        if note:
            Path(note).write_text(error.message())
        relayed = pb.TritonError("relayed " + error.message(), error.code())
        return pb.InferenceResponse(error=relayed)
"""
FAN = """
class TritonPythonModel:
    async def execute(self, requests):
        (request,) = requests
        names = [to.encode() for to in options(request)["to"]]  # As a BYTES tensor gives them.
        calls = [call(name, x_of(request)).async_exec() for name in names]
        return [answer(np.concatenate(list(map(y_of, await asyncio.gather(*calls)))))]
"""
CALLS_WHILE_LOADING = """
class TritonPythonModel:
    def initialize(self, args):
        self.y = y_of(call("triton", np.array([4])).exec())

    def execute(self, requests):
        return [answer(self.y)]
"""


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("bls") / "models", "gated")


@pytest.fixture(scope="module")
def server(gate):
    models = gate.repository
    gate.write(config="instances = 2")
    write_python(models, "caller", CALLER)
    write_python(models, "other", CALLER)
    write_python(models, "hasty", CALLER, toml="timeout_s = 1")
    write_python(models, "fan", FAN)
    write_python(models, "inline", FAN, toml='execution = "inline"')
    write_python(models, "early", CALLS_WHILE_LOADING, toml='execution = "thread"')
    write_python(models, "triton", DOUBLE)
    write_model(models, "native", NATIVE_DOUBLE)
    write_model(models, "spare", NATIVE_DOUBLE)
    write_model(models, "count", NATIVE_COUNT)
    write_onnx_double(models, "onnx")
    write_model(models, "split", NATIVE_DOUBLE, config="traffic = { 1 = 50, 2 = 50 }")
    write_model(models, "split", NATIVE_DOUBLE.replace("* 2", "* 3"), version=2)
    with Server(models.parent, models, "--model-control-mode=explicit", "--load-model=*") as server:
        yield server


@pytest.mark.parametrize("how", ["exec", "iterate"])
@pytest.mark.parametrize("callee", ["native", "onnx", "triton"])
def test_any_runtime_can_be_called(server, callee, how):
    assert y_from(server, "caller", [1, 2], to=callee, how=how) == [2, 4]


def test_async_calls_reach_every_runtime(server):
    assert y_from(server, "fan", 3, to=["native", "onnx", "triton"]) == [6, 6, 6]


def test_a_call_inherits_the_routing_key(server):
    def y(model, key, **parameters):
        path, headers = f"/v2/models/{model}/generate", {"X-Routing-Key": str(key)}
        return server.http.post(path, json={"x": 1, **parameters}, headers=headers).json()["y"]

    direct = [y("split", key) for key in range(20)]
    assert set(direct) == {2, 3}
    assert [y("caller", key, to="split") for key in range(20)] == direct
    assert [y("fan", key, to=["split"]) for key in range(20)] == direct


def test_async_calls_run_side_by_side(server, gate):
    gate.forget()
    with gate.marker("hold"):
        pending = Pending(server, "/v2/models/fan/generate", {"x": HOLD, "to": ["gated"] * 2})
        eventually(lambda: len(gate.calls()) == 2, "both calls to begin")
    assert pending.reply().json()["y"] == [HOLD, HOLD]


def test_a_stream_is_an_iterator(server):
    assert y_from(server, "caller", 3, to="count", how="iterate") == [0, 1, 2]


@pytest.mark.parametrize("how", ["cancel", "drop"])
def test_an_iterator_that_is_given_up_frees_the_callee(server, how):
    assert y_from(server, "caller", 10**12, to="count", how=how) == 0
    assert y_from(server, "caller", 2, to="count", how="iterate") == [0, 1]


def test_two_streams_of_one_instance_can_be_read_in_any_order(server):
    assert y_from(server, "caller", 40, to="count", how="both") == [*range(40)] * 2


@pytest.mark.parametrize(
    ("callee", "x", "how", "status", "text"),
    [
        ("absent", 1, "exec", 404, "absent"),
        ("absent", 1, "iterate", 404, "absent"),
        ("gated", RAISE, "exec", 500, "told to raise"),
        ("gated", REFUSE, "exec", 400, "told to refuse"),
        ("count", 3, "exec", 501, "streams its responses"),
        ("count", 1, "iterate", 500, "one is too few"),
        ("caller", 1, "exec", 500, "circle"),
        ("other", 1, "exec", 500, "'other' -> 'caller' -> 'other'"),
    ],
)
def test_a_failure_is_a_response(server, callee, x, how, status, text):
    reply = generate(server, "caller", x, to=callee, how=how)
    assert reply.status_code == status
    assert "relayed" in reply.text
    assert text in reply.text


def test_a_call_has_a_timeout_of_its_own(server, gate):
    with gate.marker("hold"):
        reply = generate(server, "caller", HOLD, to="gated", wait_us=20_000)
    assert "relayed time ran out" in reply.text


def test_a_call_shares_the_deadline_and_its_caller_survives_it(server, gate, tmp_path):
    note = tmp_path / "note"
    with gate.marker("hold"):
        assert generate(server, "hasty", HOLD, to="gated", note=str(note)).is_server_error
        assert "time ran out in a call to model 'gated'" in noted(note)
    assert y_from(server, "hasty", 1, to="native") == 2
    assert metric(server, "restarts_total", model="hasty") == 0
    assert "was killed" not in server.log


def test_initialize_may_call_a_model_that_is_still_loading(server):
    assert y_from(server, "early", 0) == 8


def test_a_model_unloads_and_loads_another(server):
    assert y_from(server, "caller", 0, to="spare", how="unload_model") == 0
    assert generate(server, "spare", 1).status_code == 404
    assert y_from(server, "caller", 0, to="spare", how="load_model") == 1
    assert y_from(server, "spare", 1) == 2


@pytest.mark.parametrize(("name", "text"), [("caller", "itself"), ("absent", "absent")])
def test_a_load_that_cannot_work_raises(server, name, text):
    error = generate(server, "caller", 0, to=name, how="load_model").json()["error"]
    assert "TritonModelException" in error
    assert text in error


def test_an_async_execute_cannot_be_inline(server):
    assert "would block the server" in generate(server, "inline", 0).text


ANNOTATED = """
class TritonPythonModel:
    def execute(self, requests):
        tensors = [pb.Tensor("y", x_of(requests[0]))]
        return [pb.InferenceResponse(tensors, parameters={"tokens": 3, "cut": True})]
"""


def test_a_responses_parameters_reach_the_client(repository):
    write_python(repository, "annotated", ANNOTATED)
    body = {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [1]}]}
    with TestClient(create_app(repository)) as client:
        reply = client.post("/v2/models/annotated/infer", json=body).json()
    assert reply["parameters"] == {"tokens": 3, "cut": True}
