"""examples/resnet, by its README's own commands, against transformers called directly."""

import json
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.examples.readme import Readme, serve_arguments, shell
from tests.runtimes.transforms.pictures import send
from tests.support import ROOT, Server, eventually

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]

commands = Readme("resnet").commands
REPOSITORY = "examples/resnet/models"


@pytest.fixture(scope="module")
def photos():
    folder = Path(find_spec("sklearn").origin).parent / "datasets/images"
    return [folder / "flower.jpg", folder / "china.jpg"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("resnet")


@pytest.fixture(scope="module")
def expected(folder, photos):
    (export,) = commands("python")
    _, *arguments = shlex.split(export.replace(REPOSITORY, shlex.quote(str(folder / "models"))))
    reference = Path(__file__).with_name("resnet_reference.py")
    output = subprocess.check_output(
        [sys.executable, reference, *arguments, *photos], cwd=ROOT, text=True
    )
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def server(folder, expected):
    command = commands("tensorgate")[0].replace(REPOSITORY, shlex.quote(str(folder / "models")))
    server = Server(folder, *serve_arguments(command))
    try:
        # On a busy machine, this load outlasts the usual patience.
        eventually(lambda: re.search("ready, serving|could not load", server.log), "a load", 300)
        yield server.wait_until_ready()
    finally:
        server.stop()


def assert_alike(row, expected, tolerance=1e-5):
    assert row["labels"] == expected["labels"]
    assert row["scores"] == pytest.approx(expected["scores"], abs=tolerance)


def call(server, start, photo):
    (command,) = commands(start)
    command = command.replace("localhost:8000", server.url)
    return json.loads(shell(command.replace("photo.jpg", shlex.quote(str(photo)))))


def test_the_top_five_are_the_librarys_own(server, photos, expected):
    rows = send(server.http, "resnet", *map(Path.read_bytes, photos)).json()["predictions"]
    for row, own in zip(rows, expected, strict=True):
        assert_alike(row, own)


def test_a_photo_as_the_whole_body(server, photos, expected):
    outputs = call(server, "curl", photos[1])["outputs"]
    assert_alike({output["name"]: output["data"] for output in outputs}, expected[1])


def test_the_answer_that_the_readme_shows(server, photos):
    text = (ROOT / "examples/resnet/README.md").read_text("utf-8")
    (shown,) = json.loads(re.search(r"```json\n(.*?)```", text, re.DOTALL)[1])["predictions"]
    (row,) = call(server, "printf", photos[0])["predictions"]
    assert_alike(row, shown, tolerance=1e-3)
