"""A line of `--record-requests`: an HTTP request's exact body, as `tensorgate compare` reads it."""

import contextlib
from io import BytesIO
from urllib.parse import quote

import orjson
import pybase64

from tensorgate.api.caller import Headers
from tensorgate.api.capture.recorder import Recorder, Sample
from tensorgate.protocols.tables.media import formats

# Only what a body cannot be read without. Any other header, or a query, may hold a secret.
_KEPT_HEADERS = (b"content-encoding", b"inference-header-content-length")
_TABLE_HEADERS = (b"content-type", b"accept")


class RecordedRequest(Sample):
    """The body of one request, as it came over the wire."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._chunks: list[bytes] = []

    def add(self, chunk: bytes) -> None:
        if self._grow(len(chunk)):
            self._chunks.append(chunk)
        else:
            self._chunks.clear()

    def save(self, path: str, headers: Headers) -> None:
        """The body is whole."""
        is_json = formats(*(headers.get(name, b"") for name in _TABLE_HEADERS)) == ("json", None)
        names = _KEPT_HEADERS if is_json else _KEPT_HEADERS + _TABLE_HEADERS
        self._path = path
        self._headers = {x.decode(): headers[x].decode("latin-1") for x in names if x in headers}
        self.size += len(path) + sum(map(len, self._headers.values()))
        self._recorder.save(self)

    def write_line(self, out: BytesIO) -> None:
        """The body is kept as text, not as JSON, so that it is replayed byte for byte."""
        body, self._chunks = b"".join(self._chunks), []
        entry: dict[str, object] = {"path": quote(self._path, safe="/:", errors="replace")}
        if self._headers:
            entry["headers"] = self._headers
        else:
            with contextlib.suppress(UnicodeDecodeError):
                entry["body"] = body.decode()
        if "body" not in entry:
            entry["body_b64"] = pybase64.b64encode_as_string(body)
        out.write(orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE))
