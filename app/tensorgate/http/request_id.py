"""The id that ties a reply to its lines in the log."""

import itertools
import re
import secrets
from collections.abc import Mapping

from starlette.types import Scope

HEADER = b"x-request-id"

_KEY = "tensorgate.request_id"
_ACCEPTABLE = re.compile(rb"[\x21-\x7e]{1,128}")
_PREFIX = secrets.token_hex(4).encode()
_serials = itertools.count(1)


def request_id(scope: Scope, headers: Mapping[bytes, bytes]) -> bytes:
    """The same one, whichever layer asks."""
    value: bytes | None = scope.get(_KEY)
    if value is None:
        value = scope[_KEY] = choose_id(headers)
    return value


def choose_id(headers: Mapping[bytes, bytes]) -> bytes:
    """The caller's X-Request-ID if it is plain text, and otherwise a new id."""
    if HEADER in headers and _ACCEPTABLE.fullmatch(headers[HEADER]):
        return headers[HEADER]
    return b"%b-%x" % (_PREFIX, next(_serials))
