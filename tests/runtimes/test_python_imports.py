"""A model imports the files beside it, and never another model's."""

import subprocess
import sys

import pytest

from tests.runtimes.in_process import load_error, predict, serving
from tests.support import write_model

MODEL = """
import importlib
import importlib.metadata
import importlib.resources
import inspect
import pickle
import pkgutil
import sys
from concurrent.futures import ThreadPoolExecutor

import utils
import parts.deep.leaf
import parts.deep.leaf as leaf
from bare import loose
from parts import relative
from . import utils as dotted

def from_added(folder, code):
    sys.path.insert(0, os.path.join(os.path.dirname(__file__), folder))
    try:
        return eval(code)
    finally:
        del sys.path[0]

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
    "clone/clone/__init__.py": "from sibling import OWNER",
    "clone/sibling.py": "OWNER = {0!r}",
    "src/by_name.py": "OWNER = {0!r}",
    "parts/data.txt": "{0}",
    "parts-1.dist-info/METADATA": "Name: parts\nVersion: {0}\n",
    "unused/__init__.py": "",
    "unused/data.txt": "{0}",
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
        """from_added("clone", "__import__('clone').OWNER")""",
        """from_added("src", "importlib.import_module('by_name').OWNER")""",
        "importlib.import_module('parts.deep.leaf').OWNER",
        "type(self.pickled[0]) is utils.Thing and self.pickled[0].owner()",
        "self.pickled[1].owner",
        "pickle.loads(pickle.dumps(utils.Thing())).owner()",
        "inspect.getmembers(importlib.import_module('utils'), inspect.isclass)[0][1]().owner()",
        "vars(importlib.import_module('utils'))['OWNER']",
        "[x.name for x in pkgutil.iter_modules(importlib.import_module('parts').__path__)]"
        " == ['deep', 'relative'] and utils.OWNER",
        "importlib.import_module('utils').__file__ == utils.__file__ and utils.OWNER",
        "pkgutil.get_data('unused', 'data.txt')",
        "(importlib.resources.files('parts') / 'data.txt').read_text()",
        "importlib.metadata.version('parts')",
        "'lazy' in [x.name for x in pkgutil.iter_modules()] and utils.OWNER",
        "on_a_thread(lambda: importlib.import_module('lazy').OWNER)",
        "on_a_thread(lambda: pickle.loads(b'cutils\\nOWNER\\n.'))",
    ],
)
def test_each_model_gets_its_own(client, code):
    for name in EXECUTIONS:
        assert predict(client, name, code).json() == {"outputs": name}


def test_a_model_cannot_import_another_s_submodule_by_name(client, repository):
    predict(client, "first", "importlib.import_module('parts').__name__")
    write_model(
        repository, "lacking", "import importlib\nimportlib.import_module('parts.relative')"
    )
    with pytest.raises(ValueError, match="No module named 'parts"), serving(repository):
        pass


def test_an_error_in_a_sibling_gives_that_file_and_line(client):
    assert "broken/1/utils.py:3: ZeroDivisionError" in load_error(client, "broken")


def test_a_model_that_lacks_a_file_does_not_get_another_s(client, repository):
    write_model(repository, "lacking", "import utils")
    with pytest.raises(ValueError, match="No module named 'utils'"), serving(repository):
        pass


def test_only_a_model_s_own_process_has_its_folder_on_the_path(client):
    code = "str([str(self.path) in os.sys.path, utils.__name__ == 'utils'])"
    assert predict(client, "fourth", code).json() == {"outputs": "[True, True]"}
    assert predict(client, "first", code).json() == {"outputs": "[False, False]"}


@pytest.mark.parametrize("execution", ["thread", "process"])
def test_a_pickle_prefers_the_module_beside_it(repository, tmp_path, monkeypatch, execution):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/utils.py").write_text("OWNER = 'installed'")
    monkeypatch.syspath_prepend(tmp_path / "site")
    write_with_siblings(repository, "m", execution)
    monkeypatch.delitem(sys.modules, "utils", raising=False)  # Another test's stand-in.
    name = "b'cutils\\nOWNER\\n.'"
    with serving(repository) as client:
        for code in (
            f"pickle.loads({name})",
            f"pickle._loads({name})",  # As joblib does.
            "pickle._loads(b'ccloudpickle.cloudpickle\\nsubimport\\n(Vutils\\ntR.').OWNER",
        ):
            assert predict(client, "m", code).json() == {"outputs": "m"}
    assert "utils" not in sys.modules


@pytest.mark.parametrize("folder", [".", "src"])
def test_a_folder_that_a_version_puts_on_the_path_stays_its_own(repository, folder):
    source = f"""
    import importlib, pathlib, sys
    sys.path.append(str(pathlib.Path(__file__).resolve().parent / {folder!r}))
    import stated

    class Versioned(Model):
        outputs = [TensorSpec("y", "INT64", [2])]

        def predict(self, inputs):
            return dict(y=[stated.NUMBER, importlib.import_module("named").NUMBER])
    """
    for number in (1, 2):
        added = write_model(repository, "m", source, number, 'versions = "all"') / folder
        added.mkdir(exist_ok=True)
        for file in ("stated.py", "named.py"):
            (added / file).write_text(f"NUMBER = {number}")
    with serving(repository) as client:
        for number in (1, 2):
            assert predict(client, f"m/versions/{number}", {}).json()["outputs"] == [number] * 2


def test_a_file_with_a_standard_module_s_name_wins_in_a_process_too(repository):
    folder = write_model(
        repository, "m", "import queue\nqueue.fail()", config="execution='process'"
    )
    (folder / "queue.py").write_text("def fail(): raise ValueError('my own queue')")
    with pytest.raises(ValueError, match="my own queue"), serving(repository):
        pass


LEAVES_NOTHING = """
import pickle, sys, tensorgate

def state():
    finders = [x for x in sys.meta_path if "tensorgate" in type(x).__module__]
    names = [x for x in sys.modules if x.startswith(("_tensorgate", "utils", "parts"))]
    return finders, names, list(sys.path), list(sys.argv), pickle._Unpickler.find_class

before = state()
with tensorgate.load(sys.argv[1]) as models:
    models.infer("only", {"code": "importlib.import_module('parts.deep.leaf').OWNER"})
    models.infer("only", {"code": "sys.path.append(str(self.path / 'src')) or ''"})
    assert state() != before
assert state() == before, state()
"""


def test_unloading_forgets_the_modules_and_leaves_no_trace(repository):
    write_with_siblings(repository, "only", "thread")
    subprocess.run([sys.executable, "-c", LEAVES_NOTHING, repository], check=True)
    assert list(repository.rglob("__pycache__")) == []
