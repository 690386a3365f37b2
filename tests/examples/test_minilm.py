"""examples/minilm, by its README's own commands, against ONNX Runtime called directly."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tritonclient.http as triton

from tests.examples.readme import Readme, serve_arguments, shell
from tests.support import Server

pytestmark = pytest.mark.heavy

commands = Readme("minilm").commands
REPOSITORY = "examples/minilm/models"

# "hello world", and "hello" with padding.
IDS = np.array([[101, 7592, 2088, 102], [101, 7592, 102, 0]], np.int64)
TOKENS = {
    "input_ids": IDS,
    "attention_mask": (IDS > 0).astype(np.int64),
    "token_type_ids": np.zeros_like(IDS),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minilm") / "models"
    (download,) = commands("python")
    shell(download.replace(REPOSITORY, shlex.quote(str(folder))))
    return folder


@pytest.fixture(scope="module")
def server(models):
    command = commands("tensorgate")[0].replace(REPOSITORY, shlex.quote(str(models)))
    with Server(models.parent, *serve_arguments(command)) as server:
        yield server


@pytest.fixture(scope="module")
def direct(models):
    session = onnxruntime.InferenceSession(models / "minilm/1/model.onnx")
    return session.run(["last_hidden_state"], TOKENS)[0]


def through_v2(server, binary):
    inputs = [
        triton.InferInput(name, array.shape, "INT64").set_data_from_numpy(array, binary)
        for name, array in TOKENS.items()
    ]
    outputs = [triton.InferRequestedOutput("last_hidden_state", binary)]
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        return client.infer("minilm", inputs, outputs=outputs).as_numpy("last_hidden_state")


def through_rows(server):
    rows = [{name: array[row].tolist() for name, array in TOKENS.items()} for row in range(2)]
    return np.float32(server.predict("minilm", instances=rows).json()["predictions"])


def through_columns(server):
    columns = {name: array.tolist() for name, array in TOKENS.items()}
    return np.float32(server.predict("minilm", inputs=columns).json()["outputs"])


def embed(server, *texts):
    return np.float32(server.predict("embed", instances=texts).json()["predictions"])


@pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])
def test_v2_equals_onnx_runtime(server, direct, binary):
    np.testing.assert_array_equal(through_v2(server, binary), direct, strict=True)


@pytest.mark.parametrize("call", [through_rows, through_columns])
def test_tf_serving_equals_onnx_runtime(server, direct, call):
    np.testing.assert_array_equal(call(server), direct, strict=True)


def test_an_embedding_is_the_unit_mean_of_the_real_tokens(server, direct):
    means = np.stack([direct[0].mean(axis=0), direct[1, :3].mean(axis=0)])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose(embed(server, "Hello world", "hello"), expected, atol=1e-6)


def test_like_sentences_lie_closer(server):
    cat, kitten, tax = embed(server, "A cat sleeps.", "A kitten naps.", "Taxes are due in April.")
    assert cat @ kitten > 0.5 > cat @ tax


def test_a_text_is_cut_after_256_tokens(server):
    long, at_limit, shorter = embed(server, *("cat " * words for words in (2000, 254, 200)))
    np.testing.assert_allclose(long, at_limit, atol=1e-6)
    assert not np.allclose(long, shorter, atol=1e-6)


def test_no_texts_give_no_embeddings(server):
    text = {"name": "text", "datatype": "BYTES", "shape": [0], "data": []}
    assert server.infer("embed", inputs=[text]).json()["outputs"][0]["shape"] == [0, 384]


def test_bytes_that_are_not_text_are_refused(server):
    reply = server.predict("embed", instances=[{"b64": "/w=="}])
    assert reply.status_code == 400
    assert "must be UTF-8" in reply.json()["error"]


def test_the_curl_lines_work(server):
    rows, v2, tokens = (
        json.loads(shell(command.replace("localhost:8000", server.url)))
        for command in commands("curl")
    )
    assert np.shape(rows["predictions"]) == (2, 384)
    assert v2["outputs"][0]["shape"] == [1, 384]
    assert np.shape(tokens["predictions"]) == (1, 4, 384)


def test_the_link_in_the_hub_cache_is_served(serve, direct):
    arguments = serve_arguments(commands("tensorgate")[1])
    assert Path(arguments[-1]).is_symlink()
    np.testing.assert_array_equal(through_columns(serve(*arguments)), direct)
