"""Triton's model folders, written to disk, and the command that serves them."""

import textwrap

from tests.support import Server

COMMAND = ("triton", "--http-port=0", "--metrics-port=0")
PYTHON = 'backend: "python"\n'
X_TO_Y = """
input { name: "x" data_type: TYPE_FP32 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 }
"""
DOUBLE = """
class TritonPythonModel:
    def execute(self, requests):
        return [respond(y=read(request, "x") * 2) for request in requests]
"""

_PRELUDE = """\
import json
import os
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


def read(request, name):
    return pb_utils.get_input_tensor_by_name(request, name).as_numpy()


def respond(**arrays):
    return pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in arrays.items()])


def report(**facts):
    return respond(y=np.array([json.dumps(facts)], object))

"""


def write_python(repository, name, source=DOUBLE, config=X_TO_Y, versions=(1,), file="model.py"):
    """Return the model's folder. With `config=None` it has no config.pbtxt."""
    folder = repository / name
    for version in versions:
        (folder / str(version)).mkdir(parents=True)
        (folder / str(version) / file).write_text(_PRELUDE + textwrap.dedent(source), "utf-8")
    if config is not None:
        (folder / "config.pbtxt").write_text(PYTHON + config, "utf-8")
    return folder


def triton_server(repository, *flags):
    return Server(repository.parent, f"--model-repository={repository}", *flags, command=COMMAND)


def floats(data, shape=None, name="x"):
    return {"name": name, "datatype": "FP32", "shape": shape or [len(data)], "data": data}
