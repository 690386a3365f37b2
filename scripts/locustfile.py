"""Load-tests any served model, with bodies made from its metadata. See docs/performance.md.

Each body is sent once before the load starts. That reply must fit the metadata, and every reply
under load must then equal it, so a reply that went to the wrong caller counts as a failure.
"""

import json
import math
import random
import struct
import time
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import gevent
import numpy as np
import requests
from locust import FastHttpUser, events, task
from locust.env import Environment
from locust.exception import StopUser
from locust.runners import MasterRunner

JSON_LENGTH = "Inference-Header-Content-Length"
BODY_COUNT = 8
WORDS = ("red", "fox", "jumps", "over", "a", "quiet", "river", "today")
DTYPES = {
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
TF_TYPES = {"HALF": "FP16", "FLOAT": "FP32", "DOUBLE": "FP64", "STRING": "BYTES"}
JSON_TYPES = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}, "O": {str, dict}}

Tensors = dict[str, np.ndarray]


class WrongReply(Exception):
    pass


class Spec(NamedTuple):
    datatype: str
    shape: list[int] | None


def make_tensor(spec: Spec, options: Namespace, rng: np.random.Generator) -> np.ndarray:
    shape = [
        size if size >= 0 else options.dynamic_size if axis else options.batch_size
        for axis, size in enumerate([-1] if spec.shape is None else spec.shape)
    ]
    dtype = DTYPES[spec.datatype]
    if spec.datatype == "BYTES":
        texts = [" ".join(rng.choice(WORDS, 5)) for _ in range(math.prod(shape))]
        return np.array(texts, dtype).reshape(shape)
    # 0 and 1 are valid as token ids, masks and indices alike.
    return (rng.random(shape) if dtype.kind == "f" else rng.integers(2, size=shape)).astype(dtype)


def from_json(name: str, value: Any, datatype: str) -> np.ndarray:
    elements, dtype = np.array(value, object), DTYPES[datatype]
    if not set(map(type, elements.flat)) <= JSON_TYPES[dtype.kind]:
        raise WrongReply(f"output {name!r} is not a tensor of {datatype}")
    return elements.astype(dtype)


def to_binary(array: np.ndarray) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    return b"".join(struct.pack("<I", len(item)) + item for item in map(str.encode, array.flat))


def from_binary(raw: bytes, datatype: str) -> np.ndarray:
    if datatype != "BYTES":
        return np.frombuffer(raw, DTYPES[datatype])
    items, offset = [], 0
    while offset < len(raw):
        (size,) = struct.unpack_from("<I", raw, offset)
        items += struct.unpack_from(f"{size}s", raw, offset + 4)
        offset += 4 + size
    return np.array(items, object)


def require_datatype(name: str, datatype: str, specs: dict[str, Spec]) -> None:
    if datatype != specs[name].datatype:
        raise WrongReply(f"output {name!r} is {datatype}, not {specs[name].datatype}")


class V2:
    def __init__(self, model: str, form: str) -> None:
        self.binary = form == "v2-binary"
        self.metadata_path = f"/v2/models/{model}"
        self.path = f"/v2/models/{model}/infer"

    def specs(self, metadata: Any, side: str) -> dict[str, Spec]:
        # v2 has no word for "any rank", so [-1] may stand for it.
        return {
            t["name"]: Spec(t["datatype"], None if t["shape"] == [-1] else t["shape"])
            for t in metadata[side]
        }

    def encode(self, tensors: Tensors, specs: dict[str, Spec]) -> tuple[bytes, dict[str, str]]:
        entries, parts = [], []
        for name, array in tensors.items():
            entries.append({"name": name, "datatype": specs[name].datatype, "shape": array.shape})
            if self.binary:
                parts.append(to_binary(array))
                entries[-1]["parameters"] = {"binary_data_size": len(parts[-1])}
            else:
                entries[-1]["data"] = array.ravel().tolist()
        if not self.binary:
            return json.dumps({"inputs": entries}).encode(), {"Content-Type": "application/json"}
        head = json.dumps({"inputs": entries, "parameters": {"binary_data_output": True}}).encode()
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))}
        return b"".join([head, *parts]), headers

    def decode(self, reply: Any, specs: dict[str, Spec]) -> Tensors:
        body, tensors = reply.content, {}
        offset = int(reply.headers[JSON_LENGTH]) if self.binary else len(body)
        for entry in json.loads(body[:offset])["outputs"]:
            name, datatype = entry["name"], entry["datatype"]
            require_datatype(name, datatype, specs)
            if self.binary:
                start, offset = offset, offset + entry["parameters"]["binary_data_size"]
                array = from_binary(body[start:offset], datatype)
            else:
                array = from_json(name, entry["data"], datatype)
            tensors[name] = array.reshape(entry["shape"])
        return tensors


