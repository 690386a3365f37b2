"""KServe v2 and Triton's extensions: `inference.GRPCInferenceService`."""

from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from typing import Any

from google.protobuf.json_format import ParseDict

from tensorgate.api.caller import Endpoint
from tensorgate.contract import Address
from tensorgate.errors import Fault, InvalidInput, NotFound, Unsupported
from tensorgate.grpc.kserve_stream import InferStream
from tensorgate.grpc.methods import Methods
from tensorgate.grpc.rpc import Rpc
from tensorgate.protocols.kserve import grpc_infer, metadata
from tensorgate.protocols.kserve.grpc_message import InferMessage, parse
from tensorgate.protocols.kserve.request import member
from tensorgate.protocols.messages import Message, message_class
from tensorgate.util.text import quote

_SERVICE = "inference.GRPCInferenceService"
_MLSERVER_REPOSITORY = "inference.model_repository.ModelRepositoryService"
_NOT_SUPPORTED = {
    "CudaSharedMemoryRegister": "CUDA shared memory is not supported; send raw tensors",
    "TraceSetting": "trace settings are not supported; see --tracing",
    "LogSettings": "log settings are not supported; see --log-level",
}


def register(methods: Methods) -> None:
    _add_inference(methods)
    _add_health(methods)
    _add_metadata(methods)
    _add_repository(methods)
    _add_shared_memory(methods)
    for name, reason in _NOT_SUPPORTED.items():
        methods.plain(f"{_SERVICE}/{name}", partial(_refuse, reason))


def _add_inference(methods: Methods) -> None:
    api = methods.api
    decode = partial(grpc_infer.decode, always_raw=api.settings.grpc_raw_replies)
    infer = Endpoint(decode, "v2-grpc", "infer", "call it with ModelStreamInfer")
    stream = Endpoint(decode, "v2-grpc", "stream_infer")
    methods.inference(f"{_SERVICE}/ModelInfer", infer, _locate)
    methods.stream(f"{_SERVICE}/ModelStreamInfer", lambda rpc: InferStream(api, stream, rpc).run())


def _locate(data: bytes, reserve: object) -> tuple[Address, InferMessage]:
    message = parse(data)
    return message.address, message


def _add_health(methods: Methods) -> None:
    models = methods.api.models

    async def live(request: Message, rpc: Rpc) -> Message:
        return {"live": not models.why_not_live()}

    async def ready(request: Message, rpc: Rpc) -> Message:
        await models.check_readiness()
        return {"ready": not models.why_not_ready()}

    async def model_ready(request: Message, rpc: Rpc) -> Message:
        address = Address.of(request.name, request.version)
        try:
            return {"ready": await models.probe(address)}
        except Fault:
            return {"ready": False}

    methods.plain(f"{_SERVICE}/ServerLive", live, is_open=True)
    methods.plain(f"{_SERVICE}/ServerReady", ready, is_open=True)
    methods.plain(f"{_SERVICE}/ModelReady", model_ready, is_open=True)


def _add_metadata(methods: Methods) -> None:
    models = methods.api.models

    async def server_metadata(request: Message, rpc: Rpc) -> Message:
        about = {"name": "tensorgate", "version": version("tensorgate")}
        return {**about, "extensions": metadata.extensions(models.settings)}

    async def model_metadata(request: Message, rpc: Rpc) -> Message:
        model = await models.load_and_describe(Address.of(request.name, request.version))
        document = metadata.model_metadata(model.name, model.versions, model.description)
        return _message("ModelMetadataResponse", document)

    async def config(request: Message, rpc: Rpc) -> Message:
        model = await models.load_and_describe(Address.of(request.name, request.version))
        document = metadata.model_config(model.name, model.description, model.config)
        return _message("ModelConfigResponse", {"config": document})

    async def statistics(request: Message, rpc: Rpc) -> Message:
        address = Address.of(request.name, request.version) if request.name else None
        return metadata.model_statistics(await models.statistics(address))

    methods.plain(f"{_SERVICE}/ServerMetadata", server_metadata)
    methods.plain(f"{_SERVICE}/ModelMetadata", model_metadata)
    methods.plain(f"{_SERVICE}/ModelConfig", config)
    methods.plain(f"{_SERVICE}/ModelStatistics", statistics)


def _message(name: str, document: Mapping[str, Any]) -> Message:
    """The message for one of HTTP's documents, less what it has no field for."""
    return ParseDict(document, message_class(f"inference.{name}")(), ignore_unknown_fields=True)


def _add_repository(methods: Methods) -> None:
    api = methods.api

    async def index(request: Message, rpc: Rpc) -> Message:
        _check_no_repository(request)
        return {"models": metadata.repository_index(await api.models.index(), request.ready)}

    async def load(request: Message, rpc: Rpc) -> Message:
        name = _model_name(request)
        if request.parameters:
            raise InvalidInput(
                "a config or files in a load request are not supported; put them in the repository"
            )
        await api.models.load(rpc.caller.headers, name)
        return {} if request.model_name else {"model_name": name, "isLoaded": True}

    async def unload(request: Message, rpc: Rpc) -> Message:
        name, key = _model_name(request), "unload_dependents"
        known = {key: request.parameters[key]} if key in request.parameters else {}
        with_steps = bool(member(grpc_infer.parameter_values(known), key, bool))
        await api.models.unload(rpc.caller.headers, name, with_steps)
        return {} if request.model_name else {"model_name": name, "isUnloaded": True}

    for service in (_SERVICE, _MLSERVER_REPOSITORY):
        methods.plain(f"{service}/RepositoryIndex", index)
        methods.plain(f"{service}/RepositoryModelLoad", load)
        methods.plain(f"{service}/RepositoryModelUnload", unload)


def _add_shared_memory(methods: Methods) -> None:
    memory = methods.api.shared_memory

    async def add(request: Message, rpc: Rpc) -> Message:
        await memory.register(request.name, request.key, request.offset, request.byte_size)
        return {}

    async def status(request: Message, rpc: Rpc) -> Message:
        region = message_class("inference.Region")  # Protobuf 5 takes no dict as a map's value.
        return {"regions": {x["name"]: region(**x) for x in memory.status(request.name)}}

    async def remove(request: Message, rpc: Rpc) -> Message:
        await memory.unregister(request.name)
        return {}

    methods.plain(f"{_SERVICE}/SystemSharedMemoryRegister", add)
    for verb, handler in (("Status", status), ("Unregister", remove)):
        empty = partial(_no_regions, verb)
        methods.plain(f"{_SERVICE}/CudaSharedMemory{verb}", empty)
        methods.plain(f"{_SERVICE}/SystemSharedMemory{verb}", handler if memory.is_on else empty)


def _model_name(request: Message) -> str:
    """KServe's clients send it alone, in the field where Triton's send a repository's name."""
    if request.model_name:
        _check_no_repository(request)
    if not (name := request.model_name or request.repository_name):
        raise InvalidInput("the request has no model_name")
    return str(name)


def _check_no_repository(request: Message) -> None:
    if request.repository_name:
        raise Unsupported("repositories have no names; leave repository_name empty")


async def _refuse(reason: str, request: Message, rpc: Rpc) -> Message:
    raise Unsupported(reason)


async def _no_regions(verb: str, request: Message, rpc: Rpc) -> Message:
    """Triton's clients begin by unregistering all regions, whether or not they use any."""
    if verb == "Status" and request.name:
        raise NotFound(f"no shared memory region is named {quote(request.name)}")
    return {}
