"""System shared memory: windows of POSIX shared-memory objects, which callers register by name.

A region is only a record. Its object is opened for each read or write, and is never mapped. So no
descriptor is kept, a model gets a copy, and an object that shrinks gives an error and no SIGBUS.
The event loop owns the tables. Any thread may read or write a region.
"""

import contextlib
import mmap
import os
import re
import stat
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tensorgate.config.settings import Settings
from tensorgate.errors import Code, Fault, InvalidInput, NotFound, Origin, TooLarge
from tensorgate.util.text import counted, quote

_FOLDER = "/dev/shm/"
_KEY = re.compile(r"/*(?!sem\.)[^/]+")  # Named semaphores lie in the same folder.
_LONGEST_NAME = 255
_MOST_REGIONS = 4096


def region_failure(message: str) -> Fault:
    """Triton answers INTERNAL to these, though they are the caller's doing."""
    return Fault(message, origin=Origin.CALLER)


@contextlib.contextmanager
def _open(key: str, mode: int) -> Iterator[tuple[int, os.stat_result]]:
    try:
        descriptor = os.open(_FOLDER + key.lstrip("/"), mode | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                raise region_failure(f"key {quote(key)} is no shared-memory object")
            yield descriptor, status
        finally:
            os.close(descriptor)
    except OSError as error:
        raise region_failure(f"cannot use shared memory {quote(key)}: {error.strerror}") from None


@dataclass(frozen=True, slots=True)
class Region:
    """A registered window of a shared-memory object."""

    name: str
    key: str
    offset: int
    byte_size: int
    inode: int
    """Tells its object from a later one with the same key."""

    def read(self, offset: int, size: int) -> memoryview:
        rest = data = np.empty(size, np.uint8).data
        while rest:  # One call moves 2 GiB at most.
            with self._open(os.O_RDONLY, offset + size) as descriptor:
                rest = rest[
                    os.preadv(descriptor, [rest], self.offset + offset + size - len(rest)) :
                ]
        return data

    def write(self, offset: int, data: memoryview) -> int:
        """Returns how many of the bytes were written."""
        with self._open(os.O_WRONLY, offset + len(data)) as descriptor:
            return os.pwrite(descriptor, data, self.offset + offset)

    @contextlib.contextmanager
    def _open(self, mode: int, end: int) -> Iterator[int]:
        with _open(self.key, mode) as (descriptor, status):
            if status.st_ino != self.inode or status.st_size < self.offset + end:
                raise region_failure(
                    f"region {quote(self.name)}: its object has shrunk or was replaced; "
                    "unregister the region, and register it again"
                )
            yield descriptor


class RegionControl(Protocol):
    """Changes the regions of every worker, and returns once all have the change."""

    async def add_region(self, region: Region) -> None: ...

    async def remove_region(self, name: str) -> None: ...


class RegionRegistry:
    """A server's one list of regions. It implements `RegionControl`."""

    def __init__(self, publish: Callable[[Mapping[str, Region]], Awaitable[None]]) -> None:
        self.regions: dict[str, Region] = {}
        self._publish = publish

    async def add_region(self, region: Region) -> None:
        if region.name in self.regions:
            message = f"region {quote(region.name)} is already registered; unregister it first"
            raise InvalidInput(message, code=Code.ALREADY_EXISTS)
        if len(self.regions) >= _MOST_REGIONS:
            raise TooLarge(f"the server has its limit of {_MOST_REGIONS} regions; unregister some")
        self.regions[region.name] = region
        await self._publish(self.regions)

    async def remove_region(self, name: str) -> None:
        if name:
            self.regions.pop(name, None)
        else:
            self.regions.clear()
        await self._publish(self.regions)


class SharedMemoryApi:
    """One worker's view of the regions. An empty name means all of them."""

    def __init__(self, settings: Settings) -> None:
        self.is_on = settings.allow_shared_memory
        self._regions: Mapping[str, Region] = {}
        self.control: RegionControl = RegionRegistry(self.set_regions)
        """With several workers, the supervisor's takes the place of this one."""

    def check_allowed(self) -> None:
        if not self.is_on:
            raise InvalidInput(
                "shared memory is not supported unless the server is started with "
                "--allow-shared-memory; send binary tensors"
            )

    async def set_regions(self, regions: Mapping[str, Region]) -> None:
        self._regions = regions

    def find(self, name: str) -> Region:
        self.check_allowed()
        if name not in self._regions:
            raise NotFound(f"no shared-memory region {quote(name)} is registered")
        return self._regions[name]

    def status(self, name: str) -> list[dict[str, Any]]:
        self.check_allowed()
        return [
            {"name": x.name, "key": x.key, "offset": x.offset, "byte_size": x.byte_size}
            for x in map(self.find, [name] if name else sorted(self._regions))
        ]

    async def register(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self.check_allowed()
        if not all(0 < len(x) <= _LONGEST_NAME and x.isprintable() for x in (name, key)):
            raise InvalidInput(
                f"a region's name and key are each 1 to {_LONGEST_NAME} printable characters, "
                f"got {quote(name)} and {quote(key)}"
            )
        where = f"region {quote(name)}"
        if not _KEY.fullmatch(key):
            raise InvalidInput(
                f"{where}: a key names a shared-memory object, as in '/inputs'; got {quote(key)}"
            )
        with _open(key, os.O_RDONLY) as (_, status):
            if not (offset >= 0 and 0 < byte_size <= status.st_size - offset):
                raise InvalidInput(
                    f"{where}: byte_size must be 1 or more, and from offset on must lie within "
                    f"the object, which has {counted(status.st_size, 'byte')}"
                )
        if offset % mmap.PAGESIZE:
            raise InvalidInput(
                f"{where}: offset must be a multiple of {mmap.PAGESIZE}, got {offset}"
            )
        await self.control.add_region(Region(name, key, offset, byte_size, status.st_ino))

    async def unregister(self, name: str) -> None:
        """Calls that have begun keep their regions."""
        self.check_allowed()
        await self.control.remove_region(name)
