"""Triton's generate extension: one flat object in, and one flat object for each response."""

import math
from dataclasses import dataclass

import orjson

from tensorgate.contract import Description, Request, Response
from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Body, Reply
from tensorgate.protocols.kserve.request import member, start_request
from tensorgate.protocols.tfserving.predict import variant_sent
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.json.document import parse_object
from tensorgate.tensors.json.reader import read_tensor
from tensorgate.tensors.json.writer import write_tensor
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import counted, quote


@dataclass(slots=True)
class GenerateCall:
    request: Request

    def reply(self, response: Response) -> Reply:
        document: dict[str, object] = {"id": self.request.id} if self.request.id else {}
        document |= {"model_name": response.model, "model_version": str(response.version)}
        document |= response.parameters or {}
        for name, array in response.outputs.items():
            flat = array.reshape(()) if array.size == 1 else array.ravel()
            document[name] = orjson.Fragment(write_tensor(flat))
        return Reply(orjson.dumps(document))


def decode(body: Body, description: Description) -> GenerateCall:
    document = parse_object(body.json)
    members = {**(member(document, "parameters", dict) or {}), **document}
    members.pop("parameters", None)
    signature = description.signature(member(members, "signature_name", str) or "")
    given = {name: members.pop(name) for name in signature.inputs if name in members}
    signature.check_complete(given)
    request = start_request({"id": members.pop("id", None), "parameters": members})
    request.signature, request.outputs = signature.name, signature.default_outputs
    for name, value in given.items():
        spec = variant_sent(value, signature.inputs[name], signature)
        if signature.table:
            array = signature.table.read(value, name)
        else:
            array = read_tensor(value, name, DATATYPES[spec.datatype])
        if spec.shape is not None and array.ndim < max(2, len(spec.shape)):
            array = array.reshape(_shape(spec, array.size))
        signature.check_shape(spec, array.shape)
        request.inputs[name] = array
    if signature.table:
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
