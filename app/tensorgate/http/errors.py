"""The one table from faults to HTTP statuses."""

import json

from starlette.responses import Response

from tensorgate import errors
from tensorgate.errors import Fault, InvalidInput


class UnsupportedEncoding(InvalidInput):
    """The body is compressed in a way that we cannot read."""


_STATUSES: dict[type, int] = {
    errors.InvalidInput: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.UploadTimeout: 408,
    errors.TooLarge: 413,
    UnsupportedEncoding: 415,
    errors.ResourceExhausted: 429,
    errors.HungUp: 499,
    errors.Unsupported: 501,
    errors.Unavailable: 503,
    errors.DeadlineExceeded: 504,
    Fault: 500,
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    415: {"accept-encoding": "gzip, deflate"},
    503: {"retry-after": "1"},
}


def status_of(fault: Fault) -> int:
    return next(_STATUSES[kind] for kind in type(fault).__mro__ if kind in _STATUSES)


def error_response(status: int, message: str) -> Response:
    # No charset in the type: KServe's client shows the text only on an exact match.
    body = json.dumps({"error": message.encode(errors="replace").decode()}, ensure_ascii=False)
    return Response(body, status, _HEADERS.get(status), "application/json")


def fault_response(fault: Fault) -> Response:
    return error_response(status_of(fault), str(fault))
