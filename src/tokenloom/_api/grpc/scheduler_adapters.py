"""The scheduler service's LoRA calls. Its callers make up an id for each adapter; HTTP uses the name."""

from typing import Any

from tokenloom._api.grpc.call import Call, Reply
from tokenloom._api.grpc.fields import set_fields


class AdapterIds:
    """An adapter that was loaded without an id, or in another way, has its name as its id."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # by id

    def name_of(self, id: str) -> str:
        return self._names.get(id, id)

    async def load(self, call: Call, message: Any) -> Reply:
        call.route("/load_lora_adapter")  # the key comes before any other refusal
        if message.lora_id in await self._ids(call):
            reply = {"success": False, "message": f"Another adapter has the id {message.lora_id[:80]!r}."}
        else:
            reply = await call.outcome("/load_lora_adapter", **set_fields(message, "lora_id"))
        if reply["success"] and message.lora_id:
            self._names[message.lora_id] = message.lora_name
        return reply | {"loaded_lora_ids": await self._ids(call)}

    async def unload(self, call: Call, message: Any) -> Reply:
        name = message.lora_name or self.name_of(message.lora_id)
        reply = await call.outcome("/unload_lora_adapter", lora_name=name)
        return reply | {"loaded_lora_ids": await self._ids(call)}

    async def describe(self, call: Call, message: Any) -> Reply:
        return {"loaded_adapters": await self._loaded(call)}

    async def _ids(self, call: Call) -> list[str]:
        return [adapter["lora_id"] for adapter in await self._loaded(call)]

    async def _loaded(self, call: Call) -> list[Reply]:
        paths = {
            card["id"]: card["root"] for card in (await call.json("/v1/models"))["data"] if card.get("parent")
        }
        self._names = {id: name for id, name in self._names.items() if name in paths}
        ids = {name: id for id, name in self._names.items()}
        return [
            {"lora_id": ids.get(name, name), "lora_name": name, "lora_path": path}
            for name, path in paths.items()
        ]
