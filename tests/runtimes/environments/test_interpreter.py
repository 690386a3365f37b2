"""Models in environments of their own: one with only NumPy 1.26 and an older scikit-learn."""

import subprocess
import sys
import tarfile
import venv
from importlib.metadata import version

import pytest

import tensorgate
from tensorgate.errors import ConfigError
from tests.support import Server, write_model

pytestmark = pytest.mark.heavy

FIT = """
import sys, joblib
from sklearn.linear_model import LinearRegression
joblib.dump(LinearRegression().fit([[0], [1]], [1, 3]), sys.argv[1], compress=3)
"""
REPORTS = """
from importlib.util import find_spec

class Reports(Model):
    inputs = [TensorSpec("features", "FP64", [-1, 1])]
    outputs = [TensorSpec("y", "FP64", [-1]), TensorSpec("facts", "BYTES", [-1])]

    def predict(self, inputs, context):
        ours = [x for x in ("pydantic", "orjson", "pybase64", "simdjson") if find_spec(x)]
        facts = [np.__version__, self.parameters["word"], *ours]
        return {"y": context.infer("new", inputs)["predict"], "facts": facts}
"""
TRITON = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        y = pb_utils.Tensor("y", np.array([np.__version__], object))
        return [pb_utils.InferenceResponse([y]) for _ in requests]
"""
CONFIG = """
backend: "python"
response_cache { enable: true }
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "y" data_type: TYPE_STRING dims: 1 }
parameters { key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/e.tar.gz" } }
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("environments")
    venv.create(root / "old", symlinks=True)
    python, models = root / "old/bin/python", root / "models"
    install = ["-m", "pip", "--python", python, "install", "-q", "--no-compile"]
    subprocess.run([sys.executable, *install, "numpy==1.26.4", "scikit-learn==1.5.2"], check=True)
    for name, saved_by in (("old", python), ("new", sys.executable)):
        (models / name).mkdir(parents=True)
        subprocess.run([saved_by, "-c", FIT, models / name / "model.joblib"], check=True)
    (models / "old/model.toml").write_text('python = "../../old"')
    (models / "old/requirements.txt").write_text("scikit-learn~=1.5.0\nnumpy>=2 # new\nabsent\n")
    (models / "mismatched").mkdir()
    (models / "mismatched/model.joblib").write_bytes((models / "old/model.joblib").read_bytes())
    config = f'python = "{python}"\nparameters.word = "hi"\ncache.size = "1MiB"'
    write_model(models, "reports", REPORTS, config=config)
    folder = write_model(models, "triton", TRITON).parent
    (folder / "config.pbtxt").write_text(CONFIG)
    with tarfile.open(folder / "e.tar.gz", "w:gz", compresslevel=1) as archive:
        for part in ("bin", "pyvenv.cfg", *(root / "old").glob("lib/*/site-packages/numpy*")):
            archive.add(root / "old" / part, (root / "old" / part).relative_to(root / "old"))
    with Server(root, models) as server:
        yield server, models


@pytest.mark.parametrize("name", ["old", "new"])
def test_two_releases_of_scikit_learn_serve_side_by_side(server, name):
    assert server.predict(name, instances=[[2]]).json() == {"predictions": [pytest.approx(5)]}


def test_the_model_sees_only_its_environment_and_can_call_others(server):
    outputs = server.predict("reports", inputs=[[2]]).json()["outputs"]
    assert outputs == {"y": [pytest.approx(5)], "facts": ["1.26.4", "hi"]}


def test_tritons_archive_is_unpacked(server):
    assert server.predict("triton", inputs=[1]).json() == {"outputs": ["1.26.4"]}


def test_tritons_unusable_environment_can_be_turned_off(repository):
    folder = write_model(repository, "m", TRITON).parent
    (folder / "config.pbtxt").write_text(CONFIG)
    (folder / "e.tar.gz").symlink_to("/bin/true")
    with pytest.raises(ConfigError, match=r'write python = "" in model\.toml'):
        tensorgate.load(repository)
    (folder / "model.toml").write_text('python = ""')
    with tensorgate.load(repository) as models:
        assert models.infer("m", {"x": [1]})["y"].tolist() == [version("numpy").encode()]


def test_the_log_reports_what_is_not_met(server):
    assert "asks for numpy>=2 (1.26.4 is installed), absent (not installed);" in server.log
    assert "mismatched/model.joblib was saved with scikit-learn==1.5.2" in server.log
    assert server.log.count("was saved with") == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('python = "absent"', "No such file or directory; name an interpreter"),
        ('python = "/bin/true"', "it is not Python"),
        ('python = ".empty"', "it has no NumPy; run: .*/bin/python -m pip install numpy"),
        ('python = ".empty"\nexecution = "thread"', "remove execution"),
    ],
)
def test_an_unusable_environment_is_refused(repository, config, message):
    folder = write_model(repository, "m", REPORTS, config=config)
    venv.create(folder.parent / ".empty", symlinks=True)
    with pytest.raises(ConfigError, match=message):
        tensorgate.load(repository)
