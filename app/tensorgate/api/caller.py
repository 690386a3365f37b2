"""What a transport tells the API about a call: who makes it, and in which protocol."""

import itertools
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from tensorgate.contract import Description
from tensorgate.protocols.base import Decoded

In = TypeVar("In")
Out = TypeVar("Out")

Headers: TypeAlias = Mapping[bytes, bytes]
"""A request's headers or metadata, by their names in lower case."""

REQUEST_ID_HEADER = b"x-request-id"
TRUNCATED_HEADER = b"x-truncated-inputs"
ROUTING_KEY_HEADER = b"x-routing-key"
VERSION_HEADER = b"x-model-version"
TIMING_HEADER = b"server-timing"
"""In a reply, the times. In a request, with any value, it asks for them."""

GRPC = "grpc"
"""The scheme of every gRPC caller."""

_ACCEPTABLE_ID = re.compile(rb"[\x21-\x7e]{1,128}")
_ID_PREFIX = secrets.token_hex(4).encode()
_id_numbers = itertools.count(1)


@dataclass(frozen=True, slots=True)
class Endpoint(Generic[In, Out]):
    """One kind of inference call, such as v2's `infer`. It takes an `In` and gives an `Out`."""

    decode: Callable[[In, Description], Decoded[Out]]
    """May run on any thread, as may the `reply` of what it returns."""

    protocol: str = ""
    verb: str = ""
    stream_advice: str = ""
    """How to call a model that streams, with {name} for its name. If this is empty, such a
    model may answer with exactly one response."""

    weight: int = 1
    """How many times as long as JSON tensors its messages take to decode and encode."""

    variant_for: "Callable[[bytes, bytes], Endpoint[In, Out]] | None" = None
    """Chooses the endpoint that takes a request, by its Content-Type and Accept headers."""

    needs_task: bool = False
    """Whether `try_submit` must leave its calls to `result`."""


class Caller:
    """Who makes a call from outside the process, as far as is known before its body."""

    __slots__ = (
        "client",
        "headers",
        "path",
        "request_id",
        "route",
        "scheme",
        "timing",
        "truncated",
        "version",
    )

    def __init__(
        self, headers: Headers, client: str | None, scheme: str, path: str, route: str
    ) -> None:
        """`route` is the pattern that `path` matched."""
        self.headers = headers
        self.client = client
        self.scheme = scheme
        self.path = path
        self.route = route
        self.request_id = request_id(headers)
        self.truncated = 0
        """How many of its texts the model has cut."""

        self.version: int | None = None
        """The version that its request was routed to."""

        self.timing = b""

    def another(self) -> "Caller":
        """The same caller and request id, for one more call."""
        caller = Caller(self.headers, self.client, self.scheme, self.path, self.route)
        caller.request_id = self.request_id
        return caller

    def reply_headers(self) -> list[tuple[bytes, bytes]]:
        """The headers, or trailing metadata, that any reply to this caller gets."""
        headers = [(REQUEST_ID_HEADER, self.request_id)]
        if self.version is not None:
            headers.append((VERSION_HEADER, b"%d" % self.version))
        if self.truncated:
            headers.append((TRUNCATED_HEADER, b"%d" % self.truncated))
        if self.timing:
            headers.append((TIMING_HEADER, self.timing))
        return headers

    @property
    def method(self) -> str:
        """For the access log."""
        return "GRPC" if self.scheme == GRPC else "POST"


def request_id(headers: Headers) -> bytes:
    """The id that ties a reply to its lines in the log: the caller's own, if it is plain text."""
    if REQUEST_ID_HEADER in headers and _ACCEPTABLE_ID.fullmatch(headers[REQUEST_ID_HEADER]):
        return headers[REQUEST_ID_HEADER]
    return b"%b-%x" % (_ID_PREFIX, next(_id_numbers))
