"""What is known of one request and its replies while they run. Times are `time.monotonic`'s."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom._frontend.callers import Caller
from tokenloom._frontend.requests.validation import Plan
from tokenloom._protocol.generation import GenerationRequest
from tokenloom._protocol.worker import Finish, Timings


class ReceivedRequest(NamedTuple):
    request: GenerationRequest  # as the caller gave it: a plan's has tiles in place of images
    at: float


@dataclass(slots=True, eq=False)
class RequestRecord:
    caller: Caller
    rid: str
    request: GenerationRequest
    plan: Plan
    weight_version: str
    trace_headers: Mapping[str, str]
    arrived_at: float
    submitted_at: float
    replies: "list[ReplyRecord]" = field(default_factory=list)
    unfinished: int = 0


@dataclass(slots=True, eq=False)
class ReplyRecord:
    tokens: list[int]  # the reply's own list, which grows
    cached_tokens: int = 0
    first_token_at: float | None = None
    last_token_at: float = 0.0
    ended_at: float = 0.0
    finish: Finish | None = None
    timings: Timings | None = None  # the worker's; none if the caller left


_headers: ContextVar[Mapping[str, str] | None] = ContextVar("trace_headers", default=None)


def continue_trace(headers: Mapping[str, str]) -> None:
    """Requests that this task starts from now on continue the trace in `traceparent` and `tracestate`."""
    _headers.set(headers)


def caller_headers() -> Mapping[str, str]:
    return _headers.get() or {}
