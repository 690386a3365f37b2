"""The Python backend's free functions and its logger."""

import logging
import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import numpy as np

from tensorgate.contract import Address
from tensorgate.errors import Fault
from tensorgate.runtimes.server_client import Method, P, Services, T, plain_text
from tensorgate.runtimes.triton.config import Config
from tensorgate.runtimes.triton.interface import datatype_of
from tensorgate.runtimes.triton.pb_utils.host import find_host, require_host
from tensorgate.runtimes.triton.pb_utils.messages import (
    InferenceResponse,
    Tensor,
    TritonModelException,
    to_arrays,
)
from tensorgate.runtimes.triton.pb_utils.requests import InferenceRequest
from tensorgate.runtimes.triton.schema import DATA_TYPES
from tensorgate.telemetry.logs import fields
from tensorgate.tensors.binary import write_binary
from tensorgate.tensors.datatypes import BF16, Array, object_array

TRITON_STRING_TO_NUMPY = {name: datatype_of(name).dtype.type for name in DATA_TYPES[1:-1]}
"""TYPE_BF16 is left out, so that ml_dtypes is imported only for a model that asks for it."""


def triton_string_to_numpy(triton_type_string: str) -> Any:
    if triton_type_string == BF16.config_name:
        return BF16.dtype.type
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> Any:
    is_known = data_type in range(1, len(DATA_TYPES))
    return triton_string_to_numpy(DATA_TYPES[data_type]) if is_known else None


def _tensor_named(tensors: Iterable[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor.name() == name:
            return tensor
    return None


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _tensor_named(inference_request.inputs(), name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _tensor_named(inference_response.output_tensors(), name)


def get_input_config_by_name(model_config: Config, name: str) -> Config | None:
    return next((x for x in model_config.get("input", ()) if x["name"] == name), None)


def get_output_config_by_name(model_config: Config, name: str) -> Config | None:
    return next((x for x in model_config.get("output", ()) if x["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Config) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def serialize_byte_tensor(input_tensor: Array) -> bytes:
    if input_tensor.dtype.kind not in "OS":
        raise TritonModelException(f"expected an object or bytes array, got {input_tensor.dtype}")
    return bytes(write_binary(to_arrays([Tensor("tensor", input_tensor)])["tensor"]))


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    data, end = np.frombuffer(encoded_tensor, np.uint8).tobytes(), 0
    items: list[bytes] = []
    while end < len(data):
        (size,) = struct.unpack_from("<I", data, end)
        items += struct.unpack_from(f"{size}s", data, end + 4)
        end += 4 + size
    return object_array(items)


def get_model_dir() -> str:
    return str(require_host("get_model_dir").version_folder)


def _ask(method: Method[P, T], *arguments: P.args, **named: P.kwargs) -> T:
    try:
        return require_host(method.__name__).server.ask(method, *arguments, **named)
    except Fault as fault:
        raise TritonModelException(str(fault)) from None


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    try:
        version = int(model_version) if model_version else None
    except ValueError:
        raise TritonModelException(f"{model_version!r} is not a version's number") from None
    return _ask(Services.is_ready, Address(plain_text(model_name, "model_name"), version))


def load_model(model_name: str, config: str = "", files: object = None) -> None:
    if config or files:
        raise TritonModelException(
            "load_model takes no config or files; put them in the repository"
        )
    _ask(Services.load_model, plain_text(model_name, "model_name"))


def unload_model(model_name: str, unload_dependents: bool = False) -> None:
    _ask(Services.unload_model, plain_text(model_name, "model_name"), bool(unload_dependents))


class Logger:
    """Writes a model's messages to the server's log."""

    class LogLevel(IntEnum):
        VERBOSE, INFO, WARNING, ERROR = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR

    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: str, level: int = INFO) -> None:
        host = find_host()
        logging.getLogger("tensorgate.model").log(
            int(level), "%s", message, extra=fields(model=host and host.name)
        )

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, Logger.VERBOSE)

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, Logger.ERROR)
