"""/v1/messages."""

from collections.abc import Iterator

from tokenloom._api.anthropic.request import MessagesRequest
from tokenloom._api.chats import Block, BlockWriter, Json, arguments_object, count_prompt, own_fields
from tokenloom._api.dialects import ANTHROPIC
from tokenloom._api.openai.models import choose_model
from tokenloom._api.service import POST, Events, Route, Service
from tokenloom._frontend.chat.events import CallStart, ChatUpdate, PreparedChat, Reasoning

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "abort": "abort"}
_SIGNATURE = "unsigned"  # clients send back only a thought that has one


async def create(service: Service, request: MessagesRequest) -> Json | Events[Json]:
    model, reply_id = choose_model(service.frontend, request), request.reply_id("msg_")
    prepared = await service.chat.offload(lambda: request.prepare_chat(service, reply_id))
    return await _MessageWriter(service, prepared, reply_id, model).answer(request.stream)


async def count_tokens(service: Service, request: MessagesRequest) -> Json:
    choose_model(service.frontend, request)
    prepared = await service.chat.offload(lambda: request.prepare_chat(service, request.reply_id("msg_")))
    return {"input_tokens": await count_prompt(service, prepared)}


class _MessageWriter(BlockWriter):
    def __init__(self, service: Service, prepared: PreparedChat, reply_id: str, model: str) -> None:
        super().__init__(service, prepared)
        self._content: list[Json] = []
        self._message: Json = {"id": reply_id, "type": "message", "role": "assistant", "model": model}

    def _begin(self, update: ChatUpdate) -> Iterator[Json]:
        unfinished: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(update),
        }
        added = own_fields(self._prepared.relaxed, update.delta)
        yield {"type": "message_start", "message": self._message | unfinished | added}

    def _open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        if isinstance(block.start, CallStart):
            yield _delta(block, type="input_json_delta", partial_json=text)
        elif isinstance(block.start, Reasoning):
            yield _delta(block, type="thinking_delta", thinking=text)
        else:
            yield _delta(block, type="text_delta", text=text)

    def _close(self, block: Block, is_complete: bool) -> Iterator[Json]:
        self._content.append(_content(block, _SIGNATURE))
        if isinstance(block.start, Reasoning):
            yield _delta(block, type="signature_delta", signature=_SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, update: ChatUpdate) -> Iterator[Json]:
        matched = update.delta.finish and update.delta.finish.matched
        if isinstance(matched, str):
            ending: Json = {"stop_reason": "stop_sequence", "stop_sequence": matched}
        else:
            ending = {"stop_reason": _STOP_REASONS[update.finish_reason or "stop"], "stop_sequence": None}
        added = {"usage": self._usage(update), **own_fields(self._prepared.relaxed, update.delta)}
        self._message |= {"content": self._content, **ending, **added}
        yield {"type": "message_delta", "delta": ending, **added}
        yield {"type": "message_stop"}

    def _whole(self) -> Json:
        return self._message

    def _usage(self, update: ChatUpdate) -> Json:
        """Unlike OpenAI's, the count of the input leaves out what was cached."""
        delta = update.delta
        return {
            "input_tokens": len(delta.prompt_ids) - delta.cached_tokens,
            "cache_read_input_tokens": delta.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"thinking_tokens": update.reasoning_tokens},
        }


def _content(block: Block, signature: str) -> Json:
    if isinstance(start := block.start, CallStart):
        return {"type": "tool_use", "id": start.id, "name": start.name, "input": arguments_object(block.text)}
    if isinstance(start, Reasoning):
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _delta(block: Block, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


ROUTES = (
    Route(("/v1/messages",), POST, create, MessagesRequest, "Create a message", dialect=ANTHROPIC),
    Route(
        ("/v1/messages/count_tokens",),
        POST,
        count_tokens,
        MessagesRequest,
        "Count a conversation's tokens",
        dialect=ANTHROPIC,
    ),
)
