"""A model's report that it cut some texts becomes a header and a metric, in every dialect."""

import pytest
from tritonclient.grpc.service_pb2 import ModelInferRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from tests.gates import metric
from tests.grpc.support import connect
from tests.runtimes.triton.folders import write_python
from tests.support import Server

HEADER = "x-truncated-inputs"
CONFIG = """
input { name: "text" data_type: TYPE_STRING dims: -1 }
output { name: "embedding" data_type: TYPE_FP32 dims: [-1, 2] }
"""
CUTTER = """
class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(read(request, "text")) for request in requests]

    def answer(self, texts):
        rows = pb_utils.Tensor("embedding", np.ones((len(texts), 2), np.float32))
        cut = sum(len(text) > 3 for text in texts)
        return pb_utils.InferenceResponse([rows], parameters={"truncated": cut} if cut else {})
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("truncation")
    write_python(folder / "models", "m", CUTTER, CONFIG)
    write_python(folder / "models", "cached", CUTTER, CONFIG + "response_cache { enable: true }")
    with Server(folder, folder / "models", "--grpc-port=0") as server:
        yield (server,)


def v2(server, texts):
    tensor = {"name": "text", "datatype": "BYTES", "shape": [len(texts)], "data": texts}
    return server.infer("m", inputs=[tensor]).raise_for_status().headers


def tfserving(server, texts):
    return server.predict("m", instances=texts).raise_for_status().headers


def openai(server, texts):
    return (
        server.http.post("/v1/embeddings", json={"model": "m", "input": texts})
        .raise_for_status()
        .headers
    )


def grpc(server, texts):
    contents = {"bytes_contents": [text.encode() for text in texts]}
    tensor = {"name": "text", "datatype": "BYTES", "shape": [len(texts)], "contents": contents}
    with connect(server.grpc_address) as channel:
        infer = GRPCInferenceServiceStub(channel).ModelInfer
        _, call = infer.with_call(ModelInferRequest(model_name="m", inputs=[tensor]))
        return dict(call.trailing_metadata())


@pytest.mark.parametrize("send", [v2, tfserving, openai, grpc])
def test_cut_texts_are_counted(server, send):
    before = metric(server, "truncated_inputs_total", model="m")
    assert HEADER not in send(server, ["a"])
    headers = send(server, ["long", "a", "longer"])
    assert (headers[HEADER], "x-request-id" in headers) == ("2", True)
    assert metric(server, "truncated_inputs_total", model="m") == before + 2


def test_an_answer_from_the_cache_has_the_header_too(server):
    body = {"model": "cached", "input": ["long"]}
    replies = [server.http.post("/v1/embeddings", json=body) for _ in range(2)]
    replies.append(server.predict("cached", instances=["long"]))
    assert [reply.headers[HEADER] for reply in replies] == ["1"] * 3
    assert metric(server, "cache_hits_total", model="cached") == 2
