"""Against SeaweedFS, a real S3 server."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import tensorgate
from tensorgate.storage.store import open_store
from tensorgate.storage.url import parse_url
from tests.storage.models import adder, answer, status, version, wait_for_answer
from tests.storage.s3_server import KEY, SECRET, S3Server
from tests.support import PATIENCE_S, eventually

pytestmark = pytest.mark.heavy

ENSEMBLE = """
platform: "ensemble"
input { name: "x" data_type: TYPE_INT64 dims: -1 }
output { name: "y" data_type: TYPE_INT64 dims: -1 }
ensemble_scheduling { step {
  model_name: "add" model_version: -1
  input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }
} }
"""
PYTHON_CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_INT64 dims: -1 }
output { name: "y" data_type: TYPE_INT64 dims: -1 }
instance_group { rate_limiter { priority: 1 } }
"""
TRITON_MODEL = """
import triton_python_backend_utils as pb_utils
from shared.numbers import OFFSET

class TritonPythonModel:
    def execute(self, requests):
        x = pb_utils.get_input_tensor_by_name(requests[0], "x").as_numpy()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x + OFFSET)])]
"""


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("weed")) as server:
        yield server


@pytest.fixture
def remote(s3, monkeypatch, cache):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3.port}")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{s3.port}")
    return s3.new_folder()


def loaded_answer(url, name="m"):
    with tensorgate.load(url) as models:
        return models.infer(name, {"x": [0]})["y"][0]


@pytest.mark.parametrize("path", ["", "/", "/m", "/m/3/", "/m/3/model.py"])
def test_a_repository_a_model_a_version_or_a_file(remote, path):
    remote.put(version("m/3", 3))
    assert loaded_answer(remote.url + path) == 3


def test_a_file_brings_its_external_weights_and_no_more(remote, tmp_path, cache):
    adder(5, tmp_path)
    files = {name: (tmp_path / name).read_bytes() for name in ("model.onnx", "model.onnx.data")}
    remote.put({f"m/{name}": content for name, content in (files | {"other": b"x"}).items()})
    assert loaded_answer(f"{remote.url}/m/model.onnx") == 5
    assert {file.read_bytes() for file in (cache / "files").iterdir()} == set(files.values())


def test_keys_with_awkward_characters(remote):
    name = "a b+é&100%"
    remote.put({f"{name}/model.onnx": adder(4)})
    assert loaded_answer(remote.url, name) == loaded_answer(f"{remote.url}/{name}", name) == 4


def test_a_version_past_the_first_page_of_the_listing_is_found(remote):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(remote.put, ({f"m/1/{number}.bin": b""} for number in range(1001))))
    remote.put(version("m/2", 2))
    assert loaded_answer(remote.url) == 2


def test_an_object_replaced_since_the_listing_is_not_read(remote):
    remote.put({"weights": "old"})
    store = open_store(parse_url(remote.url))
    (listed,) = store.list()
    assert b"".join(store.read(listed)) == b"old"
    remote.put({"weights": "new"})
    with pytest.raises(OSError, match="replaced after it was listed"):
        list(store.read(listed))


def test_mistakes_are_named(remote, monkeypatch):
    remote.put(version("m/1", 1))
    with pytest.raises(ValueError, match=f"{remote.url}/typo does not exist"):
        tensorgate.load(f"{remote.url}/typo")
    with pytest.raises(ValueError, match=r"s3://typo/m: .*NoSuchBucket"):
        tensorgate.load("s3://typo/m")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(ValueError, match=r"403 Forbidden: SignatureDoesNotMatch$"):
        tensorgate.load(remote.url)


def test_the_files_of_aws_configure(remote, tmp_path, monkeypatch):
    remote.put(version("m/1", 1))
    (tmp_path / "aws-credentials").write_text(
        "\ufeff[default]\r\naws_access_key_id = wrong\r\naws_secret_access_key = wrong\r\n"
        f"[work]\r\naws_access_key_id = {KEY}  # new\r\nAWS_SECRET_ACCESS_KEY='{SECRET}'\r\n",
        "utf-8",
    )
    assert loaded_answer(f"{remote.url}/m") == 1  # The variables win.
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(ValueError, match="InvalidAccessKeyId"):
        tensorgate.load(remote.url)
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert loaded_answer(remote.url) == 1


