"""Runs an event loop that a model's code shares, and must not be able to end."""

import asyncio
import contextlib
from typing import TypeVar

T = TypeVar("T")


def run_until_done(future: asyncio.Future[T]) -> T:
    """Like `run_until_complete`, but `sys.exit()` in another task fails only that task."""
    loop = future.get_loop()
    future.add_done_callback(lambda _: loop.stop())
    while not future.done():
        with contextlib.suppress(SystemExit):
            loop.run_forever()
    return future.result()
