"""Reads an inference request's body within the size limits."""

from collections.abc import Callable

from starlette.types import Receive

from tensorgate.api.caller import Headers
from tensorgate.api.inference import Call
from tensorgate.config.settings import Settings
from tensorgate.errors import HungUp, InvalidInput, TooLarge
from tensorgate.http.inference.compression import inflater_for
from tensorgate.protocols.base import Body, Reply
from tensorgate.util.text import quote

JSON_LENGTH_HEADER = b"inference-header-content-length"


class BodyReader:
    """Reads bodies from ASGI, inflates them, and charges them to their calls."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._body_limit = int(min(settings.max_body_size, settings.max_held_size))
        self._json_limit = int(min(settings.max_json_size, self._body_limit))

    async def read(
        self, call: Call[Body, Reply], headers: Headers, receive: Receive, path: str
    ) -> Body:
        json_length = None
        limit = self._json_limit
        if JSON_LENGTH_HEADER in headers:
            json_length = read_json_length(headers[JSON_LENGTH_HEADER])
            limit = self._body_limit
        inflater = None
        if b"content-encoding" in headers:
            inflater = inflater_for(headers[b"content-encoding"])
        promised = headers.get(b"content-length", b"").lstrip(b"0")
        if promised.isdigit() and not inflater:
            self._check_size(int(promised), limit, json_length)

        parts = BodyParts(json_length)
        inflated = []  # Joined last, so that one which swells past the limit costs no more.
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise HungUp("the caller left during the upload")
            chunk = message.get("body", b"")
            if call.sample:
                call.sample.add(chunk)
            if inflater:
                async for piece in inflater.feed(chunk):
                    inflated.append(self._admit(call, piece, limit, json_length))
            else:
                parts.add(self._admit(call, chunk, limit, json_length))
            if not message.get("more_body"):
                break
            call.note_progress()
        if call.sample:
            call.sample.save(path, headers)
        if inflater:
            inflater.finish()
        for piece in inflated:
            parts.add(piece)
        return parts.body(call.reserve)

    def _admit(
        self, call: Call[Body, Reply], chunk: bytes, limit: int, json_length: int | None
    ) -> bytes:
        self._check_size(call.held + len(chunk), limit, json_length)
        call.hold(len(chunk))
        return chunk

    def _check_size(self, size: int, limit: int, json_length: int | None) -> None:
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


def read_json_length(value: bytes) -> int:
    if not value.isdigit() or len(value) > 20:
        raise InvalidInput(
            "Inference-Header-Content-Length must be the JSON part's length in bytes, "
            f"got {quote(value.decode('latin-1'))}"
        )
    return int(value)


class BodyParts:
    """Sorts a body's chunks, as they come, into its JSON and what follows."""

    __slots__ = ("_binary", "_json", "_json_length", "_size")

    def __init__(self, json_length: int | None) -> None:
        self._json_length, self._size = json_length, 0
        self._json: list[bytes] = []
        # A buffer of its own, so that arrays over it are writable and aligned.
        self._binary = bytearray()

    def add(self, chunk: bytes) -> None:
        split = len(chunk) if self._json_length is None else max(0, self._json_length - self._size)
        self._json.append(chunk[:split])
        self._binary += memoryview(chunk)[split:]
        self._size += len(chunk)

    def body(self, reserve: Callable[[int], object]) -> Body:
        if self._json_length is None:
            return Body(b"".join(self._json), None, reserve)
        if self._json_length > self._size:
            raise InvalidInput(
                f"Inference-Header-Content-Length is {self._json_length}, but the whole body has "
                f"only {self._size} bytes; it must be the length of the JSON part"
            )
        return Body(b"".join(self._json), self._binary, reserve)
