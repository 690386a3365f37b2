"""Log lines, plain or JSON. Text from a caller or a model can never start a record of its own."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any


def fields(**values: object) -> dict[str, Any]:
    """The `extra` argument that adds named values to a record. `trace` holds a traceback."""
    return {"fields": {name: value for name, value in values.items() if value not in (None, "")}}


def _printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _JsonFormatter(logging.Formatter):
    def entry(self, record: logging.LogRecord) -> dict[str, Any]:
        time = datetime.fromtimestamp(record.created, UTC)
        entry = {
            "time": time.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "message": record.getMessage().rstrip(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["trace"] = self.formatException(record.exc_info)
        return entry

    def format(self, record: logging.LogRecord) -> str:
        entry = {**self.entry(record), "logger": record.name, "pid": record.process}
        return json.dumps(entry, default=str)


class _PlainFormatter(_JsonFormatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = self.entry(record)
        trace = entry.pop("trace", "")
        words = [entry.pop("time"), entry.pop("level").upper(), entry.pop("message")]
        words += [f"{name}={json.dumps(value, default=str)}" for name, value in entry.items()]
        lines = [" ".join(words), *("    " + line for line in trace.splitlines())]
        return "\n".join(map(_printable, lines))


def configure(level: str, style: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter() if style == "json" else _PlainFormatter())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    for name in ("uvicorn", "httpx", "httpx2"):  # The hub's client would log its signed URLs.
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.captureWarnings(True)
