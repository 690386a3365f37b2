"""A model imports the files beside it, and never another model's."""

import subprocess
import sys

import pytest

from tests.runtimes.in_process import load_error, predict, serving
from tests.support import write_model

MODEL = """
import importlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import utils
import parts.deep.leaf
import parts.deep.leaf as leaf
from bare import loose
from parts import relative
from . import utils as dotted

def lazily():
    import lazy
    return lazy.OWNER

class Imports(Model):
    inputs = [TensorSpec("code", "BYTES", [])]
    outputs = [TensorSpec("y", "BYTES", [])]

    def load(self):
        self.pickled = pickle.loads((self.path / "thing.pickle").read_bytes())

    def predict(self, inputs):
        return {"y": eval(inputs["code"].item())}

def on_a_thread(work):
    with ThreadPoolExecutor() as pool:
        return pool.submit(work).result()
"""
FILES = {
    "utils.py": "OWNER = {0!r}\nclass Thing:\n    def owner(self): return OWNER",
    "lazy.py": "OWNER = {0!r}",
    "parts/__init__.py": "",
    "parts/relative.py": "from .deep.leaf import OWNER",
    "parts/deep/__init__.py": "",
    "parts/deep/leaf.py": "from utils import OWNER\nclass Leaf:\n    owner = OWNER",
    "bare/loose.py": "OWNER = {0!r}",
    "numpy/notes.txt": "A folder of data does not hide an installed package.",
}
PICKLE = """
import pathlib, pickle, utils, parts.deep.leaf
pathlib.Path("thing.pickle").write_bytes(pickle.dumps([utils.Thing(), parts.deep.leaf.Leaf()]))
"""
EXECUTIONS = {"first": "thread", "second": "thread", "third": "inline", "fourth": "process"}


def write_with_siblings(repository, name, execution):
    folder = write_model(repository, name, MODEL, config=f"execution = {execution!r}")
    for file, text in FILES.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text.format(name))
    subprocess.run([sys.executable, "-B", "-c", PICKLE], cwd=folder, check=True)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    repository = tmp_path_factory.mktemp("imports")
    for name, execution in EXECUTIONS.items():
        write_with_siblings(repository, name, execution)
    (write_model(repository, "broken", "import utils") / "utils.py").write_text("\n\n1 / 0")
    with serving(repository) as client:
        yield client


@pytest.mark.parametrize(
    "code",
    [
        "utils.OWNER",
        "dotted is utils and dotted.OWNER",
        "parts.deep.leaf is leaf and leaf.OWNER",
        "relative.OWNER",
        "loose.OWNER",
        "on_a_thread(lazily)",
        "lazily()",
        "importlib.import_module('parts.deep.leaf').OWNER",
        "type(self.pickled[0]) is utils.Thing and self.pickled[0].owner()",
        "self.pickled[1].owner",
        "pickle.loads(pickle.dumps(utils.Thing())).owner()",
    ],
)
def test_each_model_gets_its_own(client, code):
    for name in EXECUTIONS:
        assert predict(client, name, code).json() == {"outputs": name}


def test_an_error_in_a_sibling_gives_that_file_and_line(client):
    assert "broken/1/utils.py:3: ZeroDivisionError" in load_error(client, "broken")


def test_a_model_that_lacks_a_file_does_not_get_another_s(client, repository):
    write_model(repository, "lacking", "import utils")
    with pytest.raises(ValueError, match="No module named 'utils'"), serving(repository):
        pass


def test_unloading_forgets_the_modules_and_leaves_no_trace(repository):
    write_with_siblings(repository, "only", "thread")
    search_path = list(sys.path)
    with serving(repository) as client:
        package = predict(client, "only", "__package__").json()["outputs"]
        assert f"{package}.parts.deep.leaf" in sys.modules
    assert [name for name in sys.modules if name.partition(".")[0] == package] == []
    assert sys.path == search_path
    assert list(repository.rglob("__pycache__")) == []
