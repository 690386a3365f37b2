"""Sends saved v2 `infer` requests to one server as `ModelInfer` calls. It needs the grpc extra.

A reply is given the form that it would have over HTTP, so either kind compares with the other.
"""

import base64
import json
import os
import re
import zlib
from collections import Counter
from pathlib import Path
from time import monotonic
from urllib.parse import unquote

import click
import grpc

from tensorgate.cli.compare import client
from tensorgate.cli.compare.client import NoReply, Reply, Unreachable
from tensorgate.cli.compare.grpc_request import infer_request
from tensorgate.cli.compare.request_file import SavedRequest
from tensorgate.errors import ConfigError, InvalidInput
from tensorgate.protocols.messages import message_class, parse
from tensorgate.util.text import counted, read_utf8, shorten

_SERVICE = "/inference.GRPCInferenceService"
_URL = re.compile(r"(grpcs?)://((?:[\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5})/?", re.ASCII)
_INFER_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_METADATA = re.compile(r"[a-z\d_.-]+(?<!-bin):[ -~]*", re.ASCII)
_HTTP_HEADERS = ("content-", "accept", client.JSON_LENGTH)
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", client.MOST_REPLY_BYTES),
]
_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


class GrpcClient(client.Client):
    """A gRPC client for one of the two servers."""

    def __init__(self, side: str, url: str, timeout_s: float) -> None:
        super().__init__(side, url, timeout_s)
        if not (parts := _URL.fullmatch(url)):
            raise ConfigError(
                f"{side.upper()}_URL must be like grpc://HOST:PORT or grpcs://HOST:PORT, "
                f"got {url!r}"
            )
        target = f"dns:///{parts[2]}"
        if parts[1] == "grpc":
            self._channel = grpc.insecure_channel(target, _OPTIONS)
        else:
            file = os.environ.get("SSL_CERT_FILE")
            credentials = grpc.ssl_channel_credentials(
                read_utf8(Path(file)).encode() if file else None
            )
            self._channel = grpc.secure_channel(target, credentials, _OPTIONS)
        self._is_connected = False

    def sendable(self, requests: list[SavedRequest]) -> list[SavedRequest]:
        """A prediction log has every call and is not edited, so its other lines are left out."""
        kept, refused, left_out = [], {}, Counter[str]()
        for request in requests:
            try:
                _message(request)
                _metadata(request)
            except InvalidInput as error:
                if request.is_logged:
                    left_out[request.path] += 1
                else:
                    refused[request.where] = str(error)
            else:
                kept.append(request)
        if refused:
            first = next(iter(refused))
            lines = shorten(", ".join(x.removeprefix("line ") for x in refused), 200)
            raise ConfigError(
                f"{first} cannot be sent over gRPC: {refused[first]}. Use the server's HTTP "
                f"address, or remove these lines: {lines}"
            )
        if left_out:
            routes = shorten(", ".join(f"{n} to {x}" for x, n in left_out.most_common()), 400)
            note = (
                f"{counted(left_out.total(), 'logged request')} that no ModelInfer call can hold "
                f"({routes}); to compare all, use both servers' HTTP addresses"
            )
            if not kept:
                raise ConfigError(f"there is nothing to send over gRPC, only {note}")
            click.echo(f"Skipping {note}", err=True)
        return kept

    def send(self, request: SavedRequest) -> Reply:
        self._connect()
        message, metadata = _message(request), _metadata(request)
        if self._key:
            metadata["authorization"] = f"Bearer {self._key}"
        infer, started_at = self._channel.unary_unary(f"{_SERVICE}/ModelInfer"), monotonic()
        try:
            data = infer(message, self._timeout_s, tuple(metadata.items()))
        except grpc.RpcError as error:
            code = error.code().name
            self._is_connected = code != "UNAVAILABLE"
            if monotonic() - started_at >= self._timeout_s * 0.99:  # gRPC rounds a deadline.
                raise NoReply(f"no reply within {self._timeout_s:g} s") from None
            return Reply(_STATUSES.get(code, 500), f"{code}: {error.details()}".encode())
        return _reply(data, monotonic() - started_at)

    def _connect(self) -> None:
        """Apart from sending, so that it counts towards no latency."""
        if self._is_connected:
            return
        try:
            self._channel.unary_unary(f"{_SERVICE}/ServerLive")(b"", self._timeout_s)
        except grpc.RpcError as error:
            if error.code().name in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                where = f"the {self.side} server, {self.url}"
                raise Unreachable(f"cannot reach {where}: {error.details()}") from None
        self._is_connected = True

    def close(self) -> None:
        self._channel.close()


def _message(request: SavedRequest) -> bytes:
    route = _INFER_ROUTE.fullmatch(request.path)
    if not route or request.method != "POST":
        raise InvalidInput("it is not a POST to /v2/models/NAME/infer")
    body = request.body or b""
    try:
        if request.headers.get("content-encoding", "").lower() in ("gzip", "deflate"):
            body = client.inflate(body)
        end = int(request.headers.get(client.JSON_LENGTH, len(body)))
        document = json.loads(body[:end])
    except (ValueError, RecursionError, zlib.error):
        raise InvalidInput("its body does not start with a JSON object") from None
    model, version = map(unquote, route.groups(""))
    return bytes(infer_request(model, version, document, body[end:]).SerializeToString())


def _metadata(request: SavedRequest) -> dict[str, str]:
    kept = {x: y for x, y in request.sent_headers.items() if not x.startswith(_HTTP_HEADERS)}
    for name, value in kept.items():
        if not _METADATA.fullmatch(f"{name}:{value}"):
            raise InvalidInput(f"header {shorten(name)!r} has a name or value that gRPC forbids")
    return kept


def _reply(data: bytes, seconds: float) -> Reply:
    try:
        message = parse(message_class("inference.ModelInferResponse"), data)
    except InvalidInput:
        raise NoReply("no usable reply (it is not a ModelInferResponse)") from None
    raw, outputs = list(message.raw_output_contents), []
    for index, output in enumerate(message.outputs):
        entry = {"name": output.name, "datatype": output.datatype, "shape": list(output.shape)}
        if index < len(raw):
            entry["parameters"] = {"binary_data_size": len(raw[index])}
        else:
            entry["data"] = [x for _, values in output.contents.ListFields() for x in values]
        outputs.append(entry)
    head = json.dumps({"outputs": outputs}, default=lambda x: {"b64": base64.b64encode(x).decode()})
    return Reply(200, b"".join([head.encode(), *raw]), seconds, json_length=str(len(head)))
