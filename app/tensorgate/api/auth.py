"""API keys: callers' keys, and admin keys, which may also load and unload models."""

import hashlib
import hmac
import logging
from collections.abc import Iterable
from pathlib import Path
from time import monotonic

from pydantic import SecretStr

from tensorgate.api.caller import Headers
from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError, Forbidden, Unauthorized

log = logging.getLogger("tensorgate")

_READ_EVERY_S = 1.0


def _digest(key: bytes) -> bytes:
    """Digests are all of one length, so comparing them does not tell a key's."""
    return hashlib.sha256(key).digest()


class _KeyRing:
    """One set of keys. Its file is read again once a second at most."""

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
    """Checks the key that a request presents, as `Authorization: Bearer KEY`."""

    def __init__(self, settings: Settings) -> None:
        self._callers = _KeyRing(settings.api_keys, settings.api_keys_file)
        self._admins = _KeyRing(settings.admin_keys, settings.admin_keys_file)
        self.has_admins = self._admins.is_configured
        self.are_configured = self._admins.is_configured or self._callers.is_configured

    def check_caller(self, headers: Headers) -> None:
        digest = _presented(headers)
        if not self._callers.holds(digest) | self._admins.holds(digest):
            raise Unauthorized("the API key is not valid")

    def check_admin(self, headers: Headers) -> None:
        if not self.are_configured:
            return
        if not self._admins.holds(_presented(headers)):
            self.check_caller(headers)
            raise Forbidden("loading and unloading need an admin key (admin_keys)")


def _presented(headers: Headers) -> bytes:
    scheme, _, key = headers.get(b"authorization", b"").strip().partition(b" ")
    if scheme.lower() != b"bearer" or not key.strip():
        raise Unauthorized("this needs an API key, sent as Authorization: Bearer KEY")
    return _digest(key.strip())
