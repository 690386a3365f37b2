import pickle
from dataclasses import replace

import numpy as np
import pytest

import tensorgate
from tensorgate.errors import ConfigError
from tensorgate.storage.cache import Cache
from tensorgate.storage.progress import Progress
from tensorgate.storage.store import open_store
from tensorgate.storage.url import parse_url
from tests.runtimes.text import folders
from tests.storage.models import READER, adder, answer, wait_for_answer
from tests.support import eventually

pytestmark = pytest.mark.heavy

URL = "hf://owner/name"
UNUSED = {"pytorch_model.bin", "2_Dense/pytorch_model.bin", "tf_model.h5", "train.py"}


@pytest.fixture
def hub(store, monkeypatch):
    from huggingface_hub import constants

    template = store.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", store.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    return store


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


def test_minilm_from_the_real_hub(cache):
    url = "hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"
    ids = np.array([[101, 7592, 102]])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    with tensorgate.load(url) as models:
        assert models.infer("all-MiniLM-L6-v2", inputs)["last_hidden_state"].shape == (1, 3, 384)
    assert sum(file.stat().st_size > 10**6 for file in (cache / "files").iterdir()) == 1


@pytest.mark.parametrize(
    ("tail", "expected", "file"),
    [
        ("", 1, "onnx/model.onnx"),
        ("/onnx", 1, "onnx/model.onnx"),
        ("/onnx/model_int8.onnx", 2, "onnx/model_int8.onnx"),
        ("@v1.0", 3, "model.onnx"),
        (":v1.0", 3, "model.onnx"),
        ("@refs/pr/7/model.onnx", 3, "model.onnx"),
    ],
)
def test_only_the_chosen_file_is_fetched(hub, start, tail, expected, file):
    hub.put({"onnx/model.onnx": adder(1), "onnx/model_int8.onnx": adder(2)})
    hub.put(dict.fromkeys(("pytorch_model.bin", "model.safetensors", "train.py"), "large"))
    tagged = {"model.onnx": adder(3), "model.safetensors": b"large"}
    hub.revisions = {"v1.0": tagged, "refs/pr/7": tagged}
    assert answer(start(URL + tail), "name") == expected
    assert hub.downloads == [file]
    assert hub.last_headers["Authorization"] == "Bearer hf_test"


@pytest.fixture
def sentence_model(tmp_path):
    """The files of a repository that has its weights in three formats."""
    folders.sentence_model(folder := tmp_path / "weights", dense=True)
    files = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
    return files | dict.fromkeys(UNUSED, "large")


def test_only_the_weights_that_are_used_are_fetched(hub, start, sentence_model):
    hub.put(sentence_model)
    reply = start(URL).post("/v1/models/name:predict", json={"instances": ["a cat"]})
    assert np.shape(reply.json()["predictions"]) == (1, 8)
    assert set(hub.downloads) == sentence_model.keys() - UNUSED


def test_an_export_comes_first_unless_the_weights_are_named(hub, start, sentence_model):
    hub.put(sentence_model | {"onnx/model.onnx": adder(1)})
    assert answer(start(URL), "name") == 1
    assert "tokenizer.json" in hub.downloads
    assert not any(name.endswith(".safetensors") for name in hub.downloads)
    metadata = start(f"{URL}/model.safetensors").get("/v2/models/name").json()
    assert metadata["platform"] == "transformers"


@pytest.mark.parametrize("safe", ["model.safetensors", "2_Dense/model.safetensors"])
def test_pickled_weights_are_not_fetched_without_the_flag(hub, sentence_model, safe):
    hub.put({name: data for name, data in sentence_model.items() if name != safe})
    with pytest.raises(ConfigError, match=r"pytorch_model\.bin.*--trust-hub-code"):
        tensorgate.load(URL)
    assert not any(name.endswith(".bin") for name in hub.downloads)


@pytest.mark.parametrize("folder", ["", "1/"])
def test_a_label_file_comes_too(hub, start, folder):
    config = '[classes.y]\nlabels = "names"'
    hub.put({f"{folder}model.onnx": adder(1), "model.toml": config, "names": "a", "other": "x"})
    assert start(URL).get("/v2/models/name/ready").status_code == 200
    assert sorted(hub.downloads) == sorted([f"{folder}model.onnx", "model.toml", "names"])


def test_a_branch_is_followed_without_asking_at_every_poll(hub, start, monkeypatch):
    from tensorgate.storage import hub as module

    now, looks = [0], []
    monkeypatch.setattr(module, "monotonic", lambda: looks.append(1) or now[0])
    hub.put({"model.onnx": adder(1)})
    client, asked = start(URL), hub.listings
    hub.put({"model.onnx": adder(2)})
    eventually(lambda: len(looks) > 6)
    assert (hub.listings, answer(client, "name")) == (asked, 1)
    now[0] = 60
    wait_for_answer(client, 2, "name")


