"""/generate."""

import time
from base64 import b64encode
from collections.abc import Iterable
from functools import cache
from itertools import accumulate, compress
from struct import pack
from typing import Any

import msgspec

from tokenloom._api.service import Events, Route, Service
from tokenloom._api.sglang.generate_request import GenerateRequest
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.offload import offload_if_costly
from tokenloom._frontend.replies.long_lists import as_it_is, lazily
from tokenloom._frontend.replies.reply_stream import raise_if_failed
from tokenloom._frontend.requests.schemas import relaxed_text
from tokenloom._protocol.generation import Delta, GenerationRequest, VersionSpan
from tokenloom._protocol.worker import Finish, Timings, TokenLogprob

Triple = tuple[float | None, int, str | None]
"""A logprob, its token and, on request, the token's text."""


class MetaInfo(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str
    finish_reason: dict[str, Any] | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    num_retractions: int
    weight_version: str
    system_fingerprint: str
    seed: int
    dp_rank: int | None = None
    cached_tokens_details: dict[str, int] | None = None
    transferred_tokens: int | None = None
    weight_versions: list[VersionSpan] | None = None
    e2e_latency: float | None = None
    timings: Timings | None = None
    spec_verify_ct: int | None = None
    spec_num_correct_drafts: int | None = None
    spec_num_proposed_drafts: int | None = None
    spec_accept_rate: float | None = None
    spec_accept_length: float | None = None
    spec_correct_drafts_histogram: list[int] | None = None
    input_token_logprobs: list[Triple] | None = None
    output_token_logprobs: list[Triple] | None = None
    output_token_logprobs_length: int | None = None
    input_top_logprobs: list[list[Triple] | None] | None = None
    output_top_logprobs: list[list[Triple] | None] | None = None
    input_token_ids_logprobs: list[list[Triple] | None] | None = None
    output_token_ids_logprobs: list[list[Triple] | None] | None = None
    hidden_states: list[Any] | None = None
    accepted_prediction_tokens: int | None = None
    rejected_prediction_tokens: int | None = None
    top_p_token_ids: str | None = None  # int32 in base64: the tokens that each was drawn from
    top_p_token_offsets: str | None = None  # where each token's run of those begins, and the last one's end
    receipt: dict[str, Any] | None = None
    relaxed_keywords: list[str] | None = None


class GenerateResult(msgspec.Struct, omit_defaults=True):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int | None = None  # in a stream of several choices
    prompt_token_ids: list[int] | None = None


async def generate(
    service: Service, request: GenerateRequest
) -> GenerateResult | list[GenerateResult] | Events[GenerateResult]:
    operator_sets_length = "max_new_tokens" in service.frontend.defaults.preferred
    requests, is_batch = await offload_if_costly(lambda: request.split_batch(operator_sets_length))
    for one in requests:
        one.lora_path = service.frontend.adapters.choose(request.model, one.lora_path)
    is_list = is_batch or requests[0].sampling.n > 1
    config = service.frontend.config
    writer = _ResultWriter(request, requests, service.frontend.tokenizer, config.enable_hierarchical_cache)
    if any(one.sampling.json_schema is not None for one in requests):
        loose = await offload_if_costly(lambda: request.loose_schemas(len(requests)))
        if any(loose):
            writer.relaxed = await service.chat.offload(lambda: _relax_schemas(compress(requests, loose)))
    if config.disaggregation_mode == "decode" and not (request.stream or is_list):
        writer.leave_prompt_logprobs_to_prefill()
    if request.stream:
        return _stream(service, requests, writer, is_list)
    results = await service.results(requests)
    if not is_list:
        return writer.write(results[0])
    return lazily(results, writer.write, 64 + 2 * max(len(result.tokens) for result in results))


def _relax_schemas(requests: Iterable[GenerationRequest]) -> dict[int, list[str]]:
    """Returns the keywords that are not enforced, by the `id` of each sampling, which may be shared."""
    relax = cache(relaxed_text)
    relaxed: dict[int, list[str]] = {}
    for one in requests:
        if (schema := one.sampling.json_schema) is not None and id(one.sampling) not in relaxed:
            one.sampling.json_schema, relaxed[id(one.sampling)] = relax(schema)
    return relaxed


class _ResultWriter:
    """Writes what each delta adds, with the running counts."""

    def __init__(
        self, body: GenerateRequest, requests: list[GenerationRequest], tokenizer: Tokenizer, has_tier: bool
    ) -> None:
        self.relaxed: dict[int, list[str]] = {}  # as `_relax_schemas` returns them
        self._has_tier = has_tier
        self._omits_prompt_logprobs = False
        self._body = body
        self._requests = requests
        self._tokenizer = tokenizer
        self._started = time.perf_counter()
        self._request_of_choice: list[GenerationRequest] = []
        self._token_counts: dict[int, int] = {}
        self._kept_tokens: dict[int, list[bytes]] = {}

    def leave_prompt_logprobs_to_prefill(self) -> None:
        """A router puts the prefill server's `input_token_logprobs` in front of ours, and merges no more."""
        [request] = self._requests
        if request.pairing is not None and (options := request.logprobs) is not None:
            self._omits_prompt_logprobs = True
            if not (options.top or options.token_ids):
                options.prompt_start = None

    def write(self, delta: Delta) -> GenerateResult:
        if not self._request_of_choice:  # not earlier: only now is each `n` known to be sane
            self._request_of_choice = [one for one in self._requests for _ in range(one.sampling.n)]
        request = self._request_of_choice[delta.index]
        is_first = delta.index not in self._token_counts
        count = self._token_counts[delta.index] = self._token_counts.get(delta.index, 0) + len(delta.tokens)
        meta = MetaInfo(
            id=delta.rid,
            finish_reason=None,
            prompt_tokens=len(delta.prompt_ids),
            completion_tokens=count,
            cached_tokens=delta.cached_tokens,
            num_retractions=delta.retractions,
            weight_version=delta.weight_version,
            system_fingerprint=delta.fingerprint,
            seed=delta.seed,
            dp_rank=delta.dp_rank,
            relaxed_keywords=self.relaxed.get(id(request.sampling)) or None,
        )
        if self._has_tier:
            host = delta.fetched.host if delta.fetched else 0
            meta.cached_tokens_details = {"device": delta.cached_tokens - host, "host": host}
        if delta.fetched is not None:
            meta.transferred_tokens = delta.fetched.transferred or None
        if delta.finish is not None:
            meta.finish_reason = _finish_reason(delta.finish, count)
            meta.e2e_latency = time.perf_counter() - self._started
            meta.timings = delta.timings
            meta.weight_versions = delta.weight_versions
            meta.receipt = delta.receipt
            if counts := delta.prediction:
                meta.accepted_prediction_tokens = counts.accepted
                meta.rejected_prediction_tokens = counts.rejected
            if drafts := delta.drafts:
                meta.spec_verify_ct = drafts.steps
                meta.spec_num_correct_drafts = drafts.accepted
                meta.spec_num_proposed_drafts = drafts.drafted
                meta.spec_accept_rate = drafts.accept_rate
                meta.spec_accept_length = count / drafts.steps
                meta.spec_correct_drafts_histogram = drafts.histogram
        if request.logprobs is not None:
            self._write_logprobs(meta, delta, request.logprobs.top, len(request.logprobs.token_ids))
            if request.logprobs.kept_tokens:
                self._write_kept_tokens(meta, delta)
        if rows := delta.hidden_states:
            prompt_rows = len(delta.prompt_ids)
            if request.hidden_states == "last":
                meta.hidden_states = lazily(rows[-1], as_it_is, 1)
            elif is_first:
                first: list[Any] = [lazily(rows[:prompt_rows], list, len(rows[0]))]
                meta.hidden_states = first + lazily(rows[prompt_rows:], list, len(rows[0]))
            else:
                meta.hidden_states = lazily(rows, list, len(rows[0]))
        wants_ids = is_first and self._body.return_prompt_token_ids
        prompt_ids = lazily(delta.prompt_ids, as_it_is, 1) if wants_ids else None
        return GenerateResult(delta.text, delta.tokens, meta, None, prompt_ids)

    def _write_logprobs(self, meta: MetaInfo, delta: Delta, top: int, chosen: int) -> None:
        prompt, reply = delta.prompt_logprobs or [], delta.logprobs or []
        scored = [] if self._omits_prompt_logprobs else prompt
        meta.input_token_logprobs = lazily(scored, self._own, 3)
        meta.output_token_logprobs = lazily(reply, self._own, 3)
        meta.output_token_logprobs_length = meta.completion_tokens
        if top:
            meta.input_top_logprobs = lazily(prompt, self._top, 3 * top)
            meta.output_top_logprobs = lazily(reply, self._top, 3 * top)
        if chosen:
            meta.input_token_ids_logprobs = lazily(prompt, self._chosen, 3 * chosen)
            meta.output_token_ids_logprobs = lazily(reply, self._chosen, 3 * chosen)

    def _write_kept_tokens(self, meta: MetaInfo, delta: Delta) -> None:
        """As slime reads them: all at once, with the reply's end."""
        runs = self._kept_tokens.setdefault(delta.index, [])
        runs += [entry.kept.ids for entry in delta.logprobs or () if entry.kept]
        if delta.finish is not None and runs:
            offsets = [0, *accumulate(len(run) // 4 for run in runs)]
            meta.top_p_token_ids = b64encode(b"".join(runs)).decode()
            meta.top_p_token_offsets = b64encode(pack(f"<{len(offsets)}i", *offsets)).decode()

    def _own(self, entry: TokenLogprob) -> Triple:
        return self._triple(entry.logprob, entry.token)

    def _top(self, entry: TokenLogprob) -> list[Triple] | None:
        return self._row(entry, entry.top)

    def _chosen(self, entry: TokenLogprob) -> list[Triple] | None:
        return self._row(entry, entry.chosen)

    def _row(self, entry: TokenLogprob, alternatives: list[tuple[float, int]]) -> list[Triple] | None:
        return None if entry.logprob is None else [self._triple(*alternative) for alternative in alternatives]

    def _triple(self, logprob: float | None, token: int) -> Triple:
        text = self._tokenizer.token_text(token) if self._body.return_text_in_logprobs else None
        return logprob, token, text


def _finish_reason(finish: Finish, length: int) -> dict[str, Any]:
    if finish.type == "stop":
        return {"type": "stop", "matched": finish.matched}
    if finish.type == "length":
        return {"type": "length", "length": length}
    return {"type": "abort", "message": finish.message, "status_code": finish.status, "err_type": None}


_GROWING_FIELDS = (
    "input_token_logprobs",
    "output_token_logprobs",
    "input_top_logprobs",
    "output_top_logprobs",
    "input_token_ids_logprobs",
    "output_token_ids_logprobs",
    "hidden_states",
)


def _accumulate(earlier: GenerateResult, latest: GenerateResult) -> None:
    """Makes `latest` cumulative. New lists are built, so an event that was handed out never changes."""
    latest.text = earlier.text + latest.text
    latest.output_ids = earlier.output_ids + latest.output_ids
    latest.prompt_token_ids = earlier.prompt_token_ids
    for name in _GROWING_FIELDS:
        if so_far := getattr(earlier.meta_info, name):
            setattr(latest.meta_info, name, so_far + (getattr(latest.meta_info, name) or []))


async def _stream(
    service: Service, requests: list[GenerationRequest], writer: _ResultWriter, indexed: bool
) -> Events[GenerateResult]:
    earlier: dict[int, GenerateResult] = {}
    reply_stream = await service.frontend.generate(requests)
    try:
        async for delta in reply_stream:
            if delta.finish is not None:
                raise_if_failed(delta)
            result = writer.write(delta)
            if indexed:
                result.index = delta.index
            if not service.incremental_streaming_output:
                if delta.index in earlier:
                    _accumulate(earlier[delta.index], result)
                earlier[delta.index] = result
            yield result
    finally:
        reply_stream.close()


ROUTES = (Route(("/generate",), ("POST", "PUT"), generate, GenerateRequest, "Generate, natively"),)
