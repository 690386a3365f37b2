"""Declares a route on FastAPI together with its OpenAPI description."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorgate.contract import Address
from tensorgate.http.inference.handler import InferenceHandler
from tensorgate.http.inference.table import Route, RouteMatch, address_of
from tensorgate.http.routes.schemas import Schema, ref

Handler = Callable[[Request], Awaitable[Response]]

# The examples run against `tensorgate serve --demo`.
_PATH_EXAMPLES = {"name": "iris", "version": "1", "label": "stable", "region": "inputs"}


@dataclass(frozen=True, slots=True)
class Routes:
    """Declares routes under one heading of the OpenAPI document."""

    router: APIRouter
    tag: str
    are_listed: bool = True
    error: str = "Error"
    """The schema of their error body."""

    def add_inference(
        self, route: Route, handler: InferenceHandler, summary: str, **details: Any
    ) -> None:
        """`details` are as for `add`. `InferenceRouter` takes these requests before FastAPI sees
        them, unless a program has copied the routes into an app of its own."""

        async def run(request: Request) -> Response:
            match = RouteMatch(route, request.scope["route"].path, request.path_params)
            return AsgiResponse(partial(handler.handle, match))

        self.add("POST", route.paths, summary, **details)(run)

    def add(
        self,
        method: str,
        paths: Sequence[str],
        summary: str,
        *,
        reply: str | Mapping[str, Schema] | None = None,
        body: str | Mapping[str, Schema] | None = None,
        examples: Mapping[str, object] | None = None,
        headers: Sequence[Schema] = (),
    ) -> Callable[[Handler], Handler]:
        """`reply` and `body` name a JSON schema, or give a schema for each media type."""

        error = {"content": _content(self.error)}

        def declare(endpoint: Handler) -> Handler:
            for path in paths:
                extra: dict[str, Any] = {"parameters": [*_path_parameters(path), *headers]}
                if body:
                    content = _content(body)
                    content["application/json"]["examples"] = {
                        title: {"value": value} for title, value in (examples or {}).items()
                    }
                    extra["requestBody"] = {"content": content, "required": True}
                self.router.add_api_route(
                    path,
                    endpoint,
                    methods=[method],
                    summary=summary,
                    tags=[self.tag],
                    include_in_schema=self.are_listed,
                    operation_id="_".join([method.lower(), *re.findall(r"\w+", path)]),
                    response_class=Response,
                    responses={
                        200: {"description": "Success", "content": _content(reply or {})},
                        "4XX": {"description": "The request is at fault", **error},
                        "5XX": {"description": "The model failed, or is busy or slow", **error},
                    },
                    openapi_extra=extra,
                )
            return endpoint

        return declare


def _content(schemas: str | Mapping[str, Schema]) -> dict[str, Any]:
    if isinstance(schemas, str):
        schemas = {"application/json": ref(schemas)}
    return {media_type: {"schema": schema} for media_type, schema in schemas.items()}


def _path_parameters(path: str) -> list[Schema]:
    return [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": {"type": "string"},
            "example": _PATH_EXAMPLES[name],
        }
        for name in re.findall(r"{(\w+)", path)
    ]


def address_in(request: Request) -> Address:
    return address_of(**request.path_params)


def json_response(document: object, status: int = 200) -> Response:
    return Response(orjson.dumps(document), status, media_type="application/json")


class AsgiResponse(Response):
    """Gives the whole exchange to an ASGI app, so that uploads and replies still stream."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
