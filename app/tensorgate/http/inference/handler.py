"""Answers an inference request over ASGI: one that is new, or one that the fast path has begun."""

import asyncio
import contextlib
import copy
from typing import Any, TypeAlias

from starlette.types import Receive, Scope, Send

from tensorgate.api.api import Api
from tensorgate.api.call.call import Call
from tensorgate.api.caller import Caller
from tensorgate.api.in_flight import SWEEP_EVERY_S
from tensorgate.contract import Address
from tensorgate.errors import Fault, HungUp, InvalidInput, NotFound
from tensorgate.http.inference.body import BodyReader
from tensorgate.http.inference.response import Responder, compressed, frame
from tensorgate.http.inference.table import RouteMatch
from tensorgate.protocols.base import Body, Reply
from tensorgate.protocols.openai.members import refusal
from tensorgate.protocols.openai.query import Query
from tensorgate.runtimes.text.signatures import TEXT_SIGNATURE
from tensorgate.util.text import listing

HttpCall: TypeAlias = Call[Any, Reply]

BEGUN_CALL = "tensorgate.call"
"""The key in the scope under which the fast path hands over its call."""

OBSERVED = "tensorgate.observed"
"""A key in the scope of a request that the API writes to the access log itself."""


class InferenceHandler:
    """Moves one call's bytes between ASGI and the API, and writes its errors."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._bodies = BodyReader(api.settings)

    async def handle(self, match: RouteMatch, scope: Scope, receive: Receive, send: Send) -> None:
        scope[OBSERVED] = True
        call: HttpCall = scope.pop(BEGUN_CALL, None) or self._begin(match, scope)
        assert call.caller
        headers, route = call.caller.headers, match.route
        responder = Responder(scope, send, call.caller, route.query is not None)
        hang_ups = _HangUpListener(call, receive)
        error = query = None
        try:
            with call, contextlib.closing(hang_ups):
                if route.query:
                    body = await self._bodies.read(call, headers, scope, receive)
                    query = await self._accept_query(call, route.query, body)
                    del body
                elif not call.accepted_at:
                    address = match.address or self._only_model()
                    call.accept(address, await self._bodies.read(call, headers, scope, receive))
                elif (await receive())["type"] == "http.disconnect":  # Or it is the body's end.
                    raise HungUp("the caller left")
                call.remind_at, call.reminder = call.accepted_at + SWEEP_EVERY_S, hang_ups.start
                if route.streams:
                    await _relay(call, responder)
                elif query and query.streams:
                    error = await _relay_chunks(call, responder, query)
                else:
                    reply_headers, parts = frame(await call.result())
                    if route.compresses and b"accept-encoding" in headers:
                        parts = await compressed(parts, reply_headers, headers)
                    hang_ups.close()
                    call.begin_sending(sum(map(len, parts)))
                    await responder.send_whole(200, reply_headers, parts)
        except Fault as fault:
            error = copy.copy(fault)  # The traceback holds the whole body.
        await responder.end(error)

    def _begin(self, match: RouteMatch, scope: Scope) -> HttpCall:
        client = (scope.get("client") or [None])[0]
        scheme = scope.get("scheme", "http")
        caller = Caller(dict(scope["headers"]), client, scheme, scope["path"], match.pattern)
        return self._api.inference.begin(
            match.route.endpoint, caller, match.parameters.get("name", "")
        )

    async def _accept_query(self, call: HttpCall, kind: type[Query], body: Body) -> Query:
        query = await self._api.inference.codec.run(call.held, kind.read, body)
        query.model = self._api.models.served_name(query.model) or self._only_model_for(query)
        call.accept(Address(query.model), query)
        return query

    def _only_model_for(self, query: Query) -> str:
        models = self._api.models
        names = models.names_that(query.task.find, must_be_all=True)
        # A model that failed to take text will refuse the query, and say why.
        names = names or models.names_that(lambda x: TEXT_SIGNATURE in x.unusable)[:1]
        if not names:
            raise NotFound(f"no served model answers this route, which needs {query.needs()}")
        if len(names) > 1:
            raise refusal("model", f"is required, as several answer this route: {listing(names)}")
        return names[0]

    def _only_model(self) -> Address:
        names = self._api.models.served_names(must_be_all=True)
        if len(names) != 1:
            raise InvalidInput(
                f"name the model, as in /v1/models/NAME:predict; the server has {listing(names)}"
            )
        return Address(names[0])


async def _relay(call: HttpCall, responder: Responder) -> None:
    with contextlib.closing(await call.open_stream()) as stream:
        await responder.begin_events()
        while (reply := await call.next_reply(stream)) is not None:
            await responder.send_event(reply)


async def _relay_chunks(call: HttpCall, responder: Responder, query: Query) -> Fault | None:
    """The 200 waits for the model's first response, so that a refusal keeps its own status."""
    with contextlib.closing(await call.open_stream()) as stream:
        reply = await call.next_reply(stream)
        if not isinstance(reply, Fault):
            await responder.begin_events()
        while isinstance(reply, Reply):
            await responder.send_event(reply)
            reply = await call.next_reply(stream)
    if reply is None:
        for event in query.last_events():
            await responder.send_event(event)
    return reply


class _HangUpListener:
    """Interrupts a call whose caller leaves. It costs a task, so only calls that last start it."""

    __slots__ = ("_call", "_receive", "_task")

    def __init__(self, call: HttpCall, receive: Receive) -> None:
        self._call, self._receive = call, receive
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._listen())

    def close(self) -> None:
        self._call.reminder = None
        if self._task:
            self._task.cancel()
            self._task = None  # Its traceback points back here, and the cycle would hold the call.

    async def _listen(self) -> None:
        if (await self._receive())["type"] == "http.disconnect":
            self._call.interrupt(HungUp("the caller left"))
