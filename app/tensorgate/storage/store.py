"""What a bucket and the hub have in common."""

import pkgutil
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tensorgate.errors import ConfigError
from tensorgate.storage.url import Url
from tensorgate.util.text import if_missing


@dataclass(frozen=True, slots=True)
class RemoteFile:
    """One file in a store's listing."""

    key: str
    """Its path from the root of its bucket or hub repository."""

    size: int
    identity: str
    """Files with one identity have the same content, whichever store they are in."""

    revision: str
    """What makes the store give this content and no other: an ETag, or a commit."""

    is_cut: bool = False
    """Only the first `size` bytes of a longer file are wanted."""


class Store(Protocol):
    """A bucket or a hub repository. Its methods block, and raise OSError with a one-line text."""

    identity: str
    """Tells this location from any other, such as the same bucket's name at another endpoint."""

    def list(self) -> list[RemoteFile]:
        """At least all that is below the URL or, if that names a file, beside it."""

    def list_folder(self, folder: str) -> Sequence[RemoteFile]:
        """The files directly in a folder above the URL; none if the credentials do not reach it."""

    def read(self, file: RemoteFile) -> Generator[bytes, None, None]: ...


def open_store(url: Url) -> Store:
    library, name = (
        ("huggingface_hub", "hub:Hub") if url.scheme == "hf" else ("obstore", "bucket:Bucket")
    )
    if advice := if_missing(library, "storage"):
        raise ConfigError(f"{url} {advice}")
    store: Store = pkgutil.resolve_name(f"tensorgate.storage.{name}")(url)
    return store
