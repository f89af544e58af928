"""The table of routes, from which both the server and its OpenAPI description are built."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from tokenloom._api.decoding import Body
from tokenloom._api.native import (
    adapters,
    control,
    encode,
    generate,
    health,
    info,
    metrics,
    profiling,
    tokens,
)
from tokenloom._api.native.request import GenerateRequest
from tokenloom._api.openai import chat, completions, embeddings, models, scoring
from tokenloom._api.service import Service

_GET, _POST, _EITHER = ("GET",), ("POST",), ("GET", "POST")


@dataclass(frozen=True)
class Route:
    paths: tuple[str, ...]
    methods: tuple[str, ...]
    handler: Callable[[Service, Any], Awaitable[object]]
    body_type: type[Body]
    summary: str
    needs_key: bool = True
    admin: bool = False  # it reads or writes the server's files, or changes its weights


ROUTES = (
    Route(
        ("/v1/completions",), _POST, completions.complete, completions.CompletionRequest, "Continue prompts"
    ),
    Route(("/v1/chat/completions",), _POST, chat.chat, chat.ChatRequest, "Answer a conversation"),
    Route(("/generate",), ("POST", "PUT"), generate.generate, GenerateRequest, "Generate, natively"),
    Route(("/v1/embeddings",), _POST, embeddings.embeddings, embeddings.EmbeddingRequest, "Embed texts"),
    Route(("/encode",), ("POST", "PUT"), encode.encode, encode.EncodeRequest, "Embed texts, natively"),
    Route(("/classify",), ("POST", "PUT"), encode.classify, encode.EncodeRequest, "Get class logits"),
    Route(("/v1/classify",), _POST, scoring.classify, scoring.ClassifyRequest, "Get class probabilities"),
    Route(("/v1/rerank",), ("POST", "PUT"), scoring.rerank, scoring.RerankRequest, "Rank documents"),
    Route(("/v1/score",), _POST, scoring.score, scoring.ScoreRequest, "Get label tokens' probabilities"),
    Route(("/v1/models",), _GET, models.list_models, Body, "List the served model"),
    Route(("/v1/models/{model:path}",), _GET, models.retrieve_model, models.ModelRequest, "Describe a model"),
    Route(("/health", "/ready"), _GET, health.health, Body, "Check that the engine is up", needs_key=False),
    Route(("/health_generate",), _GET, health.health_generate, Body, "Generate one token", needs_key=False),
    Route(("/metrics",), _GET, metrics.metrics, Body, "Report to Prometheus", needs_key=False),
    Route(
        ("/start_profile",),
        _EITHER,
        profiling.start_profile,
        profiling.StartProfileRequest,
        "Record steps",
        admin=True,
    ),
    Route(("/stop_profile",), _EITHER, profiling.stop_profile, Body, "Finish the profile", admin=True),
    Route(("/tokenize", "/v1/tokenize"), _POST, tokens.tokenize, tokens.TokenizeRequest, "Text to token ids"),
    Route(
        ("/detokenize", "/v1/detokenize"), _POST, tokens.detokenize, tokens.DetokenizeRequest, "Ids to text"
    ),
    Route(("/flush_cache",), _EITHER, control.flush_cache, Body, "Empty the prefix cache"),
    Route(("/abort_request",), _POST, control.abort_request, control.AbortRequest, "End one request or all"),
    Route(("/open_session",), _EITHER, control.open_session, control.OpenSessionRequest, "Open a session"),
    Route(
        ("/close_session",), _EITHER, control.close_session, control.CloseSessionRequest, "Close a session"
    ),
    Route(("/load_lora_adapter",), _POST, adapters.load, adapters.LoadRequest, "Load an adapter", admin=True),
    Route(
        ("/unload_lora_adapter",),
        _POST,
        adapters.unload,
        adapters.UnloadRequest,
        "Unload an adapter",
        admin=True,
    ),
    Route(("/model_info", "/get_model_info"), _GET, info.model_info, Body, "Describe the model"),
    Route(("/server_info", "/get_server_info"), _GET, info.server_info, Body, "List the settings in force"),
)
