"""Another package adds a format with an entry point, as docs/runtimes.md shows."""

import tomllib

import numpy as np
import pytest

from tests.support import Server, write_model
from tests.test_docs import blocks

BROKEN = {
    "model.lost": ("no_such_package:Reader", "cannot be imported: ModuleNotFoundError"),
    "model.exits": ("exits:Reader", "SystemExit"),
    "model.plain": ("json:loads", "is not a subclass of tensorgate.Model"),
    "model.both": ("json:loads", "claimed by json:dumps and json:loads"),
}


def install(site, name, entry_points):
    """What an installer leaves in site-packages."""
    (info := site / f"{name}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = [f"{file} = {target}\n" for file, target in entry_points.items()]
    (info / "entry_points.txt").write_text("[tensorgate.runtimes]\n" + "".join(lines))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    site, repository = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("models")
    project = tomllib.loads(*blocks("docs/runtimes.md", "toml"))["project"]
    install(site, "tensorgate_npz", project["entry-points"]["tensorgate.runtimes"])
    (site / "tensorgate_npz.py").write_text(*blocks("docs/runtimes.md", "python"))
    install(site, "broken", {file: target for file, (target, _) in BROKEN.items()})
    install(site, "rival", {"model.both": "json:dumps", "model.py": "json:dumps"})
    (site / "exits.py").write_text("raise SystemExit(3)")

    for name in ("thread", "process"):
        (repository / name / "3").mkdir(parents=True)
        np.savez(repository / name / "3/Model.npz", weights=[1.0, 2.0], bias=0.5)
        (repository / name / "model.toml").write_text(f'execution = "{name}"')
    for file in BROKEN:
        (repository / file).mkdir()
        (repository / file / file).touch()
    own = """
    class Own(Model):
        outputs = [TensorSpec("y", "INT32", [])]
        predict = lambda self, inputs: {"y": 7}
    """
    write_model(repository, "own", own)
    with Server(site, repository, "--workers=2", env={"PYTHONPATH": str(site)}) as server:
        yield server


@pytest.mark.parametrize("name", ["thread", "process"])
def test_its_files_are_served(server, name):
    assert server.predict(name, instances=[[1, 1], [0, 2]]).json() == {"predictions": [3.5, 4.5]}


@pytest.mark.parametrize("file", BROKEN)
def test_a_broken_one_fails_its_own_models(server, file):
    (status,) = server.http.get(f"/v1/models/{file}").json()["model_version_status"]
    assert BROKEN[file][1] in status["status"]["error_message"]


def test_a_built_in_format_cannot_be_taken_over(server):
    assert server.predict("own", inputs={}).json() == {"outputs": 7}
