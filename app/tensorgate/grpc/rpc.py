"""One gRPC call, as a service sees it: who makes it, its messages, and its end."""

import asyncio
import math
import re
from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Any, TypeAlias
from urllib.parse import unquote

import grpc

from tensorgate.api.api import Api
from tensorgate.api.call.call import Call
from tensorgate.api.caller import GRPC, Caller, Endpoint, Headers, In, Out
from tensorgate.contract import Address, Description
from tensorgate.errors import Code, Fault, HungUp, InvalidInput, Unavailable, UploadTimeout
from tensorgate.grpc.shutdown import Shutdown
from tensorgate.protocols.base import Decoded

Locate: TypeAlias = Callable[[bytes, Callable[[int], None]], tuple[Address, In]]
"""Finds which model a request is for. It may run on any thread.

It is also given `Call.reserve`, for a decoder that makes far more bytes than it got.
"""

# The text travels in a header of at most 8 KiB, where a byte that is not ASCII takes three.
_LONGEST_ERROR_BYTES = 2000
_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Rpc:
    """One call or stream. It reads and writes bytes."""

    __slots__ = ("_api", "_context", "_shutdown", "caller", "was_cut_short")

    def __init__(self, api: Api, shutdown: Shutdown, path: str, context: Any) -> None:
        self._api, self._shutdown, self._context = api, shutdown, context
        headers = {
            name.encode(): value.encode(errors="replace")
            for name, value in context.invocation_metadata()
            if isinstance(value, str)
        }
        self.caller = Caller(headers, _host_of(context.peer()), GRPC, path, path)
        self.was_cut_short = False
        """Whether `read` has ended the requests because of a shutdown."""

    @property
    def deadline(self) -> float:
        """The caller's own, on the monotonic clock."""
        remaining: float | None = self._context.time_remaining()
        return math.inf if remaining is None else monotonic() + remaining

    def set_trailers(self) -> None:
        pairs = self.caller.reply_headers()
        self._context.set_trailing_metadata(tuple((x.decode(), y.decode()) for x, y in pairs))

    async def only_request(self) -> bytes:
        data = await self._context.read()
        if not isinstance(data, bytes):
            raise InvalidInput("the call ended with no request message")
        return data

    async def read(self) -> bytes | None:
        """A stream's next request. None after its last, or once the server is shutting down."""
        if not self._shutdown.has_begun:
            try:
                async with asyncio.timeout(None) as wait:
                    self._shutdown.waits.add(wait)
                    data = await self._context.read()
                return data if isinstance(data, bytes) else None
            except TimeoutError:
                pass
            finally:
                self._shutdown.waits.discard(wait)
        self.was_cut_short = True
        return None

    async def write(self, data: bytes) -> None:
        """Send a stream's next reply. It waits for a slow reader. Only one may be under way."""
        try:
            async with asyncio.timeout(self._api.settings.timeout_s):
                await self._context.write(data)
        except TimeoutError:
            raise UploadTimeout("the caller did not read its replies in time") from None
        except (grpc.aio.BaseError, grpc.aio.InternalError):
            raise HungUp("the caller left") from None

    def begin(self, endpoint: Endpoint[In, Out], is_one_of_many: bool = False) -> Call[In, Out]:
        """Begin an inference call. Enter it with `with`, and then call `accept`.

        A stream's calls overlap, and each may have another version, which the trailers cannot tell.
        """
        settings = self._api.settings
        if settings.grpc_forward_headers:
            endpoint = _forwarding(endpoint, self.caller.headers, settings.grpc_forward_headers)
        caller = self.caller.another() if is_one_of_many else self.caller
        call = self._api.inference.begin(endpoint, caller)
        call.deadline = call.started_at + settings.timeout_s  # grpcio shows no upload's progress.
        return call

    async def accept(self, call: Call[In, Out], data: bytes, locate: Locate[In]) -> None:
        """Charge a request to the byte budget, find its version, and apply the deadline."""
        call.hold(len(data))
        address, message = await self._api.inference.codec.run(
            len(data), locate, data, call.reserve
        )
        call.accept(address, message)
        call.end_by(self.deadline)

    def check_complete(self) -> None:
        if self.was_cut_short:
            raise Unavailable("the server is shutting down")

    async def abort(self, code: Code, text: str) -> None:
        """End the call with this status. It raises, and grpcio expects that exception."""
        await self._context.abort(_STATUS_CODES[code], text)


def _forwarding(
    endpoint: Endpoint[In, Out], headers: Headers, pattern: re.Pattern[str]
) -> Endpoint[In, Out]:
    """The same endpoint, with the headers that match added to each request's parameters."""
    chosen = {k.decode(): v.decode() for k, v in headers.items() if pattern.search(k.decode())}

    def decode(message: In, description: Description) -> Decoded[Out]:
        decoded = endpoint.decode(message, description)
        decoded.request.parameters = decoded.request.parameters | chosen
        return decoded

    return replace(endpoint, decode=decode)


def error_text(fault: Fault) -> str:
    """A fault's text as valid UTF-8, short enough for a header."""
    text = str(fault).encode(errors="replace")
    if len(text) > _LONGEST_ERROR_BYTES:
        text = text[:_LONGEST_ERROR_BYTES] + b"..."
    return text.decode(errors="ignore")


def _host_of(peer: str) -> str | None:
    """A peer is like ipv4:10.0.0.1:5000, ipv6:%5B::1%5D:5000 or unix:."""
    kind, _, address = peer.partition(":")
    return unquote(address.rpartition(":")[0]).strip("[]") if kind.startswith("ip") else None
