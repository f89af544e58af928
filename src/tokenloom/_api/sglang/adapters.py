"""Loading and unloading LoRA adapters."""

from collections.abc import Awaitable
from typing import ClassVar

import msgspec

from tokenloom._api.bodies import Body
from tokenloom._api.error_replies import AdapterRefusal
from tokenloom._api.service import Service, admin_route
from tokenloom._protocol.errors import RequestError


class LoadRequest(Body):
    lora_name: str
    lora_path: str

    # No adapter is ever evicted, so each is as good as pinned.
    ignored: ClassVar[frozenset[str]] = Body.ignored | {"pinned"}


class UnloadRequest(Body):
    lora_name: str


class Adapters(msgspec.Struct, kw_only=True):
    success: bool = True
    error_message: str = ""
    loaded_adapters: dict[str, str]  # each name's path


async def load(service: Service, request: LoadRequest) -> Adapters:
    return await _outcome(service, service.frontend.adapters.load(request.lora_name, request.lora_path))


async def unload(service: Service, request: UnloadRequest) -> Adapters:
    return await _outcome(service, service.frontend.adapters.unload(request.lora_name))


async def _outcome(service: Service, change: Awaitable[None]) -> Adapters:
    try:
        await change
    except RequestError as error:
        raise AdapterRefusal(error, _paths(service)) from None
    return Adapters(loaded_adapters=_paths(service))


def _paths(service: Service) -> dict[str, str]:
    return {name: adapter.path for name, adapter in service.frontend.adapters.loaded.items()}


ROUTES = (
    admin_route("/load_lora_adapter", load, LoadRequest, "Load an adapter"),
    admin_route("/unload_lora_adapter", unload, UnloadRequest, "Unload an adapter"),
)
