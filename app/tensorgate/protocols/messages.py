"""The protobuf messages of schemas/grpc/, for gRPC. Importing this needs the grpc extra.

They are in a pool of our own. In protobuf's default pool, their names would clash with those of a
model that imports tritonclient.grpc or TensorFlow. scripts/schemas.py writes descriptors/.
"""

from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from tensorgate.errors import InvalidInput

Message: TypeAlias = Any
"""A message. Its class is made at run time, so its fields have no static types."""

POOL = descriptor_pool.DescriptorPool()


def _fill_pool() -> None:
    paths = (Path(__file__).parent / "descriptors").glob("*.binpb")
    files = [descriptor_pb2.FileDescriptorProto.FromString(path.read_bytes()) for path in paths]
    waiting = {file.name: file for file in files}

    def add(name: str) -> None:
        if file := waiting.pop(name, None):
            for imported in file.dependency:
                add(imported)
            POOL.Add(file)

    for file in files:
        add(file.name)


_fill_pool()


@cache
def message_class(full_name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(full_name))


def parse(kind: Any, data: bytes | memoryview) -> Message:
    """Read a caller's bytes as a message of the class `kind`."""
    try:
        return kind.FromString(data)
    except message.DecodeError:
        name = kind.DESCRIPTOR.full_name
        raise InvalidInput(f"the request is not a valid protobuf message of type {name}") from None
