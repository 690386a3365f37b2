"""gRPC's standard reflection service, for tools such as grpcurl. Like /docs, it needs no key."""

from collections.abc import Iterable
from typing import Any

from tensorgate.errors import Code
from tensorgate.grpc.methods import Methods, parse_small
from tensorgate.grpc.rpc import Rpc
from tensorgate.protocols.messages import POOL, Message, message_class

_REQUEST = message_class("grpc.reflection.v1.ServerReflectionRequest")
_REPLY = message_class("grpc.reflection.v1.ServerReflectionResponse")


def register(methods: Methods) -> None:
    async def reflect(rpc: Rpc) -> None:
        while (data := await rpc.read()) is not None:
            request = parse_small(_REQUEST, data)
            try:
                fields = _answer(request, methods.handlers)
            except KeyError:
                error = {"error_code": int(Code.NOT_FOUND), "error_message": "no such name"}
                fields = {"error_response": error}
            await rpc.write(_REPLY(original_request=request, **fields).SerializeToString())

    for version in ("v1", "v1alpha"):
        name = f"grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
        methods.stream(name, reflect, is_open=True)


def _answer(request: Message, services: Iterable[str]) -> dict[str, Any]:
    match request.WhichOneof("message_request"):
        case "list_services":
            return {"list_services_response": {"service": [{"name": x} for x in sorted(services)]}}
        case "all_extension_numbers_of_type":  # Our files have no extensions.
            kind = POOL.FindMessageTypeByName(request.all_extension_numbers_of_type)
            return {"all_extension_numbers_response": {"base_type_name": kind.full_name}}
        case "file_by_filename":
            file = POOL.FindFileByName(request.file_by_filename)
        case _:
            file = _file_with(request.file_containing_symbol)
    return {"file_descriptor_response": {"file_descriptor_proto": _with_imports(file).values()}}


def _file_with(symbol: str) -> Any:
    try:
        return POOL.FindFileContainingSymbol(symbol)
    except KeyError:
        return POOL.FindMethodByName(symbol).containing_service.file


def _with_imports(file: Any) -> dict[str, bytes]:
    files = {file.name: file.serialized_pb}
    for imported in file.dependencies:
        files |= _with_imports(imported)
    return files
