"""API keys. Every path needs one, but for the probes and the pages that hold no data."""

import hashlib
import hmac
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from time import monotonic

from pydantic import SecretStr
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorgate.config.settings import Settings
from tensorgate.engine.engine import Engine
from tensorgate.errors import ConfigError, Forbidden, Unauthorized
from tensorgate.http.errors import fault_response
from tensorgate.http.routes.table import local_path

log = logging.getLogger("tensorgate")

_READ_EVERY_S = 1.0
OPEN_PATHS = re.compile(
    r"/|/v2/health/(live|ready)|/v2/models/[^/]+(/versions/[^/]+)?/ready"
    r"|/openapi\.json|/docs(/[^/]+)?|/ui/?|/ui/static/[^/]+"
)


def _digest(key: bytes) -> bytes:
    """Digests are all of one length, so comparing them does not tell a key's."""
    return hashlib.sha256(key).digest()


class _KeyRing:
    def __init__(self, keys: Iterable[SecretStr], file: Path | None) -> None:
        self._fixed = [_digest(key.get_secret_value().encode()) for key in keys]
        self._file = file
        self._read_at = monotonic()
        self._trouble = ""
        self.is_configured = bool(self._fixed or file)
        try:
            self._from_file = _read_keys(file) if file else []
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot read keys from {file}: {error}") from None
        if file and not self._from_file:
            raise ConfigError(f"{file} holds no keys; write one on each line")

    def holds(self, digest: bytes) -> bool:
        if self._file and monotonic() - self._read_at > _READ_EVERY_S:
            self._read_again(self._file)
        # No short cut, so that the time does not tell which key matched.
        return sum(hmac.compare_digest(digest, x) for x in self._fixed + self._from_file) > 0

    def _read_again(self, file: Path) -> None:
        self._read_at = monotonic()
        try:
            self._from_file, self._trouble = _read_keys(file), ""
        except (OSError, UnicodeError) as error:
            if self._trouble != str(error):
                log.warning("cannot read %s, so its last keys stay valid: %s", file, error)
            self._trouble = str(error)


def _read_keys(file: Path) -> list[bytes]:
    lines = map(str.strip, file.read_text("utf-8-sig").splitlines())
    return [_digest(line.encode()) for line in lines if line and not line.startswith("#")]


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._callers = _KeyRing(settings.api_keys, settings.api_keys_file)
        self._admins = _KeyRing(settings.admin_keys, settings.admin_keys_file)

    def check_caller(self, scope: Scope) -> None:
        digest = _presented(scope)
        if not self._callers.holds(digest) | self._admins.holds(digest):
            raise Unauthorized("the API key is not valid")

    def check_admin(self, scope: Scope) -> None:
        if not (self._admins.is_configured or self._callers.is_configured):
            return
        if not self._admins.holds(_presented(scope)):
            self.check_caller(scope)
            raise Forbidden("loading and unloading need an admin key (admin_keys)")


def _presented(scope: Scope) -> bytes:
    scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").strip().partition(b" ")
    if scheme.lower() != b"bearer" or not key.strip():
        raise Unauthorized("this needs an API key, sent as Authorization: Bearer KEY")
    return _digest(key.strip())


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Keys, engine: Engine) -> None:
        self._app = app
        self._keys = keys
        self._engine = engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and not _is_open(scope):
            try:
                self._keys.check_caller(scope)
            except Unauthorized as fault:
                app = fault_response(fault)
                self._count(local_path(scope), scope["method"])
        await app(scope, receive, send)

    def _count(self, path: str, method: str) -> None:
        is_v2 = path.endswith(("/infer", "/generate", "/generate_stream"))
        protocol = "v2" if is_v2 else "tfserving" if ":" in path else ""
        if protocol and method == "POST":
            self._engine.metrics_for("").requests[protocol, 401] += 1


def _is_open(scope: Scope) -> bool:
    return scope["method"] in ("GET", "HEAD") and bool(OPEN_PATHS.fullmatch(local_path(scope)))
