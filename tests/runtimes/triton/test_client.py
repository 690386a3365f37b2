"""Every public method of NVIDIA's HTTP client works, or is told that it is not supported."""

import inspect
import sys

import numpy as np
import pytest
from tritonclient import http as triton
from tritonclient.http.auth import BasicAuth
from tritonclient.utils import InferenceServerException

from tests.runtimes.triton.folders import triton_server, write_python

NOT_SUPPORTED = {
    "get_system_shared_memory_status": [(), ("region",)],
    "register_system_shared_memory": [("region", "/key", 8)],
    "unregister_system_shared_memory": [(), ("region",)],
    "get_cuda_shared_memory_status": [(), ("region",)],
    "register_cuda_shared_memory": [("region", b"aGFuZGxl", 0, 8)],
    "unregister_cuda_shared_memory": [(), ("region",)],
    "get_trace_settings": [(), ("m",)],
    "update_trace_settings": [(), ("m", {"trace_rate": "1"})],
    "get_log_settings": [()],
    "update_log_settings": [({"log_info": False},)],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("client") / "models"
    write_python(models, "m")
    write_python(models, "spare")
    with triton_server(models, "--model-control-mode=explicit", "--load-model=m") as server:
        yield server


@pytest.fixture
def client(server):
    client = triton.InferenceServerClient(f"127.0.0.1:{server.port}")
    yield client
    client.close()


def inputs():
    return [triton.InferInput("x", [2], "FP32").set_data_from_numpy(np.float32([1, 2]))]


def test_no_method_is_left_out():
    source = inspect.getsource(sys.modules[__name__])
    public = {name for name in dir(triton.InferenceServerClient) if not name.startswith("_")}
    assert {name for name in public if f"client.{name}(" not in source} == set(NOT_SUPPORTED)


@pytest.mark.parametrize("method", NOT_SUPPORTED)
def test_what_is_not_supported(client, method):
    for arguments in NOT_SUPPORTED[method]:
        with pytest.raises(InferenceServerException, match="not supported"):
            getattr(client, method)(*arguments)


def test_tensors_in_shared_memory_are_not_supported(client):
    shared_input = triton.InferInput("x", [2], "FP32")
    shared_input.set_shared_memory("region", 8)
    shared_output = triton.InferRequestedOutput("y")
    shared_output.set_shared_memory("region", 8)
    with pytest.raises(InferenceServerException, match="not supported"):
        client.infer("m", [shared_input])
    with pytest.raises(InferenceServerException, match="not supported"):
        client.infer("m", inputs(), outputs=[shared_output])


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("m", "1")
    assert not client.is_model_ready("m", "2")
    assert client.get_server_metadata()["name"] == "tensorgate"
    assert client.get_model_metadata("m")["platform"] == "python"
    assert client.get_model_config("m", "1")["input"][0]["dims"] == [-1]


def test_inference(client):
    options = {"request_id": "r", "priority": 1, "timeout": 30_000_000, "parameters": {"a": 1}}
    assert client.infer("m", inputs(), "1", **options).as_numpy("y").tolist() == [2, 4]
    assert client.async_infer("m", inputs()).get_result().as_numpy("y").tolist() == [2, 4]
    best = [triton.InferRequestedOutput("y", class_count=1)]
    assert client.infer("m", inputs(), outputs=best).as_numpy("y").tolist() == [b"4.000000:1"]


def test_bodies_sent_by_other_means(client, server):
    body, size = client.generate_request_body(inputs())
    header = "Inference-Header-Content-Length"
    reply = server.http.post("/v2/models/m/infer", content=body, headers={header: str(size)})
    result = client.parse_response_body(reply.content, header_length=int(reply.headers[header]))
    assert result.as_numpy("y").tolist() == [2, 4]


def test_plugins(client):
    client.register_plugin(plugin := BasicAuth("user", "password"))
    assert client.plugin() is plugin
    assert client.is_model_ready("m")
    client.unregister_plugin()


def test_the_repository_and_statistics(client):
    assert {"name": "spare"} in client.get_model_repository_index()
    for _ in range(2):  # The counts start again.
        client.load_model("spare")
        client.infer("spare", inputs())
        assert client.get_inference_statistics("spare")["model_stats"][0]["inference_count"] == 1
        client.unload_model("spare", unload_dependents=True)
        assert [x["name"] for x in client.get_inference_statistics()["model_stats"]] == ["m"]
    with pytest.raises(InferenceServerException, match="not supported"):
        client.load_model("spare", config="{}")
