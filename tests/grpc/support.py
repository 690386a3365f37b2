"""A plain gRPC client for our own messages."""

import grpc
import numpy as np
import pytest
from google.protobuf.message_factory import GetMessageClass

from tensorgate.protocols.messages import POOL, message_class
from tests.support import PATIENCE_S

INFER = "/inference.GRPCInferenceService/ModelInfer"
CHECK = "grpc.health.v1.Health/Check"

_NO_PROXY = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def connect(address, credentials=None):
    """Each channel has a connection of its own."""
    options = [*_NO_PROXY, ("grpc.max_receive_message_length", -1)]
    if credentials:
        return grpc.secure_channel(address, credentials, options)
    return grpc.insecure_channel(address, options)


def filled(kind, /, **fields):
    """`kind(**fields)`. Before protobuf 6, that takes no dict as a map's value."""

    def convert(field, value):
        inner = field.message_type
        if inner and isinstance(value, list):
            return [convert(field, item) for item in value]
        if not (inner and isinstance(value, dict)):
            return value
        if inner.GetOptions().map_entry:
            return {key: convert(inner.fields_by_name["value"], x) for key, x in value.items()}
        return filled(GetMessageClass(inner), **value)

    known = kind.DESCRIPTOR.fields_by_name
    return kind(**{name: convert(known[name], value) for name, value in fields.items()})


def call(channel, name, /, metadata=(), timeout=PATIENCE_S, **fields):
    """Make a unary call to `package.Service/Method`, with a request of these fields."""
    method = POOL.FindMethodByName(name.replace("/", "."))
    request = filled(message_class(method.input_type.full_name), **fields).SerializeToString()
    reply = channel.unary_unary(f"/{name}")(request, timeout, metadata)
    return message_class(method.output_type.full_name).FromString(reply)


def failure_of(function, *arguments, **options):
    """The name of the status that a call fails with, and its text."""
    with pytest.raises(grpc.RpcError) as failure:
        function(*arguments, **options)
    return failure.value.code().name, failure.value.details()


def infer_request(x, model="m", **fields):
    """The bytes of a request to a gated model."""
    tensor = {"name": "x", "datatype": "INT64", "shape": [len(x)]}
    raw = np.array(x, np.int64).tobytes()
    kind = message_class("inference.ModelInferRequest")
    request = filled(kind, model_name=model, inputs=[tensor], raw_input_contents=[raw], **fields)
    return request.SerializeToString()


def infer_later(channel, x, model="m", timeout=PATIENCE_S, **options):
    """A future whose result is the reply's first output, as a list."""

    def read(data):
        reply = message_class("inference.ModelInferResponse").FromString(data)
        return np.frombuffer(reply.raw_output_contents[0], np.int64).tolist()

    method = channel.unary_unary(INFER, response_deserializer=read)
    return method.future(infer_request(x, model), timeout, **options)


def infer(*arguments, **options):
    return infer_later(*arguments, **options).result()
