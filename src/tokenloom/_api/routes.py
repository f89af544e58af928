"""Gathers each module's routes, from which both the server and its OpenAPI description are built."""

from tokenloom._api import infill, rerank
from tokenloom._api.anthropic import messages
from tokenloom._api.ollama import embeddings as ollama_embeddings
from tokenloom._api.ollama import generation, listing
from tokenloom._api.openai import chat, completions, embeddings, models
from tokenloom._api.openai.responses import handlers as responses
from tokenloom._api.service import Route
from tokenloom._api.sglang import adapters, control, encode, generate, metrics, status, tokens, training

ROUTES: tuple[Route, ...] = (
    *completions.ROUTES,
    *chat.ROUTES,
    *responses.ROUTES,
    *embeddings.ROUTES,
    *rerank.ROUTES,
    *models.ROUTES,
    *messages.ROUTES,
    *generation.ROUTES,
    *ollama_embeddings.ROUTES,
    *listing.ROUTES,
    *infill.ROUTES,
    *generate.ROUTES,
    *encode.ROUTES,
    *tokens.ROUTES,
    *status.ROUTES,
    *metrics.ROUTES,
    *control.ROUTES,
    *training.ROUTES,
    *adapters.ROUTES,
)
