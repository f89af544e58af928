"""How a caller's trace reaches the frontend, past handlers that know nothing of it."""

from collections.abc import Mapping
from contextvars import ContextVar

_headers: ContextVar[Mapping[str, str] | None] = ContextVar("trace_headers", default=None)


def continue_trace(headers: Mapping[str, str]) -> None:
    """Requests that this task starts from now on continue the trace in `traceparent` and `tracestate`."""
    _headers.set(headers)


def caller_headers() -> Mapping[str, str]:
    return _headers.get() or {}
