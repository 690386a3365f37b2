"""Parses a `ModelInferRequest` at a cost that stays in step with its size.

The protobuf library copies all that it parses, can take 50 times a message's size for it, and holds
the GIL meanwhile. So it gets only a small message whole. From a large one, the tensors' values are
cut out first. Raw values are never parsed, and typed ones are parsed a slice at a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from google.protobuf.message import DecodeError

from tensorgate.contract import Address
from tensorgate.errors import InvalidInput
from tensorgate.protocols.messages import message_class
from tensorgate.tensors.limits import MAX_STRINGS, SLICE_BYTES
from tensorgate.util.protobuf.wire import DELIMITED, delimited, spans

_Request = message_class("inference.ModelInferRequest")
Contents = message_class("inference.InferTensorContents")

_LARGEST_WHOLE = 16 << 10
_LARGEST_ENVELOPE = 4 << 20
_LARGEST_WHOLE_CONTENTS = 4 << 20  # Cutting is slow, so it is for what the codec's thread decodes.
_MOST_FIELDS = 2**16
_INPUT = _CONTENTS = 5 << 3 | DELIMITED
_OUTPUT = 6 << 3 | DELIMITED
_RAW = 7 << 3 | DELIMITED
_PACKED = {number << 3 | DELIMITED for number in range(1, 8)}
_PACKED_FLOATS = {6 << 3 | DELIMITED, 7 << 3 | DELIMITED}


@dataclass(slots=True)
class InferMessage:
    """A parsed request, whose tensors have not been read yet."""

    envelope: Any
    """The `ModelInferRequest`. It may lack the tensors' values."""

    raw: Sequence[bytes | memoryview]
    typed: Sequence[list[memoryview]] = ()
    """The pieces of each input's `contents`, if they were cut out."""

    @property
    def address(self) -> Address:
        return Address.of(self.envelope.model_name, self.envelope.model_version)

    def contents(self, index: int) -> Iterator[Any] | None:
        """An input's typed values, as one `InferTensorContents` or more. None if it has none.

        MLServer's clients leave an empty `contents` beside raw values, and that counts as none.
        """
        if self.typed:
            pieces = self.typed[index]
            return _slices(pieces) if (any(pieces) if self.raw else pieces) else None
        entry = self.envelope.inputs[index]
        is_typed = entry.HasField("contents") and (not self.raw or entry.contents.ByteSize())
        return iter([entry.contents]) if is_typed else None


def parse(data: bytes) -> InferMessage:
    try:
        if len(data) > _LARGEST_WHOLE:
            return _parse_large(memoryview(data))
        envelope = _Request.FromString(data)
    except (DecodeError, ValueError) as error:
        raise _not_protobuf(error) from None
    return InferMessage(envelope, envelope.raw_input_contents)


def _not_protobuf(error: Exception) -> InvalidInput:
    return InvalidInput(f"the request is not a valid ModelInferRequest: {error}")


def _parse_large(data: memoryview) -> InferMessage:
    raw: list[memoryview] = []
    typed: list[list[memoryview]] = []
    fields = size = 0

    def without(message: memoryview, unwanted: int, cut: list[memoryview]) -> bytes:
        nonlocal fields, size
        kept: list[bytes | memoryview] = []
        for key, start, value_start, end in spans(message):
            fields += 1
            if key == unwanted:
                cut.append(message[value_start:end])
            elif key == _INPUT:  # Within an input, this key is the unwanted one.
                typed.append(pieces := list[memoryview]())
                kept.append(delimited(5, without(message[value_start:end], _CONTENTS, pieces)))
            else:
                if key == _OUTPUT and message is data:
                    fields += sum(1 for _ in islice(spans(data[value_start:end]), _MOST_FIELDS))
                size += end - start
                kept.append(message[start:end])
            if fields > _MOST_FIELDS or size > _LARGEST_ENVELOPE:
                raise InvalidInput(
                    f"beside its tensors' values, the request is past the limit of {_MOST_FIELDS} "
                    f"fields, or of {_LARGEST_ENVELOPE} bytes; send large data as an input"
                )
        return b"".join(kept)

    return InferMessage(_Request.FromString(without(data, _RAW, raw)), raw, typed)


def _slices(pieces: list[memoryview]) -> Iterator[Any]:
    try:
        for piece in pieces:
            is_large = len(piece) > _LARGEST_WHOLE_CONTENTS
            yield from map(Contents.FromString, _cut(piece) if is_large else [piece])
    except (DecodeError, ValueError) as error:
        raise _not_protobuf(error) from None


def _cut(contents: memoryview) -> Iterator[bytes | memoryview]:
    """Short messages that together have the same values."""
    taken = 0
    for count, (key, start, value_start, end) in enumerate(spans(contents)):
        if count == MAX_STRINGS:
            raise InvalidInput(
                f"an input is past the limit of {MAX_STRINGS} strings, or numbers that are not "
                "packed; send less at a time"
            )
        if key in _PACKED and end - start > SLICE_BYTES:
            yield contents[taken:start]
            yield from _cut_packed(key, contents[value_start:end])
            taken = end
        elif end - taken > SLICE_BYTES:
            yield contents[taken:end]
            taken = end
    yield contents[taken:]


def _cut_packed(key: int, numbers: memoryview) -> Iterator[bytes]:
    while numbers:
        end = SLICE_BYTES
        if key not in _PACKED_FLOATS:  # An integer has up to ten bytes, and only its last is low.
            end += next((n for n, x in enumerate(numbers[end - 1 : end + 9]) if x < 0x80), 0)
        yield delimited(key >> 3, numbers[:end])
        numbers = numbers[end:]
