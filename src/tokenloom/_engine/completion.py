"""What `Engine` returns, and the call to generate or chat that makes it on the frontend's thread."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self

import msgspec

from tokenloom._engine.arguments import Asked, Conversations, Prompts, naming, to_chats, to_requests
from tokenloom._engine.runtime import Runtime
from tokenloom._frontend.chat import Conversation, Reply, ReplyParser, ToolCallPiece
from tokenloom._frontend.replies.reply_stream import ReplyStream, raise_if_failed
from tokenloom._frontend.requests.schemas import relaxed_text
from tokenloom._protocol import worker
from tokenloom._protocol.generation import Delta, GenerationRequest, VersionSpan
from tokenloom._protocol.prediction import PredictionCounts
from tokenloom._protocol.worker import DraftCounts, Timings


class TokenLogprob(msgspec.Struct, array_like=True):
    """Log-softmax of the model's raw logits: before temperature, penalties, bias and grammar.

    With `tempered_logprobs`, those of a sampled reply are taken after them.
    """

    token: int
    logprob: float | None  # None for the first prompt position reported
    top: list[tuple[float, int]] = []
    chosen: list[tuple[float, int]] = []  # for `token_ids_logprob`


@dataclass(frozen=True, kw_only=True, slots=True)
class Completion:
    """One reply. In a stream it is what the reply gained, and only the last has `finish_reason`."""

    index: int
    """The reply's place in the call: prompt by prompt, then sample by sample."""
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "tool_calls", "abort"] | None
    matched: int | str | None
    """The stop token or stop string that ended the reply."""
    reasoning: str
    tool_calls: list[ToolCallPiece]
    rid: str
    seed: int
    """Passing it as `seed` repeats the reply."""
    cached_tokens: int
    weight_version: str = "default"
    """That of the weights which picked the latest token."""
    weight_versions: list[VersionSpan] | None = field(default=None, repr=False)
    dp_rank: int | None = field(default=None, repr=False, compare=False)
    """The replica that picked the latest token, if there are several."""
    prompt_ids: list[int] = field(repr=False)
    logprobs: list[TokenLogprob] | None = field(repr=False)
    prompt_logprobs: list[TokenLogprob] | None = field(repr=False)
    hidden_states: list[list[float]] | None = field(repr=False)
    timings: Timings | None = field(repr=False, compare=False)
    drafts: DraftCounts | None = field(repr=False, compare=False)
    prediction: PredictionCounts | None = field(default=None, repr=False, compare=False)
    system_fingerprint: str = field(default="", repr=False, compare=False)
    """Models with the same fingerprint give the same logits for the same tokens."""
    receipt: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    """With `return_receipt`, the JSON from which `Engine.audit` checks the reply."""
    relaxed_keywords: tuple[str, ...] = field(default=(), repr=False)
    """The keywords of `response_format` and of the tools' schemas that no grammar could hold."""


def _unpacked(entries: list[worker.TokenLogprob] | None) -> list[TokenLogprob] | None:
    if entries is None:
        return None
    return [TokenLogprob(entry.token, entry.logprob, entry.top, entry.chosen) for entry in entries]


def to_completion(delta: Delta, parser: ReplyParser | None, relaxed: tuple[str, ...]) -> Completion:
    """Raises `RequestError` for a reply that failed, as opposed to one that its caller aborted."""
    finish = delta.finish
    raise_if_failed(delta)
    reply = parser.feed(delta.text, final=finish is not None) if parser else Reply(delta.text)
    ends_in_calls = parser and parser.ends_in_calls(finish)
    return Completion(
        index=delta.index,
        text=reply.content,
        token_ids=delta.tokens,
        finish_reason="tool_calls" if ends_in_calls else finish.type if finish else None,
        matched=finish.matched if finish else None,
        reasoning=reply.reasoning,
        tool_calls=reply.tool_calls,
        rid=delta.rid,
        seed=delta.seed,
        cached_tokens=delta.cached_tokens,
        weight_version=delta.weight_version,
        weight_versions=delta.weight_versions,
        dp_rank=delta.dp_rank,
        prompt_ids=delta.prompt_ids,
        logprobs=_unpacked(delta.logprobs),
        prompt_logprobs=_unpacked(delta.prompt_logprobs),
        hidden_states=None if delta.hidden_states is None else [list(row) for row in delta.hidden_states],
        timings=delta.timings,
        drafts=delta.drafts,
        prediction=delta.prediction,
        system_fingerprint=delta.fingerprint,
        receipt=delta.receipt,
        relaxed_keywords=relaxed,
    )


class Call:
    def __init__(
        self, runtime: Runtime, asked: list[Asked], conversations: list[Conversation] | None
    ) -> None:
        self._runtime = runtime
        self._asked = asked
        self._conversations = conversations

    @classmethod
    def for_prompts(cls, runtime: Runtime, prompts: Prompts, options: Mapping[str, Any]) -> Self:
        return cls(runtime, to_requests(prompts, options), None)

    @classmethod
    def for_chat(cls, runtime: Runtime, messages: Conversations, options: Mapping[str, Any]) -> Self:
        conversations, asked = to_chats(messages, options)
        return cls(runtime, asked, conversations)

    async def results(self) -> list[Completion]:
        reply_stream, readers = await self._start()
        return [to_completion(delta, *readers[delta.index]) for delta in await reply_stream.results()]

    async def stream(self, emit: Callable[[Completion], Awaitable[None]]) -> None:
        reply_stream, readers = await self._start()
        try:
            async for delta in reply_stream:
                await emit(to_completion(delta, *readers[delta.index]))
        finally:
            reply_stream.close()

    async def _start(self) -> tuple[ReplyStream, list[tuple[ReplyParser | None, tuple[str, ...]]]]:
        """Also gives each reply's parser and relaxed keywords."""
        chat, schemas = self._runtime.chat, dict[str, tuple[str, list[str]]]()
        requests: list[GenerationRequest] = []
        readers: list[tuple[Callable[[], ReplyParser] | None, tuple[str, ...]]] = []
        for index, (request, may_relax) in enumerate(self._asked):
            relaxed: list[str] = []
            if may_relax and (schema := request.sampling.json_schema) is not None:
                if schema not in schemas:
                    schemas[schema] = await chat.offload(partial(relaxed_text, schema))
                request.sampling.json_schema, relaxed = schemas[schema]
            new_parser = None
            if self._conversations is not None:
                with naming("Conversation", index, len(self._asked)):
                    prepared = await chat.offload(partial(chat.prepare, self._conversations[index], request))
                request, new_parser, relaxed = (
                    prepared.request,
                    prepared.new_parser,
                    [*relaxed, *prepared.relaxed],
                )
            requests.append(request)
            readers.append((new_parser, tuple(sorted(set(relaxed)))))
        reply_stream = await self._runtime.frontend.generate(requests, unlimited=True)
        return reply_stream, [
            (new_parser() if new_parser else None, keywords)
            for request, (new_parser, keywords) in zip(requests, readers, strict=True)
            for _ in range(request.sampling.n)
        ]
