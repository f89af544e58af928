"""A request's `keep_alive`: how long its model stays loaded once it is idle."""

import math
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tokenloom._api.service import Service, Services
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.footprint import ModelTask

_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_AMOUNT = r"([0-9]+(?:\.[0-9]+)?)(ns|us|ms|s|m|h|\Z)"
_FOREVER_SECONDS = 1e9


def idle_seconds(keep_alive: float | str | None) -> float | None:
    """From seconds, or a time such as "1h30m". A negative one never ends."""
    if keep_alive is None or keep_alive == "":
        return None
    if not isinstance(keep_alive, str):
        seconds = keep_alive
    elif len(keep_alive) < 64 and re.fullmatch(f"-?(?:{_AMOUNT})+", keep_alive):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_AMOUNT, keep_alive))
        seconds *= -1 if keep_alive.startswith("-") else 1
    else:
        message = f"keep_alive must be seconds, or a time such as 5m or 1h30m, not {keep_alive!r}."
        raise RequestError(message, param="keep_alive")
    return seconds if 0 <= seconds < _FOREVER_SECONDS else math.inf


@asynccontextmanager
async def kept_alive(
    services: Services, name: str | None, task: ModelTask, keep_alive: float | str | None
) -> AsyncIterator[Service]:
    """Loads the model if need be. Stay in the block until it has done its work."""
    seconds = idle_seconds(keep_alive)
    if services.is_single:
        yield services.loaded()
        return
    model = await services.find(name, task)
    async with services.use(model) as service:
        if seconds is not None:
            services.keep_for(model, seconds)
        yield service
