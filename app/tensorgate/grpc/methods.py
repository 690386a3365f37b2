"""The table of gRPC methods, and what all of them share: keys, errors and the access log.

grpcio is told that every method takes a stream of requests. On the wire that is the same, and it
lets us check the key and start the clock before a message is read.
"""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, TypeAlias

import grpc

from tensorgate.api.api import Api
from tensorgate.api.caller import Endpoint, In
from tensorgate.api.faults import status_of
from tensorgate.errors import Fault, HungUp, TooLarge, UploadTimeout
from tensorgate.grpc.rpc import Locate, Rpc, error_text
from tensorgate.grpc.shutdown import Shutdown
from tensorgate.protocols.messages import POOL, Message, message_class, parse
from tensorgate.telemetry import logs

PlainHandler: TypeAlias = Callable[[Message, Rpc], Awaitable[Message | dict[str, Any] | bytes]]
"""Takes a parsed request. Returns the reply, its fields or its bytes, or raises a Fault."""

StreamHandler: TypeAlias = Callable[[Rpc], Awaitable[None]]
"""Reads and writes until the stream is over. A Fault that it raises is the stream's status."""

_LARGEST_PLAIN_REQUEST = 1 << 20
_SENT_AT_ONCE = 16 << 10  # Well within the window that HTTP/2 gives a new stream.

_Handler: TypeAlias = Callable[[Rpc], Awaitable[bytes | None]]


def parse_small(kind: Any, data: bytes) -> Message:
    """For a request with no tensors. Once parsed, a message may take many times its size."""
    if len(data) > _LARGEST_PLAIN_REQUEST:
        raise TooLarge(f"this method takes at most 1 MiB, got {len(data)} bytes")
    return parse(kind, data)


class Methods:
    """Each service module adds its methods here, by names like `package.Service/Method`."""

    def __init__(self, api: Api) -> None:
        self.api = api
        self.shutdown = Shutdown()
        self.handlers: dict[str, dict[str, Any]] = {}
        """grpcio's handlers, by service and method."""

    def plain(self, name: str, handler: PlainHandler, is_open: bool = False) -> None:
        """Add a unary method that runs no model. An open one needs no key."""
        method = POOL.FindMethodByName(name.replace("/", "."))
        request_class = message_class(method.input_type.full_name)
        reply_class = message_class(method.output_type.full_name)

        async def answer(rpc: Rpc) -> bytes:
            try:
                async with asyncio.timeout(self.api.settings.client_timeout_s):
                    data = await rpc.only_request()
            except TimeoutError:
                raise UploadTimeout("the request did not arrive in time") from None
            reply = await handler(parse_small(request_class, data), rpc)
            if isinstance(reply, dict):
                reply = reply_class(**reply)
            return reply if isinstance(reply, bytes) else bytes(reply.SerializeToString())

        self._add(name, self._guarded(answer, is_open), grpc.stream_unary_rpc_method_handler)

    def inference(self, name: str, endpoint: Endpoint[In, bytes], locate: Locate[In]) -> None:
        """Add a unary method that runs a model."""

        async def answer(rpc: Rpc) -> bytes:
            with rpc.begin(endpoint) as call:
                await rpc.accept(call, await rpc.only_request(), locate)
                reply = await call.result()
                call.begin_sending(len(reply))
                return reply

        self.unary(name, answer)

    def unary(self, name: str, answer: Callable[[Rpc], Awaitable[bytes]]) -> None:
        """Add a unary method that begins its own inference calls, which check the key."""

        async def answer_and_hold(rpc: Rpc) -> bytes:
            reply = await answer(rpc)
            if len(reply) > _SENT_AT_ONCE:
                self.api.inference.in_flight.hold_until_task_ends(len(reply))  # It sends the reply.
            return reply

        self._add(name, answer_and_hold, grpc.stream_unary_rpc_method_handler)

    def stream(self, name: str, handler: StreamHandler, is_open: bool = False) -> None:
        """Add a method with a stream of replies. An open one needs no key."""

        async def answer(rpc: Rpc) -> None:
            await handler(rpc)
            rpc.check_complete()

        self._add(name, self._guarded(answer, is_open), grpc.stream_stream_rpc_method_handler)

    def _guarded(self, answer: _Handler, is_open: bool) -> _Handler:
        """Add the steps that the API takes by itself for an inference call."""
        api = self.api

        async def guarded(rpc: Rpc) -> bytes | None:
            caller, started_at, status = rpc.caller, monotonic(), status_of(HungUp())
            try:
                if api.settings.has_api_keys and not is_open:
                    api.keys.check_caller(caller.headers)
                reply = await answer(rpc)
                status = 200
                return reply
            except Exception as error:
                status = status_of(error) if isinstance(error, Fault) else 500
                raise
            finally:
                if api.settings.access_log:
                    ms, request_id = (monotonic() - started_at) * 1000, caller.request_id.decode()
                    logs.access(caller.method, caller.path, status, ms, caller.client, request_id)

        return guarded

    def _add(self, name: str, answer: _Handler, make_handler: Callable[[Any], Any]) -> None:
        path, shutdown = f"/{name}", self.shutdown

        async def handle(requests: object, context: object) -> bytes | None:
            shutdown.arrivals += 1
            rpc, reply, status = Rpc(self.api, shutdown, path, context), None, None
            try:
                reply = await answer(rpc)
            except Fault as fault:
                status = fault.code, error_text(fault)
            except Exception as error:  # grpcio would show its text to the caller.
                request_id = rpc.caller.request_id.decode()
                shown = self.api.inference.faults.report(error, "", request_id)
                status = shown.code, error_text(shown)
            rpc.set_trailers()
            if shutdown.has_begun:
                await shutdown.may_reply.wait()
            if status:  # Not above, where the traceback holds the whole request.
                await rpc.abort(*status)
            return reply

        service, _, method = name.partition("/")
        self.handlers.setdefault(service, {})[method] = make_handler(handle)
