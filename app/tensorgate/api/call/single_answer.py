"""One answer from a model that streams, for a caller who cannot take a stream."""

import contextlib
import copy

from tensorgate.contract import Tensors
from tensorgate.engine.stream import Stream
from tensorgate.errors import (
    Fault,
    InvalidInput,
)
from tensorgate.runtimes.text.signatures import whole_answer


async def joined_answer(stream: Stream) -> Tensors:
    """All that a model has generated."""
    responses = []
    with contextlib.closing(stream):
        while (outcome := await stream.get()) is not None:
            if isinstance(outcome, Fault):
                raise copy.copy(outcome)
            responses.append(outcome)
    return whole_answer(responses)


async def only_response(stream: Stream, verb: str) -> Tensors:
    with contextlib.closing(stream):
        first, second = await stream.get(), await stream.get()
    for outcome in (first, second):
        if isinstance(outcome, Fault):
            raise copy.copy(outcome)
    if not isinstance(first, dict) or second is not None:
        sent = "none" if first is None else "more"
        raise InvalidInput(
            f"{verb} needs one response, but the model sent {sent}; use {verb}_stream"
        )
    return first
