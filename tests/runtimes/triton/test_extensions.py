"""Config, statistics, classification and metrics, on two workers."""

import time

import httpx
import pytest

from tests.runtimes.triton.folders import X_TO_Y, floats, triton_server, write_python
from tests.support import PATIENCE_S, eventually, write_model

NATIVE = """
class Scores(Model):
    inputs = [TensorSpec("x", "FP32", [-1, 3])]
    outputs = [TensorSpec("y", "FP32", [-1, 3]), TensorSpec("n", "INT8", [-1, 3])]

    def predict(self, inputs):
        return {"y": inputs["x"], "n": inputs["x"].astype(np.int8)}
"""
MEASURES = """
Family = pb_utils.MetricFamily


class TritonPythonModel:
    def initialize(self, args):
        self.calls = Family("calls", "Calls.", Family.COUNTER).Metric({"kind": 'a "b"'})
        self.sizes = Family("sizes", "Sizes.", Family.HISTOGRAM).Metric({}, [1, 5, float("inf")])

    def execute(self, requests):
        (request,) = requests
        if read(request, "x")[0] < 0:
            raise RuntimeError("told to raise")
        self.calls.increment(1)
        self.sizes.observe(2)
        return [respond(y=np.float32([os.getpid()]))]
"""
LABELLED = X_TO_Y.replace('name: "y"', 'name: "y" label_filename: "labels.txt"')


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("extensions") / "models"
    write_model(models, "native", NATIVE, config="max_batch_size = 8\n[parameters]\nkey = 'secret'")
    write_python(models, "measures", MEASURES)
    policy = "version_policy { specific { versions: [2, 10] } }"
    folder = write_python(models, "labelled", config=LABELLED + policy, versions=[2, 10, 11])
    (folder / "labels.txt").write_bytes("cat\r\ncafé au lait\r\n".encode("utf-8-sig"))
    (folder / "model.toml").write_text('execution = "thread"')
    with triton_server(models, "--workers=2") as server:
        yield server


@pytest.fixture(scope="module")
def metrics_port(server):
    port = server.wait_for_log(r"metrics are also on port (\d+)")[1]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def successes(server):
    """Call `measures` until both workers have answered, and fail it once."""
    pids = []

    def call(value):
        url, body = f"{server.url}/v1/models/measures:predict", {"inputs": [value]}
        return httpx.post(url, json=body, trust_env=False, timeout=PATIENCE_S)

    def both_have_answered():
        pids.extend(call(1).json()["outputs"])
        return len(set(pids)) == 2

    eventually(both_have_answered)
    assert call(-1).status_code == 500
    assert server.infer("measures", inputs=[]).status_code == 400
    return len(pids)


def classes(server, model, tensor, count, output="y"):
    outputs = [{"name": output, "parameters": {"classification": count}}]
    (answer,) = server.infer(model, inputs=[tensor], outputs=outputs).json()["outputs"]
    assert answer["datatype"] == "BYTES"
    return answer["shape"], answer["data"]


def test_the_server_lists_what_works(server):
    assert set(server.http.get("/v2").json()["extensions"]) == {
        *("binary_tensor_data", "classification", "generate", "model_configuration"),
        *("model_repository", "model_repository(unload_dependents)", "parameters", "sequence"),
        "statistics",
    }


def test_a_native_model_has_a_config(server):
    reply = server.http.get("/v2/models/native/versions/1/config")
    config = reply.json()
    assert (config["name"], config["max_batch_size"]) == ("native", 8)
    assert config["input"] == [
        {"name": "x", "data_type": "TYPE_FP32", "dims": [3], "optional": False}
    ]
    assert "dynamic_batching" in config
    assert "secret" not in reply.text


@pytest.mark.parametrize("route", ["config", "stats"])
@pytest.mark.parametrize("model", ["nothing", "labelled/versions/11"])
def test_what_is_not_served_is_not_found(server, model, route):
    assert server.http.get(f"/v2/models/{model}/{route}").status_code == 404


def test_classification_with_labels(server):
    expected = ["6.000000:1:café au lait", "4.000000:2", "2.000000:0:cat"]
    assert classes(server, "labelled", floats([1, 3, 2]), 9) == ([3], expected)


def test_classification_of_a_native_model(server):
    rows = floats([1, 3, 2, -128, 0, 0], [2, 3])
    assert classes(server, "native", rows, 1) == ([2, 1], ["3.000000:1", "0.000000:1"])
    assert classes(server, "native", rows, 2, "n") == ([2, 2], ["3:1", "2:2", "0:1", "0:2"])


def test_statistics_have_a_row_for_each_version(server):
    def versions(path):
        rows = server.http.get(f"/v2/models/{path}").json()["model_stats"]
        return [f"{row['name']} {row['version']}" for row in rows]

    assert versions("stats") == ["labelled 2", "labelled 10", "measures 1", "native 1"]
    assert versions("labelled/stats") == ["labelled 2", "labelled 10"]
    assert versions("labelled/versions/2/stats") == ["labelled 2"]
    assert versions("native/stats") == ["native 1"]


def test_statistics_add_up_over_workers(server, successes):
    (row,) = server.http.get("/v2/models/measures/stats").json()["model_stats"]
    counts = {name: pair["count"] for name, pair in row["inference_stats"].items()}
    assert (counts["success"], counts["compute_infer"], counts["fail"]) == (successes, successes, 1)
    assert row["inference_count"] == row["execution_count"] == successes
    assert row["inference_stats"]["compute_infer"]["ns"] > 0
    assert row["last_inference"] / 1000 == pytest.approx(time.time(), abs=3600)


def test_metrics_add_up_over_workers(metrics_port, successes):
    labels = '{model="measures",version="1"}'
    lines = metrics_port.get("/metrics").text.splitlines()
    for line in (
        f"nv_inference_request_success{labels} {successes}",
        f"nv_inference_count{labels} {successes}",
        f"nv_inference_exec_count{labels} {successes}",
        f"nv_inference_pending_request_count{labels} 0",
        'nv_inference_request_failure{model="measures",reason="BACKEND",version="1"} 1',
        "# TYPE calls counter",
        rf'calls{{kind="a \"b\""}} {successes}',
    ):
        assert line in lines
    assert [line for line in lines if line.startswith("sizes_")] == [
        'sizes_bucket{le="1.0"} 0',
        f'sizes_bucket{{le="5.0"}} {successes}',
        f'sizes_bucket{{le="+Inf"}} {successes}',
        f"sizes_count {successes}",
        f"sizes_sum {2 * successes}",
    ]


def test_the_metrics_port_serves_nothing_else(metrics_port):
    for path in ("/", "/docs", "/v2", "/v2/health/live", "/v2/models/native/config"):
        assert metrics_port.get(path).status_code == 404
    assert metrics_port.post("/v1/models/labelled:predict", json={"inputs": [1]}).status_code == 404
