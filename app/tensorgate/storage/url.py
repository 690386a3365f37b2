"""The URLs that may stand in place of a path."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from tensorgate.errors import ConfigError

# The forms with an endpoint or an account are Triton's, and the hub's with a colon is KServe's.
_FORMS = {
    "s3": (
        r"(?:(?P<endpoint>https?://[^/@]+|[^/@]+:[0-9]+)/)?(?P<container>[\w.-]+)",
        "s3://BUCKET/PATH or s3://HOST:PORT/BUCKET/PATH",
    ),
    "gs": (r"(?P<container>[\w.-]+)", "gs://BUCKET/PATH"),
    "az": (r"(?P<container>[\w$-]+)", "az://CONTAINER/PATH"),
    "as": (r"(?P<account>\w+)/(?P<container>[\w$-]+)", "as://ACCOUNT/CONTAINER/PATH"),
    "hf": (
        r"(?P<container>[\w.-]+/[\w.-]+)(?:[@:](?P<revision>refs/pr/[0-9]+|[^/]+))?",
        "hf://OWNER/NAME, then optionally @REVISION and /PATH",
    ),
}


@dataclass(frozen=True, slots=True)
class Url:
    """The parts of a store's URL."""

    scheme: str
    origin: str
    """All that comes before the path, as it was written."""

    path: str
    container: str
    """A bucket, or a hub's owner/name."""

    endpoint: str = ""
    account: str = ""
    revision: str = ""

    def __str__(self) -> str:
        return f"{self.origin}/{self.path}".rstrip("/")


def path_or_url(text: str) -> Path | str:
    """A URL stays a string, as a Path would fold its slashes."""
    return text if re.match(r"[A-Za-z][A-Za-z0-9]*://", text) else Path(text)


def is_plain_key(key: str) -> bool:
    """Whether it can be a path on this disk, below whatever folder it is joined to."""
    return key.isprintable() and all(
        part not in ("", ".", "..") and len(part.encode()) <= 255 for part in key.split("/")
    )


def parse_url(text: str) -> Url:
    scheme, _, rest = text.partition("://")
    if (scheme := scheme.lower()) not in _FORMS:
        known = ", ".join(f"{name}://" for name in _FORMS)
        page = re.match(r"(?:huggingface|hf)\.co/([\w.-]+/[\w.-]+)", rest)
        hint = f"; for this one, write hf://{page[1]}" if page else ""
        raise ConfigError(
            f"models cannot be read from {scheme}://, only from {known} and folders{hint}"
        )
    pattern, form = _FORMS[scheme]
    match = re.fullmatch(rf"(?P<origin>{pattern})(?:/(?P<path>.*))?", rest)
    if match is None and scheme != "hf" and "@" in rest:  # It may hold a secret.
        raise ConfigError(f"expected {form}; credentials go in the environment, not in the URL")
    if match is None:
        raise ConfigError(f"expected {form}, got {text!r}")
    parts = match.groupdict("")
    parts["origin"] = f"{scheme}://{parts['origin']}"
    parts["path"] = "/".join(filter(None, parts["path"].split("/")))
    parts["revision"] = unquote(parts.get("revision", ""))
    if not is_plain_key(f"{parts['container']}/{parts['path']}".rstrip("/")):
        raise ConfigError(f"{text!r} must be printable, with no . or .. as a folder")
    return Url(scheme, **parts)
