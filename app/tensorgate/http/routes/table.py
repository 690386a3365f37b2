"""What a request's path says."""

import re

from starlette.types import Scope

from tensorgate.contract import Address
from tensorgate.errors import NotFound
from tensorgate.util.text import quote

_TF_PATH = re.compile(
    r"/v1/models(?:/([^/:]+)(?:(/versions/|/labels/)([^/:]+))?)?(:[a-z]+|/metadata)?",
    re.IGNORECASE | re.ASCII,
)


def local_path(scope: Scope) -> str:
    """The path below the prefix that the app is mounted under."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    return path.removeprefix(prefix) if path.startswith(prefix + "/") else path


def with_fixed_words_lowered(path: str) -> str:
    """TF-Serving's fixed words match in any case; names and labels do not."""
    if match := _TF_PATH.fullmatch(path):
        name, kind, choice, verb = match.groups("")
        return f"/v1/models{name and '/'}{name}{kind.lower()}{choice}{verb.lower()}"
    return path


def address_of(name: str, version: str | None = None, label: str | None = None) -> Address:
    if version is None:
        return Address(name, None, label)
    if not (version.isascii() and version.isdigit() and len(version) <= 40):
        raise NotFound(f"model {quote(name)}: a version is a number, got {quote(version)}")
    return Address(name, int(version))
