"""The fast path for small inference requests that go well and end soon.

A task, ASGI's messages and the coroutines between them cost such a request more than its own work,
so here it passes from the parser to the queue, and from there to the socket, in plain calls.

A request that is unusual, wrong, failed or slow is handed over, as far
as it has got, to `Inference.handle`, which words every error and keeps every deadline.
"""

import asyncio
from functools import lru_cache
from time import monotonic

from tensorgate.api.auth import Keys
from tensorgate.api.observer import RequestObserver
from tensorgate.contract import Address, Outcome, Response
from tensorgate.engine.engine import Engine
from tensorgate.http.inference.body import JSON_LENGTH_HEADER, BodyParts, read_json_length
from tensorgate.http.inference.compression import reply_coding
from tensorgate.http.inference.handler import STARTED_AT, SUBMITTED, Dialect, Submitted, is_large
from tensorgate.http.request_id import choose_id
from tensorgate.http.shortcut import LONGEST_PATH, match_route
from tensorgate.http.wire.cycle import Cycle
from tensorgate.protocols.base import Body, Reply

_LONGEST_BODY = 256 << 10
_PATIENCE_S = 0.1
_SHORT_TIMEOUT_S = 3 * _PATIENCE_S  # It might run out before the handler has the request.
_UNUSUAL_HEADERS = frozenset((b"content-encoding", b"expect", b"origin", b"transfer-encoding"))
_JSON = b"content-type: application/json"
_BINARY = b"content-type: application/octet-stream\r\n" + JSON_LENGTH_HEADER + b": %d"


@lru_cache(maxsize=4096)
def _route(url: bytes) -> tuple[Dialect, Address] | None:
    is_plain = url.isascii() and not any(mark in url for mark in b"%?#")
    return match_route(url.decode()) if is_plain else None


class FastPath:
    """The event loop owns all of this."""

    def __init__(self, engine: Engine, keys: Keys, observer: RequestObserver) -> None:
        settings = engine.settings
        self.engine = engine
        self.keys = keys if settings.has_api_keys else None
        self.observer = observer
        self.held_limit = int(settings.max_held_size)
        self.requests: set[FastRequest] = set()
        self._longest_body = min(_LONGEST_BODY, settings.max_json_size, settings.max_body_size)
        self._is_sweeping = False

    def admit(self, cycle: Cycle, url: bytes) -> "FastRequest | None":
        """`cycle` is a POST on a connection that stays open, and its head has just come."""
        route = _route(url) if len(url) <= LONGEST_PATH else None
        headers = dict(cycle.headers)
        if (
            route is None
            or not _UNUSUAL_HEADERS.isdisjoint(headers)
            or int(headers.get(b"content-length", 0)) > self._longest_body
            or (b"accept-encoding" in headers and reply_coding(headers[b"accept-encoding"]))
        ):
            return None
        self.requests.add(fast := FastRequest(self, cycle, route, headers))
        if not self._is_sweeping:
            self._is_sweeping = True
            asyncio.get_running_loop().call_later(_PATIENCE_S, self._sweep)
        return fast

    def _sweep(self) -> None:
        long_ago = monotonic() - _PATIENCE_S
        for fast in [fast for fast in self.requests if fast.started_at < long_ago]:
            fast.hand_over()
        self._is_sweeping = bool(self.requests)
        if self._is_sweeping:
            asyncio.get_running_loop().call_later(_PATIENCE_S, self._sweep)


class FastRequest:
    """One request in the fast path."""

    __slots__ = ("_cycle", "_headers", "_path", "_route", "_submitted", "started_at")

    def __init__(
        self,
        path: FastPath,
        cycle: Cycle,
        route: tuple[Dialect, Address],
        headers: dict[bytes, bytes],
    ) -> None:
        self.started_at = monotonic()
        self._path = path
        self._cycle = cycle
        self._route = route
        self._headers = headers
        self._submitted: Submitted | None = None

    def submit(self, data: bytes) -> None:
        """Nothing has happened yet if this fails, so the handler can find the same fault."""
        if not self._cycle.fast:  # It was handed over meanwhile.
            return
        try:
            self._submitted = submitted = self._decode_and_queue(data)
        except Exception:
            self.hand_over()
            return
        self._path.engine.held_bytes += submitted.size
        submitted.job.future.add_done_callback(self._answer)
        if submitted.allowed_s < _SHORT_TIMEOUT_S:
            self.hand_over()

    def _decode_and_queue(self, data: bytes) -> Submitted:
        path, headers, (dialect, address) = self._path, self._headers, self._route
        if path.keys:
            path.keys.check_caller({"headers": self._cycle.headers})
        version = path.engine.find(address)
        version.check_room()
        is_unusual = version.is_closed or version.sequences or version.description.streams
        if is_unusual or path.engine.held_bytes + len(data) > path.held_limit:
            raise _NeedsHandler
        uploaded_at = monotonic()
        if JSON_LENGTH_HEADER in headers:
            parts = BodyParts(read_json_length(headers[JSON_LENGTH_HEADER]))
            parts.add(data)
            body = parts.body()
        else:
            body = Body(data)
        call = dialect.decode(body, version.description)
        request, allowed_s = call.request, version.allowed_s(call.request)
        request.deadline = uploaded_at + allowed_s
        return Submitted(version, call, version.submit(request), uploaded_at, allowed_s, len(data))

    def _answer(self, future: "asyncio.Future[Outcome | None]") -> None:
        submitted, path, (dialect, address) = self._submitted, self._path, self._route
        if submitted is None:  # It was handed over.
            return
        reply = None
        try:
            outputs = future.result()
            if type(outputs) is not dict or is_large(outputs):
                raise _NeedsHandler
            response = Response(outputs, address.name, submitted.version.spec.version)
            reply = submitted.call.reply(response)
            ended_at = monotonic()
            self._send(reply)
        except Exception:
            submitted.reply = reply
            self.hand_over()
            return
        self._leave()
        times = self.started_at, submitted.uploaded_at, ended_at
        path.observer.record(
            dialect.protocol, dialect.verb, address.name, 200, times, submitted.job
        )

    def _send(self, reply: Reply) -> None:
        kind, body = _JSON, reply.json
        if reply.binary:
            kind, body = _BINARY % len(body), b"".join((body, *reply.binary))
        identity = choose_id(self._headers)
        headers = b"%b\r\ncontent-length: %d\r\nx-request-id: %b" % (kind, len(body), identity)
        if not self._cycle.reply_at_once(headers, body):
            raise _NeedsHandler

    def hand_over(self) -> None:
        submitted = self._submitted
        self._leave()
        progress = {STARTED_AT: self.started_at, SUBMITTED: submitted}
        self._cycle.leave_fast_path(progress, is_body_used=submitted is not None)

    def _leave(self) -> None:
        self._path.requests.remove(self)
        if self._submitted:
            self._path.engine.held_bytes -= self._submitted.size
            self._submitted = None


class _NeedsHandler(Exception):
    """Only the handler can go on from here."""
