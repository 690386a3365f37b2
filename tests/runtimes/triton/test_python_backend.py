"""`TritonPythonModel`, in real processes."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runtimes.triton.folders import X_TO_Y, floats, triton_server, write_python
from tests.support import eventually

REPORTS = X_TO_Y.replace('"y" data_type: TYPE_FP32', '"y" data_type: TYPE_STRING')

FACTS = """
import shared
import utils
from . import sibling


class TritonPythonModel:
    def initialize(self, args):
        self.args = args
        self.note("initialize")

    def note(self, event):
        folder = Path(self.args["model_repository"]).parents[1]
        name = self.args["model_instance_name"]
        (folder / f"{event}-{name}").write_text(json.dumps([os.getpid(), self.args]))

    def execute(self, requests):
        imported = [shared.NAME, utils.NAME, sibling.NAME]
        return [report(imported=imported, folder=pb_utils.get_model_dir()) for _ in requests]

    def finalize(self):
        self.note("finalize")
"""
BATCHES = """
class TritonPythonModel:
    async def execute(self, requests):
        import asyncio

        await asyncio.sleep(0)
        rows = [read(request, "x").tolist() for request in requests]
        if [[-1]] in rows:
            return []
        if [[-2]] in rows:
            raise KeyError("told to raise")
        error = pb_utils.TritonError("told to refuse", pb_utils.TritonError.INVALID_ARG)
        return [
            pb_utils.InferenceResponse(error=error) if own == [[-3]] else report(own=own, all=rows)
            for own in rows
        ]
"""
# A call starts only once the batch is full.
WAITS_FOR_THREE = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 30000000 }"


def write_facts(repository, name, config=""):
    folder = write_python(repository, name, FACTS, REPORTS + config, versions=[3])
    for file in ("shared.py", "3/utils.py", "3/sibling.py"):
        (folder / file).write_text(f"NAME = '{name}/{file}'")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("python-backend")


@pytest.fixture(scope="module")
def server(folder):
    repository = folder / "models"
    groups = """
        instance_group { count: 2 kind: KIND_CPU }
        parameters { key: "greeting" value { string_value: "hello" } }
    """
    write_facts(repository, "pair", groups)
    write_facts(repository, "single")
    write_python(repository, "batches", BATCHES, REPORTS + WAITS_FOR_THREE)
    write_python(repository, "unbatched", config=X_TO_Y + "dynamic_batching {}")
    with triton_server(repository, "--model-control-mode=explicit", "--load-model=*") as server:
        yield server


def reported(reply):
    assert reply.status_code == 200, reply.text
    return json.loads(reply.json()["outputs"][0]["data"][0])


def together(server, *batches):
    def call(rows):
        return server.infer("batches", inputs=[floats(rows, [len(rows), 1])])

    with ThreadPoolExecutor(len(batches)) as pool:
        return list(pool.map(call, batches))


def test_initialize_gets_what_triton_gives(server, folder):
    _, args = json.loads((folder / "initialize-pair_0_1").read_text())
    config = json.loads(args.pop("model_config"))
    assert config == server.http.get("/v2/models/pair/config").json()
    assert config["parameters"] == {"greeting": {"string_value": "hello"}}
    assert args == {
        "model_instance_device_id": "0",
        "model_instance_kind": "CPU",
        "model_instance_name": "pair_0_1",
        "model_name": "pair",
        "model_repository": str(folder / "models/pair"),
        "model_version": "3",
    }


def test_each_instance_has_a_process(server, folder):
    pids = {json.loads(file.read_text())[0] for file in folder.glob("initialize-*")}
    assert len(pids - {server.process.pid}) == 3


@pytest.mark.parametrize("name", ["pair", "single"])
def test_each_model_imports_its_own_files(server, folder, name):
    assert reported(server.infer(name, inputs=[floats([1])])) == {
        "imported": [f"{name}/shared.py", f"{name}/3/utils.py", f"{name}/3/sibling.py"],
        "folder": str(folder / "models" / name / "3"),
    }


def test_dynamic_batching_gives_a_list_of_requests(server):
    first, second = map(reported, together(server, [1], [2, 3]))
    assert (first["own"], second["own"]) == ([[1]], [[2], [3]])
    assert sorted(first["all"]) == sorted(second["all"]) == [[[1]], [[2], [3]]]


def test_an_error_fails_only_its_request(server):
    refused, answered = together(server, [-3], [2, 3])
    assert (refused.status_code, answered.status_code) == (400, 200)
    assert "told to refuse" in refused.text


@pytest.mark.parametrize(("order", "words"), [(-1, "2 responses, got 0"), (-2, "told to raise")])
def test_a_wrong_length_or_an_exception_fails_the_call(server, order, words):
    for reply in together(server, [order], [2, 3]):
        assert reply.status_code == 500
        assert words in reply.text


def test_dynamic_batching_with_no_batch_dimension(server):
    def call(size):
        return server.infer("unbatched", inputs=[floats([1] * size)]).json()["outputs"][0]["data"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(1, 9))) == [[2] * size for size in range(1, 9)]


def test_predict(server):
    assert server.predict("unbatched", inputs=[1, 2]).json() == {"outputs": [2, 4]}
    assert server.predict("unbatched", instances=[1, 2]).json() == {"predictions": [2, 4]}


def test_finalize_runs_at_unload_and_at_shutdown(repository, tmp_path):
    write_facts(repository, "first")
    write_facts(repository, "second")
    with triton_server(repository, "--model-control-mode=explicit", "--load-model=*") as server:
        assert server.http.post("/v2/repository/models/first/unload").status_code == 200
        eventually((tmp_path / "finalize-first_0").exists)
        assert not (tmp_path / "finalize-second_0").exists()
    assert (tmp_path / "finalize-second_0").exists()
