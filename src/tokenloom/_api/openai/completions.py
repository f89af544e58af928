"""/v1/completions."""

import time
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from tokenloom._api.dialects import OPENAI
from tokenloom._api.openai.logprobs import (
    CompletionLogprobs,
    CompletionLogprobWriter,
    PromptLogprobs,
    prompt_logprobs,
)
from tokenloom._api.openai.models import choose_model
from tokenloom._api.openai.options import Options
from tokenloom._api.openai.outcome import Metadata, Outcome, Usage, UsageCounter
from tokenloom._api.service import POST, Events, Route, Service, check_batch_size
from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.infill import Infill
from tokenloom._frontend.offload import offload_if_costly
from tokenloom._frontend.pooling.scoring import check_repeats
from tokenloom._frontend.replies.long_lists import lazily
from tokenloom._frontend.replies.reply_stream import raise_if_failed
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta, GenerationRequest, batch_rids

_MAX_TOKENS = 16  # unless the request or the operator says otherwise


class CompletionRequest(Options, kw_only=True):
    prompt: str | list[str | int | list[int]]
    suffix: str = ""
    max_tokens: Annotated[int, msgspec.Meta(extra_json_schema={"default": _MAX_TOKENS})] | UnsetType = UNSET
    echo: bool = False
    logprobs: int | bool = False
    best_of: int | None = None
    add_special_tokens: bool = True


class CompletionChoice(Outcome, kw_only=True):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class Completion(msgspec.Struct, omit_defaults=True):
    """A whole reply, or one event of a stream."""

    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage | None = None
    metadata: Metadata | None = None
    system_fingerprint: str = ""
    relaxed_keywords: list[str] = []


async def complete(service: Service, request: CompletionRequest) -> Completion | Events[Completion]:
    model = choose_model(service.frontend, request)
    if request.best_of not in (None, 1, request.n):
        raise RequestError("best_of is not supported with any value but n.", param="best_of")
    reply = Completion(request.reply_id("cmpl-"), "text_completion", int(time.time()), model, [])
    requests, reply.relaxed_keywords = await _generation_requests(service, request, reply.id)
    writer = _ChoiceWriter(request, requests, service.frontend.tokenizer)
    usage = UsageCounter(request)
    if request.stream:
        return _stream(service, requests, reply, writer, usage)
    results = await service.results(requests)
    for result in results:
        usage.add(result)
    repeats_prompt = request.echo or request.return_token_ids or request.prompt_logprobs is not None
    longest = max(len(one.tokens) + repeats_prompt * len(one.prompt_ids) for one in results)
    reply.choices = lazily(results, writer.write, 64 + longest)
    reply.metadata, reply.system_fingerprint = Metadata(results[0].weight_version), results[0].fingerprint
    reply.usage = usage.total()
    return reply


async def _generation_requests(
    service: Service, request: CompletionRequest, reply_id: str
) -> tuple[list[GenerationRequest], list[str]]:
    frontend = service.frontend
    top = None if request.logprobs is False else int(request.logprobs)
    logprobs = request.logprob_options(top, request.echo)
    default = frontend.defaults.preferred.get("max_new_tokens", _MAX_TOKENS)
    max_tokens = default if request.max_tokens is UNSET else request.max_tokens
    if request.response_format is None:
        settings, relaxed = request.settings(max_tokens, logprobs)
    else:
        settings, relaxed = await service.chat.offload(lambda: request.settings(max_tokens, logprobs))
    settings.add_special_tokens = request.add_special_tokens
    prompts = await offload_if_costly(lambda: _prompts(request.prompt))
    check_batch_size(len(prompts), "prompt")
    if request.suffix:
        if request.echo or not all(isinstance(prompt, str) for prompt in prompts):
            raise RequestError("suffix needs a prompt of text, and excludes echo.", param="suffix")
        check_repeats(request.suffix, len(prompts), "suffix")
        infill = Infill(frontend, "suffix")
        settings = infill.with_stop_tokens(settings)
        prompts = [infill.prompt(prompt, request.suffix) for prompt in prompts]
    rids = batch_rids(request.rid or reply_id, len(prompts))
    requests = [
        replace(
            settings, rid=rid, pairing=pairing, **{"text" if isinstance(prompt, str) else "input_ids": prompt}
        )
        for prompt, rid, pairing in zip(prompts, rids, request.pairings(len(prompts), request.n), strict=True)
    ]
    return [await request.truncated(frontend, one) for one in requests], relaxed


