"""What every API hands to the frontend, and what it gets back."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.images import ImageInput, Tiles
from tokenloom._protocol.pairing import Fetched, Pairing
from tokenloom._protocol.pooling import Pooling
from tokenloom._protocol.prediction import PredictionCounts
from tokenloom._protocol.sampling import FrontendOptions, SamplerOptions, ThinkingBudget, with_options
from tokenloom._protocol.worker import (
    DraftCounts,
    Finish,
    Grammar,
    LogprobOptions,
    Sampling,
    Timings,
    TokenLogprob,
)

if TYPE_CHECKING:

    class _Options(SamplerOptions, FrontendOptions): ...

else:
    _Options = with_options(msgspec.Struct)


class SamplingParams(_Options, kw_only=True, forbid_unknown_fields=True):
    """SGLang's `sampling_params`. A sampling field left at None takes the checkpoint's default."""

    # Unlike the other options, these have other names and defaults on OpenAI's routes.
    max_new_tokens: int | None = 128  # None: until the context is full
    min_new_tokens: int = 0


class SessionParams(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    id: str
    rid: str | None = None
    offset: int | None = None
    replace: bool = False
    drop_previous_output: bool = False


class Audit(msgspec.Struct):
    """A reply to pick again, with the settings that its worker had."""

    tokens: list[int]
    sampling: Sampling
    logprobs: LogprobOptions


class GenerationRequest(msgspec.Struct, kw_only=True):
    """One prompt, given as exactly one of `text`, `input_ids` and `input_embeds`."""

    text: str | None = None
    input_ids: list[int] | None = None
    input_embeds: list[list[float]] | None = None
    images: list[ImageInput] = []  # one for each image token in the prompt
    tiles: Tiles | None = None  # what the frontend makes of `images`
    add_special_tokens: bool = True  # False for text that a chat template wrote
    sampling: SamplingParams = msgspec.field(default_factory=SamplingParams)
    grammar: Grammar | None = None  # for a constraint that `sampling` cannot state, such as a tool call
    thinking: ThinkingBudget | None = None
    logprobs: LogprobOptions | None = None
    hidden_states: Literal["all", "last"] | None = None
    pooling: Pooling | None = None  # set by `_frontend/pooling/vectors.py`, which has checked it
    logit_processor: str | None = None
    rid: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    lora_path: str | None = None  # an adapter's name
    pairing: Pairing | None = None  # as a router wrote it, the same for the prefill and the decode server
    session: SessionParams | None = None
    routed_dp_rank: int | None = None
    reading: dict[str, Any] | None = None  # how a chat's text is parsed, for its receipt
    image_digests: list[tuple[str, bool]] = []  # and low_detail, for a receipt
    audit: Audit | None = None


class VersionSpan(msgspec.Struct):
    """The tokens of a reply, from `start` to before `end`, that one version of the weights picked."""

    version: str
    start: int
    end: int


class Delta(msgspec.Struct, kw_only=True):
    """What one reply gained. Joined, a reply's deltas are its whole result; the last has `finish`."""

    index: int  # of the reply, counted across a batch: prompt by prompt, then sample by sample
    rid: str
    seed: int
    prompt_ids: list[int]  # the same list in every delta of the reply
    cached_tokens: int
    fetched: Fetched | None = None
    text: str = ""  # whole characters, and no part of a stop string
    tokens: list[int] = []
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None  # whole, in the first delta
    hidden_states: list[Sequence[float]] | None = None  # rows: the prompt's first, then one a step
    embedding: bytes | None = None  # little-endian float32, with `finish`
    finish: Finish | None = None
    timings: Timings | None = None
    weight_version: str = "default"  # that picked the latest token
    weight_versions: list[VersionSpan] | None = None  # with `finish`
    dp_rank: int | None = None  # that sent the latest output, if there are several
    retractions: int = 0
    drafts: DraftCounts | None = None
    prediction: PredictionCounts | None = None  # with `finish`, if the request had one
    fingerprint: str = ""
    receipt: dict[str, Any] | None = None  # with `finish`


def batch_rids(rid: str | list[str], count: int) -> list[str]:
    """One id for each prompt: a batch that was given a single id numbers it."""
    if isinstance(rid, str):
        return [rid] if count == 1 else [f"{rid}_{index}" for index in range(count)]
    if len(rid) != count:
        raise RequestError(f"rid has {len(rid)} entries for {count} prompts.", param="rid")
    return rid
