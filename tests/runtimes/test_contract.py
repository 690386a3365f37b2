"""What every runtime promises. Each saves a model that maps rows of two numbers to a number."""

import asyncio
import os
import subprocess
import sys
import warnings

import httpx
import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import triton_to_np_dtype

from tensorgate.runtimes.registry import FILE_NAMES
from tests.runtimes.in_process import load_error, serving
from tests.support import write_model

ROWS = np.array([[index % 4, index // 4] for index in range(16)], np.float32)
WEIGHTS = np.array([1, 4], np.float32)
SUMS = ROWS @ WEIGHTS

# Each of these writes a model into a version's folder, and returns its library's answers to ROWS.


def python(folder):
    source = """
    class Weighs(Model):
        inputs = [TensorSpec("x", "FP32", [-1, 2])]
        outputs = [TensorSpec("y", "FP32", [-1])]

        def predict(self, inputs):
            return {"y": inputs["x"] @ [1, 4]}
    """
    write_model(folder.parents[1], folder.parent.name, source)
    return SUMS


def triton_python(folder):
    source = """
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            rows = [pb_utils.get_input_tensor_by_name(x, "x").as_numpy() for x in requests]
            sums = [pb_utils.Tensor("y", x @ np.array([1, 4], "f")) for x in rows]
            return [pb_utils.InferenceResponse([y]) for y in sums]
    """
    write_model(folder.parents[1], folder.parent.name, source)
    (folder.parent / "config.pbtxt").write_text("""
        backend: "python" max_batch_size: 64 dynamic_batching {}
        input { name: "x" data_type: TYPE_FP32 dims: 2 }
        output { name: "y" data_type: TYPE_FP32 dims: 1 reshape { shape: [] } }
    """)
    return SUMS[:, None]


def onnx(folder):
    from onnx import TensorProto, helper, numpy_helper, save

    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 2])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n"])
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "weighs", [x], [y], [numpy_helper.from_array(WEIGHTS, "w")])
    opsets = [helper.make_opsetid("", 18)]
    save(helper.make_model(graph, opset_imports=opsets, ir_version=9), folder / "model.onnx")
    return SUMS


def saved_model(folder):
    import tensorflow as tf

    spec = tf.TensorSpec([None, 2], tf.float32, "x")
    weighs = tf.function(lambda x: {"y": tf.linalg.matvec(x, WEIGHTS)}, [spec], autograph=False)
    tf.saved_model.save(tf.Module(), str(folder), weighs)
    return SUMS


def _estimator():
    from sklearn.linear_model import Ridge

    return Ridge().fit(ROWS.astype(float), SUMS)


def joblib(folder):
    from joblib import dump

    dump(estimator := _estimator(), folder / "model.joblib")
    return estimator.predict(ROWS)


def skops(folder):
    from skops.io import dump

    dump(estimator := _estimator(), folder / "model.skops")
    return estimator.predict(ROWS)


def xgboost(folder, file="model.ubj"):
    from xgboost import XGBRegressor

    (model := XGBRegressor(n_estimators=9, n_jobs=1).fit(ROWS, SUMS)).save_model(folder / file)
    return model.predict(ROWS)


def xgboost_json(folder):
    return xgboost(folder, "model.json")


def lightgbm(folder):
    from lightgbm import Dataset, train

    options = {"min_data_in_leaf": 1, "min_data_in_bin": 1, "num_threads": 1, "verbose": -1}
    (booster := train(options, Dataset(ROWS, SUMS), 9)).save_model(folder / "model.txt")
    return booster.predict(ROWS)


def catboost(folder):
    from catboost import CatBoostRegressor

    model = CatBoostRegressor(9, thread_count=1, verbose=0, allow_writing_files=False)
    model.fit(ROWS, SUMS).save_model(str(folder / "model.cbm"))
    return model.predict(ROWS)


def keras(folder):
    from keras import Input, Sequential, layers

    (model := Sequential([Input([2]), layers.Dense(1)])).save(folder / "model.keras")
    return model.predict_on_batch(ROWS)


