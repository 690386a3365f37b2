"""Broken links, pipes, sockets and devices harm at most their own model, and never block."""

import errno
import os
import stat

import pytest

from tensorgate.errors import LoadFailure, Reason
from tensorgate.repository.fingerprint import fingerprint
from tensorgate.repository.layout import file_to_load
from tests.repository.test_scan import lay_out, scan

KINDS = {
    "loop": lambda path: path.symlink_to(path.name),
    "dangling": lambda path: path.symlink_to("nowhere"),
    "through a file": lambda path: path.symlink_to(f"{__file__}/x"),
    "too long": lambda path: path.symlink_to("x" * 300),
    "pipe": os.mkfifo,
    "socket": lambda path: os.mknod(path, stat.S_IFSOCK | 0o600),
    "device": lambda path: path.symlink_to("/dev/zero"),
}
ROOT_NAMES = ["stray", "7", "model.py", "model.toml", "config.pbtxt", "model.json", "x.txt"]


def put(kind, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    KINDS[kind](path)


def outcome(wanted):
    """The highest version's file, or why it fails."""
    try:
        return wanted.problem or file_to_load(wanted.specs[-1]).name
    except LoadFailure as failure:
        return str(failure)


@pytest.mark.parametrize("kind", KINDS)
def test_what_no_model_needs_is_passed_over(repository, kind, caplog):
    lay_out(repository, "a/1/model.py", "b/model.onnx", "notes/x")
    for name in (*ROOT_NAMES, "a/2", "a/stray", "a/1/stray", "b/control.fifo", "notes/y"):
        put(kind, repository / name)
    found = scan(repository)
    assert {name: outcome(x) for name, x in found.items()} == {"a": "model.py", "b": "model.onnx"}
    assert f"ignoring {repository}/stray, as it is " in caplog.text
    assert "a/2 is ignored, as it is " in found["a"].notes[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["model.toml", "config.pbtxt", "1/model.py", "2/model.json"])
def test_a_file_that_a_model_needs_fails_that_model_alone(repository, kind, name):
    lay_out(repository, "a/1/model.onnx", "b/1/model.py")
    put(kind, repository / "a" / name)
    found = scan(repository)
    assert f"{repository}/a/{name}" in outcome(found["a"])
    assert outcome(found["b"]) == "model.py"


@pytest.mark.parametrize("kind", ["pipe", "device"])
@pytest.mark.parametrize("name", ["1/model.onnx.data", "1/deep/weights.npy", "labels"])
def test_a_load_does_not_wait_on_a_pipe(repository, kind, name):
    lay_out(repository, "a/1/model.onnx")
    (repository / "a/model.toml").write_text('[classes.y]\nlabels = "labels"')
    put(kind, repository / "a" / name)
    assert f"a/{name} is a pipe or a device" in outcome(scan(repository)["a"])


def test_a_link_to_a_folder_above_does_not_bring_in_other_models(repository):
    lay_out(repository, "a/1/model.py")
    (repository / "a/1/up").symlink_to("../..")
    before = fingerprint(repository / "a/1")
    lay_out(repository, "b/1/model.py")
    assert fingerprint(repository / "a/1") == before


def test_a_scan_without_descriptors_says_nothing_about_any_model(repository, monkeypatch):
    lay_out(repository, "a/1/model.py", "a/1/deep/weights", "b/model.py", "notes/x")
    scandir, calls, failing = os.scandir, [], None

    def fail_once(folder):
        calls.append(folder)
        if len(calls) == failing:
            raise OSError(errno.EMFILE, "Too many open files")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", fail_once)
    scan(repository)
    for failing in range(1, len(calls) + 1):  # noqa: B007
        calls.clear()
        with pytest.raises((OSError, LoadFailure), match="Too many open files") as raised:
            scan(repository)
        assert raised.type is OSError or raised.value.reason is Reason.OUT_OF_RESOURCES
