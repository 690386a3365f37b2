"""A model repository on the Hugging Face Hub, through huggingface_hub."""

import contextlib
import math
import re
from collections.abc import Generator, Iterator
from time import monotonic

from huggingface_hub import HfApi, get_session, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from tensorgate.storage.store import RemoteFile
from tensorgate.storage.url import Url
from tensorgate.util.text import shorten

_CHUNK_SIZE = 1 << 20
_TIMEOUT_S = 30
_ASK_EVERY_S = 60  # The hub limits the rate of calls.


class Hub:
    def __init__(self, url: Url) -> None:
        self._url = url
        self._api = HfApi()
        self._commit = ""
        self._files: list[RemoteFile] = []
        self._trouble = ""
        self._next_look = -math.inf
        self.identity = f"{self._api.endpoint} {url}"

    def list(self) -> list[RemoteFile]:
        if monotonic() >= self._next_look:
            self._next_look = monotonic() + _ASK_EVERY_S
            try:
                self._look()
                self._trouble = ""
            except OSError as error:
                self._trouble = str(error)
        if self._trouble:
            raise OSError(self._trouble)
        return self._files

    def _look(self) -> None:
        name, revision = self._url.container, self._url.revision or None
        with _plain_errors():
            commit = self._api.model_info(name, revision=revision, timeout=_TIMEOUT_S).sha
            if commit != self._commit:
                tree = self._api.list_repo_tree(name, revision=commit, recursive=True)
                self._files = [
                    RemoteFile(x.path, x.size, f"{self._api.endpoint} {name} {x.blob_id}", commit)
                    for x in tree
                    if isinstance(x, RepoFile)
                ]
                self._commit = commit
        if commit == revision:  # It can never change.
            self._next_look = math.inf

    def read(self, file: RemoteFile) -> Generator[bytes, None, None]:
        url = hf_hub_url(self._url.container, file.key, revision=file.revision)
        with (
            _plain_errors(),
            get_session().stream(
                "GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=_TIMEOUT_S
            ) as reply,
        ):
            hf_raise_for_status(reply)
            if file.is_cut:
                yield next(reply.iter_bytes(file.size), b"")
            else:
                yield from reply.iter_bytes(_CHUNK_SIZE)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Which HTTP library raises them depends on the client's release.
        text = re.sub(r"\(Request ID: .*?\)|(?<=\w)\?\w+=[^\s']*", "", str(error))
        raise OSError(shorten(" ".join(text.split()) or repr(error), 500)) from None
