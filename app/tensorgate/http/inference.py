"""The one handler of every inference route, from the request's first byte to the reply's last."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

from starlette.types import Receive, Scope, Send

from tensorgate.errors import Fault, ModelFailure
from tensorgate.http import compression, tracing
from tensorgate.http.errors import InternalError, error_response, status_of
from tensorgate.http.exchanges import Exchange, Exchanges
from tensorgate.http.request_id import HEADER as REQUEST_ID_HEADER
from tensorgate.http.request_id import request_id
from tensorgate.http.upload import JSON_LENGTH_HEADER, Uploads
from tensorgate.inference import Address, Tensors
from tensorgate.logs import fields
from tensorgate.protocols import tf_examples, tf_predict, v2_infer
from tensorgate.protocols.wire import Decoder, Reply
from tensorgate.serving.job_queue import Job
from tensorgate.serving.service import Service
from tensorgate.wording import quote

T = TypeVar("T")
Headers = list[tuple[bytes, bytes]]
Parts = list[bytes | memoryview]

log = logging.getLogger("tensorgate")

_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")
_SLICE = 1 << 20
# Past these, the codec takes long enough that probes and other requests should get turns.
_LARGE_BODY = 8 << 20
_LARGE_REPLY_ELEMENTS = 1 << 20


@dataclass(frozen=True, slots=True)
class Dialect:
    protocol: str
    verb: str
    decode: Decoder


V2_INFER = Dialect("v2", "infer", v2_infer.decode)
TF_PREDICT = Dialect("tfserving", "predict", tf_predict.decode)
TF_CLASSIFY = Dialect("tfserving", "classify", tf_examples.decode)
TF_REGRESS = Dialect("tfserving", "regress", tf_examples.decode)


class Inference:
    def __init__(self, service: Service) -> None:
        self.exchanges = Exchanges(service)
        self._service = service
        self._uploads = Uploads(service.settings, self.exchanges)
        self._tracer = tracing.Tracer() if tracing.is_wanted(service.settings.tracing) else None
        # One thread, because parsing a large body takes several times its size in memory.
        self._codec_thread = ThreadPoolExecutor(1, "codec")

    async def handle(
        self, dialect: Dialect, address: Address | Fault, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """`address` is a fault if the path names no model, so that this too is counted."""
        headers = dict(scope["headers"])
        identity = request_id(scope, headers)
        name = "" if isinstance(address, Fault) else address.name
        exchange = self.exchanges.open(receive)
        status, job = 200, None
        try:
            if isinstance(address, Fault):
                raise address
            reply, job = await self._answer(dialect, address, exchange, headers)
            reply_headers, parts = _frame(reply)
            if b"accept-encoding" in headers and dialect is V2_INFER:
                parts = await _compressed(parts, reply_headers, headers[b"accept-encoding"])
        except (Exception, asyncio.CancelledError) as error:
            cause = error if isinstance(error, Exception) else exchange.take_interruption()
            if cause is None:
                raise
            status, message = self._explain(cause, name, identity.decode())
            response = error_response(status, message)
            reply_headers = [x for x in response.raw_headers if x[0] != b"content-length"]
            parts = [response.body]
            del cause  # Its traceback holds this frame, and with it the whole body.
        finally:
            self.exchanges.close(exchange)

        now = monotonic()
        metrics = self._service.metrics_for(name)
        metrics.requests[dialect.protocol, status] += 1
        metrics.request_time.observe(now - exchange.started_at)
        if job:
            metrics.codec_time.observe(job.queued_at - exchange.uploaded_at + now - job.ended_at)
        if self._tracer:
            self._trace(self._tracer, dialect, name, identity, headers, exchange, job, status)
        del job

        size = sum(map(len, parts))
        reply_headers += ((b"content-length", b"%d" % size), (REQUEST_ID_HEADER, identity))
        await send({"type": "http.response.start", "status": status, "headers": reply_headers})
        if size <= _SLICE:
            await send({"type": "http.response.body", "body": b"".join(parts)})
        else:
            await _send_in_slices(parts, send)

    async def _answer(
        self, dialect: Dialect, address: Address, exchange: Exchange, headers: dict[bytes, bytes]
    ) -> tuple[Reply, Job]:
        body = await self._uploads.read(exchange, headers)
        version = self._service.find(address)
        version.check_room()  # Under overload, refuse before paying for the decoding.
        exchange.awaited, exchange.uploaded_at = address.name, monotonic()
        exchange.deadline = exchange.uploaded_at + version.timeout_s
        if exchange.held < _LARGE_BODY:
            call = dialect.decode(body, version.description)
        else:
            call = await self._off_the_loop(dialect.decode, body, version.description)
        del body
        request = call.request
        if request.timeout_s:
            exchange.deadline = min(exchange.deadline, exchange.uploaded_at + request.timeout_s)

        version, job, outputs = await self._service.infer(
            address, version, request, exchange.deadline
        )
        if _element_count(outputs) < _LARGE_REPLY_ELEMENTS:
            return call.reply(outputs, address.name, version.load.version), job
        return await self._off_the_loop(
            call.reply, outputs, address.name, version.load.version
        ), job

    async def _off_the_loop(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(
            self._codec_thread, work, *arguments
        )

    def _explain(self, error: Exception, name: str, identity: str) -> tuple[int, str]:
        if not isinstance(error, Fault):
            log.error("a request failed", exc_info=error, extra=fields(request_id=identity))
            return 500, str(InternalError())
        if isinstance(error, ModelFailure):
            log.error("%s", str(error), extra=fields(request_id=identity, trace=error.trace))
            if self._service.settings.hide_model_errors:
                return 500, f"model {quote(name)} failed; see request {identity} in the log"
        return status_of(error), str(error)

    def _trace(
        self,
        tracer: tracing.Tracer,
        dialect: Dialect,
        name: str,
        identity: bytes,
        headers: dict[bytes, bytes],
        exchange: Exchange,
        job: Job | None,
        status: int,
    ) -> None:
        now = monotonic()
        name = name if name in self._service.table.views else ""
        stages = []
        if job:
            stages = [
                tracing.Span("decode", exchange.uploaded_at, job.queued_at),
                tracing.Span("queue", job.queued_at, job.started_at),
                tracing.Span("model", job.started_at, job.ended_at),
                tracing.Span("encode", job.ended_at, now),
            ]
        whole = tracing.Span(f"{dialect.verb} {name}".strip(), exchange.started_at, now)
        attributes = {"tensorgate.model": name, "tensorgate.request_id": identity.decode()}
        tracer.record(headers, whole, stages, status, attributes)


def _element_count(outputs: Tensors) -> int:
    count = 0
    for array in outputs.values():
        count += array.size
    return count


def _frame(reply: Reply) -> tuple[Headers, Parts]:
    if not reply.binary:
        return [_JSON], [reply.json]
    return [_BINARY, (JSON_LENGTH_HEADER, b"%d" % len(reply.json))], [reply.json, *reply.binary]


async def _compressed(parts: Parts, headers: Headers, accept_encoding: bytes) -> Parts:
    coding = compression.reply_coding(accept_encoding)
    if coding is None:
        return parts
    headers.append((b"content-encoding", coding.encode()))
    return await compression.compress(parts, coding)


async def _send_in_slices(parts: Parts, send: Send) -> None:
    """One write would copy the whole reply once more, and under TLS hide a stalled reader."""
    for part in parts:
        for start in range(0, len(part), _SLICE):
            body = bytes(part[start : start + _SLICE])
            await send({"type": "http.response.body", "body": body, "more_body": True})
    await send({"type": "http.response.body", "body": b""})
