"""What is sent, and what must come back. A new workload is one more line in WORKLOADS."""

import base64
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.models.functions import MODELS

JSON_LENGTH = "Inference-Header-Content-Length"
IMAGE_SIZE = 224 * 224 * 3

Form = Literal["v2-flat", "v2-nested", "v2-binary", "v2-grpc", "tf-rows", "tf-columns"]

_DATATYPES = {"float32": "FP32", "float64": "FP64", "int64": "INT64", "object": "BYTES"}
_TF_KEYS = {"tf-rows": ("instances", "predictions"), "tf-columns": ("inputs", "outputs")}


@dataclass(frozen=True, eq=False)
class Workload:
    name: str
    model: str
    connections: int
    inputs: Mapping[str, np.ndarray]
    expected: np.ndarray
    form: Form = "v2-flat"
    output: str = "y"
    tolerance: float = 0

    @property
    def path(self) -> str:
        if self.form in _TF_KEYS:
            return f"/v1/models/{self.model}:predict"
        return f"/v2/models/{self.model}/infer"

    @property
    def output_datatype(self) -> str:
        return _DATATYPES[self.expected.dtype.name]

    @cached_property
    def request(self) -> tuple[bytes, dict[str, str]]:
        """The body and its headers."""
        if self.form in _TF_KEYS:
            (array,) = self.inputs.values()
            document = {_TF_KEYS[self.form][0]: array.tolist()}
        else:
            document = {"inputs": [self._v2_input(*pair) for pair in self.inputs.items()]}
        if self.form != "v2-binary":
            return _compact(document), {"Content-Type": "application/json"}
        outputs = [{"name": self.output, "parameters": {"binary_data": True}}]
        head = _compact({**document, "outputs": outputs})
        body = b"".join([head, *(array.tobytes() for array in self.inputs.values())])
        return body, {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))}

    def _v2_input(self, name: str, array: np.ndarray) -> dict[str, object]:
        tensor = {"name": name, "datatype": _DATATYPES[array.dtype.name], "shape": array.shape}
        if self.form == "v2-binary":
            return {**tensor, "parameters": {"binary_data_size": array.nbytes}}
        return {**tensor, "data": (array if self.form == "v2-nested" else array.ravel()).tolist()}

    def check(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        if status != 200:
            raise InvalidRun(f"status {status}: {body[:300]!r}")
        try:
            came = self._read_output(headers, body)
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidRun(f"unreadable reply ({error!r}): {body[:300]!r}") from None
        if came.shape != self.expected.shape or not self._has_right_values(came):
            raise InvalidRun(f"wrong reply: {body[:300]!r}")

    def _read_output(self, headers: Mapping[str, str], body: bytes) -> np.ndarray:
        dtype = self.expected.dtype
        if self.form in _TF_KEYS:
            return np.array(json.loads(body)[_TF_KEYS[self.form][1]], dtype)
        split = int(headers[JSON_LENGTH]) if self.form == "v2-binary" else len(body)
        (output,) = json.loads(body[:split])["outputs"]
        if (output["name"], output["datatype"]) != (self.output, self.output_datatype):
            raise ValueError(f"expected the {self.output_datatype} output {self.output}")
        if self.form == "v2-binary":
            return np.frombuffer(body[split:], dtype).reshape(output["shape"])
        return np.array(output["data"], dtype).reshape(output["shape"])

    def _has_right_values(self, came: np.ndarray) -> bool:
        if came.dtype == object:
            wanted = [x.decode() if isinstance(x, bytes) else x for x in self.expected.flat]
            return came.ravel().tolist() == wanted
        # Each server has its own NumPy, and sums may differ in the last place.
        return np.allclose(came, self.expected, rtol=1e-6, atol=self.tolerance)


def _compact(document: object) -> bytes:
    text = json.dumps(
        document, separators=(",", ":"), default=lambda raw: {"b64": base64.b64encode(raw).decode()}
    )
    return text.encode()


def calling(
    name: str, model: str, x: np.ndarray, connections: int, form: Form = "v2-flat"
) -> Workload:
    """A workload for one of the functions in `models/`."""
    return Workload(name, model, connections, {"x": x}, MODELS[model].function(x), form)


def floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).random(shape, dtype=np.float32)


def _sentences(*shape: int) -> np.ndarray:
    texts = [f"sentence number {index:04} here" for index in range(math.prod(shape))]
    return np.array(texts, dtype=object).reshape(shape)


WORKLOADS = {
    workload.name: workload
    for workload in (
        calling("small-1", "echo", floats(1, 4), connections=1),
        calling("small", "echo", floats(1, 4), connections=16),
        calling("embed", "echo", floats(32, 384), connections=8),
        calling("image-json", "mean", floats(1, IMAGE_SIZE), connections=4),
        calling("image-binary", "echo", floats(1, IMAGE_SIZE), connections=4, form="v2-binary"),
        calling("strings", "echo_text", _sentences(1, 1000), connections=8),
    )
}
GRPC_WORKLOADS = {
    name: replace(WORKLOADS[name], form="v2-grpc")
    for name in ("small-1", "small", "embed", "image-binary", "strings")
}
