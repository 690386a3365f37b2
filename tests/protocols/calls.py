"""Decodes bodies as the server does, with no server."""

import json
from contextlib import contextmanager
from unittest.mock import patch

from tensorgate import InvalidInput, TensorSpec
from tensorgate.contract import DEFAULT_SIGNATURE, Description, Signature
from tensorgate.protocols.base import Body
from tensorgate.tensors.json import document as json_document
from tensorgate.tensors.json import fast
from tensorgate.tensors.table import Table


def model(*inputs, outputs=(("y", "FP32", None),)):
    return Description.of(
        "test", [TensorSpec(*spec) for spec in inputs], [TensorSpec(*spec) for spec in outputs]
    )


def table(*columns, untyped=()):
    specs = {name: TensorSpec(name, datatype, [-1]) for name, datatype in columns}
    outputs = {"y": TensorSpec("y", "FP32", None)}
    signature = Signature(DEFAULT_SIGNATURE, specs, outputs, table=Table(specs, frozenset(untyped)))
    return Description("test", {DEFAULT_SIGNATURE: signature})


def body(document, binary=None):
    text = document if isinstance(document, bytes) else json.dumps(document).encode()
    return Body(text, None if binary is None else memoryview(bytearray(binary)))


def exactly(array):
    """A form in which arrays are equal only if every bit is."""
    return array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes()


@contextmanager
def only_the_general_reader():
    with patch.object(fast, "LONGEST_BODY", 0), patch.object(json_document, "_LONGEST_PLAIN", 0):
        yield


def outcome(dialect, sent, description):
    """All that a request means, or the text of its refusal."""
    try:
        request = dialect.decode(sent, description).request
    except InvalidInput as refusal:
        return str(refusal)
    for array in request.inputs.values():
        assert array.flags.carray, "inputs are contiguous, aligned and writable"
    inputs = {name: exactly(array) for name, array in request.inputs.items()}
    return inputs, request.outputs, request.id, repr(request.parameters), request.timeout_s
