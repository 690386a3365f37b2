"""Reads an inference request's body within the size limits."""

from collections.abc import Callable

import numpy as np
from starlette.types import Receive, Scope

from tensorgate.api.call.call import Call
from tensorgate.api.caller import Headers
from tensorgate.config.settings import Settings
from tensorgate.errors import HungUp, InvalidInput, TooLarge
from tensorgate.http.inference.compression import inflater_for
from tensorgate.http.inference.table import local_path
from tensorgate.protocols.base import Body, Reply
from tensorgate.util.text import quote

JSON_LENGTH_HEADER = b"inference-header-content-length"

COLLECT_BODY = "tensorgate.collect_body"
"""In the scope if the server can fill a `BodyParts` itself: its value is `Cycle.collect_body`."""

SHORT_BODY = 32 << 10
"""A body of up to this size gains nothing from being read straight into place."""

_PART_BEFORE_ROOM = 1 / 16
_ALIGNMENT = 16  # That of NumPy's own arrays.


class BodyReader:
    """Reads bodies from ASGI, inflates them, and charges them to their calls."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._body_limit = int(min(settings.max_body_size, settings.max_held_size))
        self._json_limit = int(min(settings.max_json_size, self._body_limit))

    async def read(
        self, call: Call[Body, Reply], headers: Headers, scope: Scope, receive: Receive
    ) -> Body:
        parts = BodyParts(headers)
        inflater = None
        if b"content-encoding" in headers:
            inflater = inflater_for(headers[b"content-encoding"])
        if not inflater:
            self._check_size(parts.promised, parts.json_length)
            if parts.promised > SHORT_BODY and COLLECT_BODY in scope:
                parts = scope[COLLECT_BODY](parts)
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise HungUp("the caller left during the upload")
            chunk = message.get("body", b"")
            if inflater:
                if call.sample:
                    call.sample.add(chunk)
                async for piece in inflater.feed(chunk):
                    self._add(call, parts, piece)
            else:
                self._add(call, parts, chunk)
            if not message.get("more_body"):
                break
            call.note_progress()
        if call.sample:
            if not inflater:
                call.sample.add(parts.joined())
            call.sample.save(local_path(scope), headers)
        if inflater:
            inflater.finish()
        return parts.take_body(call.reserve)

    def _add(self, call: Call[Body, Reply], parts: "BodyParts", chunk: bytes) -> None:
        parts.add(chunk)
        self._check_size(parts.size, parts.json_length)
        call.hold(parts.size - call.held)

    def _check_size(self, size: int, json_length: int | None) -> None:
        limit = self._json_limit if json_length is None else self._body_limit
        if size > limit:
            raise self._too_large(limit, size)
        if json_length and min(json_length, size) > self._json_limit:
            raise self._too_large(self._json_limit, min(json_length, size))

    def _too_large(self, limit: int, size: int) -> TooLarge:
        settings = self._settings
        if limit == settings.max_json_size and size <= self._body_limit:
            subject, setting = "body, not counting binary tensors,", "max_json_size"
        elif self._body_limit == settings.max_body_size:
            subject, setting = "body", "max_body_size"
        else:
            subject, setting = "body", "max_held_size"
        return TooLarge(
            f"the {subject} is past the limit of {getattr(settings, setting).human_readable()} "
            f"({setting}: --{setting.replace('_', '-')} or TENSORGATE_{setting.upper()}); send "
            "less at a time, or send v2 binary tensors, which are smaller than JSON"
        )


def _read_json_length(value: bytes) -> int:
    if not value.isdigit() or len(value) > 20:
        raise InvalidInput(
            "Inference-Header-Content-Length must be the JSON part's length in bytes, "
            f"got {quote(value.decode('latin-1'))}"
        )
    return int(value)


class BodyParts:
    """A body as it arrives: in chunks, or read from the socket into the memory of its arrays."""

    __slots__ = ("_block", "_chunks", "json_length", "promised", "size")

    def __init__(self, headers: Headers) -> None:
        json_length = headers.get(JSON_LENGTH_HEADER)
        self.json_length = None if json_length is None else _read_json_length(json_length)
        promised = headers.get(b"content-length", b"").lstrip(b"0")
        self.promised = int(promised) if promised.isdigit() else 0
        self.size = 0
        self._chunks: list[bytes] = []
        self._block: memoryview | None = None

    def add(self, chunk: bytes) -> None:
        if chunk:
            self._chunks.append(chunk)
            self.size += len(chunk)

    def room(self) -> memoryview | None:
        """Memory for all the rest. Whoever writes to it adds to `size`, and calls `add` no more.

        None until a part has come, so that a promise alone takes no memory.
        """
        if self._block is None:
            if self.size < self.promised * _PART_BEFORE_ROOM:
                return None
            self._block = self._gather(self.promised)
        return self._block[self.size :]

    def _gather(self, length: int) -> memoryview:
        """A writable block that starts with the chunks, and in which the binary part is aligned."""
        padding = -(self.json_length or 0) % _ALIGNMENT
        block, end = np.empty(padding + length, np.uint8).data[padding:], 0
        for chunk in self._chunks:
            start, end = end, end + len(chunk)
            block[start:end] = chunk
        self._chunks = []
        return block

    def joined(self) -> bytes:
        """Once all of it has come: the body, in memory that no model can write to."""
        return b"".join([self._block] if self._block else self._chunks)

    def take_body(self, reserve: Callable[[int], object]) -> Body:
        """Once all of it has come. This object then holds no memory."""
        split = self.json_length
        if split is None:
            body = Body(self.joined(), None, reserve)
        elif split <= self.size:
            block = self._block or self._gather(self.size)
            body = Body(block[:split].tobytes(), block[split:], reserve)
        else:
            raise InvalidInput(
                f"Inference-Header-Content-Length is {split}, but the whole body has "
                f"only {self.size} bytes; it must be the length of the JSON part"
            )
        self._block, self._chunks = None, []
        return body
