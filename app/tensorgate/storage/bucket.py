"""S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

import contextlib
import re
from collections.abc import Generator, Iterator, Sequence
from datetime import timedelta
from pathlib import PurePosixPath
from typing import Any

from obstore.exceptions import BaseError, PreconditionError
from obstore.store import AzureStore, GCSStore, S3Store

from tensorgate.errors import ConfigError
from tensorgate.storage.credentials import (
    azure_options,
    google_options,
    make_paths_absolute,
    s3_credential_provider,
    s3_options,
)
from tensorgate.storage.store import RemoteFile
from tensorgate.storage.url import Url
from tensorgate.util.text import shorten

_CLOUDS = {
    "s3": (S3Store, s3_options),
    "gs": (GCSStore, google_options),
    "az": (AzureStore, azure_options),
    "as": (AzureStore, azure_options),
}
_CHUNK_SIZE = 1 << 20
# A large file may take any time, as long as it keeps coming.
_TIMEOUTS = {"timeout": "1day", "read_timeout": "20s"}
# Few retries, as the next poll is one too.
_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=15)}
_ADDRESS_OPTIONS = ("endpoint", "aws_endpoint_url_s3", "account_name", "base_url")


class Bucket:
    """The `Store` of an s3://, gs://, az:// or as:// URL."""

    def __init__(self, url: Url) -> None:
        self._url = url
        make_paths_absolute()
        try:
            self._client = _connect(url)
        except (BaseError, ValueError, OSError) as error:
            raise ConfigError(f"{url}: {_one_line(error)}") from None
        address = [self._client.config.get(name) for name in _ADDRESS_OPTIONS]
        self._root = repr((url.origin, address))
        self.identity = f"{self._root}/{url.path}"

    def list(self) -> list[RemoteFile]:
        path = self._url.path
        with self._plain_errors():
            found = self._client.list(path or None).collect()  # It follows every page.
            if not found and PurePosixPath(path).suffix:
                beside = self._client.list_with_delimiter(path.rpartition("/")[0] or None)
                found = beside["objects"]
        return list(map(self._file, found))

    def list_folder(self, folder: str) -> Sequence[RemoteFile]:
        with self._plain_errors():
            try:
                found = self._client.list_with_delimiter(folder or None)["objects"]
            except (BaseError, OSError) as error:
                if "403 Forbidden" not in str(error):  # obstore has no class for it in a listing.
                    raise
                return []
        return list(map(self._file, found))

    def _file(self, facts: dict[str, Any]) -> RemoteFile:
        key, tag = facts["path"], facts["e_tag"] or ""
        identity = f"{self._root}/{key} {tag or facts['last_modified']}"
        return RemoteFile(key, facts["size"], identity, tag)

    def read(self, file: RemoteFile) -> Generator[bytes, None, None]:
        with self._plain_errors():
            options: dict[str, object] = {"if_match": file.revision or None}
            options |= {"range": (0, file.size)} if file.is_cut else {}
            yield from self._client.get(file.key, options=options).stream(_CHUNK_SIZE)

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except PreconditionError:
            raise OSError("it was replaced after it was listed") from None
        except (BaseError, ValueError, OSError) as error:
            with contextlib.suppress(BaseError, ValueError, OSError):
                self._client = _connect(self._url)  # Keys in a file may have been renewed.
            raise OSError(_one_line(error)) from None


def _connect(url: Url) -> Any:
    """obstore reads each cloud's usual variables by itself."""
    kind, options = _CLOUDS[url.scheme]
    config, client = options(url)
    provider = s3_credential_provider() if url.scheme == "s3" else None
    return kind(
        url.container,
        config=config,
        client_options=_TIMEOUTS | client,
        retry_config=_RETRIES,
        credential_provider=provider,
    )


def _one_line(error: Exception) -> str:
    """Without the query, which may hold a signature, or what differs from try to try."""
    summary, _, details = str(error).partition("\n\nDebug source:")
    summary = re.sub(r"(https?://[^\s?]+)\?\S*", r"\1", summary)
    summary = re.sub(r" in [0-9.]+[mµn]?s(, after .*?)? +- ", ": ", summary)
    summary = re.sub(r"<\?xml.*<Code>(.*)</Code>.*", r"\1", summary, flags=re.DOTALL)
    causes = re.findall(r'(?:message|error): "(.*)"', details)
    return shorten(" ".join([*summary.split(), *(f"({x})" for x in causes[-1:])]), 500)
