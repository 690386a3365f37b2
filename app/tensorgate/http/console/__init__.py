"""The web console at `/ui`: static files, which are open, and two private documents."""

import asyncio
from functools import cache
from pathlib import Path
from string import Template

from fastapi import APIRouter, Request, Response

from tensorgate.api.models import ModelsApi
from tensorgate.errors import NotFound
from tensorgate.http.console.model import describe_model
from tensorgate.http.console.state import describe_state
from tensorgate.http.inference.table import address_of
from tensorgate.http.routes.openapi import json_response

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_FILE_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # Or an upgrade could mix old modules with new ones.
}


def add_routes(router: APIRouter, models: ModelsApi) -> None:
    # The page's links are relative, since a proxy may serve it under a path that we never see.
    @router.api_route("/ui", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return _page(static="ui/static")

    @router.api_route("/ui/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page_as_folder() -> Response:
        return _page(static="static")

    @router.get("/ui/static/{name:path}", include_in_schema=False)
    async def asset(name: str) -> Response:
        if name not in _assets():
            raise NotFound("the console has no such file")
        media_type = _MEDIA_TYPES[Path(name).suffix]
        return Response(_assets()[name], headers=_FILE_HEADERS, media_type=media_type)

    @router.get("/ui/api/state", include_in_schema=False)
    async def state(model: str = "", search: str = "") -> Response:
        return _private(await describe_state(models, model, search))

    @router.get("/ui/api/model", include_in_schema=False)
    async def model(request: Request) -> Response:
        query = request.query_params
        address = address_of(query.get("name", ""), query.get("version"))
        version = models.describe(address)
        chosen = version.description, version.config, query.get("signature", "")
        # The example for a large tensor takes a while to write.
        return _private(await asyncio.to_thread(describe_model, address, *chosen))


def _page(static: str) -> Response:
    text = Template((_STATIC / "index.html").read_text("utf-8")).substitute(static=static)
    return Response(text, headers=_FILE_HEADERS, media_type="text/html")


@cache
def _assets() -> dict[str, bytes]:
    found = [file for file in _STATIC.rglob("*") if file.suffix in _MEDIA_TYPES]
    return {file.relative_to(_STATIC).as_posix(): file.read_bytes() for file in found}


def _private(document: object) -> Response:
    response = json_response(document)
    response.headers["cache-control"] = "no-store"
    return response
