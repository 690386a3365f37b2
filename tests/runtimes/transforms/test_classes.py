"""`[classes]`: labels for scores."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.runtimes.in_process import load_error, predict, serving
from tests.support import write_model

SCORER = """
class Scorer(Model):
    inputs = [TensorSpec("x", {datatype!r}, {shape})]
    outputs = [TensorSpec(name, {datatype!r}, {shape}) for name in {outputs}]

    def predict(self, inputs, context):
        return dict.fromkeys(context.outputs, inputs["x"])
"""
LABELS = "cat\nKöln, Germany\nfox\n"
TOP = "top = 2\n"


def write(repository, name, options=TOP, labels=LABELS, top="", **source):
    source = {"datatype": "FP32", "shape": [-1, 3], "outputs": ["y"], **source}
    config = f'{top}\n[classes.{source["outputs"][0]}]\nlabels = "labels.txt"\n{options}'
    folder = write_model(repository, name, SCORER.format(**source), config=config)
    if labels is not None:
        (folder / "labels.txt").write_bytes(labels if type(labels) is bytes else labels.encode())
    return folder


MISFITS = {
    "short": ({"labels": "cat\ndog"}, "labels.txt has 2 lines, but the output's shape is [-1, 3]"),
    "empty": ({"labels": "\n"}, "holds no labels"),
    "absent": ({"labels": None}, "labels.txt: No such file"),
    "utf16": ({"labels": LABELS.encode("utf-16")}, "save it as UTF-8"),
    "text": ({"datatype": "BYTES"}, "scores are numbers"),
    "taken": ({"outputs": ["y", "labels"]}, "top would add an output 'labels'"),
    "name": ({"options": '[classes.Y]\nlabels = "labels.txt"'}, "unknown output 'Y'"),
    "twice": (
        {"outputs": ["y", "z"], "options": f'{TOP}[classes.z]\nlabels = "labels.txt"\n{TOP}'},
        "top is for one output",
    ),
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    write(folder, "top")
    write(folder, "windows", labels="\ufeff" + LABELS.replace("\n", " \r\n") + "\r\n")
    write(folder, "shared", labels=None).with_name("labels.txt").write_text(LABELS, "utf-8")
    write(folder, "same_name", outputs=["scores"])
    write(folder, "unsigned", datatype="UINT8")
    write(folder, "softmax", "top = 9\nsoftmax = true")
    write(folder, "two_outputs", outputs=["y", "z"])
    write(folder, "only_labels", "")
    write(folder, "open", shape=None)
    write(folder, "batched", top="max_batch_size = 2\nbatch_delay_ms = 60000")
    for name, (arguments, _) in MISFITS.items():
        write(folder, f"misfit_{name}", **arguments)
    with serving(folder) as client:
        yield client


def infer(client, model, *outputs):
    x = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 3, 2]}
    reply = client.post(f"/v2/models/{model}/infer", json={"inputs": [x], "outputs": outputs})
    return {output["name"]: output["data"] for output in reply.json()["outputs"]}


@pytest.mark.parametrize("model", ["top", "windows", "shared", "same_name", "unsigned"])
def test_each_row_gets_its_best_classes(client, model):
    assert predict(client, model, [[0, 3, 2], [5, 1, 5]]).json()["outputs"] == {
        "labels": [["Köln, Germany", "fox"], ["cat", "fox"]],
        "scores": [[3, 2], [5, 5]],
    }


def test_softmax_is_over_every_class(client):
    (scores,) = predict(client, "softmax", [[1000, 1002, 1001]]).json()["outputs"]["scores"]
    np.testing.assert_allclose(scores, np.exp([2, 1, 0]) / np.exp([2, 1, 0]).sum(), rtol=1e-6)


def test_the_whole_output_comes_on_request_and_the_others_as_before(client):
    assert list(infer(client, "two_outputs")) == ["labels", "scores", "z"]
    assert infer(client, "top", {"name": "y"}) == {"y": [1, 3, 2]}
    assert infer(client, "top", {"name": "scores"}) == {"scores": [3, 2]}
    assert client.get("/v2/models/top").json()["outputs"] == [
        {"name": "labels", "datatype": "BYTES", "shape": [-1, 2]},
        {"name": "scores", "datatype": "FP32", "shape": [-1, 2]},
        {"name": "y", "datatype": "FP32", "shape": [-1, 3]},
    ]


def test_the_classification_extension_uses_the_labels(client):
    assert infer(client, "only_labels") == {"y": [1, 3, 2]}
    best = {"name": "y", "parameters": {"classification": 1}}
    assert infer(client, "only_labels", best) == {"y": ["3.000000:1:Köln, Germany"]}


def test_merged_requests_get_their_own_classes(client):
    with ThreadPoolExecutor(2) as pool:
        replies = pool.map(lambda x: predict(client, "batched", [x]), ([9, 0, 1], [1, 0, 9]))
    assert [x.json()["outputs"]["labels"] for x in replies] == [[["cat", "fox"]], [["fox", "cat"]]]


def test_scores_that_do_not_match_the_labels_are_a_500(client):
    reply = predict(client, "open", [[1, 2]])
    assert reply.status_code == 500
    assert "has shape [1, 2], but there are 3 labels" in reply.json()["error"]


@pytest.mark.parametrize("name", MISFITS)
def test_a_table_that_does_not_fit_fails_the_load(client, name):
    assert MISFITS[name][1] in load_error(client, f"misfit_{name}")
