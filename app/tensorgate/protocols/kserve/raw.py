"""v2 requests with no JSON: one tensor's bytes, or an image file."""

import math
import re

from tensorgate.contract import Description, Request
from tensorgate.errors import InvalidInput
from tensorgate.protocols.kserve.reply import InferCall
from tensorgate.tensors.binary import read_binary
from tensorgate.tensors.datatypes import DATATYPES, object_array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.util.text import listing, quote

# Also of formats that are not read, so that the refusal can name them.
IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|RIFF|GIF8|BM|II\*\0|MM\0\*|\0\0\0.ftyp", re.S)


def decode_image(data: bytes, description: Description) -> InferCall:
    """A file sent as it is, with no header. Whoever does that wants JSON back."""
    signature = description.signature()
    if len(signature.inputs) != 1 or not signature.variants:
        raise InvalidInput(
            "the body is a file, not JSON; that needs Inference-Header-Content-Length: 0, or a "
            "model whose only input is under [images] in model.toml"
        )
    return InferCall(decode_raw(memoryview(data), description).request, description, ())


def decode_raw(data: memoryview, description: Description) -> InferCall:
    signature = description.signature()
    if len(signature.inputs) != 1:
        raise InvalidInput(
            "a raw request (Inference-Header-Content-Length: 0) needs a model with one input; "
            f"this one has {listing(signature.inputs)}"
        )
    spec = signature.variant(next(iter(signature.inputs.values())), "BYTES")
    datatype = DATATYPES[spec.datatype]
    declared = [-1] if spec.shape is None else list(spec.shape)
    if description.batching.needs_rows:
        declared[0] = 1
    if datatype.kind == "bytes":
        shape = [1] * len(declared)
        array = object_array([bytes(data)]).reshape(shape)
    else:
        shape = _raw_shape(spec, declared, len(data))
        array = read_binary(data, spec.name, datatype, shape)
    inputs = signature.arrange({spec.name: array})
    request = Request(inputs, signature.default_outputs, signature.name)
    return InferCall(request, description, request.outputs)


def _raw_shape(spec: TensorSpec, declared: list[int], size: int) -> list[int]:
    if -1 not in declared:
        return declared
    where = f"input {quote(spec.name)} is {spec.datatype} of shape {declared}"
    if declared.count(-1) > 1:
        raise InvalidInput(f"{where}: a raw request can leave only one size open; send a JSON head")
    step = -math.prod(declared) * DATATYPES[spec.datatype].dtype.itemsize
    if not step or size % step:
        raise InvalidInput(f"{where}: a raw body must be a multiple of {step} bytes, got {size}")
    return [size // step if dim == -1 else dim for dim in declared]
