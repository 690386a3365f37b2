"""The fast path: inference requests that succeed soon, with no task and no ASGI.

A task, ASGI's messages and the coroutines between them cost such a request more than its own work.
So here it passes from the parser to the queue, and from there to the socket, in plain calls.

The fast path never writes an error response. It hands a call that is unusual, failed or slow to
`InferenceHandler.handle`, which goes on with the same `Call`. The event loop owns all of this.
"""

from functools import lru_cache

from tensorgate.api.api import Api
from tensorgate.api.caller import TIMING_HEADER, Caller
from tensorgate.api.codec_scheduler import LARGE_WORK
from tensorgate.contract import Address
from tensorgate.errors import Fault
from tensorgate.http.inference.body import JSON_LENGTH_HEADER, BodyParts
from tensorgate.http.inference.compression import reply_coding
from tensorgate.http.inference.handler import BEGUN_CALL, HttpCall
from tensorgate.http.inference.table import LONGEST_CACHED_PATH, Route, match_route
from tensorgate.http.wire.cycle import Cycle
from tensorgate.protocols.base import Body
from tensorgate.telemetry.metrics import FAST_REQUESTS

_LONGEST_STAY_S = 0.1
_UNUSUAL_HEADERS = frozenset(
    (b"content-encoding", b"expect", b"origin", b"transfer-encoding", TIMING_HEADER)
)
_HEADERS = b"%b\r\ncontent-length: %d\r\nx-request-id: %b\r\nx-model-version: %d%b"
_JSON = b"content-type: application/json"
_BINARY = b"content-type: application/octet-stream\r\n" + JSON_LENGTH_HEADER + b": %d"


@lru_cache(maxsize=4096)
def _match(url: bytes) -> tuple[Route, Address, str, str] | None:
    """The route, the address, the path and its pattern, if the fast path takes this URL."""
    is_plain = url.isascii() and not any(mark in url for mark in b"%?#")
    match = match_route(url.decode()) if is_plain else None
    if match and match.address and not match.route.streams:
        return match.route, match.address, url.decode(), match.pattern
    return None


class FastPath:
    """Chooses the requests that skip ASGI, and counts those that it answers."""

    def __init__(self, api: Api) -> None:
        settings = api.settings
        self.answered = 0
        # The CORS middleware does nothing else to a request that has no Origin.
        self.extra_headers = b"\r\nvary: Origin" if settings.cors_origins else b""
        self._inference = api.inference
        self._longest_body = min(
            LARGE_WORK, settings.max_json_size, settings.max_body_size, settings.max_held_size
        )
        api.models.export(FAST_REQUESTS, lambda: self.answered)

    def admit(self, cycle: Cycle, url: bytes) -> "FastRequest | None":
        """`cycle` is a POST whose head has just come."""
        match = _match(url) if len(url) <= LONGEST_CACHED_PATH else None
        headers = dict(cycle.headers)
        if (
            match is None
            or not _UNUSUAL_HEADERS.isdisjoint(headers)
            or int(headers.get(b"content-length", b"").lstrip(b"0") or 0) > self._longest_body
        ):
            return None
        route, address, path, pattern = match
        codings = headers.get(b"accept-encoding")
        if codings and route.compresses and reply_coding(codings, headers.get(b"user-agent", b"")):
            return None
        scope = cycle.connection_scope
        caller = Caller(headers, scope["client"][0], scope["scheme"], path, pattern)
        call = self._inference.begin(route.endpoint, caller, address.name)
        return FastRequest(self, cycle, call, caller, address)


class FastRequest:
    """One request on the fast path. Its call is ended here, or by the handler after `hand_over`."""

    __slots__ = ("_address", "_call", "_caller", "_cycle", "_path")

    def __init__(
        self, path: FastPath, cycle: Cycle, call: HttpCall, caller: Caller, address: Address
    ) -> None:
        self._path = path
        self._cycle = cycle
        self._call = call
        self._caller = caller
        self._address = address
        call.remind_at, call.reminder = call.started_at + _LONGEST_STAY_S, self.hand_over

    def hold_body(self) -> None:
        """More of a long body has come."""
        call, cycle = self._call, self._cycle
        if call.interruption:
            self.hand_over()
            return
        try:
            parts = cycle.parts or cycle.collect_body(BodyParts(self._caller.headers))
            call.hold(parts.size - call.held)
        except Fault as fault:
            call.interrupt(fault)

    def submit(self, data: bytes) -> None:
        """The whole body is in. A long one is in the cycle's parts, and then `data` is empty."""
        if not self._cycle.fast:  # It was handed over meanwhile.
            return
        call, headers, parts = self._call, self._caller.headers, self._cycle.parts
        try:
            if call.sample:
                call.sample.add(parts.joined() if parts else data)
                call.sample.save(self._caller.path, headers)
            if not parts and JSON_LENGTH_HEADER in headers:
                parts = BodyParts(headers)
                parts.add(data)
            body = parts.take_body(call.reserve) if parts else Body(data, None, call.reserve)
            call.hold(len(data))
            call.accept(self._address, body)
            if call.try_submit(self._answer):
                return
        except Exception as error:
            call.interrupt(error)
        self.hand_over()

    def _answer(self, _: object) -> None:
        if not self._cycle.fast:
            return
        call, path = self._call, self._path
        try:
            if reply := call.try_reply():
                kind, size = _JSON, len(reply.json)
                if reply.binary:
                    kind, size = _BINARY % size, size + sum(map(len, reply.binary))
                headers = _HEADERS % (
                    kind,
                    size,
                    self._caller.request_id,
                    self._caller.version,
                    path.extra_headers,
                )
                if self._cycle.reply_at_once(headers, [reply.json, *reply.binary], size):
                    path.answered += 1
                    call.finish()
                    return
        except Exception as error:
            call.interrupt(error)
        self.hand_over()

    def hand_over(self) -> None:
        if self._cycle.fast:
            call = self._call
            call.reminder = None
            self._cycle.leave_fast_path({BEGUN_CALL: call}, is_body_used=bool(call.accepted_at))
