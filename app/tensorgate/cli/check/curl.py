"""An example request with a body of any size, as a command for a shell."""

import json
import shlex
from collections.abc import Callable
from typing import Any

from tensorgate.cli.banner import curl
from tensorgate.config.settings import Settings

_LONGEST_PLAIN_BODY = 400


def curl_with_body(settings: Settings, url: str, body: dict[str, Any]) -> str:
    return with_body(body, "@-", lambda data: curl(settings, url, "-d", data))


def with_body(body: dict[str, Any], from_stdin: str, command: Callable[[str], str]) -> str:
    """A long body of repeated values is spelt as the Python that prints it."""
    text = json.dumps(body)
    if len(text) > _LONGEST_PLAIN_BODY and len(short := _as_python(body)) < len(text) / 2:
        program = f"import json; print(json.dumps({short}))"
        return f"python3 -c {shlex.quote(program)} | {command(from_stdin)}"
    return command(text)


def _as_python(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{_as_python(key)}: {_as_python(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        if len(value) > 2 and value.count(value[0]) == len(value):
            return f"[{_as_python(value[0])}] * {len(value)}"
        return f"[{', '.join(map(_as_python, value))}]"
    if isinstance(value, str):
        # Double quotes need no escape in the shell's single ones, but JSON's pairs do in Python.
        return json.dumps(value) if value.isascii() else ascii(value)
    text = repr(value)
    return f'float("{text}")' if text.endswith(("nan", "inf")) else text
