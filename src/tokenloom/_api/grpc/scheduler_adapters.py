"""The scheduler service's LoRA calls. Its callers make up an id for each adapter; HTTP uses the name."""

from typing import Any

from tokenloom._api.grpc.call import Call, Reply
from tokenloom._api.grpc.fields import set_fields


class AdapterIds:
    """An adapter that was loaded without an id, or in another way, has its name as its id."""

    def __init__(self) -> None:
        self._requests: dict[str, Any] = {}  # the message that loaded each name

    def name_of(self, id: str) -> str:
        return next((name for name, request in self._requests.items() if request.lora_id == id), id)

    async def load(self, call: Call, message: Any) -> Reply:
        call.route("/load_lora_adapter")  # the key comes before any other refusal
        if (id := message.lora_id or message.lora_name) in self._ids(call):
            reply = {"success": False, "message": f"An adapter with the id {id[:80]!r} is already loaded."}
        else:
            reply = await call.outcome("/load_lora_adapter", **set_fields(message, "lora_id"))
        if reply["success"]:
            message.lora_id = id
            self._requests[message.lora_name] = message
        return reply | {"loaded_lora_ids": self._ids(call)}

    async def unload(self, call: Call, message: Any) -> Reply:
        call.route("/unload_lora_adapter")
        name = self.name_of(message.lora_id) or message.lora_name
        if message.lora_name in ("", name):
            reply = await call.outcome("/unload_lora_adapter", lora_name=name)
        else:
            reply = {"success": False, "message": "lora_id and lora_name do not name the same adapter."}
        return reply | {"loaded_lora_ids": self._ids(call)}

    async def describe(self, call: Call, message: Any) -> Reply:
        return {"loaded_adapters": self._loaded(call)}

    def _ids(self, call: Call) -> list[str]:
        return [adapter["lora_id"] for adapter in self._loaded(call)]

    def _loaded(self, call: Call) -> list[Reply]:
        loaded = call.service.frontend.adapters.loaded
        self._requests = {name: request for name, request in self._requests.items() if name in loaded}
        return [
            {"lora_id": name, "lora_name": name, "lora_path": adapter.path}
            | (set_fields(self._requests[name]) if name in self._requests else {})
            for name, adapter in loaded.items()
        ]
