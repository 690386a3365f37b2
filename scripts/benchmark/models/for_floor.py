"""Reads a request's body and sends the reply that was made ready for a body of that size."""

import pickle
from pathlib import Path
from typing import Any

REPLIES = pickle.loads(Path(__file__).with_name("replies.pickle").read_bytes())


async def app(scope: Any, receive: Any, send: Any) -> None:
    size, has_more = 0, True
    while has_more:
        message = await receive()
        size += len(message.get("body", b""))
        has_more = message.get("more_body", False)
    headers, body = REPLIES.get(size, ((), b""))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})
