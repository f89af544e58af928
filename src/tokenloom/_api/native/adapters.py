"""Loading and unloading LoRA adapters."""

from typing import ClassVar

import msgspec

from tokenloom._api.decoding import Body
from tokenloom._api.service import Service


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
    await service.frontend.adapters.load(request.lora_name, request.lora_path)
    return _loaded(service)


async def unload(service: Service, request: UnloadRequest) -> Adapters:
    await service.frontend.adapters.unload(request.lora_name)
    return _loaded(service)


def _loaded(service: Service) -> Adapters:
    return Adapters(
        loaded_adapters={name: one.path for name, one in service.frontend.adapters.loaded.items()}
    )
