"""/health, /ready and /health_generate. The message of a 503 names the state."""

import asyncio
import contextlib
import os
import time

from msgspec.structs import replace

from tokenloom._api.decoding import Body
from tokenloom._api.service import PlainText, Service
from tokenloom._protocol.errors import RequestError

_PROBE_SECONDS = 20
_LOOK_SECONDS = 0.25


async def health(service: Service, request: Body) -> PlainText:
    service.frontend.health.require_ready()
    return PlainText()


async def health_generate(service: Service, request: Body) -> PlainText:
    """Probes only an idle engine: the watchdog speaks for a busy one, and a resting one would not answer."""
    frontend = service.frontend
    frontend.health.require_ready()
    if not frontend.unfinished_choices and not frontend.health.is_resting:
        rid = os.urandom(16).hex()
        frontend.monitor.unwatched.add(rid)
        probe = asyncio.create_task(_generate_a_token(service, rid))
        deadline = time.monotonic() + _PROBE_SECONDS
        try:
            while not probe.done() and not frontend.health.is_resting:
                frontend.health.require_ready()
                if time.monotonic() > deadline:
                    raise RequestError(
                        f"The engine is stuck: it gave no token in {_PROBE_SECONDS} seconds.", 503
                    )
                await asyncio.wait([probe], timeout=_LOOK_SECONDS)
        finally:
            probe.cancel()
            frontend.monitor.unwatched.remove(rid)
    return await health(service, request)


async def _generate_a_token(service: Service, rid: str) -> None:
    with contextlib.suppress(RequestError):  # an engine that refuses work, as with a full queue, is alive
        await service.results([replace(service.frontend.health_probe(), rid=rid)])
