"""What a dialect takes from a transport, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, TypeVar

from tensorgate.contract import Description, Request, Response

_Out_co = TypeVar("_Out_co", covariant=True)


@dataclass(slots=True)
class Body:
    """A request's bytes, decompressed. `binary` is None unless the JSON's end was marked."""

    json: bytes
    binary: memoryview | None = None
    reserve: Callable[[int], object] = lambda size: None
    """Charges bytes to the budget, or raises. For a decoder about to make far more than it got."""


@dataclass(slots=True)
class Reply:
    """An encoded response: its JSON, and the binary tensors that follow it."""

    json: bytes
    binary: Sequence[bytes | memoryview] = ()
    media_type: bytes = b""
    """Set where `json` holds another format, such as CSV."""


class Decoded(Protocol[_Out_co]):
    """A decoded request that remembers the form in which its caller wants the reply."""

    request: Request

    def reply(self, response: Response) -> _Out_co: ...


Decoder: TypeAlias = Callable[[Body, Description], Decoded[Reply]]
