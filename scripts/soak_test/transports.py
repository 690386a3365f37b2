"""One call of the soak, and the connections that carry it: HTTP, unary gRPC and a gRPC stream."""

import json
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Timer
from typing import Any, Protocol

import grpc
import numpy as np

from scripts.soak_test.model import ANSWER
from scripts.soak_test.server import TIMEOUT_S, Server
from tensorgate.protocols.messages import message_class

_SERVICE = "/inference.GRPCInferenceService"
_VERSION_HEADER = "x-model-version"
_Request = message_class("inference.ModelInferRequest")
_Response = message_class("inference.ModelInferResponse")
_StreamResponse = message_class("inference.ModelStreamInferResponse")
_STATUSES = {grpc.StatusCode.INVALID_ARGUMENT: 400, grpc.StatusCode.INTERNAL: 500}
_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),  # A connection for each caller.
    ("grpc.enable_retries", 0),  # A retry would hide a failed call.
    ("grpc.enable_http_proxy", 0),
]


@dataclass(frozen=True)
class Call:
    kind: str
    model: str
    is_v2: bool
    """Over HTTP. A gRPC call is always v2."""
    token: int
    rows: int = 1
    order: int = ANSWER
    key: str = ""
    """The routing key, if any."""

    @property
    def tokens(self) -> range:
        return range(self.token, self.token + self.rows)

    @property
    def headers(self) -> dict[str, str]:
        return {"x-routing-key": self.key} if self.key else {}

    @property
    def is_given_up(self) -> bool:
        return self.kind in ("abandoned", "cut off")

    @property
    def path(self) -> str:
        return (
            f"/v2/models/{self.model}/infer" if self.is_v2 else f"/v1/models/{self.model}:predict"
        )

    def _values(self) -> list[list[int]]:
        rows = [[token, self.order] for token in self.tokens]
        if self.kind == "malformed":
            rows[-1].append(0)
        return rows

    def body(self) -> bytes:
        rows = self._values()
        tensor = {"name": "x", "datatype": "INT64", "shape": [self.rows, 2], "data": rows}
        document = {"id": str(self.token), "inputs": [tensor]} if self.is_v2 else {"inputs": rows}
        return json.dumps(document).encode()

    def message(self) -> bytes:
        request = _Request(model_name=self.model, id=str(self.token))
        request.inputs.add(name="x", datatype="INT64", shape=[self.rows, 2])
        request.raw_input_contents.append(np.concatenate(self._values(), dtype=np.int64).tobytes())
        return self.sent_part(request.SerializeToString())

    def sent_part(self, whole: bytes) -> bytes:
        return whole[: len(whole) // 2] if self.kind == "cut off" else whole


@dataclass(frozen=True)
class Reply:
    status: int | None
    """As HTTP's. An error in a stream has none."""
    error: str = ""
    outputs: dict[str, list[int]] = field(default_factory=dict)
    id_and_version: tuple[str, str] | None = None
    """Only v2 has them."""
    version_header: str | None = None
    """X-Model-Version, or "" if that is missing. None in a stream, which has none."""


class Connection(Protocol):
    def exchange(self, call: Call) -> Reply | None:
        """None if the call is one that its caller gives up."""

    def close(self) -> None: ...


class Http:
    def __init__(self, server: Server) -> None:
        self._connection = server.connect()

    def exchange(self, call: Call) -> Reply | None:
        body, connection = call.body(), self._connection
        headers = {"Content-Length": str(len(body)), **call.headers}
        try:
            connection.request("POST", call.path, call.sent_part(body), headers)
            if call.is_given_up:
                connection.close()
                return None
            response = connection.getresponse()
            text = response.read().decode()
        except Exception:
            connection.close()
            raise
        document = json.loads(text)
        if response.status != 200:
            return Reply(response.status, document["error"])
        header = response.getheader(_VERSION_HEADER, "")
        if not call.is_v2:
            return Reply(200, "", document["outputs"], None, header)
        outputs = {output["name"]: output["data"] for output in document["outputs"]}
        return Reply(200, "", outputs, (document["id"], document["model_version"]), header)

    def close(self) -> None:
        self._connection.close()


class Unary:
    def __init__(self, server: Server) -> None:
        self._channel = grpc.insecure_channel(server.grpc_address, _OPTIONS)

    def exchange(self, call: Call) -> Reply | None:
        infer = self._channel.unary_unary(f"{_SERVICE}/ModelInfer")
        future = infer.future(call.message(), TIMEOUT_S, tuple(call.headers.items()))
        if call.is_given_up:
            future.cancel()
            return None
        try:
            header = dict(future.trailing_metadata() or ()).get(_VERSION_HEADER, "")
            return _answer(_Response.FromString(future.result()), header)
        except grpc.RpcError as error:
            if error.code() not in _STATUSES:
                raise
            return Reply(_STATUSES[error.code()], error.details())

    def close(self) -> None:
        self._channel.close()


class Stream(Unary):
    """One stream carries calls to every model, across swaps, until a call is given up."""

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self._open()

    def _open(self) -> None:
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        infer = self._channel.stream_stream(f"{_SERVICE}/ModelStreamInfer")
        self._replies = infer(iter(self._requests.get, None))

    def exchange(self, call: Call) -> Reply | None:
        self._requests.put(call.message())
        if call.is_given_up:
            self._cancel()
            self._open()
            return None
        (timeout := Timer(TIMEOUT_S, self._cancel)).start()
        try:
            message = _StreamResponse.FromString(next(self._replies))
        finally:
            timeout.cancel()
        if message.infer_response.id != str(call.token):
            raise ValueError(f"it is for another request: {message}")
        if message.error_message:
            return Reply(None, message.error_message)
        return _answer(message.infer_response)

    def _cancel(self) -> None:
        self._replies.cancel()
        self._requests.put(None)

    def close(self) -> None:
        self._cancel()
        super().close()


def _answer(response: Any, header: str | None = None) -> Reply:
    parts = zip(response.outputs, response.raw_output_contents, strict=True)
    outputs = {output.name: np.frombuffer(raw, np.int64).tolist() for output, raw in parts}
    return Reply(200, "", outputs, (response.id, response.model_version), header)
