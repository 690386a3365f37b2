"""Calls in both directions between two of our processes, over a socket pair.

Messages take effect in the order in which they were sent. Declare each side's methods as a
Protocol. One side then serves `Methods[That](target)`, the other calls through `Remote[That]`,
and mypy checks both. Arguments go by position.
"""

import asyncio
import contextlib
import functools
import inspect
import itertools
import pickle
import socket
import struct
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from tensorgate.errors import Fault, InternalError, Unavailable
from tensorgate.ipc.pickles import dumps
from tensorgate.util.aio import Tasks

Interface = TypeVar("Interface")
P = ParamSpec("P")
T = TypeVar("T")

_SIZE = struct.Struct("=Q")
_ANSWER = ""


class ConnectionClosed(Unavailable):
    """The other process has gone."""

    def __init__(self, message: str = "the server is shutting down") -> None:
        super().__init__(message)


class Methods(Generic[Interface]):
    """The dispatch table for an object that implements `Interface`."""

    def __init__(self, target: Interface) -> None:
        self.target = target


def _find(name: str, tables: Iterable[Methods[Any]]) -> Any:
    return next(getattr(x.target, name) for x in tables if hasattr(x.target, name))


class RpcConnection:
    """One end of a connection, on an event loop. It both makes calls and answers them."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._tasks = Tasks()

    @classmethod
    async def over(cls, connection: socket.socket) -> "RpcConnection":
        return cls(*await asyncio.open_unix_connection(sock=connection))

    def notify(self, method: str, *arguments: object) -> None:
        self._send(0, method, arguments)

    async def call(self, method: str, *arguments: object) -> Any:
        """Return the other side's result, or raise its fault or `ConnectionClosed`."""
        if self._writer.is_closing():
            raise ConnectionClosed
        number = next(self._numbers)
        self._waiting[number] = asyncio.get_running_loop().create_future()
        self._send(number, method, arguments)
        try:
            result = await self._waiting[number]
        finally:
            del self._waiting[number]
        if isinstance(result, Fault):
            raise result
        return result

    async def receive(self) -> tuple[int, str, Any]:
        """The next message: its call number, method and arguments."""
        (size,) = _SIZE.unpack(await self._reader.readexactly(_SIZE.size))
        number, method, payload = pickle.loads(await self._reader.readexactly(size))
        return number, method, payload

    async def serve(self, *tables: Methods[Any]) -> None:
        """Answer calls until the other side is gone."""
        try:
            while True:
                number, method, payload = await self.receive()
                if method == _ANSWER:
                    self._resolve(number, payload)
                else:
                    self._tasks.start(self._answer(number, _find(method, tables), payload))
        except (EOFError, ConnectionError):
            pass
        finally:
            self.close()
            await self._tasks.cancel()

    def close(self) -> None:
        self._writer.close()
        for number in self._waiting:
            self._resolve(number, ConnectionClosed())

    async def _answer(
        self, number: int, method: Callable[..., Awaitable[object] | None], arguments: tuple[object]
    ) -> None:
        result: object = InternalError()
        try:
            returned = method(*arguments)
            result = await returned if inspect.isawaitable(returned) else returned
        except Fault as fault:
            result = fault
        finally:
            if number:
                self._send(number, _ANSWER, result)

    def _resolve(self, number: int, result: object) -> None:
        if (future := self._waiting.get(number)) and not future.done():
            future.set_result(result)

    def _send(self, number: int, method: str, payload: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(_framed(number, method, payload))


class Remote(Generic[Interface]):
    """The other process's `Interface`, as in `await remote.call(Fleet.unload, load_id)`."""

    def __init__(self, connection: RpcConnection) -> None:
        self._connection = connection
        self.proxy = cast(Interface, _Proxy(connection))
        """Stands in for the other side's object, if all of its methods are async."""

    async def call(
        self,
        method: Callable[Concatenate[Interface, P], Awaitable[T]],
        *arguments: P.args,
        **named: P.kwargs,
    ) -> T:
        """Return the result, or raise the other side's fault or `ConnectionClosed`."""
        assert not named, "arguments go by position"
        return cast(T, await self._connection.call(method.__name__, *arguments))

    def notify(
        self,
        method: Callable[Concatenate[Interface, P], object],
        *arguments: P.args,
        **named: P.kwargs,
    ) -> None:
        """Send a call, and wait for no answer."""
        assert not named, "arguments go by position"
        self._connection.notify(method.__name__, *arguments)


class _Proxy:
    def __init__(self, connection: RpcConnection) -> None:
        self._connection = connection

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        return functools.partial(self._connection.call, name)


class BlockingRpcClient:
    """The calling end of a `RpcConnection`, for the threads of a process that has no event loop."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Future[Any]] = {}
        self._sending = threading.RLock()  # A finalizer may call in the middle of a call.
        threading.Thread(target=self._read_answers, daemon=True).start()

    def submit(self, method: str, arguments: tuple[object, ...]) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._waiting[number := next(self._numbers)] = future
        message = _framed(number, method, arguments)
        with self._sending:
            self._socket.sendall(message)
        return future

    def _read_answers(self) -> None:
        with contextlib.suppress(OSError), self._socket.makefile("rb") as stream:
            while size := stream.read(_SIZE.size):
                number, _, result = pickle.loads(stream.read(*_SIZE.unpack(size)))
                future = self._waiting.pop(number)
                (future.set_exception if isinstance(result, Fault) else future.set_result)(result)
        for future in list(self._waiting.values()):
            future.set_exception(ConnectionClosed())


def _framed(number: int, method: str, payload: object) -> bytes:
    data = dumps((number, method, payload))
    return _SIZE.pack(len(data)) + data