def _prompts(prompt: str | list[Any]) -> list[Any]:
    kinds = set() if isinstance(prompt, str) else set(map(type, prompt))
    if isinstance(prompt, str) or kinds == {int}:
        return [prompt]
    if int in kinds:
        raise RequestError("prompt mixes token ids with whole prompts.", param="prompt")
    return prompt


class _ChoiceWriter:
    def __init__(
        self, request: CompletionRequest, prompts: list[GenerationRequest], tokenizer: Tokenizer
    ) -> None:
        self._request = request
        self._prompts = prompts
        self._tokenizer = tokenizer
        self._begun: set[int] = set()
        self._logprob_writers: dict[int, CompletionLogprobWriter] = {}

    def write(self, delta: Delta) -> CompletionChoice:
        request, is_first = self._request, delta.index not in self._begun
        self._begun.add(delta.index)
        echo = self._prompt_text(delta) if request.echo and is_first else ""
        logprobs = None if self._request.logprobs is False else self._logprobs(delta, echo)
        choice = CompletionChoice(
            index=delta.index, text=echo + delta.text, logprobs=logprobs, finish_reason=None
        )
        if request.return_token_ids:
            choice.token_ids = delta.tokens
            choice.prompt_token_ids = delta.prompt_ids if is_first else None
        if is_first:
            top = request.prompt_logprobs
            choice.prompt_logprobs = prompt_logprobs(delta.prompt_logprobs, self._tokenizer, top)
        if delta.finish is not None:
            choice.conclude(delta)
        return choice

    def _prompt_text(self, delta: Delta) -> str:
        prompt = self._prompts[delta.index // self._request.n]
        if prompt.text is not None and prompt.session is None:
            return prompt.text
        return self._tokenizer.decode(delta.prompt_ids, self._request.skip_special_tokens)

    def _logprobs(self, delta: Delta, echo: str) -> CompletionLogprobs:
        writer = self._logprob_writers.get(delta.index)
        if writer is None:
            request = self._request
            writer = CompletionLogprobWriter(
                self._tokenizer,
                request.skip_special_tokens,
                int(request.logprobs),
                request.return_tokens_as_token_ids,
            )
            self._logprob_writers[delta.index] = writer
        prompt = delta.prompt_logprobs if self._request.echo else None
        return writer.write(prompt or [], echo, delta.logprobs or [])


async def _stream(
    service: Service,
    requests: list[GenerationRequest],
    head: Completion,
    writer: _ChoiceWriter,
    usage: UsageCounter,
) -> Events[Completion]:
    reply_stream = await service.frontend.generate(requests)
    try:
        async for delta in reply_stream:
            if delta.finish is not None:
                raise_if_failed(delta)
            usage.add(delta)
            so_far = usage.total() if usage.in_every_event else None
            if head.metadata is None or head.metadata.weight_version != delta.weight_version:
                head.metadata = Metadata(delta.weight_version)
            head.system_fingerprint = delta.fingerprint
            yield replace(head, choices=[writer.write(delta)], usage=so_far)
    finally:
        reply_stream.close()
    if usage.in_last_event:
        yield replace(head, usage=usage.total())


ROUTES = (Route(("/v1/completions",), POST, complete, CompletionRequest, "Continue prompts", dialect=OPENAI),)
