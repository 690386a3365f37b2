"""Triton's generate extension: one flat object in, and one flat object for each response."""

import math
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import orjson

from tensorgate.contract import Description, Request, Response
from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Body, Reply
from tensorgate.protocols.kserve.request import member, start_request
from tensorgate.tensors.json.document import read_document
from tensorgate.tensors.json.writer import write_tensor
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import counted, quote


@dataclass(slots=True)
class GenerateCall:
    """A `generate` request. Each of its replies is one flat object."""

    request: Request

    def reply(self, response: Response) -> Reply:
        head: dict[str, object] = {"id": self.request.id} if self.request.id else {}
        head |= {"model_name": response.model, "model_version": str(response.version)}
        head |= response.parameters or {}
        out = BytesIO()
        # An output takes the place of a member with its name.
        out.write(orjson.dumps({x: y for x, y in head.items() if x not in response.outputs})[:-1])
        for name, array in response.outputs.items():
            out.write((b",%b:" if out.tell() > 1 else b"%b:") % orjson.dumps(name))
            write_tensor(out, name, array.reshape(()) if array.size == 1 else array.ravel())
        out.write(b"}")
        return Reply(out.getvalue())


def decode(body: Body, description: Description) -> GenerateCall:
    return read_document(body.json, lambda document: _interpret(document, description))


def _interpret(document: dict[str, Any], description: Description) -> GenerateCall:
    members = {**(member(document, "parameters", dict) or {}), **document}
    members.pop("parameters", None)
    signature = description.signature(member(members, "signature_name", str) or "")
    given = {name: members.pop(name) for name in signature.inputs if name in members}
    signature.check_complete(given)
    request = start_request({"id": members.pop("id", None), "parameters": members})
    request.signature, request.outputs = signature.name, signature.default_outputs
    for name, value in given.items():
        spec, array = signature.spec_for(value, name), signature.read(value, name)
        if spec.shape is not None and array.ndim < max(2, len(spec.shape)):
            array = array.reshape(_shape(spec, array.size))
        request.inputs[name] = array
    signature.check(request)
    return GenerateCall(request)


def _shape(spec: TensorSpec, count: int) -> list[int]:
    """The last open size takes what the fixed ones leave, and any other is 1."""
    declared = list(spec.shape or ())
    shape = [abs(size) for size in declared]
    fixed: int = math.prod(shape)
    if -1 in declared and fixed:
        last_open = max(index for index, size in enumerate(declared) if size == -1)
        shape[last_open] = count // fixed
    if math.prod(shape) != count:
        raise InvalidInput(
            f"input {quote(spec.name)}: {counted(count, 'value')} cannot fill the shape {declared}"
        )
    return shape