class TfServing:
    def __init__(self, model: str, form: str) -> None:
        self.in_rows = form == "tf-rows"
        self.metadata_path = f"/v1/models/{model}/metadata"
        self.path = f"/v1/models/{model}:predict"

    def specs(self, metadata: Any, side: str) -> dict[str, Spec]:
        signature = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]
        specs = {}
        for name, tensor in signature[side].items():
            dtype, shape = tensor["dtype"].removeprefix("DT_"), tensor["tensor_shape"]
            sizes = None if shape["unknown_rank"] else [int(dim["size"]) for dim in shape["dim"]]
            specs[name] = Spec(TF_TYPES.get(dtype, dtype), sizes)
        return specs

    def encode(self, tensors: Tensors, specs: dict[str, Spec]) -> tuple[bytes, dict[str, str]]:
        columns = {name: array.tolist() for name, array in tensors.items()}
        if not self.in_rows:
            document = {"inputs": columns}
        elif len(columns) == 1:
            document = {"instances": next(iter(columns.values()))}
        else:
            rows = zip(*columns.values(), strict=True)
            document = {"instances": [dict(zip(columns, row, strict=True)) for row in rows]}
        return json.dumps(document).encode(), {"Content-Type": "application/json"}

    def decode(self, reply: Any, specs: dict[str, Spec]) -> Tensors:
        value = json.loads(reply.content)["predictions" if self.in_rows else "outputs"]
        if len(specs) == 1:
            value = dict.fromkeys(specs, value)
        elif self.in_rows:
            value = {name: [row[name] for row in value] for name in specs}
        return {name: from_json(name, item, specs[name].datatype) for name, item in value.items()}


class V2Grpc(V2):
    """`ModelInfer` with raw tensors. Its messages come from Tensorgate's grpc extra."""

    def __init__(self, model: str, form: str) -> None:
        from grpc.experimental.gevent import init_gevent

        init_gevent()
        self.model = unquote(model)
        self.path = "ModelInfer"

    def encode(self, tensors: Tensors, specs: dict[str, Spec]) -> tuple[bytes, dict[str, str]]:
        request = message("ModelInferRequest")(model_name=self.model)
        for name, array in tensors.items():
            request.inputs.add(name=name, datatype=specs[name].datatype, shape=array.shape)
            request.raw_input_contents.append(to_binary(array))
        return request.SerializeToString(), {}

    def decode(self, reply: Any, specs: dict[str, Spec]) -> Tensors:
        response, tensors = message("ModelInferResponse").FromString(reply.content), {}
        for entry, raw in zip(response.outputs, response.raw_output_contents, strict=True):
            require_datatype(entry.name, entry.datatype, specs)
            tensors[entry.name] = from_binary(raw, entry.datatype).reshape(entry.shape)
        return tensors


def message(name: str) -> Any:
    from tensorgate.protocols.messages import message_class

    return message_class(f"inference.{name}")


class GrpcReply(NamedTuple):
    """The parts of an HTTP reply that the checks read."""

    status_code: int | str
    content: bytes = b""
    text: str = ""


class GrpcConnection:
    def __init__(self, host: str) -> None:
        import grpc

        scheme, _, address = host.rstrip("/").partition("://")
        options = [
            ("grpc.use_local_subchannel_pool", 1),  # A connection for each user.
            ("grpc.enable_http_proxy", 0),
            ("grpc.max_receive_message_length", -1),
        ]
        if scheme == "https":
            self.channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(), options)
        else:
            self.channel = grpc.insecure_channel(address, options)

    def call(self, method: str, body: bytes, headers: dict[str, str]) -> GrpcReply:
        import grpc

        send = self.channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
        try:
            return GrpcReply(200, send(body, 60, [(x.lower(), y) for x, y in headers.items()]))
        except grpc.RpcError as error:
            return GrpcReply(error.code().name, text=error.details())

    def metadata(self, model: str, headers: dict[str, str]) -> dict[str, Any]:
        request = message("ModelMetadataRequest")(name=model).SerializeToString()
        require_success(reply := self.call("ModelMetadata", request, headers))
        found = message("ModelMetadataResponse").FromString(reply.content)
        return {
            side: [{"name": t.name, "datatype": t.datatype, "shape": list(t.shape)} for t in specs]
            for side, specs in (("inputs", found.inputs), ("outputs", found.outputs))
        }


FORMS = {
    "v2-json": V2,
    "v2-binary": V2,
    "v2-grpc": V2Grpc,
    "tf-rows": TfServing,
    "tf-columns": TfServing,
}


@dataclass
class Call:
    body: bytes
    headers: dict[str, str]
    first_reply: bytes
    first_outputs: Tensors