@pytest.mark.parametrize(
    "name",
    ["model.py", "Model.PY", "model.joblib", "a.pkl", "model.skops", "model.pt2", "saved_model.pb"],
)
@pytest.mark.parametrize("by_name", [False, True])
def test_code_does_not_run_without_the_flag(hub, tmp_path, name, by_name):
    ran = tmp_path / "ran"
    code = f"import os; os.mkdir({str(ran)!r})"
    hub.put(
        {
            name: code
            if name.lower().endswith(".py")
            else pickle.dumps(["sklearn", MakesAFolder(ran)])
        }
    )
    with pytest.raises(ConfigError, match=rf"{URL}/{name} can run code.*--trust-hub-code"):
        tensorgate.load(f"{URL}/{name}" if by_name else URL)
    assert not ran.exists()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"model.toml": "trust_hub_code = true", "model.py": READER}, "unknown key"),
        (
            {"config.pbtxt": 'backend: "python" default_model_filename: "a.onnx"', "1/a.onnx": "0"},
            "config.pbtxt can run code",
        ),
        (
            {"model.toml": '[classes.y]\nlabels = "../../labels"', "model.onnx": "0"},
            "outside its folder",
        ),
        ({"model.toml": 'python = "e.tar"', "model.onnx": "0"}, "names a program to run"),
        ({"MLmodel": "flavors:\n  spark: {}"}, "MLmodel can run code"),
        ({"model-settings.json": '{"implementation": "a.B"}'}, "settings.json can run code"),
    ],
)
def test_a_repository_cannot_vouch_for_itself(hub, files, words):
    hub.put(files)
    with pytest.raises(ConfigError, match=words):
        tensorgate.load(URL)


def test_a_pickle_cannot_come_in_as_a_harmless_files_companion(hub, tmp_path):
    pickled = pickle.dumps(["sklearn", MakesAFolder(tmp_path / "ran")])
    hub.put({"model.json": "{}", "model.json.pkl": pickled, "rival.pkl": pickled})
    with pytest.raises(ConfigError, match=rf"{URL}/model.json is not a model"):
        tensorgate.load(URL)
    assert not (tmp_path / "ran").exists()


def test_with_the_flag_code_runs_with_its_files(hub, start):
    hub.put({"model.py": READER, "weights": "4"})
    assert answer(start(URL, trust_hub_code=True), "name") == 4


def test_a_key_cannot_write_outside_the_cache(hub, start, tmp_path, caplog):
    keys = ["../../../../escape", str(tmp_path / "escape"), "a/../../../../../escape", "escape\0"]
    hub.put({"model.py": READER, "weights": "4", **dict.fromkeys(keys, "x")})
    assert answer(start(URL, trust_hub_code=True), "name") == 4
    assert list(tmp_path.rglob("escape*")) == []
    assert "ignoring '../../../../escape', " in caplog.text


def test_a_download_of_the_wrong_size_is_not_kept(hub, cache):
    hub.put({"weights": "12345"})
    store, files = open_store(parse_url(URL)), Cache(cache, 0)
    (listed,) = store.list()
    for size, words in [(4, "more than its 4 bytes"), (6, "only 5 of its 6 bytes")]:
        with pytest.raises(OSError, match=words):
            files.fill(files.folder / "s", store, [replace(listed, size=size)], Progress(""))
    assert [path for path in cache.rglob("*") if path.is_file()] == []


def test_mistakes_are_named(hub, caplog):
    hub.put({"model.safetensors": "large"})
    with pytest.raises(ConfigError, match=r"hf://owner/typo: .*404"):
        tensorgate.load("hf://owner/typo")
    with pytest.raises(ConfigError, match=rf"{URL}/typo.onnx does not exist"):
        tensorgate.load(f"{URL}/typo.onnx")
    tensorgate.load(URL).close()
    assert f"{URL} holds no model: it holds 'model.safetensors'" in caplog.text


def test_a_busy_hub_is_tried_three_more_times(hub, monkeypatch):
    from tensorgate.storage import hub as module

    monkeypatch.setattr(module, "sleep", (pauses := []).append)
    hub.put({"weights": "12345"})
    store = open_store(parse_url(URL))
    hub.busy = [503, 429]
    (file,) = store.list()
    hub.busy = [429, 502, 500]
    assert b"".join(store.read(file)) == b"12345"
    assert pauses == [1] * 5
    for statuses in ([503] * 4, [404]):
        hub.busy = [*statuses, 200]
        with pytest.raises(OSError, match=str(statuses[0])):
            list(store.read(file))
        assert hub.busy == [200]


def test_a_stalled_listing_times_out(hub, monkeypatch):
    from tensorgate.storage import hub as module

    monkeypatch.setattr(module, "_TIMEOUT_S", 0.3)
    monkeypatch.setattr(module, "_RETRY_FOR_S", 0)
    hub.gate("<tree>")
    with pytest.raises(OSError, match="timed out"):
        open_store(parse_url(URL)).list()
