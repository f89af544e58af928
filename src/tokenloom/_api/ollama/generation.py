"""/api/chat and /api/generate."""

import time
from collections.abc import Iterator
from contextlib import aclosing
from datetime import UTC, datetime

from msgspec.structs import replace

from tokenloom._api.chats import (
    Block,
    BlockWriter,
    Json,
    arguments_object,
    count_prompt,
    own_fields,
    shortened,
)
from tokenloom._api.dialects import OLLAMA
from tokenloom._api.ollama.keep_alive import idle_seconds, kept_alive
from tokenloom._api.ollama.request import (
    ModelOptions,
    OllamaChatRequest,
    OllamaGenerateRequest,
    OllamaRequest,
)
from tokenloom._api.openai.logprobs import chat_logprobs
from tokenloom._api.openai.models import choose_model
from tokenloom._api.service import POST, Events, Route, Service, Services
from tokenloom._frontend.chat.conversation import Conversation
from tokenloom._frontend.chat.events import CallStart, ChatUpdate, PreparedChat, Reasoning, Text
from tokenloom._frontend.offload import offload_if_large
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Timings, TokenLogprob

_Request = OllamaChatRequest | OllamaGenerateRequest


async def answer(services: Services, request: _Request) -> Json | Events[Json]:
    """A request with no prompt only loads its model, or unloads it."""
    options = await offload_if_large(request.options, request.model_options)
    if request.is_empty and idle_seconds(request.keep_alive) == 0 and not services.is_single:
        model = await services.find(request.model)
        services.keep_for(model, 0)
        return _line(request, model.name, done=True) | {"done_reason": "unload"}
    lines = _lines(services, request, options)
    if request.stream and not request.is_empty:
        return lines
    async with aclosing(lines):
        return await anext(lines)


async def _lines(services: Services, request: _Request, options: ModelOptions) -> Events[Json]:
    """Only one, unless the request streams."""
    async with kept_alive(services, request.model, "generate", request.keep_alive) as service:
        model = choose_model(service.frontend, options)
        if request.is_empty:
            yield _line(request, model, done=True) | {"done_reason": "load"}
            return
        if isinstance(request, OllamaChatRequest):
            prepared = await _prepare_chat(service, request, options)
        else:
            prepared = await _prepare_prompt(service, request, options)
        await _hold_to_num_ctx(service, prepared, options.context_length(service))
        reply = await _LineWriter(service, prepared, request, model).answer(request.stream)
        if isinstance(reply, dict):
            yield reply
            return
        async with aclosing(reply):
            async for line in reply:
                yield line


async def _prepare_chat(service: Service, request: OllamaChatRequest, options: ModelOptions) -> PreparedChat:
    def prepare(conversation: Conversation) -> PreparedChat:
        return options.prepare(service, conversation, options.reply_id(""), options.limit, request.top)

    if not request.truncate:
        return await service.chat.offload(lambda: prepare(request.conversation()))
    conversation = await service.chat.offload(request.conversation)
    return await shortened(service, conversation, prepare, options.context_length(service))


async def _prepare_prompt(
    service: Service, request: OllamaGenerateRequest, options: ModelOptions
) -> PreparedChat:
    prepared = await service.chat.offload(lambda: request.prepare(service, options))
    if request.context:
        start = service.frontend.tokenizer.named_tokens().get("bos_token", "")
        earlier = await service.frontend.decode(request.context, skip_special_tokens=False)
        prepared.request.text = earlier + (prepared.request.text or "").removeprefix(start)
        prepared.request.add_special_tokens = False
    return prepared


async def _hold_to_num_ctx(service: Service, prepared: PreparedChat, limit: int) -> None:
    if limit == service.frontend.info.max_sequence_tokens:
        return
    count, request = await count_prompt(service, prepared), prepared.request
    if count >= limit:
        message = f"The prompt has {count} tokens, but num_ctx allows {limit} for it and its reply together."
        raise RequestError(message, param="num_ctx")
    most = service.frontend.defaults.fill(request).sampling.max_new_tokens
    if most is None or most > limit - count:
        request.sampling = replace(request.sampling, max_new_tokens=limit - count)


