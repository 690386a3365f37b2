"""The requests that `[[warmup]]` in a `model.toml` describes."""

from tensorgate.config.model_toml import Warmup
from tensorgate.contract import Description, Request
from tensorgate.tensors.datatypes import DATATYPES, blank
from tensorgate.tensors.limits import element_count


def warmup_request(warmup: Warmup, description: Description) -> Request:
    signature = description.signature(warmup.signature)
    inputs = {name: signature.read(value, name) for name, value in warmup.inputs.items()}
    for name, shape in warmup.zeros.items():
        datatype = DATATYPES[signature.input(name).datatype]
        element_count(name, shape)
        inputs[name] = blank(shape, datatype.dtype)
    return Request(inputs, signature.default_outputs, signature.name, "", warmup.parameters)
