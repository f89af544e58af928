"""The routes of vLLM that TRL's client calls for rollouts, besides OpenAI's."""

from array import array
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from tokenloom._api.bodies import Body, convert
from tokenloom._api.service import GET, POST, Route, Service
from tokenloom._api.sglang.generate_request import GenerateRequest
from tokenloom._protocol.generation import Delta
from tokenloom._protocol.worker import TokenLogprob


class TokensRequest(Body, kw_only=True):
    token_ids: list[int]
    sampling_params: dict[str, Any] = msgspec.field(default_factory=dict)
    request_id: str | None = None

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"features": (), "stream": (False,)}


class Candidate(msgspec.Struct):
    token: str  # "token_id:N", which older clients read
    token_id: int
    logprob: float | None


class Pick(Candidate):
    top_logprobs: list[Candidate]


class TokensChoice(msgspec.Struct):
    index: int
    token_ids: list[int]
    finish_reason: str | None
    logprobs: dict[str, list[Pick]] | None
    sampling_mask: list[list[int]] | None  # the tokens that each was drawn from
    receipt: dict[str, Any] | None


class TokensReply(msgspec.Struct):
    request_id: str
    system_fingerprint: str
    choices: list[TokensChoice]


async def generate_tokens(service: Service, request: TokensRequest) -> TokensReply:
    params = {"max_tokens": 16} | request.sampling_params
    params.pop("output_kind", None)  # the answer is always whole
    top = params.pop("logprobs", None)
    native = GenerateRequest(
        input_ids=[*request.token_ids],
        sampling_params=params,
        rid=request.request_id,
        return_logprob=top is not None,
        top_logprobs_num=convert(top or 0, int, "logprobs"),
        lora_path=service.frontend.adapters.choose(request.model, None),
    )
    [one], _ = native.split_batch()
    if one.logprobs is not None:
        one.logprobs.kept_tokens = service.frontend.config.tempered_logprobs
    results = await service.results([one])
    return TokensReply(results[0].rid, results[0].fingerprint, [_choice(result) for result in results])


def _choice(result: Delta) -> TokensChoice:
    entries = result.logprobs
    logprobs = None if entries is None else {"content": [_pick(entry) for entry in entries]}
    mask = [array("i", entry.kept.ids).tolist() for entry in entries or () if entry.kept]
    reason = result.finish.type if result.finish else None
    return TokensChoice(result.index, result.tokens, reason, logprobs, mask or None, result.receipt)


def _pick(entry: TokenLogprob) -> Pick:
    top = [Candidate(f"token_id:{token}", token, logprob) for logprob, token in entry.top]
    return Pick(f"token_id:{entry.token}", entry.token, entry.logprob, top)


async def world_size(service: Service, request: Body) -> dict[str, int]:
    config = service.frontend.config
    return {"world_size": config.dp_size * config.tp_size}


async def reset_prefix_cache(service: Service, request: Body) -> dict[str, bool]:
    await service.frontend.control.flush_cache()
    return {"success": True}


ROUTES = (
    Route(("/inference/v1/generate",), POST, generate_tokens, TokensRequest, "Continue token ids, for TRL"),
    Route(("/get_world_size",), GET, world_size, Body, "Count the ranks", scope="loaded"),
    Route(("/reset_prefix_cache",), POST, reset_prefix_cache, Body, "Empty the prefix cache", scope="loaded"),
)
