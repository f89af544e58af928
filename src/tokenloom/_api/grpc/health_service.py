"""The standard health service, and the wait for a change that every watching stream shares."""

import asyncio
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tokenloom._api.service import Services

_Reply = health_pb2.HealthCheckResponse


async def state_changes(services: Services) -> AsyncGenerator[None, None]:
    """Yields now, and whenever the engine's state may have changed. It ends rather than hold up a drain."""
    changed = asyncio.Event()
    services.watchers.append(changed.set)
    try:
        while True:
            changed.clear()
            is_last = services.draining
            yield
            if is_last:
                return
            await changed.wait()
    finally:
        services.watchers.remove(changed.set)


class StandardHealth(health_pb2_grpc.HealthServicer):
    """The library's servicer keeps a copy of the state, and its watches never end."""

    def __init__(self, services: Services, service_names: Collection[str]) -> None:
        self._services = services
        self._names = {"", *service_names}

    async def Check(self, request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> _Reply:
        if request.service not in self._names:
            await context.abort(grpc.StatusCode.NOT_FOUND, "No service has that name.")
        return self._status(request.service)

    async def Watch(self, request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> None:
        sent = None
        async with aclosing(state_changes(self._services)) as changes:
            async for _ in changes:
                if (status := self._status(request.service)) != sent:
                    sent = status
                    await context.write(status)

    def _status(self, name: str) -> _Reply:
        if name not in self._names:
            return _Reply(status=_Reply.SERVICE_UNKNOWN)
        return _Reply(status=_Reply.SERVING if self._services.is_ready else _Reply.NOT_SERVING)
