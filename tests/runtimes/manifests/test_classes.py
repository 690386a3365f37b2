"""MLServer's and KServe's models. Their packages clash with ours, so they get an environment."""

import json
import subprocess
import sys
import venv

import pytest

import tensorgate
from tensorgate.errors import ConfigError
from tests.support import Server

pytestmark = pytest.mark.heavy

MLSERVER = """
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse
from mlserver.utils import get_model_uri

class Scales(MLModel):
    async def load(self):
        with open(await get_model_uri(self.settings)) as file:
            self.factor = int(file.read()) * self.settings.parameters.extra["sign"]
        return True

    async def predict(self, payload):
        y = NumpyCodec.encode_output("y", self.decode(payload.inputs[0]) * self.factor)
        return InferenceResponse(model_name=self.name, model_version=self.version, outputs=[y])
"""
SETTINGS = {
    "name": "scales",
    "implementation": "models.Scales",
    "inputs": [
        {"name": "x", "datatype": "INT64", "shape": [-1], "parameters": {"content_type": "np"}}
    ],
    "parameters": {"uri": "/not/mounted/factor.dat", "version": "7", "extra": {"sign": -1}},
}
KSERVE = """
import kserve
from kserve.errors import InvalidInput

class Counts(kserve.Model):
    def __init__(self, name, step):
        super().__init__(name)
        self.step = step

    def predict(self, payload, headers=None):
        if isinstance(payload, kserve.InferRequest):
            y = payload.inputs[0].as_numpy() + self.step
            output = kserve.InferOutput("y", list(y.shape), "INT64", y)
            return kserve.InferResponse("1", self.name, [output])
        if "text" not in payload:
            raise InvalidInput("text is missing")
        return {"letters": len(payload["text"]) + self.step}

if __name__ == "__main__":
    kserve.ModelServer().start([Counts("counts", 1)])
"""
X = [{"name": "x", "datatype": "INT64", "shape": [2], "data": [1, 2]}]


def write_mlserver(folder):
    folder.mkdir(parents=True)
    (folder / "models.py").write_text(MLSERVER)
    (folder / "factor.dat").write_text("3")
    (folder / "model-settings.json").write_text(json.dumps(SETTINGS), "utf-8-sig")
    return folder


def write_estimator(folder, settings):
    from joblib import dump
    from sklearn.dummy import DummyClassifier

    folder.mkdir(parents=True)
    dump(DummyClassifier().fit([[0]] * 4, [0, 1, 1, 1]), folder / "b.joblib")
    if settings:
        (folder / "a.joblib").write_text("not this one")
        (folder / "model-settings.json").write_text(json.dumps(settings))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("classes")
    environment = write_mlserver(root / "models/folder") / ".venv"  # As the error advises.
    venv.create(environment, symlinks=True)
    install = ["-m", "pip", "--python", environment / "bin/python", "install", "-q", "--no-compile"]
    for package in ("mlserver==1.7.1", "kserve==0.21.0"):  # Their pins clash, but both work.
        subprocess.run([sys.executable, *install, package], check=True)
    (root / "models/folder/model.toml").write_text('python = ".venv"')
    (folder := root / "models/counts").mkdir()
    (folder / "model.py").write_text(KSERVE)
    (folder / "model.toml").write_text(f'python = "{environment}"\nparameters.step = 10')
    with Server(root, root / "models") as server:
        yield server, root


def test_an_mlmodel_has_its_name_version_uri_extra_and_content_type(server):
    reply = server.http.post("/v2/models/scales/versions/7/infer", json={"id": "a", "inputs": X})
    output = {"name": "y", "shape": [2, 1], "datatype": "INT64", "data": [-3, -6]}
    assert reply.json() == {
        "model_name": "scales",
        "model_version": "7",
        "id": "a",
        "outputs": [output | {"parameters": {"content_type": "np"}}],
    }
    assert server.predict("scales", instances=[1]).json() == {"predictions": [[-3]]}
    assert server.infer("scales", inputs=3).status_code == 400


def test_a_kserve_model_answers_v1_and_v2(server):
    assert server.predict("counts", text="abc").json() == {"letters": 13}
    assert server.infer("counts", inputs=X).json()["outputs"][0]["data"] == [11, 12]
    refused = server.predict("counts", other=1)
    assert (refused.status_code, refused.json()["error"]) == (400, "text is missing")


def test_a_missing_package_is_explained(repository):
    with pytest.raises(ConfigError, match=r'pip install mlserver; .* write python = "\.venv"'):
        tensorgate.load(write_mlserver(repository / "m"))


def test_uri_and_predict_fn_need_no_mlserver(repository):
    parameters = {"uri": "b.joblib", "extra": {"predict_fn": "predict_proba"}}
    settings = {"implementation": "mlserver_sklearn.SKLearnModel", "parameters": parameters}
    write_estimator(repository / "m", settings)
    with tensorgate.load(repository) as models:
        assert models.infer("m", {"x": [[0]]})["predict_proba"].tolist() == [[0.25, 0.75]]


def test_kserves_predict_proba(repository, monkeypatch):
    monkeypatch.setenv("PREDICT_PROBA", "True")
    write_estimator(repository / "m", None)
    with tensorgate.load(repository) as models:
        assert models.infer("m", {"x": [[0]]})["predict_proba"].tolist() == [[0.25, 0.75]]
