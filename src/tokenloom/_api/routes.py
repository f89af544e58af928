"""The table of routes, from which both the server and its OpenAPI description are built."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from tokenloom._api.bodies import Body
from tokenloom._api.openai import chat, completions, embeddings, models
from tokenloom._api.service import Service
from tokenloom._api.sglang import (
    adapters,
    control,
    encode,
    generate,
    info,
    metrics,
    profiling,
    status,
    tokens,
    trainer,
    weights,
)
from tokenloom._api.sglang.generate_request import GenerateRequest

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


def _admin(
    path: str,
    handler: Callable[[Service, Any], Awaitable[object]],
    body_type: type[Body],
    summary: str,
    methods: tuple[str, ...] = _POST,
) -> Route:
    return Route((path,), methods, handler, body_type, summary, admin=True)


ROUTES: tuple[Route, ...] = (
    Route(
        ("/v1/completions",), _POST, completions.complete, completions.CompletionRequest, "Continue prompts"
    ),
    Route(("/v1/chat/completions",), _POST, chat.chat, chat.ChatRequest, "Answer a conversation"),
    Route(("/generate",), ("POST", "PUT"), generate.generate, GenerateRequest, "Generate, natively"),
    Route(("/v1/embeddings",), _POST, embeddings.embeddings, embeddings.EmbeddingRequest, "Embed texts"),
    Route(("/encode",), ("POST", "PUT"), encode.encode, encode.EncodeRequest, "Embed texts, natively"),
    Route(("/classify",), ("POST", "PUT"), encode.classify, encode.EncodeRequest, "Get class logits"),
    Route(
        ("/v1/classify",), _POST, embeddings.classify, embeddings.ClassifyRequest, "Get class probabilities"
    ),
    Route(("/v1/rerank",), ("POST", "PUT"), embeddings.rerank, embeddings.RerankRequest, "Rank documents"),
    Route(
        ("/v1/score",), _POST, embeddings.score, embeddings.ScoreRequest, "Get label tokens' probabilities"
    ),
    Route(("/v1/models",), _GET, models.list_models, Body, "List the served model"),
    Route(("/v1/models/{model}",), _GET, models.retrieve_model, models.ModelRequest, "Describe a model"),
    Route(("/health", "/ready"), _GET, status.health, Body, "Check that the engine is up", needs_key=False),
    Route(("/health_generate",), _GET, status.health_generate, Body, "Generate one token", needs_key=False),
    Route(("/metrics",), _GET, metrics.metrics, Body, "Report to Prometheus", needs_key=False),
    _admin("/start_profile", profiling.start_profile, profiling.StartProfileRequest, "Record steps", _EITHER),
    _admin("/stop_profile", profiling.stop_profile, Body, "Finish the profile", _EITHER),
    Route(("/tokenize", "/v1/tokenize"), _POST, tokens.tokenize, tokens.TokenizeRequest, "Text to token ids"),
    Route(
        ("/detokenize", "/v1/detokenize"), _POST, tokens.detokenize, tokens.DetokenizeRequest, "Ids to text"
    ),
    Route(("/v1/loads",), _GET, status.loads, status.LoadsRequest, "Report each rank's load"),
    Route(("/get_load",), _GET, status.get_load, Body, "Report the load, for older routers"),
    _admin("/pause_generation", control.pause_generation, control.PauseRequest, "Make requests wait"),
    _admin("/continue_generation", control.continue_generation, control.ContinueRequest, "End a pause"),
    Route(("/is_paused",), _GET, control.is_paused, Body, "Tell whether generation is paused"),
    _admin("/release_memory_occupation", control.release_memory, control.MemoryRequest, "Sleep", _EITHER),
    _admin("/resume_memory_occupation", control.resume_memory, control.MemoryRequest, "Wake", _EITHER),
    Route(("/is_sleeping",), _GET, control.is_sleeping, Body, "Tell whether memory is released"),
    _admin("/update_weights_from_disk", weights.update_from_disk, weights.DiskUpdateRequest, "Load weights"),
    _admin(
        "/update_weights_from_tensor", weights.update_from_tensor, weights.TensorUpdateRequest, "Take tensors"
    ),
    _admin("/begin_weight_update", weights.begin_update, weights.BeginRequest, "Start to collect tensors"),
    _admin("/end_weight_update", weights.end_update, Body, "Apply the collected tensors"),
    _admin("/init_weights_update_group", trainer.init_group, trainer.InitRequest, "Join a trainer's group"),
    _admin("/update_weights_from_distributed", trainer.update, trainer.UpdateRequest, "Take broadcasts"),
    _admin("/destroy_weights_update_group", trainer.destroy_group, trainer.GroupRequest, "Leave the group"),
    _admin("/update_weight_version", weights.update_version, weights.VersionRequest, "Rename the weights"),
    Route(("/get_internal_state",), _GET, info.get_internal_state, Body, "List the live settings"),
    _admin(
        "/set_internal_state",
        info.set_internal_state,
        info.InternalStateRequest,
        "Change live settings",
        ("POST", "PUT"),
    ),
    Route(("/flush_cache",), _EITHER, control.flush_cache, control.FlushRequest, "Empty the prefix cache"),
    Route(("/abort_request",), _POST, control.abort_request, control.AbortRequest, "End one request or all"),
    Route(("/open_session",), _EITHER, control.open_session, control.OpenSessionRequest, "Open a session"),
    Route(
        ("/close_session",), _EITHER, control.close_session, control.CloseSessionRequest, "Close a session"
    ),
    _admin("/load_lora_adapter", adapters.load, adapters.LoadRequest, "Load an adapter"),
    _admin("/unload_lora_adapter", adapters.unload, adapters.UnloadRequest, "Unload an adapter"),
    Route(("/model_info", "/get_model_info"), _GET, info.model_info, Body, "Describe the model"),
    Route(("/server_info", "/get_server_info"), _GET, info.server_info, Body, "List the settings in force"),
)
