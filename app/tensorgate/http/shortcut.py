"""Takes the usual inference paths straight to their handler.

FastAPI's routing costs more than all the rest of a small request. Whatever does not match here
goes through it, to the same handler.
"""

import re
from functools import lru_cache

from starlette.types import ASGIApp, Receive, Scope, Send

from tensorgate.contract import Address
from tensorgate.http.inference.handler import TF_PREDICT, V2_INFER, Dialect, Inference
from tensorgate.http.routes.table import address_of, local_path, with_fixed_words_lowered

LONGEST_PATH = 300
_ROUTES = (
    (V2_INFER, re.compile(r"/v2/models/([^/]+)(?:/versions/([0-9]{1,20}))?/infer")),
    (TF_PREDICT, re.compile(r"/v1/models/([^/]+)(?:/versions/([0-9]{1,20}))?:predict")),
)


@lru_cache(maxsize=4096)
def match_route(path: str) -> tuple[Dialect, Address] | None:
    for dialect, pattern in _ROUTES:
        if match := pattern.fullmatch(path):
            return dialect, address_of(*match.groups())
    return None


class Shortcut:
    def __init__(self, app: ASGIApp, inference: Inference) -> None:
        self._app = app
        self._inference = inference

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = local_path(scope) if scope.get("root_path") else scope["path"]
            is_candidate = scope["method"] == "POST" and len(path) <= LONGEST_PATH
            if is_candidate and (route := match_route(path)):
                await self._inference.handle(*route, scope, receive, send)
                return
            prefix = scope["path"].removesuffix(path)
            scope["path"] = prefix + with_fixed_words_lowered(path)
        await self._app(scope, receive, send)
