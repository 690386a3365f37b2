"""`/v1/completions` and `/v1/chat/completions`, answered whole or as a stream of chunks."""

import codecs
import secrets
import time
from collections.abc import Mapping
from typing import Any, ClassVar

import orjson

from tensorgate.contract import Response, Tensors
from tensorgate.protocols.base import Reply
from tensorgate.protocols.openai.members import (
    Members,
    items,
    refusal,
    text,
    texts,
    texts_not_tokens,
)
from tensorgate.protocols.openai.query import Query, total
from tensorgate.runtimes.text.signatures import CHAT, COMPLETION, GENERATION_ENDING
from tensorgate.tensors.datatypes import object_array
from tensorgate.tensors.json.document import is_list
from tensorgate.util.text import listing, quote

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class Completion(Query):
    """A request to continue a prompt."""

    task, extra_outputs = COMPLETION, GENERATION_ENDING
    harmless: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "n": (1,),
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (False, True),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
        "service_tier": ("auto", "default"),
        "store": (False,),
    }
    _id_prefix, _whole_kind, _chunk_kind = "cmpl", "text_completion", "text_completion"

    def _read(self, members: Members) -> None:
        self._read_input(members)
        self.request.parameters = _sampling(members)
        self.streams = bool(members.take("stream", bool))
        options = Members(members.pop("stream_options", {}), "stream_options")
        self._streams_usage = bool(options.take("include_usage", bool))
        options.close({"include_obfuscation": (False,)})
        self._id, self._created = f"{self._id_prefix}-{secrets.token_hex(12)}", int(time.time())
        self._latest: Tensors = {}
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._has_begun = False

    def _read_input(self, members: Members) -> None:
        prompts = texts_not_tokens(members.require("prompt"), "prompt")
        if len(prompts) > 1:
            raise refusal("prompt", f"has {len(prompts)} texts; send each in a request of its own")
        self.request.inputs["prompt"] = object_array(prompts)

    def reply(self, response: Response) -> Reply:
        self._latest |= response.outputs
        piece = self._utf8.decode(b"".join(response.outputs.get("text", ())), not self.streams)
        if self.streams:
            return self._encoded([self._choice(piece, None)])
        return self._encoded([self._choice(piece, self._finish_reason())], self._usage())

    def last_events(self) -> list[Reply]:
        rest = self._utf8.decode(b"", True)
        events = [self._encoded([self._choice(rest, self._finish_reason())])]
        if self._streams_usage:
            events.append(self._encoded([], self._usage()))
        return [*events, Reply(b"[DONE]")]

    def _choice(self, piece: str, finish_reason: str | None) -> dict[str, object]:
        content = self._content(piece)
        self._has_begun = True
        return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}

    def _content(self, piece: str) -> dict[str, object]:
        return {"text": piece}

    def _finish_reason(self) -> str:
        return b"".join(self._latest.get("finish_reason", ())).decode(errors="replace") or "stop"

    def _usage(self) -> dict[str, int]:
        counts = {x: total(self._latest, x) for x in ("prompt_tokens", "completion_tokens")}
        return counts | {"total_tokens": sum(counts.values())}

    def _encoded(self, choices: list[object], usage: dict[str, int] | None = None) -> Reply:
        document: dict[str, object] = {
            "id": self._id,
            "object": self._chunk_kind if self.streams else self._whole_kind,
            "created": self._created,
            "model": self.model,
            "choices": choices,
        }
        if usage or self._streams_usage:
            document["usage"] = usage
        return Reply(orjson.dumps(document))


class Chat(Completion):
    """A request for the assistant's next message."""

    task = CHAT
    _id_prefix, _whole_kind, _chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _read_input(self, members: Members) -> None:
        messages = items(members.require("messages"), "messages")
        cells = [x for index, y in enumerate(messages) for x in _message(y, f"messages[{index}]")]
        self.request.inputs["messages"] = object_array(cells).reshape(-1, 2)

    def _content(self, piece: str) -> dict[str, object]:
        message = {"role": "assistant", "content": piece}
        if not self.streams:
            return {"message": message | {"refusal": None}}
        return {"delta": {"content": piece} if self._has_begun else message}


def _sampling(members: Members) -> dict[str, Any]:
    """The parameters for the model: only those that were given."""
    limits = {members.take(x, int, 1) for x in ("max_tokens", "max_completion_tokens")} - {None}
    if len(limits) > 1:
        raise refusal("max_completion_tokens", "differs from max_tokens; send only one of them")
    stop = members.pop("stop", [])
    given = {
        "max_tokens": min(limits, default=None),
        "temperature": members.take("temperature", float, 0, 2),
        "top_p": members.take("top_p", float, 0, 1),
        "seed": members.take("seed", int, -(2**63)),
        "stop": None if stop in ([], "") else [x.decode() for x in texts(stop, "stop")],
    }
    return {name: value for name, value in given.items() if value is not None}


def _message(value: object, where: str) -> tuple[bytes, bytes]:
    members = Members(value, where)
    role = text(members.require("role"), f"{where}.role").decode()
    if role not in _ROLES:
        raise refusal(f"{where}.role", f"must be one of {listing(_ROLES)}, got {quote(role)}")
    content = members.pop("content")
    members.close({"tool_calls": ([],), "annotations": ([],)})
    where += ".content"
    if not is_list(content):
        return _ROLES[role].encode(), text(content, where)
    parts = [_part(x, f"{where}[{index}]") for index, x in enumerate(items(content, where))]
    return _ROLES[role].encode(), b"\n".join(parts)


def _part(value: object, where: str) -> bytes:
    members = Members(value, where)
    if (kind := members.take("type", str) or "") != "text":
        raise refusal(f"{where}.type", f"is {quote(kind)}, but only 'text' is supported")
    content = text(members.require("text"), f"{where}.text")
    members.close()
    return content
