"""examples/ensemble, by its README's own commands, against its three steps run directly."""

import json
import runpy
import shlex
import shutil

import numpy as np
import pytest

import triton_python_backend_utils as pb_utils
from tests.examples.readme import Readme, serve_arguments, shell
from tests.support import ROOT, Server

pytestmark = pytest.mark.heavy

commands = Readme("ensemble").commands
REPOSITORY = "examples/ensemble/models"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = shutil.copytree(ROOT / REPOSITORY, tmp_path_factory.mktemp("ensemble") / "models")
    (download,) = commands("python")
    shell(download.replace(REPOSITORY, shlex.quote(str(folder))))
    return folder


@pytest.fixture(scope="module")
def server(models):
    (command,) = commands("tensorgate triton")
    arguments = serve_arguments(command.replace(REPOSITORY, shlex.quote(str(models))))
    triton = ("triton", "--http-port=0", "--allow-metrics=false")
    with Server(models.parent, *arguments, command=triton) as server:
        yield server


@pytest.fixture(scope="module")
def directly(models):
    import onnxruntime

    tokenizer, pooling = (
        runpy.run_path(models / name / "1/model.py")["TritonPythonModel"]()
        for name in ("tokenizer", "pooling")
    )
    config = {"parameters": {"max_tokens": {"string_value": "256"}}}
    tokenizer.initialize({"model_config": json.dumps(config)})
    session = onnxruntime.InferenceSession(models / "minilm/1/model.onnx")

    def execute(model, **inputs):
        tensors = [pb_utils.Tensor(name, array) for name, array in inputs.items()]
        (response,) = model.execute([pb_utils.InferenceRequest(inputs=tensors)])
        return {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()}

    def embed(*texts):
        tokens = execute(tokenizer, text=np.array([[text.encode()] for text in texts], object))
        (states,) = session.run(["last_hidden_state"], tokens)
        return execute(pooling, states=states, mask=tokens["attention_mask"])["embedding"]

    return embed


def embed(server, *texts):
    reply = server.predict("embed", instances=[[text] for text in texts])
    return np.float32(reply.json()["predictions"])


def test_the_ensemble_equals_its_steps(server, directly):
    texts = "Hello", "", "Crème brûlée is a dessert.", "cat " * 2000
    np.testing.assert_array_equal(embed(server, *texts), directly(*texts), strict=True)


def test_the_curl_lines_give_the_same(server, directly):
    v2, generated, rows = (
        json.loads(shell(command.replace("localhost:8000", server.url)))
        for command in commands("curl")
    )
    both = directly("A cat sleeps.", "A kitten naps.")
    np.testing.assert_array_equal(np.float32(v2["outputs"][0]["data"]), both.ravel())
    np.testing.assert_array_equal(np.float32(rows["predictions"]), both)
    np.testing.assert_array_equal(np.float32(generated["embedding"]), directly("A cat sleeps.")[0])


def test_like_sentences_lie_closer_and_padding_does_not_count(server):
    cat, kitten, tax = embed(server, "A cat sleeps.", "A kitten naps.", "Taxes are due in April.")
    assert cat @ kitten > 0.5 > cat @ tax
    np.testing.assert_allclose(embed(server, "A cat sleeps.")[0], cat, atol=1e-6)


def test_bytes_that_are_not_text_are_refused(server):
    reply = server.predict("embed", instances=[[{"b64": "/w=="}]])
    assert reply.status_code == 400
    assert "must be UTF-8" in reply.json()["error"]
