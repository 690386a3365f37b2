"""Calls to text models, in the v2 dialect."""

import numpy as np


def body(model, outputs=(), parameters=(), **inputs):
    tensors = [
        {"name": name, "datatype": "BYTES", "shape": np.shape(value), "data": value}
        for name, value in inputs.items()
    ]
    named = {"signature_name": "text"} if model.endswith("onnx") else {}
    wanted = {"outputs": [{"name": name} for name in outputs]} if outputs else {}
    return {"inputs": tensors, "parameters": named | dict(parameters), **wanted}


def arrays(reply):
    """The outputs by name, and the response's parameters among them."""
    assert reply.status_code == 200, reply.text
    outputs = {x["name"]: np.reshape(x["data"], x["shape"]) for x in reply.json()["outputs"]}
    return outputs | reply.json().get("parameters", {})


def ask(server, model, *arguments, **inputs):
    return arrays(server.infer(model, **body(model, *arguments, **inputs)))


def refusal(server, model, *arguments, **inputs):
    reply = server.infer(model, **body(model, *arguments, **inputs))
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]
