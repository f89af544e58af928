"""/api/tags, /api/ps, /api/show and /api/version. None of them loads a model."""

import asyncio
import contextlib
from pathlib import Path
from typing import ClassVar

import xxhash

from tokenloom._api.bodies import Body
from tokenloom._api.chats import Json
from tokenloom._api.dialects import OLLAMA
from tokenloom._api.ollama.generation import timestamp
from tokenloom._api.service import GET, POST, Route, Service, Services
from tokenloom._checkpoints.folder import is_gguf, model_folder
from tokenloom._files import read_optional_json
from tokenloom._frontend.chat.template import checkpoint_templates
from tokenloom._frontend.infill import Infill
from tokenloom._frontend.monitor.info import package_version
from tokenloom._hub.store import stamp_of
from tokenloom._protocol.errors import RequestError, StartupError
from tokenloom._serving.models import Offered

_API_VERSION = "0.13.4"  # of the Ollama whose API this is; clients choose what to send by it
_NEVER = "9999-01-01T00:00:00Z"
_UNREADABLE = (OSError, StartupError)  # a model's files may be gone while it is served


class ShowRequest(Body):
    name: str | None = None  # the older name of `model`

    ignored: ClassVar[frozenset[str]] = Body.ignored | {"options", "system", "template", "verbose"}


async def version(services: Services, request: Body) -> Json:
    return {"version": _API_VERSION, "tokenloom": package_version()}


async def tags(services: Services, request: Body) -> Json:
    await services.refresh()
    entries = []
    for model in list(services.offered):
        entry = await asyncio.to_thread(_entry, model)
        details = entry["details"] | {"parent_model": model.name}
        entries += [
            entry,
            *(entry | {"name": name, "model": name, "details": details} for name in model.adapters),
        ]
    return {"models": entries}


async def ps(services: Services, request: Body) -> Json:
    entries = []
    for model in [model for model in services.offered if model.service]:
        entry = await asyncio.to_thread(_entry, model)
        entry["size"] = size = model.memory_bytes or entry["size"]
        is_on_cpu = model.service is None or model.service.frontend.info.device == "cpu"
        entry["size_vram"] = 0 if is_on_cpu else size
        entry["context_length"] = model.context_length
        entry["expires_at"] = _NEVER if model.leaves_at is None else timestamp(model.leaves_at)
        entries.append(entry)
    return {"models": entries}


async def show(services: Services, request: ShowRequest) -> Json:
    return await asyncio.to_thread(_shown, await services.find(request.model or request.name))


def _entry(model: Offered[Service]) -> Json:
    path = model.config.model_path
    files: list[tuple[int, int]] = []
    with contextlib.suppress(*_UNREADABLE):
        files = stamp_of(Path(path))
    family = str(_settings(model).get("model_type", ""))
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": timestamp(max((modified for _, modified in files), default=0) / 1e9),
        "size": sum(size for size, _ in files),
        "digest": xxhash.xxh3_128_hexdigest(repr((model.name, files)).encode()),  # changes with the files
        "details": {
            "parent_model": "",
            "format": "gguf" if is_gguf(path) else "safetensors",
            "family": family,
            "families": [family],
            "parameter_size": "",
            "quantization_level": model.config.precision,
        },
    }


def _settings(model: Offered[Service]) -> Json:
    with contextlib.suppress(*_UNREADABLE):
        return read_optional_json(model_folder(model.config.model_path) / "config.json")
    return {}


def _shown(model: Offered[Service]) -> Json:
    entry, settings = _entry(model), _settings(model)
    family, template, has = entry["details"]["family"], "", {}
    if service := model.service:
        template = service.chat.template_source
        has = {"thinking": service.chat.thinks, "vision": service.frontend.info.image_tiling is not None}
        with contextlib.suppress(RequestError):
            has["insert"] = bool(Infill(service.frontend, "suffix"))
    else:  # as far as its small files tell
        with contextlib.suppress(*_UNREADABLE):
            folder = model_folder(model.config.tokenizer_path or model.config.model_path)
            templates = checkpoint_templates(folder, read_optional_json(folder / "tokenizer_config.json"))
            template = templates.get("default", "")
        has = {"thinking": "think" in template, "vision": "vision_config" in settings}
    has = {"completion": True, "tools": bool(template), **has} if model.task == "generate" else {}
    has["embedding"] = model.task == "embed"
    facts = {"general.architecture": family, f"{family}.context_length": model.context_length}
    if width := settings.get("hidden_size"):
        facts[f"{family}.embedding_length"] = width
    return {
        "modelfile": "",
        "parameters": f"num_ctx {model.context_length}",
        "template": template,
        "details": entry["details"],
        "model_info": facts,
        "capabilities": [name for name, is_present in has.items() if is_present],
        "modified_at": entry["modified_at"],
    }


ROUTES = (
    Route(("/api/version",), GET, version, Body, "Give Ollama's version", dialect=OLLAMA, scope="server"),
    Route(("/api/tags",), GET, tags, Body, "List the models", dialect=OLLAMA, scope="server"),
    Route(("/api/ps",), GET, ps, Body, "List the loaded models", dialect=OLLAMA, scope="server"),
    Route(("/api/show",), POST, show, ShowRequest, "Describe a model", dialect=OLLAMA, scope="server"),
)
