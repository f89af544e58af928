"""/api/chat and /api/generate."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime

from tokenloom._api.chats import Block, BlockWriter, Json, arguments_object, own_fields
from tokenloom._api.dialects import OLLAMA
from tokenloom._api.ollama.request import OllamaChatRequest, OllamaGenerateRequest, OllamaRequest
from tokenloom._api.openai.logprobs import chat_logprobs
from tokenloom._api.openai.models import choose_model
from tokenloom._api.service import POST, Events, Route, Service
from tokenloom._frontend.chat.events import CallStart, ChatUpdate, PreparedChat, Reasoning, Text
from tokenloom._frontend.offload import offload_if_large
from tokenloom._protocol.worker import Timings, TokenLogprob


async def chat(service: Service, request: OllamaChatRequest) -> Json | Events[Json]:
    options = await offload_if_large(request.options, request.model_options)
    model = choose_model(service.frontend, options)
    if not request.messages:
        return _line(request, model, done=True) | {"done_reason": "load"}
    prepared = await service.chat.offload(lambda: request.prepare(service, options))
    return await _LineWriter(service, prepared, request, model).answer(request.stream)


async def generate(service: Service, request: OllamaGenerateRequest) -> Json | Events[Json]:
    frontend = service.frontend
    options = await offload_if_large(request.options, request.model_options)
    model = choose_model(frontend, options)
    if not (request.prompt or request.suffix or request.images):
        return _line(request, model, done=True) | {"done_reason": "load"}
    prepared = await service.chat.offload(lambda: request.prepare(service, options))
    if request.context:
        start = frontend.tokenizer.named_tokens().get("bos_token", "")
        earlier = await frontend.decode(request.context, skip_special_tokens=False)
        prepared.request.text = earlier + (prepared.request.text or "").removeprefix(start)
        prepared.request.add_special_tokens = False
    return await _LineWriter(service, prepared, request, model).answer(request.stream)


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
        ("/api/chat",), POST, chat, OllamaChatRequest, "Answer a conversation, as Ollama does", dialect=OLLAMA
    ),
    Route(
        ("/api/generate",),
        POST,
        generate,
        OllamaGenerateRequest,
        "Answer a prompt, as Ollama does",
        dialect=OLLAMA,
    ),
)
