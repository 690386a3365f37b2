"""Runs an event loop that a model's code shares, and must not be able to end."""

import asyncio
import contextlib
from typing import TypeVar

T = TypeVar("T")


def run_until_done(future: asyncio.Future[T], obeys_stop: bool = False) -> T:
    """Like `run_until_complete`, but `sys.exit()` in another task fails only that task.

    `loop.stop()` is ignored too. With `obeys_stop`, it cancels `future` and raises RuntimeError.
    """
    loop, is_running = future.get_loop(), True

    def stop(_: object) -> None:
        if is_running:  # A late callback must not stop the loop's next run.
            loop.stop()

    future.add_done_callback(stop)
    try:
        while not future.done():
            with contextlib.suppress(SystemExit):
                loop.run_forever()
                if obeys_stop and future.cancel():
                    raise RuntimeError("its event loop was stopped")
    finally:
        is_running = False
    return future.result()
