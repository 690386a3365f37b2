import os
from pathlib import Path

import pytest

from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError
from tensorgate.repository import fingerprint as fingerprints
from tensorgate.repository.fingerprint import fingerprint
from tensorgate.repository.layout import file_to_load
from tensorgate.repository.scan import Repository


def lay_out(root, *files):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).touch()


def scan(path, **settings):
    return Repository(Settings(path=path, **settings)).scan()


def versions(path, **settings):
    return {name: [x.version for x in w.specs] for name, w in scan(path, **settings).items()}


@pytest.mark.parametrize(
    ("files", "path", "expected"),
    [
        ("a/1/model.py a/10/model.py a/2/model.onnx b/model.py", "", {"a": [1, 2, 10], "b": [1]}),
        ("a/1/model.py a/2/model.py", "a", {"a": [1, 2]}),
        ("a/1/model.py a/1/0/shard.bin", "a", {"a": [1]}),
        ("a/model.py a/helpers/model.py", "a", {"a": [1]}),
        ("a/model.py a/2024/data.csv", "", {"a": [1]}),
        ("a/3/model.py", "a/3", {"a": [1]}),
        ("a/3/model.py", "a/3/..", {"a": [3]}),
        ("a/3/model.py", "a/3/model.py", {"a": [1]}),
        ("resnet.onnx other.onnx", "resnet.onnx", {"resnet": [1]}),
        ("a/0007/model.py a/010/model.py", "", {"a": [7, 10]}),
        ("A/1/MODEL.PY a/1/Model.Onnx", "", {"A": [1], "a": [1]}),
        ("7/1/model.py", "", {"7": [1]}),
        ("a/1/model.py README.md x.onnx .git/1/model.py docs/a.md __MACOSX/1/x", "", {"a": [1]}),
        ("a/1/model.py a/.2/model.py a/2.tmp/model.py a/3 a/\u0664/model.py", "", {"a": [1]}),
        ("a/1/model.py \udcff/1/model.py", "", {"a": [1]}),
    ],
)
def test_layouts(repository, files, path, expected):
    lay_out(repository, *files.split())
    assert versions(repository / path) == expected


def test_a_model_name_needs_exactly_one_model(repository):
    lay_out(repository, "a/1/model.py")
    assert versions(repository, model_name="mine") == {"mine": [1]}
    lay_out(repository, "b/1/model.py")
    with pytest.raises(ConfigError, match="needs one model"):
        scan(repository, model_name="mine")


def test_a_model_keeps_its_name_when_its_link_is_swapped(repository):
    lay_out(repository, "release-a/1/model.py")
    (repository / "ranker").symlink_to("release-a")
    assert versions(repository / "ranker") == {"ranker": [1]}


def test_model_py_wins_in_any_letter_case(repository):
    lay_out(repository, "a/1/Model.py", "a/1/model.onnx")
    (repository / "a/MODEL.TOML").write_text('execution = "Process"')
    (load,) = scan(repository)["a"].specs
    assert (file_to_load(load).name, load.config.execution) == ("Model.py", "process")


def test_one_model_s_problem_is_its_own(repository):
    lay_out(repository, "a/1/model.py", "a/01/model.py", "b/1/model.py", "c/1/model.py")
    (repository / "c/model.toml").write_text("x = " + "[" * 5000)
    found = scan(repository)
    assert "both version 1" in found["a"].problem
    assert found["b"].specs
    assert "model.toml" in found["c"].problem


def test_labels_and_policy_are_no_reason_to_load_again(repository):
    lay_out(repository, "a/1/model.py")
    before = scan(repository)["a"].specs
    (repository / "a/model.toml").write_text('versions = "all"\nlabels = { stable = 1 }')
    assert scan(repository)["a"].specs == before


def test_a_fingerprint_follows_the_model_s_files_alone(repository):
    lay_out(repository, "model.py", "deep/weights.bin")
    (repository / "deep/loop").symlink_to("..")
    before = fingerprint(repository)
    lay_out(repository, "__pycache__/a.pyc", ".cache/x", "model.py~", "run.log", "model.toml")
    assert fingerprint(repository) == before
    (repository / "deep/weights.bin").write_text("more")
    assert fingerprint(repository) != before


def test_a_swapped_link_is_a_change_though_sizes_and_times_are_equal(repository):
    lay_out(repository, "a/model.py")
    (repository / "b").mkdir()
    os.link(repository / "a/model.py", repository / "b/model.py")
    found = set()
    for release in "ab":
        (repository / "current").unlink(missing_ok=True)
        (repository / "current").symlink_to(release)
        found.add(fingerprint(repository / "current"))
    assert len(found) == 2


def test_a_folder_that_cannot_be_read_is_a_problem_and_not_a_removal(repository, monkeypatch):
    lay_out(repository, "a/1/model.py", "b/1/model.py")
    scandir = os.scandir

    def refuse_a(folder):  # Permission bits would not stop root.
        if Path(folder).name == "a":
            raise PermissionError("a is closed")
        return scandir(folder)

    monkeypatch.setattr(fingerprints.os, "scandir", refuse_a)
    found = scan(repository)
    assert found["a"].problem == "a is closed"
    assert found["b"].specs
