"""Gathers each module's routes, from which both the server and its OpenAPI description are built."""

from tokenloom._api.openai import chat, completions, embeddings, models
from tokenloom._api.service import Route
from tokenloom._api.sglang import adapters, control, encode, generate, metrics, status, tokens, training

ROUTES: tuple[Route, ...] = (
    *completions.ROUTES,
    *chat.ROUTES,
    *embeddings.ROUTES,
    *models.ROUTES,
    *generate.ROUTES,
    *encode.ROUTES,
    *tokens.ROUTES,
    *status.ROUTES,
    *metrics.ROUTES,
    *control.ROUTES,
    *training.ROUTES,
    *adapters.ROUTES,
)
