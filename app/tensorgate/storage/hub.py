"""A model repository on the Hugging Face Hub, through huggingface_hub."""

import contextlib
import math
import re
from collections.abc import Generator, Iterator, Sequence
from time import monotonic, sleep
from typing import Any
from urllib.parse import quote

from huggingface_hub import HfApi, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from tensorgate.storage.store import RemoteFile
from tensorgate.storage.url import Url
from tensorgate.util.text import shorten

_CHUNK_SIZE = 1 << 20
_TIMEOUT_S = 20
_ASK_EVERY_S = 60  # The hub limits the rate of calls.
# As for buckets: few retries, as the next poll is one too.
_RETRIES = 3
_RETRY_FOR_S = 15
_FIRST_PAUSE_S = 0.25
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)


class Hub:
    """The `Store` of an hf:// URL. It calls the hub's API itself, to give each call a timeout."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._endpoint = HfApi().endpoint
        self._commit = ""
        self._files: list[RemoteFile] = []
        self._last_error = ""
        self._next_listing = -math.inf
        self.identity = f"{self._endpoint} {url}"

    def list(self) -> list[RemoteFile]:
        if monotonic() >= self._next_listing:
            self._next_listing = monotonic() + _ASK_EVERY_S
            try:
                with _plain_errors():
                    self._update()
                self._last_error = ""
            except OSError as error:
                self._last_error = str(error)
        if self._last_error:
            raise OSError(self._last_error)
        return self._files

    def list_folder(self, folder: str) -> Sequence[RemoteFile]:
        return [file for file in self._files if file.key.rpartition("/")[0] == folder]

    def _update(self) -> None:
        name, revision = self._url.container, self._url.revision
        api = f"{self._endpoint}/api/models/{name}"
        [info] = _pages(f"{api}/revision/{quote(revision, safe='')}" if revision else api)
        if (commit := info["sha"]) != self._commit:
            self._files = [
                RemoteFile(x["path"], x["size"], f"{self._endpoint} {name} {x['oid']}", commit)
                for page in _pages(f"{api}/tree/{commit}?recursive=true")
                for x in page
                if x["type"] == "file"
            ]
            self._commit = commit
        if commit == revision:  # It can never change.
            self._next_listing = math.inf

    def read(self, file: RemoteFile) -> Generator[bytes, None, None]:
        url = hf_hub_url(self._url.container, file.key, revision=file.revision)
        with _plain_errors(), contextlib.closing(_get(url, stream=True)) as reply:
            if file.is_cut:
                yield next(reply.iter_bytes(file.size), b"")
            else:
                yield from reply.iter_bytes(_CHUNK_SIZE)


def _pages(url: str) -> Iterator[Any]:
    while url:
        reply = _get(url, stream=False)
        yield reply.json()
        url = reply.links.get("next", {}).get("url", "")


def _get(url: str, stream: bool) -> Any:
    """A successful reply. A failed connection and a busy hub are tried again."""
    session, deadline = get_session(), monotonic() + _RETRY_FOR_S
    tries = 0
    while True:
        request = session.build_request("GET", url, headers=build_hf_headers(), timeout=_TIMEOUT_S)
        pause_s, reply = _FIRST_PAUSE_S * 2**tries, None
        try:
            reply = session.send(request, stream=stream, follow_redirects=True)
            hf_raise_for_status(reply)
            return reply
        except Exception:
            if reply is not None:
                reply.close()
                if reply.status_code not in _RETRIED_STATUSES:
                    raise
                if (asked := reply.headers.get("retry-after", "")).isdecimal():
                    pause_s = int(asked)
            if tries == _RETRIES or monotonic() + pause_s > deadline:
                raise
        sleep(pause_s)
        tries += 1


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Which HTTP library raises them depends on the client's release.
        text = re.sub(r"\(Request ID: .*?\)|(?<=\w)\?\w+=[^\s']*", "", str(error))
        raise OSError(shorten(" ".join(text.split()) or repr(error), 500)) from None
