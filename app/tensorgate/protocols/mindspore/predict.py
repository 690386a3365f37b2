"""`MSService`'s Predict, whose tensors have no names and go by position."""

from dataclasses import dataclass

import numpy as np

from tensorgate.contract import Description, Request, Response, Signature, Tensors
from tensorgate.errors import InvalidInput, Unsupported
from tensorgate.protocols import protobuf
from tensorgate.protocols.protobuf import Message, Parts, field, integer_field
from tensorgate.tensors.binary import read_binary, write_binary
from tensorgate.tensors.datatypes import BY_DTYPE, Array, object_array
from tensorgate.tensors.limits import check_rank, check_string_count
from tensorgate.util.protobuf.wire import VARINT, varint
from tensorgate.util.text import counted, listing, quote

_TYPE_NAMES = "BOOL INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64 FP16 FP32 FP64"
_NAMES = dict(enumerate(_TYPE_NAMES.split(), 1))
_CODES = {name: code for code, name in _NAMES.items()}

# Field numbers, as in schemas/.
_TENSORS = _SHAPE = _DIMS = _FILES = 1
_IMAGES = _TYPE = _INPUT_INDEX = 2
_DATA = 3


@dataclass(slots=True)
class PredictCall:
    """A Predict request. Its reply has the outputs in the model's order."""

    request: Request

    def reply(self, response: Response) -> bytes:
        parts: Parts = []
        for name in self.request.outputs:
            array = response.outputs.get(name)
            # An optional output that did not come keeps its position, as a tensor with no type.
            parts += field(_TENSORS, *(() if array is None else _write_tensor(name, array)))
        return b"".join(parts)


def _write_tensor(name: str, array: Array) -> Parts:
    dims = b"".join(map(varint, array.shape))
    code = _output_code(name, BY_DTYPE[array.dtype].name)
    shape = field(_SHAPE, *field(_DIMS, dims))
    return [*shape, integer_field(_TYPE, code), *field(_DATA, write_binary(array))]


def _output_code(name: str, datatype: str) -> int:
    if datatype not in _CODES:
        raise Unsupported(
            f"output {quote(name)} is {datatype}, which MindSpore's protocol cannot carry; "
            "call this model with KServe's or TF-Serving's"
        )
    return _CODES[datatype]


def decode(data: bytes, description: Description) -> PredictCall:
    message, signature = Message.parse(data), description.signature()
    for name in signature.default_outputs:
        _output_code(name, signature.outputs[name].datatype)
    inputs = _read_images(message, signature)
    names = [name for name in signature.inputs if name not in inputs]
    count = message.count(_TENSORS)
    if (table := signature.table) and count == 1 and not table.matrix and len(names) > 1:
        names = ["data"]  # The table splits a matrix under an unknown name into its columns.
    if count > len(names):
        raise InvalidInput(
            f"expected at most {counted(len(names), 'tensor')}, for {listing(names)} in that "
            f"order; got {count}"
        )
    for name, tensor in zip(names, message.messages(_TENSORS), strict=False):
        inputs[name] = _read_tensor(tensor, name, signature)
    return PredictCall(Request(signature.complete(inputs), signature.default_outputs))


def _read_tensor(tensor: Message, name: str, signature: Signature) -> Array:
    dims = tensor.message(_SHAPE).packed(_DIMS, VARINT)
    check_rank(name, protobuf.count_varints(dims))
    shape = [x for some in protobuf.read_varints(dims) for x in some.view(np.int64).tolist()]
    if min(shape, default=0) < 0:
        raise InvalidInput(f"input {quote(name)}: a size cannot be negative, got the shape {shape}")
    if (code := tensor.integer(_TYPE)) not in _NAMES:
        raise InvalidInput(f"input {quote(name)}: tensor_type must be from 1 to 12, got {code}")
    datatype = signature.accept(name, _NAMES[code], shape)
    return read_binary(tensor.view(_DATA), name, datatype, shape)


def _read_images(message: Message, signature: Signature) -> Tensors:
    inputs: Tensors = {}
    specs = list(signature.inputs.values())
    for images in message.messages(_IMAGES):
        if not 0 <= (index := images.integer(_INPUT_INDEX)) < len(specs):
            known = listing(signature.inputs)
            raise InvalidInput(f"input_index must be a position among {known}, got {index}")
        name = specs[index].name
        if signature.variant(specs[index], "BYTES").datatype != "BYTES":
            raise InvalidInput(
                f"input {quote(name)} takes {specs[index].datatype} values, not images; send it "
                "in data, or give the input an [images] table in model.toml"
            )
        if name in inputs:
            raise InvalidInput(f"input {quote(name)} is given twice")
        check_string_count(name, count := images.count(_FILES))
        signature.accept(name, "BYTES", [count])
        inputs[name] = object_array(images.strings(_FILES))
    return inputs
