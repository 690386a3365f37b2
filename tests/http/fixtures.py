"""Models and raw requests that the HTTP tests share."""

import json
import socket
from http.client import HTTPResponse

from prometheus_client.parser import text_string_to_metric_families

from tests.support import PATIENCE_S

ECHO = """
class Echo(Model):
    inputs = [TensorSpec("x", "FP32", [-1])]
    outputs = [TensorSpec("y", "FP32", [-1])]

    def predict(self, inputs):
        return {"y": inputs["x"]}
"""
RAISES = """
class Raises(Model):
    inputs = [TensorSpec("x", "BYTES", [-1])]
    outputs = [TensorSpec("y", "FP32", [-1])]

    def predict(self, inputs):
        raise RuntimeError(inputs["x"][0].decode())
"""
PREDICT = "/v1/models/echo:predict"
INFER = "/v2/models/echo/infer"
ROWS = {"instances": [1.0]}
TENSORS = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1.0]}]}
JSON_LENGTH = "Inference-Header-Content-Length"


def samples(client, name, **labels):
    """The samples of one series in /metrics that have these labels."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return [
        sample
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]


def total(client, name, **labels):
    return sum(sample.value for sample in samples(client, name, **labels))


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), PATIENCE_S)


def head(path, headers):
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", *(f"{k}: {v}" for k, v in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def read_reply(connection):
    with HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, json.loads(reply.read())
