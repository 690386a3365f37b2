"""The one handler of every inference route, from the request's first byte to the reply's last."""

import asyncio
import contextlib
import copy
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

from starlette.types import Receive, Scope, Send

from tensorgate.api.call import Exchange, Exchanges
from tensorgate.api.observer import RequestObserver
from tensorgate.contract import Address, Response, Tensors
from tensorgate.engine.engine import Engine
from tensorgate.engine.queue import Job
from tensorgate.engine.stream import Stream
from tensorgate.engine.version import Version
from tensorgate.errors import Fault, HungUp, InternalError, InvalidInput, ModelFailure
from tensorgate.http.errors import status_of
from tensorgate.http.inference.body import Uploads
from tensorgate.http.inference.response import (
    EventStream,
    compressed,
    frame,
    frame_error,
    send_reply,
)
from tensorgate.http.request_id import request_id
from tensorgate.protocols.base import Decoded, Decoder, Reply
from tensorgate.protocols.kserve import generate, infer
from tensorgate.protocols.tfserving import example, predict
from tensorgate.telemetry.logs import fields
from tensorgate.util.text import quote

T = TypeVar("T")

log = logging.getLogger("tensorgate")

# Past these, the codec takes long enough that probes and other requests should get turns.
_LARGE_BODY = 8 << 20
_LARGE_REPLY_ELEMENTS = 1 << 20

# Keys of the scope of a request that the express lane has handed over.
STARTED_AT, SUBMITTED = "tensorgate.started_at", "tensorgate.submitted"


@dataclass(slots=True)
class Submitted:
    """A request that is decoded and queued already."""

    version: Version
    call: Decoded
    job: Job
    uploaded_at: float
    allowed_s: float
    size: int
    reply: Reply | None = None
    """Set if the lane has encoded it, and could not send it."""


@dataclass(frozen=True, slots=True)
class Dialect:
    protocol: str
    verb: str
    decode: Decoder


V2_INFER = Dialect("v2", "infer", infer.decode)
V2_GENERATE = Dialect("v2", "generate", generate.decode)
V2_GENERATE_STREAM = Dialect("v2", "generate_stream", generate.decode)
TF_PREDICT = Dialect("tfserving", "predict", predict.decode)
TF_CLASSIFY = Dialect("tfserving", "classify", example.decode_classify)
TF_REGRESS = Dialect("tfserving", "regress", example.decode_regress)


