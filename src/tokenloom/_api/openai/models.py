"""/v1/models, and the check of the model that a request names."""

import time
from typing import Literal, Protocol

import msgspec

from tokenloom._api.bodies import Body
from tokenloom._api.service import GET, Route, Service
from tokenloom._frontend.frontend import Frontend
from tokenloom._serving.models import ANY_NAME, LATEST, is_named, not_served

_STARTED = int(time.time())


class ModelCard(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "sglang"  # how SGLang's router recognizes a worker that speaks its protocol
    root: str
    parent: str | None = None  # the base model, for an adapter
    max_model_len: int


class ModelList(msgspec.Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class ModelRequest(Body):
    model: str


def check_model(frontend: Frontend, name: str | None) -> None:
    config = frontend.config
    if not name or name == "default" or ANY_NAME in config.model_aliases:
        return
    if not (is_named(config, name) or is_named(config, name.removesuffix(LATEST))):
        raise not_served(name, [frontend.model_name])


class _NamesModel(Protocol):
    model: str | None
    lora_path: str | None


def choose_model(frontend: Frontend, request: _NamesModel) -> str:
    """Settles the request's `lora_path`, and returns the name of the model that will answer."""
    name = request.model
    if name and not (frontend.adapters.named_by(name) or is_named(frontend.config, name)):
        name = name.removesuffix(LATEST)
    if not (name and frontend.adapters.named_by(name)):
        check_model(frontend, name)
    request.lora_path = frontend.adapters.choose(name, request.lora_path)
    return request.lora_path or frontend.model_name


async def list_models(service: Service, request: Body) -> ModelList:
    frontend = service.frontend
    return ModelList(
        data=[_card(frontend), *(_adapter_card(frontend, name) for name in frontend.adapters.loaded)]
    )


async def retrieve_model(service: Service, request: ModelRequest) -> ModelCard:
    if adapter := service.frontend.adapters.named_by(request.model):
        return _adapter_card(service.frontend, adapter)
    check_model(service.frontend, request.model)
    return _card(service.frontend)


def _adapter_card(frontend: Frontend, name: str) -> ModelCard:
    path = frontend.adapters.loaded[name].path
    return msgspec.structs.replace(_card(frontend), id=name, root=path, parent=frontend.model_name)


def _card(frontend: Frontend) -> ModelCard:
    name = frontend.model_name
    return ModelCard(id=name, created=_STARTED, root=name, max_model_len=frontend.info.context_length)


ROUTES = (
    Route(("/v1/models",), GET, list_models, Body, "List the served model"),
    Route(("/v1/models/{model}",), GET, retrieve_model, ModelRequest, "Describe a model"),
)
