"""Tensorgate as a user gets it: in a fresh environment, away from the checkout, with no extras."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, Server

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_working_tree(source):
    """What a commit of the working tree would hold, so that uncommitted changes are tested."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)


def wheel(source):
    # By way of the source distribution, which is thereby tested too.
    run(sys.executable, "-m", "build", cwd=source)
    (built,) = source.glob("dist/*.whl")
    return built


def git_url(source):
    settings = ["user.name=Test", "user.email=test@example.invalid", "commit.gpgsign=false"]
    git = ["git", *(word for setting in settings for word in ("-c", setting))]
    for command in (["init"], ["add", "."], ["commit", "--message=Everything"]):
        run(*git, *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module", params=[wheel, git_url])
def installed(request, tmp_path_factory):
    """The `bin` folder of the new environment."""
    folder = tmp_path_factory.mktemp("install")
    copy_working_tree(folder / "source")
    requirement = request.param(folder / "source")
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python"]
    run(*pip, "install", "--no-compile", requirement, cwd=folder)
    shutil.rmtree(folder / "source")
    return folder / "venv/bin"


@pytest.fixture(autouse=True)
def away_from_the_checkout(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_it_serves_the_demo(installed, tmp_path, monkeypatch):
    python = installed / "python"
    location = run(python, "-c", "import tensorgate; print(tensorgate.__file__)", cwd=tmp_path)
    assert Path(location).is_relative_to(installed.parent)
    monkeypatch.setattr(sys, "executable", os.fspath(python))
    with Server(tmp_path, "--demo") as server:
        halved = server.predict("half_plus_two", instances=[1.0, 2.0])
        assert halved.json() == {"predictions": [2.5, 3.0]}
        iris = server.predict("iris", instances=[[5.1, 3.5, 1.4, 0.2]])
        assert iris.json()["predictions"][0]["species"] == "setosa"
        assert server.predict("shout", instances=["hi"]).json() == {"predictions": ["HI"]}
        for page in ("/docs/swagger-ui-bundle.js", "/ui", "/ui/static/main.js"):
            assert server.http.get(page).status_code == 200


def test_an_onnx_file_fails_with_the_install_command(installed, tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"never read")
    command = [installed / "tensorgate", "serve", "model.onnx", "--http-port=0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert "pip install '.[onnx]'" in done.stderr
    assert "Traceback" not in done.stderr