def test_tfservings_config_file_and_variables(s3, serve, tmp_path):
    remote = s3.new_folder()
    remote.put(version("m/1", 1) | version("m/2", 2) | version("m/3", 3))
    (config := tmp_path / "models.config").write_text(f"""
        model_config_list {{
          config {{
            name: "m" base_path: "{remote.url}/m/"
            model_version_policy {{ specific {{ versions: [1, 2] }} }}
          }}
          config {{ name: "late" base_path: "{remote.url}/late" }}
        }}""")
    server = serve(
        f"--model_config_file={config}",
        "--poll-interval-s=0.1",
        command=("tfserving", "--http-port=0"),
        env={"S3_ENDPOINT": f"127.0.0.1:{s3.port}", "S3_USE_HTTPS": "0"},
    )
    assert (answer(server.http), status(server.http, 1)) == (2, "AVAILABLE")
    assert f"{remote.url}/m/3" not in server.log
    assert f"{remote.url}/late does not exist" in status(server.http, 1, "late")
    remote.put(version("late/7", 7))
    wait_for_answer(server.http, 7, "late")


def test_tritons_url_form_beside_a_local_repository(s3, serve, repository):
    (repository / "add/1").mkdir(parents=True)
    (repository / "add/1/model.onnx").write_bytes(adder(6))
    remote = s3.new_folder()
    remote.put({"chain/config.pbtxt": ENSEMBLE, "chain/2": ""})
    remote.put({"py/config.pbtxt": PYTHON_CONFIG, "py/1/model.py": TRITON_MODEL})
    remote.put({"py/shared/numbers.py": "OFFSET = 8"})
    url = f"s3://127.0.0.1:{s3.port}/models/{remote.prefix}"
    server = serve(
        *(f"--model-repository={place}" for place in (url, repository)),
        *("--model-control-mode=poll", "--repository-poll-secs=0.1"),
        command=("triton", "--http-port=0", "--allow-metrics=false"),
    )
    assert (answer(server.http, "chain"), answer(server.http, "py")) == ([6], 8)
    assert f"{url}/py/config.pbtxt:5:1" in server.log
    remote.put({"py/shared/numbers.py": "OFFSET = 9"})
    wait_for_answer(server.http, 9, "py")
    assert server.log.count("loaded 'chain' version 2") == 1


def test_under_load_a_version_goes_live_and_the_store_stops_with_no_failure(s3, remote, serve):
    """It stops the shared server, so it comes last: a new one would hold its uploads for 15 s."""
    answers, done = [[], [], [], []], threading.Event()

    def ask(seen):
        with httpx.Client(base_url=server.url, timeout=PATIENCE_S, trust_env=False) as client:
            while not done.wait(0.01):
                seen.append(answer(client))

    with ThreadPoolExecutor(len(answers)) as pool:
        remote.put(version("m/1", 1))
        server = serve(remote.url, "--poll-interval-s=0.1", "--workers=2")
        callers = [pool.submit(ask, seen) for seen in answers]
        try:
            eventually(lambda: all(answers))
            remote.put({"m/2/large": bytes(20 << 20)} | version("m/2", 2))
            server.wait_for_log("unloaded 'm' version 1")
            s3.stop()
            server.wait_for_log(f"cannot read {remote.url}")
            so_far = sum(map(len, answers))
            eventually(lambda: sum(map(len, answers)) > so_far + 200)
        finally:
            done.set()
    for caller, seen in zip(callers, answers, strict=True):
        caller.result()
        assert [value for value, _ in itertools.groupby(seen)] == [1, 2]
    assert server.http.get("/v2/health/ready").status_code == 200
    assert f"downloaded {remote.url}/m/2: 20.0 MiB" in server.log
    assert server.log.count("cannot read") == 1
    assert server.stop() == 0