def torch_export(folder):
    import torch

    module, rows = torch.nn.Linear(2, 1), torch.tensor(ROWS)
    program = torch.export.export(module, (rows,), dynamic_shapes=[{0: torch.export.Dim("n")}])
    torch.export.save(program, folder / "model.pt2")
    return module(rows).detach().numpy()


def torchscript(folder):
    import torch

    module, rows = torch.nn.Linear(2, 1), torch.tensor(ROWS)
    torch.jit.trace(module, rows).save(folder / "model.pt")
    return module(rows).detach().numpy()


def _for_triton(folder, head, output="dims: 1 reshape { shape: [] }", names=("x", "y")):
    (folder.parent / "config.pbtxt").write_text(f"""
        max_batch_size: 64 dynamic_batching {{}} {head}
        input {{ name: "{names[0]}" data_type: TYPE_FP32 dims: 2 }}
        output {{ name: "{names[1]}" data_type: TYPE_FP32 {output} }}
    """)


def triton_pytorch(folder):
    _for_triton(folder, 'backend: "pytorch"', "dims: 1")
    return torchscript(folder)


def triton_tensorflow(folder):
    _for_triton(folder, 'backend: "tensorflow"')
    return saved_model(folder / "model.savedmodel")[:, None]


def triton_fil(folder):
    head = 'backend: "fil" parameters { key: "is_classifier" value { string_value: "false" } }'
    head += ' parameters { key: "model_type" value { string_value: "xgboost_ubj" } }'
    _for_triton(folder, head, names=("input__0", "output__0"))
    return xgboost(folder, "xgboost.ubj")[:, None]


def mlflow_pyfunc(folder):
    script = """if True:
    import sys, mlflow.pyfunc, numpy as np

    class Weighs(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return model_input @ np.array([1, 4], "f")

    signature = mlflow.models.infer_signature(np.ones((3, 2), "f"), np.ones(3, "f"))
    options = {"python_model": Weighs(), "signature": signature, "pip_requirements": []}
    mlflow.pyfunc.save_model(sys.argv[1], **options)
    """
    env = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    subprocess.run([sys.executable, "-c", script, folder], env=env, check=True)
    return SUMS


LIGHT = {python: "model.py", triton_python: "model.py", onnx: "model.onnx"}
HEAVY = {
    saved_model: "saved_model.pb",
    joblib: "model.joblib",
    skops: "model.skops",
    xgboost: "model.ubj",
    xgboost_json: "model.json",
    lightgbm: "model.txt",
    torch_export: "model.pt2",
    torchscript: "model.pt",
    catboost: "model.cbm",
    keras: "model.keras",
}


TRITON = {
    triton_pytorch: "model.pt",
    triton_tensorflow: "model.savedmodel/saved_model.pb",
    triton_fil: "xgboost.ubj",
}
MANIFESTS = {mlflow_pyfunc: "MLmodel"}


def test_every_format_is_held_to_it():
    assert {*LIGHT.values(), *HEAVY.values()} == set(FILE_NAMES)


class Served:
    """The model as `plain` and as `batched`, beside a `cut` copy."""

    def __init__(self, client, expected):
        self.client, self.expected = client, expected
        self.metadata = client.get("/v2/models/plain").json()
        (self.input,) = self.metadata["inputs"]

    def tensor(self, rows, **changes):
        return self.input | {"shape": list(rows.shape), "data": rows.tolist(), **changes}

    def infer(self, *inputs, model="plain", **others):
        return self.client.post(f"/v2/models/{model}/infer", json={"inputs": inputs, **others})

    def assert_right(self, got, rows=slice(None)):
        assert np.array(got) == pytest.approx(self.expected[rows], rel=1e-5, abs=1e-6)


