"""Log lines, plain or JSON. Text from a caller or a model can never start a record of its own."""

import functools
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Hashable
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any

from tensorgate.telemetry.log_writer import LogWriter
from tensorgate.util.text import shorten

_MAX_MESSAGE = 8000
_MAX_TRACE = 16_000
_MAX_FIELD = 1000
_MAX_PATH = 300
_FLUSH_TIMEOUT_S = 1.0
_STDERR = 2

_access_log = logging.getLogger("tensorgate.access")


def fields(**values: object) -> dict[str, Any]:
    """The `extra` argument that adds named values to a record. `trace` holds a traceback."""
    return {"fields": {name: value for name, value in values.items() if value not in (None, "")}}


class RateLimiter:
    """Lets `burst` log lines through for each key in each period. Any thread may use it.

    It remembers `max_keys` keys, and forgets the one whose period began first.
    """

    def __init__(
        self,
        burst: int = 1,
        period_s: float = 60,
        max_keys: int = 256,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._burst, self._period_s, self._max_keys, self._clock = burst, period_s, max_keys, clock
        self._periods: dict[Hashable, tuple[float, int]] = {}  # The start, and the lines since.
        self._lock = threading.Lock()

    def allow(self, key: Hashable = None) -> dict[str, int] | None:
        """None if the line is to be left out. Otherwise, values to add to its `fields`.

        Those are `suppressed`, the number of lines left out since the last one, if there were any.
        """
        now = self._clock()
        with self._lock:
            start, count = self._periods.get(key, (now, 0))
            if count and now - start < self._period_s:
                self._periods[key] = start, count + 1
                return {} if count < self._burst else None
            self._periods.pop(key, None)
            self._periods[key] = now, 1
            if len(self._periods) > self._max_keys:
                del self._periods[next(iter(self._periods))]
            return {"suppressed": count - self._burst} if count > self._burst else {}


def _printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _cut(text: str, limit: int) -> str:
    """Keeps both ends, as a traceback's last lines matter most."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [{len(text) - 2 * half} characters left out] {text[-half:]}"


def _cut_field(name: str, value: object) -> object:
    limit = _MAX_TRACE if name == "trace" else _MAX_FIELD
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return value if len(text) <= limit else _cut(text, limit)


@functools.lru_cache(maxsize=1)
def _format_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def _format_time(moment: float) -> str:
    return f"{_format_second(int(moment))}.{int(moment % 1 * 1000):03}Z"


class _Handler(logging.Handler):
    """Formats records, and gives them to the writer of standard error."""

    def __init__(self) -> None:
        super().__init__()
        self.is_json = False
        self.writer = LogWriter(_STDERR, self._describe_loss)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._line(record)
        except Exception as error:  # `handleError` would write to standard error, and might block.
            line = self._warning(f"cannot log {record.pathname}:{record.lineno}: {error!r}")
        self.writer.write(line)

    def flush(self) -> None:
        """The logging module calls this at a normal exit."""
        self.writer.flush(_FLUSH_TIMEOUT_S)

    def _describe_loss(self, count: int) -> bytes:
        return self._warning("log lines were dropped, as the log was full or unread", dropped=count)

    def _warning(self, message: str, **values: object) -> bytes:
        given = {"name": "tensorgate", "levelname": "WARNING", "msg": message, "fields": values}
        return self._line(logging.makeLogRecord(given))

    def _line(self, record: logging.LogRecord) -> bytes:
        values = dict(getattr(record, "fields", {}))
        if record.exc_info:
            values["trace"] = logging.Formatter().formatException(record.exc_info)
        values = {name: _cut_field(name, value) for name, value in values.items()}
        moment, level = _format_time(record.created), record.levelname
        message = _cut(record.getMessage().rstrip(), _MAX_MESSAGE)
        if self.is_json:
            entry = {"time": moment, "level": level.lower(), "message": message, **values}
            entry |= {"logger": record.name, "pid": record.process}
            return f"{json.dumps(entry, default=str)}\n".encode()
        trace = values.pop("trace", "")
        words = [moment, level.upper(), message]
        words += [f"{name}={json.dumps(value, default=str)}" for name, value in values.items()]
        lines = [" ".join(words), *("    " + line for line in trace.splitlines())]
        return "".join(f"{_printable(line)}\n" for line in lines).encode()


_handler: _Handler | None = None


def configure(level: str, style: str) -> None:
    """Send all of this process's logging to standard error."""
    global _handler
    _handler = _handler or _Handler()
    _handler.is_json = style == "json"
    logging.basicConfig(level=level.upper(), handlers=[_handler], force=True)
    for name in ("uvicorn", "httpx", "httpx2"):  # The hub's client would log its signed URLs.
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.captureWarnings(True)


def flush() -> None:
    """Wait up to a second for the lines so far to be written. Call this before `os._exit`."""
    if _handler:
        _handler.flush()


def access(
    method: str,
    path: str,
    status: int,
    ms: float,
    client: str | None,
    request_id: str,
    model: str = "",
    version: int | None = None,
) -> None:
    """Log one request. After `configure`, this skips the cost of making a `LogRecord`.

    `model` is written only with a `version`, as until then it is only the caller's text.
    """
    if not _access_log.isEnabledFor(logging.INFO):
        return
    path, ms = shorten(path, _MAX_PATH), round(ms, 2)
    if _handler is None or not client:
        routed = {} if version is None else {"model": model, "version": version}
        extra = fields(
            method=method,
            path=path,
            status=status,
            ms=ms,
            client=client,
            request_id=request_id,
            **routed,
        )
        _access_log.info("request", extra=extra)
        return
    now = _format_time(time.time())
    if _handler.is_json:
        more = "" if version is None else f'"model": {_quoted(model)}, "version": {version}, '
        line = (
            f'{{"time": "{now}", "level": "info", "message": "request", '
            f'"method": {_quoted(method)}, "path": {_quoted(path)}, "status": {status}, '
            f'"ms": {ms}, "client": {_quoted(client)}, "request_id": {_quoted(request_id)}, '
            f'{more}"logger": "tensorgate.access", "pid": {os.getpid()}}}\n'
        )
    else:
        more = "" if version is None else f" model={_quoted(model)} version={version}"
        line = (
            f"{now} INFO request method={_quoted(method)} path={_quoted(path)} status={status} "
            f"ms={ms} client={_quoted(client)} request_id={_quoted(request_id)}{more}\n"
        )
    _handler.writer.enqueue(line.encode())
