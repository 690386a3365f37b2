"""Images through each dialect, execution mode and runtime."""

import base64
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tritonclient.http as triton

from tensorgate.config.model_toml import ClassOptions, ImageOptions
from tensorgate.runtimes.transforms import image_decoding
from tests.runtimes.in_process import load_error, serving
from tests.runtimes.transforms.pictures import answer, encode, noise, send, write_echo
from tests.support import PATIENCE_S, ROOT, Server, write_model
from tests.test_docs import blocks

PIXELS = noise(4, 6)
PNG = encode(PIXELS)
TEXT = base64.b64encode(PNG).decode()
MODES = ["thread", "inline", "process"]
# The delay outlasts the test, so a batch runs only once all its rows are there.
BATCHING = "max_batch_size = 6\nbatch_delay_ms = 60000"

SIZES = """
class Sizes(Model):
    inputs = [TensorSpec("x", "UINT8", [-1, -1, -1, 3]), TensorSpec("tag", "INT32", [-1])]
    outputs = [TensorSpec("y", "INT32", [-1, 3])]

    async def predict(self, inputs):
        return {"y": [[tag, *inputs["x"].shape[:2]] for tag in inputs["tag"]]}
"""
CHANNELS = """
class Channels(Model):
    inputs = [TensorSpec("pixels", "FP32", [-1, 3, 224, 224])]
    outputs = [TensorSpec("logits", "FP32", [-1, 3])]

    def predict(self, inputs):
        return {"logits": inputs["pixels"].mean(axis=(2, 3))}
"""
TRITON_CONFIG = """
backend: "onnxruntime"
max_batch_size: 4
input { name: "x" data_type: TYPE_UINT8 dims: [4, 6, 3] }
output { name: "y" data_type: TYPE_UINT8 dims: [4, 6, 3] }
"""


def write_graph(folder):
    (folder / "1").mkdir(parents=True)
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.UINT8, ["n", 4, 6, 3])
        for name in "xy"
    )
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["x"], ["y"])], "g", [x], [y])
    opsets = [onnx.helper.make_opsetid("", 17)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
    onnx.save(model, folder / "1/model.onnx")
    (folder / "model.toml").write_text("[images.x]")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    models = folder / "models"
    for mode in MODES:
        write_echo(models, mode, top=f'execution = "{mode}"')
        config = f'execution = "{mode}"\n{BATCHING}\n[images.x]'
        write_model(models, f"batched_{mode}", SIZES, config=config)
    write_graph(models / "onnx")
    write_graph(models / "triton")
    (models / "triton/config.pbtxt").write_text(TRITON_CONFIG)
    with Server(folder, models) as server:
        yield server


@pytest.mark.parametrize("model", [*MODES, "onnx", "triton"])
def test_b64_binary_and_numbers_give_the_same(server, model):
    np.testing.assert_array_equal(answer(server.http, model, PNG, PNG), [PIXELS] * 2)
    files = triton.InferInput("x", [2], "BYTES").set_data_from_numpy(np.array([PNG] * 2, object))
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        came = client.infer(model, [files]).as_numpy("y")
    np.testing.assert_array_equal(came, np.array([PIXELS] * 2), strict=True)
    rows = [PIXELS.tolist()]
    assert server.predict(model, instances=rows).json() == {"predictions": rows}


@pytest.mark.parametrize(
    "text",
    [TEXT, base64.encodebytes(PNG).decode(), f"data:image/png;base64,{TEXT}"],
    ids=["plain", "wrapped", "url"],
)
def test_a_json_string_carries_base64(server, text):
    tensor = {"name": "x", "datatype": "BYTES", "shape": [1], "data": [text]}
    (output,) = server.infer("thread", inputs=[tensor]).json()["outputs"]
    assert output["data"] == PIXELS.ravel().tolist()
    assert server.predict("thread", inputs={"x": [text]}).json()["outputs"] == [PIXELS.tolist()]


def curl(server, model, *options):
    command = ["curl", "--silent", "--noproxy", "*", "--data-binary", "@-", *options]
    url = f"{server.url}/v2/models/{model}/infer"
    return subprocess.check_output([*command, url], input=PNG, timeout=PATIENCE_S)


@pytest.mark.parametrize("model", ["thread", "onnx", "triton"])
def test_a_raw_request(server, model):
    reply = curl(server, model, "-H", "Inference-Header-Content-Length: 0")
    assert reply.endswith(b"}" + PIXELS.tobytes())


def test_a_file_sent_with_no_header_is_answered_in_json(server):
    (output,) = json.loads(curl(server, "thread"))["outputs"]
    assert (output["shape"], output["data"]) == ([1, 4, 6, 3], PIXELS.ravel().tolist())


@pytest.mark.parametrize("mode", MODES)
def test_in_a_batch_a_bad_image_and_an_odd_size_harm_no_other_request(server, mode):
    def ask(tag, files):
        rows = [{"x": {"b64": base64.b64encode(x).decode()}, "tag": tag} for x in files]
        return server.predict(f"batched_{mode}", instances=rows).json()

    requests = [[PNG, PNG], [PNG, PNG[:60]], [encode(noise(9, 9))], [PNG]]
    with ThreadPoolExecutor(4) as pool:
        first, bad, odd, last = pool.map(ask, range(4), requests)
    # Each row is its tag, the rows of the call that it was in, and its height.
    assert first == {"predictions": [[0, 3, 4]] * 2}
    assert last == {"predictions": [[3, 3, 4]]}
    assert odd == {"predictions": [[2, 1, 9]]}
    assert bad["error"].startswith("input 'x' at [1]: the image is damaged")


def test_damaged_metadata_is_passed_over_in_silence(server):
    file = encode(PIXELS, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\xff\xff")
    assert answer(server.http, "thread", file).shape == (1, 4, 6, 3)
    assert "EXIF" not in server.log


@pytest.mark.parametrize("mode", ["thread", "inline"])
def test_the_event_loop_answers_while_an_image_is_decoded(repository, monkeypatch, mode):
    began, may_end, decode = threading.Event(), threading.Event(), image_decoding.decode_images

    def held(*arguments):
        began.set()
        assert may_end.wait(PATIENCE_S)
        return decode(*arguments)

    monkeypatch.setattr(image_decoding, "decode_images", held)
    write_echo(repository, "echo", top=f'execution = "{mode}"')
    with serving(repository) as client, ThreadPoolExecutor(1) as pool:
        reply = pool.submit(send, client, "echo", PNG)
        assert began.wait(PATIENCE_S)
        assert client.get("/v2/health/live").status_code == 200
        may_end.set()
        assert reply.result().status_code == 200


def test_without_pillow_the_load_gives_the_install_command(repository, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    write_echo(repository, "echo")
    write_model(repository, "other", SIZES)
    with serving(repository) as client:
        assert "pip install '.[image]'" in load_error(client, "echo")


def test_the_manuals_tables(repository):
    folder = write_model(
        repository, "m", CHANNELS, config="".join(blocks("docs/images.md", "toml"))
    )
    (folder / "labels.txt").write_text("red\ngreen\nblue")
    with serving(repository) as client:
        (row,) = send(client, "m", encode(np.uint8([[[0, 255, 150]]]))).json()["predictions"]
    assert row["labels"] == ["green", "blue", "red"]
    page = (ROOT / "docs/images.md").read_text("utf-8")
    keys = [*ImageOptions.model_fields, *ClassOptions.model_fields]
    assert [key for key in keys if f"`{key}`" not in page] == []
