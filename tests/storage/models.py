"""Models to upload, and ways to ask them."""

from tests.support import eventually

# It reads its weights for each request, so it notices files that change or go under it.
READER = """\
from tensorgate import Model, TensorSpec


class Reader(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def load(self):
        self.predict({"x": 0})

    def predict(self, inputs):
        return {"y": inputs["x"] + int((self.path / "weights").read_bytes()[:9])}
"""


def version(folder, answer, size=0):
    return {f"{folder}/weights": str(answer).ljust(size), f"{folder}/model.py": READER}


def answer(client, name="m"):
    reply = client.post(f"/v1/models/{name}:predict", json={"instances": [0]})
    return reply.json()["predictions"][0] if reply.status_code == 200 else reply.json()["error"]


def status(client, number, name="m"):
    """A version's state and its error, if it has a status yet."""
    rows = client.get(f"/v1/models/{name}").json().get("model_version_status", [])
    found = [row for row in rows if row["version"] == str(number)]
    return f"{found[0]['state']} {found[0]['status']['error_message']}".strip() if found else ""


def wait_for_answer(client, expected, name="m"):
    eventually(lambda: answer(client, name) == expected, f"the answer {expected}")


def adder(weight, folder=None):
    """An ONNX graph for y = x + weight. With a folder, the weight goes in model.onnx.data there."""
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.INT64, ["n"]) for name in "xy")
    weights = [numpy_helper.from_array(np.array([weight], np.int64), "w")]
    graph = helper.make_graph([helper.make_node("Add", ["x", "w"], ["y"])], "g", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    if folder:
        options = {"location": "model.onnx.data", "size_threshold": 0}
        onnx.save(model, folder / "model.onnx", save_as_external_data=True, **options)
    return model.SerializeToString()
