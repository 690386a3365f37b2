"""Sends saved requests to one server, over one connection that is kept open."""

import contextlib
import http.client
import os
import re
import select
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from time import monotonic
from urllib.parse import quote, urlsplit

from tensorgate.cli.compare.request_file import SavedRequest
from tensorgate.errors import ConfigError

_SCHEMES: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}
MOST_REPLY_BYTES = 1 << 30
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS
JSON_LENGTH = "inference-header-content-length"
_MODEL_ROUTE = re.compile(r"/v[12]/models/.+(:(predict|classify|regress)|/infer)/?$")


@dataclass(frozen=True, slots=True)
class Reply:
    """One server's HTTP response."""

    status: int
    body: bytes
    seconds: float = 0
    content_type: str = ""
    json_length: str | None = None


class NoReply(Exception):
    """The server gave no response to a request."""


class Unreachable(NoReply):
    """No connection to the server could be made."""


class Client(ABC):
    """A client for one of the two servers."""

    def __init__(self, side: str, url: str, timeout_s: float) -> None:
        """`side` is "old" or "new". Each has its own key, so neither is shown the other's."""
        self.side, self.url = side, url
        self.key_variable = f"TENSORGATE_{side.upper()}_KEY"
        self._timeout_s = timeout_s
        self._key = os.environ.get(self.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError(f"{self.key_variable} has characters that no header can hold")
        if "@" in url:
            raise ConfigError(f"{side.upper()}_URL has a user; put a key in {self.key_variable}")

    def sendable(self, requests: list[SavedRequest]) -> list[SavedRequest]:
        """Those that this transport can carry. Raises ConfigError if the run should not start."""
        return requests

    @abstractmethod
    def send(self, request: SavedRequest) -> Reply:
        """Never twice, since a request may change a model's state."""

    @abstractmethod
    def close(self) -> None: ...


class HttpClient(Client):
    """An HTTP client for one of the two servers."""

    def __init__(self, side: str, url: str, timeout_s: float) -> None:
        super().__init__(side, url, timeout_s)
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in _SCHEMES or not parts.hostname or parts.query or parts.fragment:
                raise ValueError
            kind = _SCHEMES[parts.scheme]
            port = kind.default_port if parts.port is None else parts.port
            self._connection = kind(parts.hostname, port, timeout=timeout_s)
        except (ValueError, http.client.InvalidURL):
            raise ConfigError(
                f"{side.upper()}_URL must be like http://HOST:PORT or https://HOST/PREFIX, "
                f"or grpc://HOST:PORT; got {url!r}"
            ) from None
        if _MODEL_ROUTE.search(parts.path):
            raise ConfigError(
                f"{side.upper()}_URL must be the server's, without a model's route, as each "
                f"request has its own path; got {url!r}"
            )
        self._prefix = quote(parts.path.rstrip("/"), safe="%/:")
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"

    def connect(self) -> None:
        """Apart from sending, so that it counts towards no latency."""
        socket = self._connection.sock
        if socket and select.select([socket], [], [], 0)[0]:  # The server closed it while idle.
            self.close()
        try:
            if not self._connection.sock:
                self._connection.connect()
        except (OSError, UnicodeError) as error:
            self.close()
            raise Unreachable(f"cannot reach the {self.side} server, {self.url}: {error}") from None

    def send(self, request: SavedRequest) -> Reply:
        self.connect()
        try:
            return self._exchange(request)
        except (OSError, http.client.HTTPException, zlib.error) as error:
            self.close()
            if isinstance(error, TimeoutError):
                raise NoReply(f"no reply within {self._timeout_s:g} s") from None
            raise NoReply(f"no usable reply ({type(error).__name__}: {error})") from None

    def _exchange(self, request: SavedRequest) -> Reply:
        kind = "application/octet-stream" if JSON_LENGTH in request.headers else "application/json"
        headers = {"content-type": kind, **request.sent_headers}
        if self._key:
            headers["authorization"] = f"Bearer {self._key}"
        connection, socket = self._connection, self._connection.sock
        socket.settimeout(self._timeout_s)
        started_at = monotonic()
        # A server may refuse a large body, and hang up, before it has all been sent.
        with contextlib.suppress(ConnectionError):
            connection.request(request.method, self._prefix + request.path, request.body, headers)
        body = bytearray()
        with connection.getresponse() as response:
            while not response.isclosed() and response.length != 0:
                if (left_s := started_at + self._timeout_s - monotonic()) <= 0:
                    raise TimeoutError
                socket.settimeout(left_s)
                body += response.read1(1 << 20)
                if len(body) > MOST_REPLY_BYTES:
                    raise http.client.HTTPException("it is larger than 1 GiB")
            if response.length:
                raise http.client.IncompleteRead(bytes(body), response.length)
        seconds = monotonic() - started_at
        if response.getheader("content-encoding", "").lower() in ("gzip", "deflate"):
            body = bytearray(inflate(body))
        content_type = response.getheader("content-type", "").lower()
        json_length = response.getheader(JSON_LENGTH)
        return Reply(response.status, bytes(body), seconds, content_type, json_length)

    def close(self) -> None:
        self._connection.close()


def inflate(body: bytes | bytearray) -> bytes:
    inflater = zlib.decompressobj(_GZIP_OR_DEFLATE)
    whole = inflater.decompress(body, MOST_REPLY_BYTES)
    if not inflater.eof:
        raise zlib.error("it is cut short, or larger than 1 GiB")
    return whole