@pytest.fixture(
    scope="module",
    params=[
        *LIGHT,
        *(pytest.param(save, marks=pytest.mark.heavy) for save in HEAVY | TRITON | MANIFESTS),
    ],
)
def served(request, tmp_path_factory):
    repository, save = tmp_path_factory.mktemp("contract"), request.param
    (folder := repository / "plain/1").mkdir(parents=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = save(folder)
    (repository / "batched").mkdir()
    for path in folder.parent.iterdir():
        (repository / "batched" / path.name).symlink_to(path)
    # With a long delay, a call starts just when the batch is full.
    batching = f"max_batch_size = {len(ROWS)}\nbatch_delay_ms = 30000"
    (repository / "batched/model.toml").write_text(batching)
    if (config := repository / "batched/config.pbtxt").exists():
        text = config.read_text().replace("{}", "{ max_queue_delay_microseconds: 30000000 }")
        config.unlink()
        config.write_text(text.replace("size: 64", f"size: {len(ROWS)}"))
        (repository / "batched/model.toml").unlink()
    file = (LIGHT | HEAVY | TRITON | MANIFESTS)[save]
    cut = repository / ("cut/1" if save in TRITON else "cut") / file
    cut.parent.mkdir(parents=True)
    if save in TRITON:
        (repository / "cut/config.pbtxt").symlink_to(folder.parent / "config.pbtxt")
    cut.write_bytes((folder / file).read_bytes()[:40])
    with serving(repository) as client:
        yield Served(client, expected)


def test_the_metadata_is_true_of_a_v2_reply(served):
    reply = served.infer(served.tensor(ROWS), id="r1").json()
    (output,), (declared,) = reply["outputs"], served.metadata["outputs"]
    assert (reply["id"], reply["model_version"]) == ("r1", "1")
    assert (output["name"], output["datatype"]) == (declared["name"], declared["datatype"])
    assert declared["shape"] in ([-1], [-1, *output["shape"][1:]])
    served.assert_right(np.reshape(output["data"], output["shape"]))


def test_binary_tensors(served):
    tensor = triton.InferInput(served.input["name"], list(ROWS.shape), served.input["datatype"])
    tensor.set_data_from_numpy(ROWS.astype(triton_to_np_dtype(tensor.datatype())))
    body, size = triton.InferenceServerClient.generate_request_body([tensor])
    headers = {"Inference-Header-Content-Length": str(size)}
    reply = served.client.post("/v2/models/plain/infer", content=body, headers=headers)
    size = int(reply.headers["Inference-Header-Content-Length"])
    result = triton.InferenceServerClient.parse_response_body(reply.content, header_length=size)
    served.assert_right(result.as_numpy(served.metadata["outputs"][0]["name"]))


def test_each_form_of_tf_serving(served):
    name, rows = served.input["name"], ROWS.tolist()
    for key, answer, value in [
        ("instances", "predictions", rows),
        ("instances", "predictions", [{name: row} for row in rows]),
        ("inputs", "outputs", rows),
        ("inputs", "outputs", {name: rows}),
    ]:
        reply = served.client.post("/v1/models/plain:predict", json={key: value})
        served.assert_right(reply.json()[answer])


def test_one_row_keeps_its_axis(served):
    reply = served.client.post("/v1/models/plain:predict", json={"instances": ROWS[5:6].tolist()})
    served.assert_right(reply.json()["predictions"], slice(5, 6))


def test_callers_in_one_batch_each_get_their_own_rows(served):
    parts = [slice(0, 1), slice(1, 7), slice(7, 16)]

    async def call_together():
        transport = httpx.ASGITransport(served.client.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            bodies = [{"instances": ROWS[part].tolist()} for part in parts]
            calls = [client.post("/v1/models/batched:predict", json=body) for body in bodies]
            return await asyncio.gather(*calls)

    for part, reply in zip(parts, served.client.portal.call(call_together), strict=True):
        served.assert_right(reply.json()["predictions"], part)
    (stats,) = served.client.get("/v2/models/batched/stats").json()["model_stats"]
    assert stats["execution_count"] == 1


def test_bad_input_is_a_400_that_harms_no_later_call(served):
    for reply in (
        served.infer(),
        served.infer(served.tensor(np.ones((2, 3)))),
        served.infer(served.tensor(ROWS, data=[["a", "b"]] * len(ROWS))),
        served.infer(served.tensor(ROWS), outputs=[{"name": "nothing"}]),
    ):
        assert reply.status_code == 400, reply.text
        assert reply.json()["error"]
    (output,) = served.infer(served.tensor(ROWS)).json()["outputs"]
    served.assert_right(np.reshape(output["data"], output["shape"]))


def test_a_file_that_is_cut_short_fails_by_name(served):
    assert "/cut" in load_error(served.client, "cut")