def _line(
    request: OllamaRequest,
    model: str,
    text: str = "",
    thinking: str = "",
    calls: list[Json] | None = None,
    done: bool = False,
) -> Json:
    said: Json = {"thinking": thinking} if thinking else {}
    if isinstance(request, OllamaChatRequest):
        said = {"message": {"role": "assistant", "content": text, **said}}
        if calls:
            said["message"]["tool_calls"] = calls
    else:
        said["response"] = text
    return {"model": model, "created_at": timestamp(time.time()), **said, "done": done}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class _LineWriter(BlockWriter):
    """A call is sent whole, and only if the model finished it."""

    def __init__(self, service: Service, prepared: PreparedChat, request: OllamaRequest, model: str) -> None:
        super().__init__(service, prepared)
        self._request = request
        self._model = model
        self._texts: dict[type, str] = {Text: "", Reasoning: ""}
        self._calls: list[Json] = []
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] = []  # that are not yet sent
        self._ending: Json = {}

    def _write(self, update: ChatUpdate) -> Iterator[Json]:
        self._tokens += update.delta.tokens
        self._logprobs += update.delta.logprobs or ()
        for line in super()._write(update):
            yield line | self._take_logprobs() if self._request.stream else line

    def _begin(self, update: ChatUpdate) -> Iterator[Json]:
        return iter(())

    def _open(self, block: Block) -> Iterator[Json]:
        return iter(())

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        if isinstance(block.start, Text):
            yield _line(self._request, self._model, text)
        elif isinstance(block.start, Reasoning):
            yield _line(self._request, self._model, thinking=text)

    def _close(self, block: Block, is_complete: bool) -> Iterator[Json]:
        if not isinstance(start := block.start, CallStart):
            self._texts[type(start)] += block.text
        elif (arguments := arguments_object(block.text)) or is_complete:
            function = {"index": start.index, "name": start.name, "arguments": arguments}
            self._calls.append({"id": start.id, "function": function})
            yield _line(self._request, self._model, calls=self._calls[-1:])

    def _end(self, update: ChatUpdate) -> Iterator[Json]:
        delta, timings = update.delta, update.delta.timings or Timings(0, 0, 0)
        self._ending = {
            "done_reason": "stop" if update.finish_reason == "tool_calls" else update.finish_reason,
            "total_duration": _nanoseconds(timings.queued + timings.prefill + timings.decode),
            "load_duration": 0,
            "prompt_eval_count": len(delta.prompt_ids),
            "prompt_eval_duration": _nanoseconds(timings.prefill),
            "eval_count": self._output_tokens,
            "eval_duration": _nanoseconds(timings.decode),
            **own_fields(self._prepared.relaxed, delta),
        }
        request = self._request
        if isinstance(request, OllamaGenerateRequest) and not (request.raw or request.images):
            self._ending["context"] = delta.prompt_ids + self._tokens
        yield _line(request, self._model, done=True) | self._ending

    def _whole(self) -> Json:
        texts = self._texts
        line = _line(self._request, self._model, texts[Text], texts[Reasoning], self._calls, done=True)
        return line | self._ending | self._take_logprobs()

    def _take_logprobs(self) -> Json:
        if not self._logprobs:
            return {}
        entries, self._logprobs = self._logprobs, []
        return {
            "logprobs": chat_logprobs(entries, self._prepared.tokenizer, self._request.top_logprobs).content
        }


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # clients divide by it


ROUTES = (
    Route(
        ("/api/chat",),
        POST,
        answer,
        OllamaChatRequest,
        "Answer a conversation, as Ollama does",
        dialect=OLLAMA,
        scope="server",
    ),
    Route(
        ("/api/generate",),
        POST,
        answer,
        OllamaGenerateRequest,
        "Answer a prompt, as Ollama does",
        dialect=OLLAMA,
        scope="server",
    ),
)
