"""/api/embed, and the older /api/embeddings."""

import time

import msgspec

from tokenloom._api.chats import Json
from tokenloom._api.dialects import OLLAMA
from tokenloom._api.ollama.keep_alive import kept_alive
from tokenloom._api.openai.models import choose_model
from tokenloom._api.pooling_options import InputUsage, PoolingOptions, split_batch
from tokenloom._api.service import POST, Route, Service, Services
from tokenloom._frontend.pooling.vectors import floats, pool
from tokenloom._frontend.replies.long_lists import lazily
from tokenloom._protocol.generation import Delta


class _ModelOptions(msgspec.Struct):
    """No other option bears on a vector."""

    num_ctx: int | None = None


class _Options(PoolingOptions, kw_only=True):
    dimensions: int | None = None
    truncate: bool = True
    keep_alive: float | str | None = None
    options: _ModelOptions = msgspec.field(default_factory=_ModelOptions)

    async def embed(self, service: Service, texts: str | list[str], param: str) -> list[Delta]:
        """A call with no text only loads the model."""
        if not texts:
            return []
        inputs, _ = split_batch(texts, param)
        call = self.to_call(service.frontend, inputs, "embed", self.dimensions)
        if (limit := self.options.num_ctx or 0) > 0:
            call.max_tokens = min(limit, call.max_tokens or limit)
        return await pool(service.frontend, call)


class OllamaEmbedRequest(_Options, kw_only=True):
    input: str | list[str] = ""


class OllamaEmbeddingRequest(_Options, kw_only=True):
    prompt: str = ""


async def embed(services: Services, request: OllamaEmbedRequest) -> Json:
    async with kept_alive(services, request.model, "embed", request.keep_alive) as service:
        model, started = choose_model(service.frontend, request), time.monotonic_ns()
        results = await request.embed(service, request.input, "input")
    return {
        "model": model,
        "embeddings": lazily(results, floats, service.frontend.info.hidden_size),
        "total_duration": time.monotonic_ns() - started,
        "load_duration": 0,
        "prompt_eval_count": InputUsage.of(results).prompt_tokens,
        **_fingerprint(results),
    }


async def embed_one(services: Services, request: OllamaEmbeddingRequest) -> Json:
    async with kept_alive(services, request.model, "embed", request.keep_alive) as service:
        choose_model(service.frontend, request)
        results = await request.embed(service, request.prompt, "prompt")
    return {"embedding": floats(results[0]) if results else [], **_fingerprint(results)}


def _fingerprint(results: list[Delta]) -> Json:
    return {"system_fingerprint": results[0].fingerprint} if results else {}


ROUTES = (
    Route(
        ("/api/embed",),
        POST,
        embed,
        OllamaEmbedRequest,
        "Embed texts, as Ollama does",
        dialect=OLLAMA,
        scope="server",
    ),
    Route(
        ("/api/embeddings",),
        POST,
        embed_one,
        OllamaEmbeddingRequest,
        "Embed one text, as Ollama does",
        dialect=OLLAMA,
        scope="server",
    ),
)
