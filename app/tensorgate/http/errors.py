"""Errors as HTTP responses."""

import json

from starlette.responses import Response

from tensorgate.api.faults import status_of
from tensorgate.errors import Fault

_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    415: {"accept-encoding": "gzip, deflate"},
    503: {"retry-after": "1"},
}


def error_response(status: int, message: str) -> Response:
    # No charset in the type: KServe's client shows the text only on an exact match.
    body = json.dumps({"error": message.encode(errors="replace").decode()}, ensure_ascii=False)
    return Response(body, status, _HEADERS.get(status), "application/json")


def fault_response(fault: Fault) -> Response:
    return error_response(status_of(fault), str(fault))
