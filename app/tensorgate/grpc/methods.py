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
from tensorgate.errors import Fault, HungUp, UploadTimeout
from tensorgate.grpc.rpc import Locate, Rpc, Shutdown
from tensorgate.protocols.messages import POOL, Message, message_class, parse
from tensorgate.telemetry import logs

PlainHandler: TypeAlias = Callable[[Message, Rpc], Awaitable[Message | dict[str, Any] | bytes]]
"""Takes a parsed request. Returns the reply, its fields or its bytes, or raises a Fault."""

StreamHandler: TypeAlias = Callable[[Rpc], Awaitable[None]]
"""Reads and writes until the stream is over. A Fault that it raises is the stream's status."""

_Handler: TypeAlias = Callable[[Rpc], Awaitable[bytes | None]]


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
            request = await self.api.inference.codec.run(len(data), parse, request_class, data)
            reply = await handler(request, rpc)
            if isinstance(reply, dict):
                reply = reply_class(**reply)
            return reply if isinstance(reply, bytes) else bytes(reply.SerializeToString())

        self._add(name, self._guarded(answer, is_open), grpc.stream_unary_rpc_method_handler)

    def inference(self, name: str, endpoint: Endpoint[In, bytes], locate: Locate[In]) -> None:
        """Add a unary method that runs a model."""

        async def answer(rpc: Rpc) -> bytes:
            with rpc.begin(endpoint) as call:
                await rpc.accept(call, await rpc.only_request(), locate)
                return await call.result()

        self._add(name, answer, grpc.stream_unary_rpc_method_handler)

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
        path = f"/{name}"

        async def handle(requests: object, context: object) -> bytes | None:
            rpc = Rpc(self.api, self.shutdown, path, context)
            try:
                return await answer(rpc)
            except Fault as fault:
                rpc.fail(fault)
            except Exception as error:  # grpcio would show its text to the caller.
                request_id = rpc.caller.request_id.decode()
                rpc.fail(self.api.inference.faults.report(error, "", request_id))
            return None

        service, _, method = name.partition("/")
        self.handlers.setdefault(service, {})[method] = make_handler(handle)
