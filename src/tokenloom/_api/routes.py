"""The table of routes, from which both the server and its OpenAPI description are built."""

from tokenloom._api.bodies import Body
from tokenloom._api.openai import chat, completions, embeddings, models
from tokenloom._api.route import GET, POST, Route, admin_route
from tokenloom._api.sglang import (
    adapters,
    control,
    encode,
    generate,
    info,
    metrics,
    status,
    tokens,
    training,
)
from tokenloom._api.sglang.generate_request import GenerateRequest

ROUTES: tuple[Route, ...] = (
    Route(
        ("/v1/completions",), POST, completions.complete, completions.CompletionRequest, "Continue prompts"
    ),
    Route(("/v1/chat/completions",), POST, chat.chat, chat.ChatRequest, "Answer a conversation"),
    Route(("/generate",), ("POST", "PUT"), generate.generate, GenerateRequest, "Generate, natively"),
    Route(("/v1/embeddings",), POST, embeddings.embeddings, embeddings.EmbeddingRequest, "Embed texts"),
    Route(("/encode",), ("POST", "PUT"), encode.encode, encode.EncodeRequest, "Embed texts, natively"),
    Route(("/classify",), ("POST", "PUT"), encode.classify, encode.EncodeRequest, "Get class logits"),
    Route(
        ("/v1/classify",), POST, embeddings.classify, embeddings.ClassifyRequest, "Get class probabilities"
    ),
    Route(("/v1/rerank",), ("POST", "PUT"), embeddings.rerank, embeddings.RerankRequest, "Rank documents"),
    Route(("/v1/score",), POST, embeddings.score, embeddings.ScoreRequest, "Get label tokens' probabilities"),
    Route(("/v1/models",), GET, models.list_models, Body, "List the served model"),
    Route(("/v1/models/{model}",), GET, models.retrieve_model, models.ModelRequest, "Describe a model"),
    Route(("/health", "/ready"), GET, status.health, Body, "Check that the engine is up", needs_key=False),
    Route(("/health_generate",), GET, status.health_generate, Body, "Generate one token", needs_key=False),
    Route(("/metrics",), GET, metrics.metrics, Body, "Report to Prometheus", needs_key=False),
    Route(("/tokenize", "/v1/tokenize"), POST, tokens.tokenize, tokens.TokenizeRequest, "Text to token ids"),
    Route(
        ("/detokenize", "/v1/detokenize"), POST, tokens.detokenize, tokens.DetokenizeRequest, "Ids to text"
    ),
    Route(("/v1/loads",), GET, status.loads, status.LoadsRequest, "Report each rank's load"),
    Route(("/get_load",), GET, status.get_load, Body, "Report the load, for older routers"),
    Route(("/get_internal_state",), GET, info.get_internal_state, Body, "List the live settings"),
    admin_route(
        "/set_internal_state",
        info.set_internal_state,
        info.InternalStateRequest,
        "Change live settings",
        ("POST", "PUT"),
    ),
    Route(("/model_info", "/get_model_info"), GET, info.model_info, Body, "Describe the model"),
    Route(("/server_info", "/get_server_info"), GET, info.server_info, Body, "List the settings in force"),
    *control.ROUTES,
    *training.ROUTES,
    *adapters.ROUTES,
)
