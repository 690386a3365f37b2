"""What is sent, and what must come back. A new workload is one more line in WORKLOADS."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.models.functions import MODELS

JSON_LENGTH = "Inference-Header-Content-Length"


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    shape: tuple[int, int]
    connections: int
    binary: bool = False

    @property
    def path(self) -> str:
        return f"/v2/models/{self.model}/infer"

    @property
    def datatype(self) -> str:
        return MODELS[self.model].datatype

    @cached_property
    def tensor(self) -> np.ndarray:
        if self.datatype == "BYTES":
            texts = [f"sentence number {index:04} here" for index in range(math.prod(self.shape))]
            return np.array(texts, dtype=object).reshape(self.shape)
        return np.random.default_rng(0).random(self.shape, dtype=np.float32)

    @cached_property
    def request(self) -> tuple[bytes, dict[str, str]]:
        """The body and its headers."""
        tensor = {"name": "x", "datatype": self.datatype, "shape": self.shape}
        if not self.binary:
            document = {"inputs": [{**tensor, "data": self.tensor.ravel().tolist()}]}
            return _compact(document), {"Content-Type": "application/json"}
        raw = self.tensor.tobytes()
        head = _compact(
            {
                "inputs": [{**tensor, "parameters": {"binary_data_size": len(raw)}}],
                "outputs": [{"name": "y", "parameters": {"binary_data": True}}],
            }
        )
        return head + raw, {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))}

    def check(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        if status != 200:
            raise InvalidRun(f"status {status}: {body[:300]!r}")
        expected = MODELS[self.model].function(self.tensor)
        try:
            came = self._read_output(headers, body)
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidRun(f"unreadable reply ({error!r}): {body[:300]!r}") from None
        if came.shape != expected.shape or not _same_values(came, expected):
            raise InvalidRun(f"wrong reply: {body[:300]!r}")

    def _read_output(self, headers: Mapping[str, str], body: bytes) -> np.ndarray:
        split = int(headers[JSON_LENGTH]) if self.binary else len(body)
        (output,) = json.loads(body[:split])["outputs"]
        if (output["name"], output["datatype"]) != ("y", self.datatype):
            raise ValueError(f"expected the {self.datatype} output y")
        if self.binary:
            return np.frombuffer(body[split:], self.tensor.dtype).reshape(output["shape"])
        return np.array(output["data"], self.tensor.dtype).reshape(output["shape"])


def _compact(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _same_values(came: np.ndarray, expected: np.ndarray) -> bool:
    if expected.dtype == object:
        return np.array_equal(came, expected)
    # Each server has its own NumPy, and sums may differ in the last place.
    return np.allclose(came, expected, rtol=1e-6, atol=0)


_IMAGE = (1, 224 * 224 * 3)
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("small-1", "echo", (1, 4), connections=1),
        Workload("small", "echo", (1, 4), connections=16),
        Workload("embed", "echo", (32, 384), connections=8),
        Workload("image-json", "mean", _IMAGE, connections=4),
        Workload("image-binary", "echo", _IMAGE, connections=4, binary=True),
        Workload("strings", "echo_text", (1, 1000), connections=8),
    )
}
