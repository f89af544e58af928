"""/v1/completions."""

import time
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec
from msgspec.structs import replace

from tokenloom._api.openai.logprobs import CompletionLogprobs, CompletionLogprobWriter
from tokenloom._api.openai.models import choose_model
from tokenloom._api.openai.options import IGNORED, UNSUPPORTED, Options
from tokenloom._api.openai.outcome import Metadata, Outcome, Usage, UsageCounter
from tokenloom._api.service import POST, Events, Route, Service, check_batch_size
from tokenloom._frontend.replies.reply_stream import raise_if_failed
from tokenloom._frontend.tokenizer import Tokenizer
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta, GenerationRequest, batch_rids
from tokenloom._protocol.worker import LogprobOptions


class CompletionRequest(Options, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | bool = False
    best_of: int | None = None

    ignored: ClassVar[frozenset[str]] = IGNORED
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {**UNSUPPORTED, "suffix": ("",)}


class CompletionChoice(Outcome, kw_only=True):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(msgspec.Struct, omit_defaults=True):
    """A whole reply, or one event of a stream."""

    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage | None = None
    metadata: Metadata | None = None


async def complete(service: Service, request: CompletionRequest) -> Completion | Events[Completion]:
    model = choose_model(service.frontend, request)
    if request.best_of not in (None, 1, request.n):
        raise RequestError("best_of is not supported with any value but n.", param="best_of")
    reply = Completion(request.reply_id("cmpl-"), "text_completion", int(time.time()), model, [])
    requests = _generation_requests(request, reply.id)
    writer = _ChoiceWriter(request, requests, service.frontend.tokenizer)
    usage = UsageCounter(request)
    if request.stream:
        return _stream(service, requests, reply, writer, usage)
    for result in await service.results(requests):
        usage.add(result)
        reply.choices.append(writer.write(result))
        reply.metadata = reply.metadata or Metadata(result.weight_version)
    reply.usage = usage.total()
    return reply


def _generation_requests(request: CompletionRequest, reply_id: str) -> list[GenerationRequest]:
    logprobs = None
    if request.logprobs is not False:
        logprobs = LogprobOptions(prompt_start=0 if request.echo else None, top=int(request.logprobs))
    settings = request.settings(request.max_tokens, logprobs)
    prompts = _prompts(request.prompt)
    check_batch_size(len(prompts), "prompt")
    rids = batch_rids(request.rid or reply_id, len(prompts))
    return [
        replace(
            settings, rid=rid, pairing=pairing, **{"text" if isinstance(prompt, str) else "input_ids": prompt}
        )
        for prompt, rid, pairing in zip(prompts, rids, request.pairings(len(prompts), request.n), strict=True)
    ]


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
        self._echoed: set[int] = set()
        self._logprob_writers: dict[int, CompletionLogprobWriter] = {}

    def write(self, delta: Delta) -> CompletionChoice:
        echo = ""
        if self._request.echo and delta.index not in self._echoed:
            self._echoed.add(delta.index)
            echo = self._prompt_text(delta)
        logprobs = None if self._request.logprobs is False else self._logprobs(delta, echo)
        choice = CompletionChoice(
            index=delta.index, text=echo + delta.text, logprobs=logprobs, finish_reason=None
        )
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
            writer = CompletionLogprobWriter(self._tokenizer, self._request.skip_special_tokens)
            self._logprob_writers[delta.index] = writer
        logprobs = CompletionLogprobs()
        if delta.prompt_logprobs:
            writer.write_prompt(logprobs, delta.prompt_logprobs, echo)
        writer.write_reply(logprobs, delta.logprobs or [])
        return logprobs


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
            choices = [writer.write(delta)]
            yield Completion(head.id, head.object, head.created, head.model, choices, so_far, head.metadata)
    finally:
        reply_stream.close()
    if usage.in_last_event:
        yield replace(head, usage=usage.total())


ROUTES = (Route(("/v1/completions",), POST, complete, CompletionRequest, "Continue prompts"),)
