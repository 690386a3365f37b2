"""A line of `--log-predictions`: one call's tensors, whichever protocol carried them.

DuckDB guesses a column's type from the first lines, and then rounds or refuses what does not fit.
So all lines have the same keys with the same types, whatever the model. A tensor is the list
`[name, type, values]`, whose items DuckDB leaves as JSON, and the parameters are one text.
"""

import json
import time
from datetime import UTC, datetime
from io import BytesIO
from typing import Any

import orjson

from tensorgate.api.caller import Caller, Endpoint
from tensorgate.api.capture.recorder import Recorder, Sample
from tensorgate.api.faults import status_of
from tensorgate.contract import DEFAULT_SIGNATURE, Address, Description, Request, Tensors
from tensorgate.errors import Fault
from tensorgate.tensors.datatypes import BY_DTYPE, Array
from tensorgate.tensors.json.writer import write_tensor
from tensorgate.tensors.sizes import size_in_memory
from tensorgate.util.text import shorten

_TENSOR_BYTES = 256  # About what an array takes beside its values.
_MOST_STREAMED_BYTES = 8 << 20  # No other limit applies to all that a stream has sent.
_LONGEST_NAME, _LONGEST_ERROR = 300, 2000


class Prediction(Sample):
    """One call's line. Its tensors are copies, as a model may write into the originals.

    Any one thread at a time may add to it.
    """

    def __init__(self, recorder: Recorder, endpoint: Endpoint[Any, Any], caller: Caller) -> None:
        super().__init__(recorder)
        self._began_at = time.time()
        self._header_names = set(caller.headers)
        self._tensors: dict[str, list[tuple[str, Array]]] = {"inputs": [], "outputs": []}
        self._fields: dict[str, Any] = {
            "time": None,
            "request_id": caller.request_id.decode(),
            "id": "",
            "model": "",
            "version": None,
            "requested_version": "",
            "protocol": endpoint.protocol,
            "verb": endpoint.verb,
            "streams": False,
            "status": 200,
            "error": "",
            "ms": 0.0,
            "parameters": "",
        }

    def add_request(self, request: Request, address: Address, description: Description) -> None:
        parameters = self._parameters(request)
        asked = address.label if address.version is None else str(address.version)
        self._fields.update(id=request.id, requested_version=asked or "")
        self._fields.update(streams=description.streams, parameters=parameters)
        self.size += len(request.id) + len(parameters)
        self._add("inputs", request.inputs)

    def add_outputs(self, outputs: Tensors) -> None:
        if self._tensors["outputs"] and self.size > _MOST_STREAMED_BYTES:
            self.is_whole = False
        self._add("outputs", outputs)

    def _add(self, key: str, tensors: Tensors) -> None:
        if self._grow(size_in_memory(tensors, is_exact=True) + _TENSOR_BYTES * len(tensors)):
            self._tensors[key] += [(name, array.copy()) for name, array in tensors.items()]
        else:
            self._tensors = {"inputs": [], "outputs": []}

    def _parameters(self, request: Request) -> str:
        """As a v2 request spells them, less the headers that gRPC may have forwarded among them."""
        given = request.parameters.items()
        kept = {x: y for x, y in given if x.encode(errors="replace") not in self._header_names}
        if request.signature != DEFAULT_SIGNATURE:
            kept["signature_name"] = request.signature
        if step := request.sequence:
            kept.update(sequence_id=step.id, sequence_start=step.starts, sequence_end=step.ends)
        return json.dumps(kept) if kept else "{}"

    def save(self, model: str, version: int | None, fault: Fault | None, seconds: float) -> None:
        """The call has ended."""
        self._fields.update(
            model=_text(model, _LONGEST_NAME), version=version, ms=round(seconds * 1000, 3)
        )
        if fault:
            self._fields.update(status=status_of(fault), error=_text(str(fault), _LONGEST_ERROR))
            self.size += len(self._fields["error"])
        self._recorder.save(self)

    def write_line(self, out: BytesIO) -> None:
        moment = datetime.fromtimestamp(self._began_at, UTC).isoformat(timespec="microseconds")
        out.write(orjson.dumps(self._fields | {"time": moment.replace("+00:00", "Z")})[:-1])
        for key, tensors in self._tensors.items():
            out.write(b',"%b":[' % key.encode())
            for index, (name, array) in enumerate(tensors):
                kind = f"{BY_DTYPE[array.dtype].name}{list(array.shape)}"
                out.write(b"%b%b," % (b"," if index else b"", orjson.dumps([name, kind])[:-1]))
                _write_values(out, name, array)
                out.write(b"]")
            out.write(b"]")
        out.write(b"}\n")


def _text(text: str, limit: int) -> str:
    """A caller's text may have a lone surrogate, which readers refuse."""
    return shorten(text, limit).encode(errors="replace").decode()


def _write_values(out: BytesIO, name: str, array: Array) -> None:
    """`write_tensor`, and null for a string that is missing from a table."""
    if not array.dtype.hasobject or None not in array.ravel().tolist():
        write_tensor(out, name, array)
    elif array.ndim == 0:
        out.write(b"null")
    else:
        for index in range(len(array)):
            out.write(b"," if index else b"[")
            _write_values(out, name, array[index, ...])
        out.write(b"]")
