"""A sample request as a gRPC message, and as a `grpcurl` command. It needs the grpc extra."""

import shlex

from google.protobuf.json_format import MessageToDict

from tensorgate.cli.banner import reachable
from tensorgate.cli.check.curl import with_body
from tensorgate.config.settings import Settings
from tensorgate.contract import Description
from tensorgate.protocols.kserve import grpc_infer
from tensorgate.protocols.kserve.grpc_message import parse
from tensorgate.protocols.messages import Message
from tensorgate.tensors.binary import read_binary
from tensorgate.tensors.datatypes import DATATYPES

_USUAL_PORT = 8001


def decode(data: bytes, description: Description) -> grpc_infer.GrpcInferCall:
    return grpc_infer.decode(parse(data), description, always_raw=False)


def make_typed(message: Message) -> None:
    """Raw values are base64 in a command, so use typed contents where every input has them."""
    if all(entry.datatype in grpc_infer.TYPED_FIELDS for entry in message.inputs):
        for entry, raw in zip(message.inputs, message.raw_input_contents, strict=True):
            array = read_binary(memoryview(raw), entry.name, DATATYPES[entry.datatype], entry.shape)
            values = getattr(entry.contents, grpc_infer.TYPED_FIELDS[entry.datatype][0])
            values.extend(array.ravel().tolist())
        message.ClearField("raw_input_contents")


def command(settings: Settings, message: Message, streams: bool) -> str:
    host = settings.grpc_host or settings.host
    host = f"[{host.strip('[]')}]" if ":" in host else host
    address = reachable(f"//{host}:{settings.grpc_port or _USUAL_PORT}").removeprefix("//")
    method = f"inference.GRPCInferenceService/{'ModelStreamInfer' if streams else 'ModelInfer'}"
    start = "grpcurl" if settings.grpc_tls_cert or settings.tls_cert_file else "grpcurl -plaintext"
    if settings.has_api_keys:
        start += ' -H "Authorization: Bearer $KEY"'
    body = MessageToDict(message, preserving_proto_field_name=True)
    return with_body(body, "@", lambda data: f"{start} {shlex.join(['-d', data, address, method])}")
