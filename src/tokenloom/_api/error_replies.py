"""The shapes of an error. All routes share OpenAI's, except those of Anthropic's and Ollama's APIs."""

import logging
from typing import Literal

import msgspec

from tokenloom._protocol.errors import PromptTooLong, RequestError

_LONGEST_MESSAGE = 2000  # a message may quote the caller's input
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {403: "permission_error", 413: "request_too_large", 503: "overloaded_error"}


class Unsuccessful(RequestError):
    """From a route whose callers read `success` and `message`."""


class AdapterRefusal(RequestError):
    """From a route whose callers read `success`, `error_message` and `loaded_adapters`."""

    def __init__(self, cause: RequestError, loaded: dict[str, str]) -> None:
        super().__init__(str(cause), cause.status, cause.param)
        self.loaded = loaded


class ThreadNotFound(RequestError):
    """Anthropic's clients answer it by sending the whole conversation."""


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: int | str  # the status, except where OpenAI has a word that its clients act on


class ErrorReply(msgspec.Struct, omit_defaults=True):
    error: ErrorDetail
    success: bool | None = None
    message: str | None = None
    error_message: str | None = None
    loaded_adapters: dict[str, str] | None = None


def error_reply(error: RequestError) -> ErrorReply:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    param = None if error.param is None else _printable(error.param)
    detail = ErrorDetail(_printable(str(error)), kind, param, error.status)
    if isinstance(error, AdapterRefusal):
        return ErrorReply(detail, False, error_message=detail.message, loaded_adapters=error.loaded)
    return (
        ErrorReply(detail, False, detail.message) if isinstance(error, Unsuccessful) else ErrorReply(detail)
    )


def openai_error(error: RequestError) -> ErrorReply:
    """Clients tell a prompt that is too long by the code, by OpenAI's words, or by the code among them."""
    reply = error_reply(error)
    if isinstance(error, PromptTooLong):
        reply.error.code = "context_length_exceeded"
        words = f"This model's maximum context length is {error.limit} tokens ({reply.error.code})."
        reply.error.message = f"{words} {error}"
    return reply


class AnthropicErrorDetail(msgspec.Struct, omit_defaults=True):
    type: str
    message: str
    details: dict[str, str] | None = None


class AnthropicError(msgspec.Struct):
    type: Literal["error"]
    error: AnthropicErrorDetail


def anthropic_error(error: RequestError) -> AnthropicError:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = _printable(str(error))
    if isinstance(error, PromptTooLong):  # agents read these words, and then shorten the conversation
        message = f"prompt is too long: {error.count} tokens > {error.limit} maximum. {message}"
    details = {"error_code": "thread_not_found"} if isinstance(error, ThreadNotFound) else None
    return AnthropicError("error", AnthropicErrorDetail(kind, message, details))


class OllamaError(msgspec.Struct):
    error: str


def ollama_error(error: RequestError) -> OllamaError:
    return OllamaError(_printable(str(error)))


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logging.getLogger("tokenloom").error("A request failed unexpectedly.", exc_info=error)
    return RequestError("The server failed on this request: its log has the cause.", 500)


def _printable(text: str) -> str:
    if len(text) > _LONGEST_MESSAGE:
        text = text[:_LONGEST_MESSAGE] + "..."
    return text.encode(errors="replace").decode()
