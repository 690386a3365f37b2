"""The error body, and the list of models."""

import time

from tensorgate.contract import Description
from tensorgate.errors import Fault, NotFound, Unauthorized
from tensorgate.protocols.openai.members import BadMember
from tensorgate.runtimes.text.signatures import CHAT, COMPLETION, EMBEDDING, RERANKING

_STARTED_AT = int(time.time())


def error(status: int, message: str, fault: Fault | None) -> dict[str, str | None]:
    code = None
    if isinstance(fault, NotFound | Unauthorized):
        code = "model_not_found" if isinstance(fault, NotFound) else "invalid_api_key"
    return {
        "message": message,
        "type": "invalid_request_error" if status < 500 else "server_error",
        "param": fault.member if isinstance(fault, BadMember) else None,
        "code": code,
    }


def answers_a_route(description: Description) -> bool:
    return any(task.find(description) for task in (EMBEDDING, RERANKING, CHAT, COMPLETION))


def model(name: str) -> dict[str, object]:
    return {"id": name, "object": "model", "created": _STARTED_AT, "owned_by": "tensorgate"}


def model_list(names: list[str]) -> dict[str, object]:
    return {"object": "list", "data": list(map(model, names))}
