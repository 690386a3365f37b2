"""What a folder may not do as it loads, and what `check` says of each task."""

import shutil
import subprocess
import sys

import pytest

import tensorgate
from tensorgate.errors import ConfigError
from tests.runtimes import in_process
from tests.runtimes.text.folders import edit_json

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(400)]


@pytest.fixture
def copy(repository, tmp_path):
    return lambda name: shutil.copytree(repository / name, tmp_path / "models" / name)


def load_error(path):
    with pytest.raises(ConfigError) as raised:
        tensorgate.load(path)
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("bare", '[text]\ntask = "text-classification"', "no weights for 'classifier.bias'"),
        ("bare", '[text]\ntask = "reranking"', "not trained to score"),
        ("mood", '[text]\npooling = "cls"', "text.pooling is for embeddings"),
        ("mood", "[text]\nmax_length = 49", "the model takes 48"),
        ("mood", 'device = "cuda:99"', "device is 'cuda:99', but"),
        ("dense-onnx", "[text]\nnormalize = true", "a Dense module"),
        ("gpt", 'execution = "inline"', "would block the server"),
    ],
)
def test_what_cannot_be_honoured_fails_the_load(copy, name, config, expected):
    ((folder := copy(name)) / "model.toml").write_text(config)
    assert expected in load_error(folder)


def test_a_folder_that_is_cut_short(copy):
    ((folder := copy("mood")) / "tokenizer.json").unlink()
    assert "has no vocabulary" in load_error(folder)
    (folder / "model.safetensors").write_bytes(b"cut")
    assert "mood/model.safetensors" in load_error(folder)


def test_a_folders_own_code_needs_the_flag(copy, tmp_path, monkeypatch):
    from transformers import dynamic_module_utils

    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, ran = copy("mood"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Own(transformers.BertForSequenceClassification):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Own"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)
    assert "--trust-hub-code" in load_error(folder)
    assert not ran.exists()
    with in_process.serving(folder, trust_hub_code=True) as client:
        assert in_process.predict(client, "mood", ["a"]).status_code == 200


def test_pickled_weights_can_be_refused(copy):
    import torch
    from safetensors.torch import load_file

    safe = copy("mood") / "model.safetensors"
    torch.save(load_file(safe), safe.with_name("pytorch_model.bin"))
    safe.unlink()
    copy("embed-onnx")  # So that the server starts.
    with in_process.serving(safe.parents[1], refuse_pickles=True) as client:
        assert "refuse_pickles" in in_process.load_error(client, "mood")
    with tensorgate.load(safe.parent) as models:
        assert models.infer("mood", {"text": ["a"]})["label"].shape == (1,)


def test_weights_in_shards(copy):
    from transformers import AutoModelForSequenceClassification

    folder = copy("mood")
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    model.save_pretrained(folder, max_shard_size="8KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    with tensorgate.load(folder) as models:
        assert models.infer("mood", {"text": ["a"]})["label"].shape == (1,)


def test_a_folder_with_modules_is_one_model(repository):
    with tensorgate.load(repository / "dense") as models:
        assert models.infer("dense", {"text": ["a"]})["embedding"].shape == (1, 8)


def test_check_passes_each_task(copy):
    for name in ("embed", "embed-onnx", "rerank", "mood", "nli", "ner", "qa", "vit", "chat"):
        folder = copy(name)
    command = [sys.executable, "-m", "tensorgate", "check", folder.parent]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("(batching is off)") == 1  # For the export's token ids.
