"""What is known of one prompt and its replies while they run. Times are `time.monotonic`'s."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom._frontend.requests.validation import Plan
from tokenloom._protocol.generation import GenerationRequest
from tokenloom._protocol.worker import Finish, Timings


class Arrival(NamedTuple):
    request: GenerationRequest  # as the caller gave it: a plan's has tiles in place of images
    at: float


@dataclass(slots=True, eq=False)
class Record:
    rid: str
    request: GenerationRequest
    plan: Plan
    weight_version: str
    trace_headers: Mapping[str, str]
    arrived_at: float
    submitted_at: float
    replies: "list[Reply]" = field(default_factory=list)
    unfinished: int = 0


@dataclass(slots=True, eq=False)
class Reply:
    tokens: list[int]  # the choice's own list, which grows
    cached_tokens: int = 0
    first_token_at: float | None = None
    last_token_at: float = 0.0
    ended_at: float = 0.0
    finish: Finish | None = None
    timings: Timings | None = None  # the worker's; none if the caller left
