"""A plain gRPC client for our own messages."""

import grpc

from tensorgate.protocols.messages import POOL, message_class
from tests.support import PATIENCE_S

_NO_PROXY = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


def connect(address, credentials=None):
    """Each channel has a connection of its own."""
    options = [*_NO_PROXY, ("grpc.max_receive_message_length", -1)]
    if credentials:
        return grpc.secure_channel(address, credentials, options)
    return grpc.insecure_channel(address, options)


def call(channel, name, metadata=(), timeout=PATIENCE_S, **fields):
    """Make a unary call to `package.Service/Method`, with a request of these fields."""
    method = POOL.FindMethodByName(name.replace("/", "."))
    request = message_class(method.input_type.full_name)(**fields).SerializeToString()
    reply = channel.unary_unary(f"/{name}")(request, timeout, metadata)
    return message_class(method.output_type.full_name).FromString(reply)
