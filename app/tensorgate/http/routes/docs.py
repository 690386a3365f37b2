"""`/docs`, with Swagger UI's files taken from a package so that it works offline."""

from importlib.resources import files
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html

from tensorgate.errors import NotFound

_ASSETS = {
    "swagger-ui-bundle.js": "text/javascript",
    "swagger-ui.css": "text/css",
    "favicon-32x32.png": "image/png",
}


def add_routes(router: APIRouter) -> None:
    @router.get("/docs", include_in_schema=False)
    async def page(request: Request) -> Response:
        prefix = quote(request.scope.get("root_path", ""))
        script, style, icon = (f"{prefix}/docs/{name}" for name in _ASSETS)
        return get_swagger_ui_html(
            openapi_url=f"{prefix}/openapi.json",
            title="Tensorgate",
            swagger_js_url=script,
            swagger_css_url=style,
            swagger_favicon_url=icon,
            swagger_ui_parameters={"validatorUrl": None},
        )

    @router.get("/docs/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        if name not in _ASSETS:
            raise NotFound("the docs have no such file")
        content = files("fastapi_swagger.resources").joinpath(name).read_bytes()
        return Response(content, media_type=_ASSETS[name])
