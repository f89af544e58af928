"""The one shape that every error takes: OpenAI's."""

import logging

import msgspec

from tokenloom._protocol.errors import RequestError

_LONGEST_MESSAGE = 2000  # a message may quote the caller's input
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class Unsuccessful(RequestError):
    """From a route whose callers read `success` and `message`."""


class AdapterRefusal(RequestError):
    """From a route whose callers read `success`, `error_message` and `loaded_adapters`."""

    def __init__(self, cause: RequestError, loaded: dict[str, str]) -> None:
        super().__init__(str(cause), cause.status, cause.param)
        self.loaded = loaded


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: int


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


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logging.getLogger("tokenloom").error("A request failed unexpectedly.", exc_info=error)
    return RequestError("The server failed on this request: its log has the cause.", 500)


def _printable(text: str) -> str:
    if len(text) > _LONGEST_MESSAGE:
        text = text[:_LONGEST_MESSAGE] + "..."
    return text.encode(errors="replace").decode()
