"""`/docs`, with Swagger UI's files taken from a package so that it works offline."""

from importlib.resources import files

from fastapi import APIRouter, Response

from tensorgate.errors import NotFound

# Its links are relative, since a proxy may serve it under a path that we never see.
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Tensorgate API</title>
<link rel="icon" href="docs/favicon-32x32.png">
<link rel="stylesheet" href="docs/swagger-ui.css">
<nav class="swagger-ui"><p class="wrapper"><a href="ui">Console</a> ·
<a href="openapi.json">openapi.json</a></p></nav>
<div id="swagger-ui"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script type="module" src="docs/docs.js"></script>
</html>
"""
_SWAGGER = files("fastapi_swagger.resources")
_CONSOLE = files("tensorgate.http") / "console" / "static"
_ASSETS = {
    "swagger-ui-bundle.js": (_SWAGGER, "text/javascript"),
    "swagger-ui.css": (_SWAGGER, "text/css"),
    "favicon-32x32.png": (_SWAGGER, "image/png"),
    "docs.js": (_CONSOLE, "text/javascript"),
    "json.js": (_CONSOLE, "text/javascript"),
}


def add_routes(router: APIRouter) -> None:
    @router.get("/docs", include_in_schema=False)
    async def page() -> Response:
        return Response(_PAGE, media_type="text/html")

    @router.get("/docs/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        if name not in _ASSETS:
            raise NotFound("the docs have no such file")
        folder, media_type = _ASSETS[name]
        return Response((folder / name).read_bytes(), media_type=media_type)
