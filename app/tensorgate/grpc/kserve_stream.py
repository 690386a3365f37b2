"""`ModelStreamInfer`: many requests on one stream, each of which is a call of its own.

Each request has a task. The next is read only once it has been decoded, so requests reach their
models in order, and then run side by side. An ordinary model's replies, and all refusals, leave in
the order of the requests. A model that streams sends its replies whenever it has them.
"""

import asyncio
import contextlib
import math
from typing import TypeAlias

from tensorgate.api.api import Api
from tensorgate.api.call.call import Call
from tensorgate.api.caller import Endpoint
from tensorgate.errors import Fault
from tensorgate.grpc.rpc import Rpc
from tensorgate.protocols.kserve.grpc_infer import GrpcInferCall, reply_head, stream_reply
from tensorgate.protocols.kserve.grpc_message import InferMessage, parse
from tensorgate.util.protobuf.wire import delimited

_Call: TypeAlias = Call[InferMessage, bytes]

_MOST_BYTES = 64 << 20
"""No more requests are read while a stream's unfinished calls hold this much."""


class InferStream:
    """One stream's requests and replies. The event loop owns it."""

    def __init__(self, api: Api, endpoint: Endpoint[InferMessage, bytes], rpc: Rpc) -> None:
        self._api, self._endpoint, self._rpc = api, endpoint, rpc
        self._ends_on_error = rpc.caller.headers.get(b"triton_grpc_error") == b"true"
        self._unfinished = self._held = 0
        self._is_decoding = self._is_broken = False
        self._may_read = asyncio.Event()
        self._writing = asyncio.Lock()
        self._last_in_order: asyncio.Task[object] | None = None

    async def run(self) -> None:
        """A fault that one request's task raises cancels the others, and ends the stream."""
        try:
            async with asyncio.TaskGroup() as tasks:
                while (data := await self._rpc.read()) is not None:
                    self._is_decoding = True
                    self._count(1, len(data))
                    tasks.create_task(self._answer(data))
                    del data
                    await self._may_read.wait()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    def _count(self, requests: int = 0, size: int = 0) -> None:
        """Note a change in what the stream holds. A full stream makes its writer wait."""
        self._unfinished += requests
        self._held += size
        is_full = self._unfinished >= self._api.settings.max_queue_size or self._held >= _MOST_BYTES
        (self._may_read.clear if is_full or self._is_decoding else self._may_read.set)()

    def _read_on(self) -> None:
        self._is_decoding = False
        self._count()

    async def _answer(self, data: bytes) -> None:
        previous, self._last_in_order = self._last_in_order, asyncio.current_task()
        size, id_field, decoded = len(data), None, None
        try:
            with (call := self._rpc.begin(self._endpoint, is_one_of_many=True)):
                message = await self._api.inference.codec.run(size, parse, data)
                id_field = delimited(3, message.envelope.id.encode())
                await self._rpc.accept(call, data, lambda *_, x=message: (x.address, x))
                del data, message
                decoded = await call.decode()
                assert isinstance(decoded, GrpcInferCall)
                self._read_on()
                if decoded.call.description.streams:
                    self._last_in_order, previous = previous, None
                    await self._relay(call, id_field, decoded.wants_empty_final)
                else:
                    await self._send(call, stream_reply(await call.result(), True), previous)
        except Fault as fault:
            if self._is_broken:
                raise
            if id_field is None:  # No reply could say which request it is about.
                await _finished(previous)
                raise
            if decoded is None:
                self._read_on()
            await _finished(previous)
            if call.queued_version is not None:
                await self._write(self._model_error(call, id_field, fault, True))
            else:
                await self._write(stream_reply(id_field, None, str(fault)))
        finally:
            self._count(-1, -size)
            self._rpc.caller.truncated += call.caller.truncated if call.caller else 0

    async def _relay(self, call: _Call, id_field: bytes, wants_empty_final: bool) -> None:
        with contextlib.closing(await call.open_stream()) as stream:
            while (reply := await call.next_reply(stream)) is not None:
                is_final = stream.has_given_final
                if isinstance(reply, Fault):
                    await self._send(call, self._model_error(call, id_field, reply, is_final))
                else:
                    await self._send(call, stream_reply(reply, is_final))
                if is_final:
                    return
        if wants_empty_final:
            await self._send(call, stream_reply(_no_outputs(call, id_field), True))

    def _model_error(self, call: _Call, id_field: bytes, fault: Fault, is_final: bool) -> bytes:
        if self._ends_on_error:
            self._is_broken = True
            raise fault
        return stream_reply(_no_outputs(call, id_field), is_final, str(fault))

    async def _send(
        self, call: _Call, reply: bytes, previous: "asyncio.Task[object] | None" = None
    ) -> None:
        call.begin_sending(len(reply))
        self._count(size=len(reply))
        try:
            if previous and not previous.done():
                call.transfer_began_at = math.inf  # This wait is not the reader's doing.
                await _finished(previous)
                call.begin_sending(len(reply))
            await self._write(reply)
        finally:
            self._count(size=-len(reply))
        call.transfer_began_at = math.inf

    async def _write(self, reply: bytes) -> None:
        async with self._writing:
            try:
                await self._rpc.write(reply)
            except BaseException:  # The reply may be half sent, so nothing can follow it.
                self._is_broken = True
                raise


def _no_outputs(call: _Call, id_field: bytes) -> bytes:
    return reply_head(call.model, call.queued_version or 0) + id_field


async def _finished(task: "asyncio.Task[object] | None") -> None:
    if task and not task.done():
        await asyncio.wait([task])
