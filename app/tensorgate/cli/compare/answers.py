"""What a reply says, less how its server chose to spell it."""

import json
import math
import operator
import re
from typing import Any

import numpy as np

from tensorgate.cli.compare.client import Reply
from tensorgate.errors import Fault
from tensorgate.tensors.binary import read_binary
from tensorgate.tensors.comparison.values import Failure, Tensor, flatten
from tensorgate.tensors.datatypes import DATATYPES
from tensorgate.tensors.json import b64
from tensorgate.util.text import shorten

# These say who answered, which is what a migration or a rollout changes.
_ENVELOPE = ("id", "model_name", "model_version")
_OPENAI_ENVELOPE = ("id", "created", "model", "system_fingerprint")
_OPENAI = re.compile(r".*/v1/(embeddings|rerank|completions|chat/completions)")
# A probe answers by its status. Triton adds no body, and other servers each their own.
_PROBE = re.compile(r".*/v2/(health/(live|ready)|models/[^/]+(/versions/[^/]+)?/ready)")


class Unreadable(Exception):
    """A reply's body cannot be read as an answer."""


def read_answer(path: str, reply: Reply) -> Any:
    """JSON values, with a `Tensor` by name for v2's outputs and bytes for any text."""
    route = path.partition("?")[0]
    verb = route.rpartition("/")[2]
    if _PROBE.fullmatch(route):
        return None
    try:
        if verb == "infer":
            return _outputs(reply)
        if _OPENAI.fullmatch(route):
            return _chunks(_events(reply)) if _is_stream(reply) else _openai(_parse(reply.body))
        if _is_stream(reply):
            return {"events": [_generated(_parse(x)) for x in _events(reply)]}
        if verb.startswith("generate"):
            return _generated(_parse(reply.body))
        if ":" in verb or (reply.body and "json" in reply.content_type):
            return _parse(reply.body)
    except (Fault, ValueError, RecursionError, OverflowError) as error:
        raise Unreadable(f"{error}, in {shorten(repr(reply.body[:100]))}") from None
    except (LookupError, TypeError, AttributeError):
        raise Unreadable(f"not of this route's form: {shorten(repr(reply.body[:100]))}") from None
    return reply.body


def error_text(reply: Reply) -> str:
    text = reply.body[:10_000].decode(errors="replace")
    try:
        error = json.loads(text)["error"]
        text = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError, RecursionError):
        text = text.strip()
    return shorten(text, 200)


def _parse(data: bytes) -> Any:
    """Triton writes bytes that are not UTF-8 into its strings as they are."""
    return json.loads(data.decode(errors="surrogateescape"), object_hook=_bytes_if_b64)


def _bytes_if_b64(value: dict[str, Any]) -> Any:
    return b64.decode(value["b64"]) if b64.is_element(value) else value


def _is_stream(reply: Reply) -> bool:
    return reply.content_type.startswith("text/event-stream")


def _events(reply: Reply) -> list[bytes]:
    lines = (x for x in reply.body.splitlines() if x.startswith(b"data:"))
    return [x.removeprefix(b"data:").strip() for x in lines]


def _openai(document: dict[str, Any]) -> dict[str, Any]:
    """Embeddings in base64 become numbers, so that the tolerance applies to them."""
    for item in document.get("data", ()):
        if isinstance(item["embedding"], str):
            item["embedding"] = np.frombuffer(b64.decode(item["embedding"]), "<f4").tolist()
    return {key: value for key, value in document.items() if key not in _OPENAI_ENVELOPE}


def _chunks(events: list[bytes]) -> dict[str, Any]:
    """A streamed generation as one answer. Where its text was split does not matter."""
    whole: dict[str, Any] = {"text": "", "is_done": b"[DONE]" in events}
    for chunk in (_parse(x) for x in events if x != b"[DONE]"):
        if chunk.get("error"):
            whole["error"] = Failure(shorten(str(chunk["error"]), 200))
        if chunk.get("usage"):
            whole["usage"] = chunk["usage"]
        for choice in chunk.get("choices", ()):
            whole["text"] += choice.get("text") or choice.get("delta", {}).get("content") or ""
            whole["finish_reason"] = choice.get("finish_reason") or whole.get("finish_reason")
    return whole


def _generated(document: dict[str, Any]) -> Any:
    if document.keys() == {"error"}:
        return Failure(shorten(str(document["error"]), 200))
    return {key: value for key, value in document.items() if key not in _ENVELOPE}


def _outputs(reply: Reply) -> dict[str, Tensor]:
    end = len(reply.body) if reply.json_length is None else int(reply.json_length)
    outputs = {}
    for entry in _parse(reply.body[:end])["outputs"]:
        name, datatype = entry["name"], str(entry["datatype"])
        shape = tuple(map(operator.index, entry["shape"]))
        size = (entry.get("parameters") or {}).get("binary_data_size")
        if size is None:
            items = _at_its_width(flatten([entry["data"]]).items, datatype)
            if len(items) != math.prod(shape):
                raise ValueError(f"{name!r} has {len(items)} values for the shape {list(shape)}")
        else:
            items = _from_binary(memoryview(reply.body)[end : end + size], name, datatype, shape)
            end += size
        if name in outputs:
            raise ValueError(f"{name!r} comes twice")
        outputs[name] = Tensor(shape, items, datatype)
    return outputs


def _at_its_width(items: list[Any], datatype: str) -> list[Any]:
    """0.1 and 0.10000000149011612 are one FP32, and so are 1 and 1.0."""
    known = DATATYPES.get(datatype)
    if not (known and known.kind == "float" and set(map(type, items)) <= {int, float}):
        return items
    with np.errstate(over="ignore"):
        values: list[float] = known.cast(np.array(items, np.float64)).tolist()
    return values


def _from_binary(part: memoryview, name: str, datatype: str, shape: tuple[int, ...]) -> list[Any]:
    if datatype == "BF16":  # The upper half of an FP32. This way needs no ml_dtypes.
        halves = read_binary(part, name, DATATYPES["UINT16"], shape)
        array = (halves.ravel().astype(np.uint32) << 16).view(np.float32)
    else:
        array = read_binary(part, name, DATATYPES[datatype], shape)
    items: list[Any] = array.ravel().tolist()
    return items
