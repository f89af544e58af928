"""/v1/models, and the check of the model that a request names."""

import time
from typing import Literal, Protocol

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from tokenloom._api.bodies import Body
from tokenloom._api.dialects import OPENAI
from tokenloom._api.service import GET, Route, Service, Services
from tokenloom._frontend.frontend import Frontend
from tokenloom._protocol.footprint import ModelTask
from tokenloom._serving.models import ANY_NAME, LATEST, Offered, is_named, not_served

_STARTED = int(time.time())


class ModelCard(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "sglang"  # how SGLang's router recognizes a worker that speaks its protocol
    root: str
    parent: str | None = None  # the base model, for an adapter
    max_model_len: int
    task: ModelTask | UnsetType = UNSET  # these two only where there are several models
    state: str | UnsetType = UNSET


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


async def list_models(services: Services, request: Body) -> ModelList:
    await services.refresh()
    return ModelList(data=[card for model in services.offered for card in _cards(services, model).values()])


async def retrieve_model(services: Services, request: ModelRequest) -> ModelCard:
    model = await services.find(request.model)
    return _cards(services, model)[model.adapter_named(request.model) or model.name]


def _cards(services: Services, model: Offered[Service]) -> dict[str, ModelCard]:
    """The model's, and then those of its adapters."""
    name = model.name
    card = ModelCard(id=name, created=_STARTED, root=name, max_model_len=model.context_length)
    if not services.is_single:
        card.task, card.state = model.task, model.state
    adapters = {own: replace(card, id=own, root=path, parent=name) for own, path in model.adapters.items()}
    return {name: card} | adapters


ROUTES = (
    Route(("/v1/models",), GET, list_models, Body, "List the models", dialect=OPENAI, scope="server"),
    Route(
        ("/v1/models/{model}",),
        GET,
        retrieve_model,
        ModelRequest,
        "Describe a model",
        dialect=OPENAI,
        scope="server",
    ),
)
