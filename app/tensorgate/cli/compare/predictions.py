"""Turns a line of the prediction log into a request that any v2 server can be sent."""

import json
import math
import re
from typing import Any, NamedTuple
from urllib.parse import quote

from tensorgate.protocols.tables.media import PARQUET_TYPE
from tensorgate.tensors.binary import write_binary
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.json import b64
from tensorgate.tensors.json.reader import read_tensor

_TYPE = re.compile(r"(\w+)(\[.*\])")
_MOST_JSON_ELEMENTS = 1 << 16


class Message(NamedTuple):
    """An HTTP POST."""

    path: str
    headers: dict[str, str]
    body: bytes


def is_prediction(entry: Any) -> bool:
    return isinstance(entry, dict) and entry.keys() >= {"request_id", "status", "inputs"}


def replayed(entry: dict[str, Any]) -> Message | None:
    """None if the call failed before it was decoded. Raises ValueError for a damaged line."""
    try:
        return _message(entry) if entry["parameters"] else None
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"not a whole line of the prediction log ({error!r})") from None


def _message(entry: dict[str, Any]) -> Message:
    model, version = quote(entry["model"], safe=""), quote(entry["requested_version"], safe="")
    path = f"/v2/models/{model}" + (version and f"/versions/{version}")
    values = {name: value for name, _, value in entry["inputs"]}
    if "" in values:  # The whole body, for a model that reads it itself.
        body = values[""].encode() if type(values[""]) is str else b64.decode(values[""]["b64"])
        if entry["protocol"] == "mlflow":
            is_parquet = body.startswith(b"PAR1")
            headers = {"content-type": PARQUET_TYPE.decode()} if is_parquet else {}
            return Message("/invocations", headers, body)
        if entry["protocol"] == "tfserving":
            choice = version and f"/{'versions' if version.isdigit() else 'labels'}/{version}"
            return Message(f"/v1/models/{model}{choice}:predict", {}, body)
        return Message(f"{path}/infer", {}, body)

    document: dict[str, Any] = {"id": entry["id"]} if entry["id"] else {}
    if parameters := json.loads(entry["parameters"]):
        document["parameters"] = parameters
    if entry["streams"]:
        return Message(f"{path}/generate_stream", {}, json.dumps(document | values).encode())
    parts: list[bytes] = []
    document["inputs"] = [_input(x, kind, data, parts) for x, kind, data in entry["inputs"]]
    if entry["outputs"]:
        document["outputs"] = [{"name": name} for name, _, _ in entry["outputs"]]
    head = json.dumps(document).encode()
    headers = {"inference-header-content-length": str(len(head))} if parts else {}
    return Message(f"{path}/infer", headers, b"".join([head, *parts]))


def _input(name: str, kind: str, values: Any, parts: list[bytes]) -> dict[str, Any]:
    """As JSON, which every server takes; or added to `parts`, where JSON will not do."""
    if not (match := _TYPE.fullmatch(kind)):
        raise ValueError(f'a tensor\'s type must be like "FP32[1, 4]", got {kind!r}')
    datatype, shape = match[1], json.loads(match[2])
    items = [values]
    for _ in shape:
        items = [item for row in items for item in row]
    tensor = {"name": name, "datatype": datatype, "shape": shape}
    is_binary = datatype in ("FP16", "BF16") or math.prod(shape) > _MOST_JSON_ELEMENTS
    # Only JSON can say that a table's string is missing.
    if None in items or not (is_binary or any(map(b64.is_element, items))):
        return tensor | {"data": items}
    parts.append(bytes(write_binary(read_tensor(items, name, DATATYPES[datatype]))))
    return tensor | {"parameters": {"binary_data_size": len(parts[-1])}}