class Inference:
    def __init__(self, engine: Engine) -> None:
        self.exchanges = Exchanges(engine)
        self._engine = engine
        self._uploads = Uploads(engine.settings, self.exchanges)
        self.observer = RequestObserver(engine)
        # One thread, because parsing a large body takes several times its size in memory.
        self._codec_thread = ThreadPoolExecutor(1, "codec")

    async def handle(
        self, dialect: Dialect, address: Address | Fault, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """`address` is a fault if the path names no model, so that this too is counted."""
        headers = dict(scope["headers"])
        identity = request_id(scope, headers)
        name = "" if isinstance(address, Fault) else address.name
        exchange = self.exchanges.open(receive, scope.get(STARTED_AT) or monotonic())
        status, job, events = 200, None, None
        try:
            if isinstance(address, Fault):
                raise address
            if queued := scope.pop(SUBMITTED, None):
                version, call = await self._take_over(queued, exchange)
            else:
                version, call = await self._decode(dialect, address, exchange, headers)
            if dialect is V2_GENERATE_STREAM:
                stream = await self._engine.open_stream(address, version, call.request)
                events = EventStream(send, identity)
                status = await self._relay(stream, call, exchange, events, identity)
            else:
                reply, job = await self._answer(dialect, address, version, call, queued)
                reply_headers, parts = frame(reply)
                if b"accept-encoding" in headers and dialect is V2_INFER:
                    parts = await compressed(parts, reply_headers, headers[b"accept-encoding"])
            del call, queued
        except (Exception, asyncio.CancelledError) as error:
            cause = error if isinstance(error, Exception) else exchange.take_interruption()
            if cause is None:
                raise
            status, message = self._explain(cause, name, identity)
            reply_headers, parts = frame_error(status, message)
            del cause  # Its traceback holds this frame, and with it the whole body.
        finally:
            self.exchanges.close(exchange)

        times = exchange.started_at, exchange.uploaded_at, monotonic()
        observer, after_the_reply = self.observer, exchange.loop.call_soon
        after_the_reply(observer.record, dialect.protocol, dialect.verb, name, status, times, job)
        if observer.tracer:
            facts = (dialect.verb, name, status, times, job, identity, headers)
            after_the_reply(observer.trace, *facts)
        del job
        if events is None:
            await send_reply(status, reply_headers, parts, identity, send)
        else:
            await events.end(None if events.is_complete else message)

    async def _take_over(self, submitted: Submitted, exchange: Exchange) -> tuple[Version, Decoded]:
        if (await exchange.receive())["type"] == "http.disconnect":  # Or it is the body's end.
            submitted.job.future.cancel()
            submitted.version.queue.withdraw(submitted.job)
            raise HungUp("the caller left")
        exchange.awaited, exchange.uploaded_at = submitted.version.spec.name, submitted.uploaded_at
        exchange.allow(submitted.allowed_s, submitted.uploaded_at)
        exchange.held = submitted.size
        self._engine.held_bytes += submitted.size
        return submitted.version, submitted.call

    async def _decode(
        self, dialect: Dialect, address: Address, exchange: Exchange, headers: dict[bytes, bytes]
    ) -> tuple[Version, Decoded]:
        body = await self._uploads.read(exchange, headers)
        version = self._engine.find(address)
        version.check_room()  # Under overload, refuse before paying for the decoding.
        exchange.awaited, exchange.uploaded_at = address.name, monotonic()
        exchange.allow(version.timeout_s, exchange.uploaded_at)
        if exchange.held < _LARGE_BODY:
            call = dialect.decode(body, version.description)
        else:
            call = await self._off_the_loop(dialect.decode, body, version.description)
        exchange.allow(version.allowed_s(call.request), exchange.uploaded_at)
        call.request.deadline = exchange.deadline
        return version, call

    async def _answer(
        self,
        dialect: Dialect,
        address: Address,
        version: Version,
        call: Decoded,
        queued: Submitted | None,
    ) -> tuple[Reply, Job | None]:
        if queued and queued.reply:
            return queued.reply, queued.job
        if dialect is V2_GENERATE and version.description.streams:
            stream = await self._engine.open_stream(address, version, call.request)
            outputs = await _only_response(stream)
            return call.reply(Response(outputs, address.name, stream.version)), None
        job = queued.job if queued else None
        version, job, outputs = await self._engine.infer(address, version, call.request, job)
        response = Response(outputs, address.name, version.spec.version)
        if not is_large(outputs):
            return call.reply(response), job
        return await self._off_the_loop(call.reply, response), job

    async def _relay(
        self,
        stream: Stream,
        call: Decoded,
        exchange: Exchange,
        events: EventStream,
        identity: bytes,
    ) -> int:
        """Return the status to count: that of the last failure, if the model sent any."""
        status, name = 200, exchange.awaited
        with contextlib.closing(stream):
            await events.begin()
            while (outcome := await stream.get()) is not None:
                exchange.allow(exchange.allowed_s, monotonic())
                if isinstance(outcome, Fault):
                    status, message = self._explain(outcome, name, identity)
                    await events.send_error(message)
                else:
                    await events.send(call.reply(Response(outcome, name, stream.version)).json)
                exchange.allow(exchange.allowed_s, monotonic())  # A slow reader took that time.
        events.is_complete = True
        return status

    async def _off_the_loop(self, work: Callable[..., T], *arguments: Any) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._codec_thread, work, *arguments)

    def _explain(self, error: Exception, name: str, identity: bytes) -> tuple[int, str]:
        request = identity.decode()
        if not isinstance(error, Fault):
            log.error("a request failed", exc_info=error, extra=fields(request_id=request))
            return 500, str(InternalError())
        if isinstance(error, ModelFailure):
            log.error("%s", str(error), extra=fields(request_id=request, trace=error.trace))
            if self._engine.settings.hide_model_errors:
                return 500, f"model {quote(name)} failed; see request {request} in the log"
        return status_of(error), str(error)


async def _only_response(stream: Stream) -> Tensors:
    with contextlib.closing(stream):
        outcomes = [await stream.get(), await stream.get()]
    for outcome in outcomes:
        if isinstance(outcome, Fault):
            raise copy.copy(outcome)
    if not isinstance(outcomes[0], dict) or outcomes[1] is not None:
        sent = "none" if outcomes[0] is None else "more"
        raise InvalidInput(
            f"generate needs one response, but the model sent {sent}; use generate_stream"
        )
    return outcomes[0]


def is_large(outputs: Tensors) -> bool:
    count = 0
    for array in outputs.values():
        count += array.size
    return count >= _LARGE_REPLY_ELEMENTS
