"""Errors as HTTP responses."""

import json

from starlette.responses import Response

from tensorgate.api.faults import status_of
from tensorgate.errors import Fault
from tensorgate.protocols.openai import documents

_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    415: {"accept-encoding": "gzip, deflate"},
    503: {"retry-after": "1"},
}


def error_response(
    status: int, message: str, as_openai: bool = False, fault: Fault | None = None
) -> Response:
    message = message.encode(errors="replace").decode()
    error = documents.error(status, message, fault) if as_openai else message
    # No charset in the type: KServe's client shows the text only on an exact match.
    body = json.dumps({"error": error}, ensure_ascii=False)
    return Response(body, status, _HEADERS.get(status), "application/json")


def fault_response(fault: Fault, as_openai: bool = False) -> Response:
    return error_response(status_of(fault), str(fault), as_openai, fault)
