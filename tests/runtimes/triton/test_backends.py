"""Triton's PyTorch, TensorFlow and FIL backends. Each answer is compared with the library's own."""

import base64
import logging.handlers
import random
import warnings
import zlib

import numpy as np
import pytest

from tensorgate.repository.scan import read_model
from tensorgate.runtimes.triton.fil.xgboost_binary import read_binary_model
from tests.runtimes.in_process import load_error, serving
from tests.runtimes.triton.folders import DOUBLE, X_TO_Y, floats, write_python
from tests.runtimes.triton.test_onnx import write_graph

ROWS = np.float32([[index % 4, index // 4] for index in range(16)])
SUMS = ROWS @ np.float32([1, 4])
# A binary classifier that XGBoost 2.1.4 saved in the old format, and that release's answers.
OLD_BINARY = zlib.decompress(
    base64.b64decode(
        "eNpLysxLY/Y9aMfEAAGMUJoJymZEEqM14IfSSZl5iUWVVjn56ZnFJZnJbFDh9KSSotRUJjo6iBwAchsrEn8wuPc/"
        "EDCiusUBiBv+QwFIQEx04T4QzQzELAitDkxo6qoUZ9syQc2EiZ1WPGr3699xhwtLChxKX3PvgWm+sOSDPczcAqEi"
        "OxB/Z26LPUK+wB5kHjIfZNZQDsdJ07pRwhGizgEjHPUWq2KEo7/iBrtvD3ocop5nOlzt7rCB2St96aY9zNyELW/s"
        "Zvz5aW87ORoejjP+VNqDzEPmg8xCT5cgwAml85OyUpNLMstSXaAC1Up5ibmpSlZKaNlPSUepKDU9Pie/uDi+ILEo"
        "MVfJqlqpODkxJzW+IL84vjw1Mz2jBKjNUKm2FgDae57w"
    )
)
OLD_ROWS, OLD_ANSWERS = [[0, 0], [3, 3], [3, 2]], [0.25213701, 0.55700791, 0.48137420]
MODULE = """
import torch
from torch.nn import Linear


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Linear(2, 2, bias=False)

    def forward(self, first, second):
        return self.layer(first) - second, second
"""


def tensors(role, *names, dims=2, data_type="FP32", more=""):
    fields = f"data_type: TYPE_{data_type} dims: {dims} {more}"
    return "".join(f' {role} {{ name: "{name}" {fields} }}' for name in names)


def parameters(**values):
    entry = ' parameters {{ key: "{}" value {{ string_value: "{}" }} }}'
    return "".join(entry.format(*item) for item in values.items())


def version(models, name, config):
    (folder := models / name / "1").mkdir(parents=True)
    if config is not None:
        (folder.parent / "config.pbtxt").write_text(config)
    return folder


def write_pytorch(models):
    import torch

    class Subtracts(torch.nn.Module):
        def forward(self, a, b):
            return a - b, b

    class TakesADict(torch.nn.Module):
        def forward(self, values: dict[str, torch.Tensor]):
            return values["a"] - values["b"], values["b"]

    class Shouts(torch.nn.Module):
        def forward(self, texts: list[str]):
            return [text + "!" for text in texts]

    def save(name, module, config):
        folder = version(models, name, f'backend: "pytorch" max_batch_size: 4 {config}')
        torch.jit.script(module).save(folder / "model.pt")

    outputs = tensors("output", "y", "z")
    save("named", Subtracts(), tensors("input", "b", "a") + outputs)
    tuning = parameters(INFERENCE_MODE="false", DISABLE_CUDNN="true")
    save("ordered", Subtracts(), tensors("input", "b", "other") + outputs + tuning)
    save(
        "numbered",
        Subtracts(),
        tensors("input", "B__1", "A__0") + tensors("output", "z__1", "y__0"),
    )
    save("dict", TakesADict(), tensors("input", "b", "a") + outputs)
    texts = {"dims": 1, "data_type": "STRING"}
    save("text", Shouts(), tensors("input", "x", **texts) + tensors("output", "y", **texts))
    save(
        "wrong_type",
        Subtracts(),
        tensors("input", "a", "b") + tensors("output", "y", data_type="FP64"),
    )
    save("too_few", Subtracts(), tensors("input", "a") + outputs)
    save("twice", Subtracts(), tensors("input", "a__0", "b__0") + outputs)
    save("not_text", Shouts(), tensors("input", "x") + outputs)
    save(
        "switch", Subtracts(), tensors("input", "a", "b") + outputs + parameters(INFERENCE_MODE="?")
    )
    for name, runtime in (("class", 'runtime: "model.py"'), ("class_unsaid", "")):
        config = f'backend: "pytorch" max_batch_size: 4 {runtime}'
        folder = version(models, name, config + tensors("input", "p__1", "q__0") + outputs)
        (folder / "model.py").write_text(MODULE)
        torch.save({"layer.weight": torch.eye(2)}, folder / "model.pt")


def write_tensorflow(models):
    import tensorflow as tf

    specs = [tf.TensorSpec([None, 2], tf.float32, "x")]
    signatures = {
        name: tf.function(lambda x, k=factor: {"y": x * k}, specs, autograph=False)
        for name, factor in (("serving_default", 2), ("triple", 3))
    }
    tf.saved_model.save(tf.Module(), str(saved := models.parent / "saved"), signatures)
    for name, config in {
        "tf_bare": None,
        "tf_names": 'backend: "tensorflow" max_batch_size: 8 output { name: "y" }',
        "tf_whole": 'platform: "tensorflow_savedmodel"' + tensors("input", "x", dims=[-1, 2]),
        "tf_triple": 'backend: "tensorflow"' + parameters(TF_SIGNATURE_DEF="triple"),
        "tf_signature": parameters(TF_SIGNATURE_DEF="nothing"),
        "tf_tag": parameters(TF_GRAPH_TAG="train"),
    }.items():
        (version(models, name, config) / "model.savedmodel").symlink_to(saved)

    with tf.Graph().as_default() as graph:
        factor = tf.compat.v1.Variable(5.0, name="k")
        tf.multiply(tf.compat.v1.placeholder(tf.float32, [None, 2], "x"), factor, name="y")
    head = 'platform: "tensorflow_graphdef" max_batch_size: 4' + tensors("input", "x")
    for name, output in (("graph", "y"), ("graph_node", "w")):
        config = head + tensors("output", output) + parameters(TF_INIT_OPS_FILE="init.json")
        folder = version(models, name, config)
        (folder / "model.graphdef").write_bytes(graph.as_graph_def().SerializeToString())
        (folder.parent / "init.json").write_text(f'{{"init_ops": ["{factor.initializer.name}"]}}')


def fil(models, name, dims=1, more="", features=2, **given):
    config = 'backend: "fil" max_batch_size: 16' + tensors("input", "input__0", dims=features)
    config += tensors("output", "output__0", dims=dims) + more
    return version(models, name, config + parameters(**given))


def write_forests(models):
    """Return the right answer to ROWS for each model."""
    from lightgbm import Dataset, train
    from xgboost import DMatrix, XGBClassifier

    options = {"n_estimators": 4, "n_jobs": 1, "min_child_weight": 0}
    two = XGBClassifier(**options).fit(ROWS, SUMS > 9)
    three = XGBClassifier(objective="multi:softmax", **options).fit(ROWS, SUMS // 6)
    options = {"min_data_in_leaf": 1, "min_data_in_bin": 1, "num_threads": 1, "verbose": -1}
    light = train(options, Dataset(ROWS, SUMS), 4)
    many = train(options | {"objective": "multiclass", "num_class": 3}, Dataset(ROWS, SUMS // 6), 4)
    odds, expected = two.predict_proba(ROWS), {}
    label, proba = {"is_classifier": "true"}, {"output_class": "true", "predict_proba": "true"}
    for name, model, dims, given, answer in [
        ("label", two, 1, label | {"algo": "NAIVE"}, two.predict(ROWS)),
        ("threshold", two, 1, label | {"threshold": 0.99}, np.zeros(16)),
        ("score", two, 1, {"is_classifier": "false"}, odds[:, 1]),
        ("one_side", two, 1, proba, odds[:, 1]),
        ("two_sides", two, 2, proba, odds),
        ("classes", three, 1, label, three.predict(ROWS)),
        ("softmax", three, 3, proba, three.predict_proba(ROWS)),
        ("light", light, 1, {"output_class": "false"}, light.predict(ROWS)),
        ("light_classes", many, 1, label, many.predict(ROWS).argmax(1)),
        ("light_softmax", many, 3, proba, many.predict(ROWS)),
        ("fil_dims", three, 2, proba, None),
        ("fil_unsaid", two, 1, {}, None),
    ]:
        kinds = {two: "xgboost_json", three: "xgboost_ubj"}
        file = kinds[model].replace("_", ".") if model in kinds else "model.txt"
        model.save_model(
            fil(models, name, dims, model_type=kinds.get(model, "lightgbm"), **given) / file
        )
        expected[name] = answer
    shap = tensors("output", "treeshap_output", dims=[3, 3])
    three.save_model(
        fil(models, "shap", more=shap, model_type="xgboost_ubj", **label) / "xgboost.ubj"
    )
    expected["shap"] = three.get_booster().predict(DMatrix(ROWS), pred_contribs=True)
    (fil(models, "old", **proba) / "xgboost.model").write_bytes(OLD_BINARY)
    (fil(models, "old_cut", **proba) / "xgboost.model").write_bytes(OLD_BINARY[:500])
    (fil(models, "fil_width", features=3, **proba) / "xgboost.model").write_bytes(OLD_BINARY)
    fil(models, "treelite", model_type="treelite_checkpoint")
    return {name: answer for name, answer in expected.items() if answer is not None}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    models = tmp_path_factory.mktemp("backends") / "models"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        write_pytorch(models)
        write_tensorflow(models)
        forests = write_forests(models)
    handler = logging.handlers.BufferingHandler(10_000)
    logging.getLogger("tensorgate").addHandler(handler)
    with serving(models) as client:
        logging.getLogger("tensorgate").removeHandler(handler)
        client.forests, client.log = forests, [x.getMessage() for x in handler.buffer]
        yield client


def post(client, model, **inputs):
    given = [floats(np.ravel(x).tolist(), list(np.shape(x)), name) for name, x in inputs.items()]
    return client.post(f"/v2/models/{model}/infer", json={"inputs": given})


def infer(client, model, **inputs):
    reply = post(client, model, **inputs)
    assert reply.status_code == 200, reply.text
    return {x["name"]: np.reshape(x["data"], x["shape"]) for x in reply.json()["outputs"]}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model", "a", "b", "y", "z"),
    [
        ("named", "a", "b", "y", "z"),
        ("ordered", "b", "other", "y", "z"),
        ("numbered", "A__0", "B__1", "y__0", "z__1"),
        ("dict", "a", "b", "y", "z"),
        ("class", "p__1", "q__0", "y", "z"),
    ],
)
def test_how_pytorch_tensors_find_their_places(client, model, a, b, y, z):
    outputs = infer(client, model, **{a: [[5, 7]], b: [[1, 2]]})
    assert (outputs[y].tolist(), outputs[z].tolist()) == ([[4, 5]], [[1, 2]])


@pytest.mark.heavy
def test_pytorch_strings_are_lists(client):
    reply = client.post("/v1/models/text:predict", json={"instances": [["é"], ["b"]]})
    assert reply.json() == {"predictions": [["é!"], ["b!"]]}


@pytest.mark.heavy
def test_a_pytorch_output_of_another_datatype_fails(client):
    reply = post(client, "wrong_type", a=[[1, 2]], b=[[1, 2]])
    assert reply.status_code == 500
    assert "'y' is FP32, but config.pbtxt says TYPE_FP64" in reply.text


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model", "factor", "max_batch_size"),
    [
        ("tf_bare", 2, 4),
        ("tf_names", 2, 8),
        ("tf_whole", 2, 0),
        ("tf_triple", 3, 4),
        ("graph", 5, 4),
    ],
)
def test_tensorflow(client, model, factor, max_batch_size):
    assert infer(client, model, x=[[1, 2]])["y"].tolist() == [[factor, 2 * factor]]
    config = client.get(f"/v2/models/{model}/config").json()
    assert (config["backend"], config["max_batch_size"]) == ("tensorflow", max_batch_size)
    assert config["output"][0]["dims"] == ([2] if max_batch_size else [-1, 2])


@pytest.mark.heavy
def test_forests_equal_their_libraries(client):
    for model, expected in client.forests.items():
        *_, got = infer(client, model, input__0=ROWS).values()
        assert got.shape == expected.shape, model
        assert got == pytest.approx(expected, abs=1e-5), model
    assert infer(client, "old", input__0=OLD_ROWS)["output__0"] == pytest.approx(OLD_ANSWERS)


@pytest.mark.heavy
def test_a_parameter_that_only_tunes_gets_a_warning(client):
    assert sorted(line for line in client.log if "no effect" in line) == [
        "model 'label': the parameter 'algo' has no effect here",
        "model 'ordered': the parameter 'DISABLE_CUDNN' has no effect here",
    ]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("too_few", "forward takes 'a', 'b', but the inputs are 'a'"),
        ("twice", "list one for each argument"),
        ("not_text", "'texts' is a List[str]"),
        ("switch", "INFERENCE_MODE must be true or false"),
        ("class_unsaid", 'write runtime: "model.py"'),
        ("tf_signature", "unknown signature 'nothing'"),
        ("tf_tag", "train"),
        ("graph_node", "unknown node 'w'"),
        ("fil_dims", "needs dims: [3]"),
        ("fil_unsaid", "set the parameter is_classifier"),
        ("fil_width", "needs dims: [2]"),
        ("old_cut", "cut short"),
        ("treelite", "write xgboost.ubj and set model_type to xgboost_ubj"),
    ],
)
def test_what_cannot_be_served_says_why(client, model, words):
    assert words in load_error(client, model)


def test_a_damaged_binary_forest_is_read_or_refused():
    generator = random.Random(0)
    for _ in range(300):
        data = bytearray(OLD_BINARY)
        data[generator.randrange(len(data))] = generator.randrange(256)
        try:
            document, _ = read_binary_model(bytes(data))
        except ValueError:
            continue
        for tree in document["learner"]["gradient_booster"]["model"]["trees"]:
            assert max(tree["left_children"]) < len(tree["parents"])


@pytest.mark.parametrize(
    ("head", "backend"),
    [
        ('platform: "tensorrt_plan"', "onnxruntime"),
        ('backend: "dali"', "python"),
        ('backend: "mine"', "python"),
    ],
)
def test_the_advice_for_another_backend_works(repository, head, backend):
    config = repository / "m/config.pbtxt"
    if backend == "python":
        write_python(repository, "m", DOUBLE.replace("* 2", "* -1"))
    else:
        write_graph(repository, "m", ["n"])
    (repository / "m/1/model.plan").touch()
    config.write_text(f'{head} default_model_filename: "model.plan" {X_TO_Y}')
    assert f'write backend: "{backend}" in place of' in read_model("m", config.parent).problem
    config.write_text(f'backend: "{backend}" {X_TO_Y}')
    with serving(repository) as client:
        assert infer(client, "m", x=[1, 2])["y"].tolist() == [-1, -2]