class Target:
    """A model, the calls to make to it, and what it answered to each when idle."""

    def __init__(self, host: str, options: Namespace, session: requests.Session) -> None:
        self.options = options
        self.dialect = FORMS[options.form](quote(options.model), options.form)
        key = {"Authorization": f"Bearer {options.api_key}"} if options.api_key else {}
        self.is_grpc = isinstance(self.dialect, V2Grpc)
        if self.is_grpc:
            connection = GrpcConnection(host)
            metadata, post = connection.metadata(options.model, key), connection.call
        else:
            reply = session.get(host + self.dialect.metadata_path, headers=key, timeout=60)
            require_success(reply)
            metadata = reply.json()

            def post(path: str, body: bytes, headers: dict[str, str]) -> Any:
                return session.post(host + path, body, headers=headers, timeout=60)

        inputs = self.dialect.specs(metadata, "inputs")
        self.outputs = self.dialect.specs(metadata, "outputs")
        self.calls: list[Call] = []
        rng = np.random.default_rng(0)
        for _ in range(BODY_COUNT):
            tensors = {name: make_tensor(spec, options, rng) for name, spec in inputs.items()}
            body, headers = self.dialect.encode(tensors, inputs)
            reply = post(self.dialect.path, body, headers | key)
            self.calls.append(Call(body, headers | key, reply.content, self.read(reply)))

    def read(self, reply: Any) -> Tensors:
        require_success(reply)
        try:
            tensors = self.dialect.decode(reply, self.outputs)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError, struct.error) as e:
            raise WrongReply(f"unreadable reply: {e!r}") from None
        for name, spec in self.outputs.items():
            if name not in tensors:
                raise WrongReply(f"output {name!r} is missing")
            if not fits(shape := list(tensors[name].shape), spec.shape):
                raise WrongReply(f"output {name!r} has shape {shape}, not {spec.shape}")
        return tensors

    def check(self, call: Call, reply: Any) -> None:
        # Spares the load generator from parsing, nearly always.
        if reply.status_code == 200 and reply.content == call.first_reply:
            return
        for name, array in self.read(reply).items():
            first = call.first_outputs[name]
            if not self.options.values_vary and not same(array, first, self.options.tolerance):
                raise WrongReply(f"output {name!r} differs from the first reply to the same body")


def require_success(reply: Any) -> None:
    if not reply.status_code:
        raise WrongReply(f"no reply: {reply.error!r}")
    if reply.status_code != 200:
        raise WrongReply(f"status {reply.status_code}: {(reply.text or '')[:200]}")


def fits(shape: list[int], wanted: list[int] | None) -> bool:
    return wanted is None or (
        len(shape) == len(wanted) and all(w in (-1, s) for s, w in zip(shape, wanted, strict=True))
    )


def same(array: np.ndarray, first: np.ndarray, tolerance: float) -> bool:
    if array.shape == first.shape and array.dtype.kind == "f":
        return np.allclose(array, first, rtol=tolerance, atol=tolerance, equal_nan=True)
    return np.array_equal(array, first)


@events.init_command_line_parser.add_listener
def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="iris", help="the model's name")
    add("--form", choices=list(FORMS), default="v2-json", help="the dialect and its encoding")
    add("--batch-size", type=int, default=1, help="the size of a free first dimension")
    add("--dynamic-size", type=int, default=8, help="the size of other free dimensions")
    add("--tolerance", type=float, default=1e-4, help="for floats, relative and absolute")
    add("--values-vary", action="store_true", default=False, help="check types and shapes only")
    add("--api-key", default="", env_var="LOCUST_API_KEY", is_secret=True, help="a bearer key")


@events.test_start.add_listener
def find_target(environment: Environment, **_: Any) -> None:
    if isinstance(environment.runner, MasterRunner):
        return
    Caller.target = None
    options, host = environment.parsed_options, (environment.host or Caller.host).rstrip("/")
    try:
        with requests.Session() as session:
            session.trust_env = False  # The users below ignore proxies too.
            Caller.target = Target(host, options, session)
    except (WrongReply, ImportError, OSError, KeyError, TypeError, ValueError) as error:
        environment.events.request.fire(
            request_type="SETUP",
            name=options.model,
            response_time=0,
            response_length=0,
            exception=error,
        )
        gevent.spawn(environment.runner.quit if options.headless else environment.runner.stop)


class Caller(FastHttpUser):
    host = "http://127.0.0.1:8000"
    target: Target | None = None
    connection: GrpcConnection | None = None

    @task
    def infer(self) -> None:
        if (target := self.target) is None:
            raise StopUser
        call = random.choice(target.calls)
        if target.is_grpc:
            self.over_grpc(target, call)
        else:
            self.over_http(target, call)

    def over_grpc(self, target: Target, call: Call) -> None:
        self.connection = self.connection or GrpcConnection(self.host)
        started, failure = time.perf_counter(), None
        reply = self.connection.call(target.dialect.path, call.body, call.headers)
        took_ms = (time.perf_counter() - started) * 1000
        try:
            target.check(call, reply)
        except WrongReply as error:
            failure = error
        self.environment.events.request.fire(
            request_type="GRPC",
            name=target.options.model,
            response_time=took_ms,
            response_length=len(reply.content),
            exception=failure,
        )

    def over_http(self, target: Target, call: Call) -> None:
        # Locust asks for gzip unless told otherwise, and the test would then time compression.
        headers = {**call.headers, "Accept-Encoding": "identity"}
        path = target.dialect.path
        with self.client.post(path, call.body, headers=headers, catch_response=True) as reply:
            try:
                target.check(call, reply)
            except WrongReply as error:
                reply.failure(str(error))
