"""The bodies of /api/chat and /api/generate, and the prompts that they amount to."""

from collections import defaultdict, deque
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Literal

import msgspec

from tokenloom._api.bodies import Body, from_fields
from tokenloom._api.chats import ChatOptions, is_prefilled
from tokenloom._api.openai.options import ONE_PLAIN_REPLY
from tokenloom._api.service import Service
from tokenloom._frontend.chat.conversation import ContentPart, Conversation, Message, Tool, ToolCall
from tokenloom._frontend.chat.events import PreparedChat
from tokenloom._frontend.infill import Infill
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import batch_rids
from tokenloom._protocol.response_format import ResponseFormat


class ModelOptions(ChatOptions, kw_only=True):
    """A request's `options`."""

    num_predict: int | None = None
    num_ctx: int = 0

    ignored: ClassVar[frozenset[str]] = ChatOptions.ignored | {
        # These say how to load the model, which the server's flags do here.
        "embedding_only",
        "f16_kv",
        "logits_all",
        "low_vram",
        "main_gpu",
        "num_batch",
        "num_gpu",
        "num_keep",
        "num_thread",
        "numa",
        "use_mlock",
        "use_mmap",
        "vocab_only",
        "penalize_newline",  # which Ollama no longer reads either
    }
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {**ChatOptions.unsupported, **ONE_PLAIN_REPLY}
    names: ClassVar[Mapping[str, str]] = {
        **ChatOptions.names,
        "max_new_tokens": "num_predict",
        "max_tokens": "num_predict",
    }

    @property
    def limit(self) -> int | None:
        return -1 if self.num_predict is not None and self.num_predict <= 0 else self.num_predict

    def context_length(self, service: Service) -> int:
        most = service.frontend.info.max_sequence_tokens
        return self.num_ctx if 0 < self.num_ctx < most else most


class OllamaRequest(Body, kw_only=True):
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    return_receipt: bool = False
    keep_alive: float | str | None = None

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"shift": (False,)}

    def model_options(self) -> ModelOptions:
        options = from_fields(self.options, ModelOptions, "options")
        options.model = self.model
        options.return_receipt |= self.return_receipt
        if options.seed == -1:
            options.seed = None
        if isinstance(self.format, dict):
            options.response_format = ResponseFormat.of(self.format)
        elif self.format:
            options.response_format = ResponseFormat("json_object")
        return options

    @property
    def top(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self.top_logprobs if self.logprobs else None

    @property
    def effort(self) -> str | None:
        return ("medium" if self.think else "none") if isinstance(self.think, bool) else self.think


class OllamaMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaTool(msgspec.Struct):
    function: dict[str, Any]
    type: Literal["function"] | None = None


class OllamaChatRequest(OllamaRequest, kw_only=True):
    messages: list[OllamaMessage] = msgspec.field(default_factory=list)
    tools: list[OllamaTool] = msgspec.field(default_factory=list)
    truncate: bool = False

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def conversation(self) -> Conversation:
        messages = _messages(self.messages)
        return Conversation(
            messages=messages,
            tools=[Tool(type="function", function=tool.function) for tool in self.tools],
            continue_final_message=is_prefilled(messages),
            reasoning_effort=self.effort,
            think_first=True,
        )


class OllamaGenerateRequest(OllamaRequest, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: list[str] = msgspec.field(default_factory=list)
    context: list[int] = msgspec.field(default_factory=list)
    raw: bool = False

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **OllamaRequest.unsupported,
        "template": ("",),
        "truncate": (False,),
    }

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def prepare(self, service: Service, options: ModelOptions) -> PreparedChat:
        """Blocks. The prompt lacks the `context`."""
        rid = options.reply_id("")
        if not (self.raw or self.suffix) and (service.chat.template_source or self.system or self.images):
            messages = [Message("system", self.system)] if self.system else []
            messages.append(Message("user", _content(self.prompt, self.images)))
            conversation = Conversation(messages=messages, reasoning_effort=self.effort, think_first=True)
            return options.prepare(service, conversation, rid, options.limit, self.top)
        if self.system or self.images:
            raise RequestError("system and images need the chat template, so not raw or suffix.", param="raw")
        request, relaxed = options.settings(options.limit, options.logprob_options(self.top))
        request.text = self.prompt
        (request.rid,) = batch_rids(options.rid or rid, 1)
        if self.suffix:
            infill = Infill(service.frontend, "suffix")
            request.text = infill.prompt(self.prompt, self.suffix)
            request = infill.with_stop_tokens(request)
        plain_parser = partial(service.chat.parser_for, {})
        return PreparedChat(request, plain_parser, service.frontend.tokenizer, tuple(relaxed))


def _content(text: str, images: list[str] | None) -> str | list[ContentPart]:
    if not images:
        return text
    parts = [ContentPart("image_url", image_url=f"data:;base64,{image}") for image in images]
    return [*parts, ContentPart("text", text)] if text else parts


def _messages(given: list[OllamaMessage]) -> list[Message]:
    """Templates pair calls and results by their ids, which most clients leave out."""
    messages: list[Message] = []
    unanswered: dict[str, deque[str | None]] = defaultdict(deque)  # the latest turn's ids, by function
    for place, one in enumerate(given):
        message = Message(one.role, _content(one.content or "", one.images))
        message.reasoning_content = one.thinking or None
        if one.tool_calls:
            message.content, message.tool_calls = message.content or None, one.tool_calls
            unanswered.clear()
            for index, call in enumerate(one.tool_calls):
                call.id = call.id or f"call_{place}_{index}"
                unanswered[call.function.name].append(call.id)
        if one.role == "tool":
            name = one.tool_name or next(iter(unanswered), "")
            message.tool_call_id = one.tool_call_id
            if name in unanswered:
                oldest = unanswered[name].popleft()
                message.tool_call_id = message.tool_call_id or oldest
                if not unanswered[name]:
                    del unanswered[name]
            else:
                message.name = one.tool_name
        messages.append(message)
    return messages
