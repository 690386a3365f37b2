"""gRPC's standard health service, which Kubernetes and load balancers ask. It needs no key."""

import asyncio
from typing import Any

from tensorgate.grpc.methods import Methods, parse_small
from tensorgate.grpc.rpc import Rpc
from tensorgate.protocols.messages import Message, message_class

_REQUEST = message_class("grpc.health.v1.HealthCheckRequest")
_REPLY = message_class("grpc.health.v1.HealthCheckResponse")
_WATCH_EVERY_S = 0.1


def register(methods: Methods) -> None:
    models = methods.api.models

    async def status_of(service: str) -> str:
        """As in Triton, any name stands for readiness. One is kept for a liveness probe."""
        if service != "liveness":
            await models.check_readiness()
        trouble = models.why_not_live() if service == "liveness" else models.why_not_ready()
        return "NOT_SERVING" if trouble else "SERVING"

    async def check(request: Message, rpc: Rpc) -> dict[str, Any]:
        return {"status": await status_of(request.service)}

    async def watch(rpc: Rpc) -> None:
        if (data := await rpc.read()) is None:
            return
        service, sent = parse_small(_REQUEST, data).service, ""
        while True:
            if (status := await status_of(service)) != sent:
                await rpc.write(_REPLY(status=status).SerializeToString())
                sent = status
            elif methods.shutdown.has_begun:
                rpc.was_cut_short = True
                return
            else:
                await asyncio.sleep(_WATCH_EVERY_S)

    methods.plain("grpc.health.v1.Health/Check", check, is_open=True)
    methods.stream("grpc.health.v1.Health/Watch", watch, is_open=True)
