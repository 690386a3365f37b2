"""The promises of ../test_contract.py that test_tasks.py does not check, for text in and out."""

import numpy as np
import pytest
import tritonclient.http as triton

from tests.runtimes.text.calls import ask, body

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(400)]

TEXTS = ["a cat", "the dog sat in london"]


@pytest.mark.parametrize("name", ["embed", "mood", "ner"])
def test_the_metadata_is_true_of_a_v2_reply(server, name):
    metadata = server.http.get(f"/v2/models/{name}").json()
    assert (metadata["platform"], metadata["parameters"]["device"]) == ("transformers", "cpu")
    names = [output["name"] for output in metadata["outputs"]]
    outputs = server.infer(name, **body(name, names, text=TEXTS)).json()["outputs"]
    for output, declared in zip(outputs, metadata["outputs"], strict=True):
        assert output["datatype"] == declared["datatype"]
        assert output["shape"] == [len(TEXTS), *declared["shape"][1:]]


@pytest.mark.parametrize("name", ["embed", "embed-onnx"])
def test_binary_tensors_and_each_form_of_tf_serving(server, name):
    expected = pytest.approx(ask(server, name, text=TEXTS)["embedding"], abs=1e-6)
    tensor = triton.InferInput("text", [2], "BYTES").set_data_from_numpy(np.array(TEXTS, object))
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        result = client.infer(name, [tensor], parameters={"signature_name": "text"})
    assert result.as_numpy("embedding") == expected
    for key, answer, value in [
        ("instances", "predictions", TEXTS),
        ("instances", "predictions", [{"text": text} for text in TEXTS]),
        ("inputs", "outputs", TEXTS),
        ("inputs", "outputs", {"text": TEXTS}),
    ]:
        reply = server.predict(name, signature_name="text", **{key: value})
        assert np.array(reply.json()[answer]) == expected
