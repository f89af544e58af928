"""Writes a reply as the items and events of a response."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing
from itertools import count
from typing import Any

from tokenloom._api.chats import Block, BlockWriter, Json, arguments_object, own_fields
from tokenloom._api.error_replies import as_request_error, error_reply
from tokenloom._api.openai.logprobs import ChatTokenLogprob, chat_logprob
from tokenloom._api.openai.responses.items import encoded_thought
from tokenloom._api.openai.responses.tools import Tools
from tokenloom._api.service import Events, Service
from tokenloom._frontend.chat.events import CallStart, ChatUpdate, PreparedChat, Reasoning
from tokenloom._protocol.worker import TokenLogprob

_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponseWriter(BlockWriter):
    def __init__(
        self,
        service: Service,
        prepared: PreparedChat,
        response: Json,
        tools: Tools,
        encodes_thoughts: bool,
        on_finish: Callable[[Json], None],
    ) -> None:
        super().__init__(service, prepared)
        self._response = response
        self._tools = tools
        self._encodes_thoughts = encodes_thoughts
        self._on_finish = on_finish
        self._sequence = count()
        self._has_begun = False
        self._output: list[Json] = []
        self._item: Json = {}  # the open one, as it was announced
        self._unsent: list[TokenLogprob] = []  # of the tokens after the thought, until their text comes
        self._logprobs: list[ChatTokenLogprob] = []  # of the open message

    async def _stream(self) -> Events[Json]:
        try:
            async with aclosing(super()._stream()) as events:
                async for event in events:
                    if event["type"] in ("response.completed", "response.incomplete"):
                        self._on_finish(self._response)
                    yield event
        except Exception as error:
            if not self._has_begun:
                raise
            failure = {"code": "server_error", "message": error_reply(as_request_error(error)).error.message}
            failed = self._response | {"status": "failed", "error": failure, "output": self._output}
            yield self._event("failed", response=failed)

    def _write(self, update: ChatUpdate) -> Iterator[Json]:
        if entries := update.delta.logprobs:
            self._unsent += entries
            after_thought = self._output_tokens + len(entries) - update.reasoning_tokens
            del self._unsent[: max(len(self._unsent) - after_thought, 0)]
        return super()._write(update)

    def _begin(self, update: ChatUpdate) -> Iterator[Json]:
        self._has_begun = True
        self._response |= own_fields(self._prepared.relaxed, update.delta)
        yield self._event("created", response=dict(self._response))
        yield self._event("in_progress", response=dict(self._response))

    def _open(self, block: Block) -> Iterator[Json]:
        start = block.start
        item: Json
        if isinstance(start, CallStart):
            tool = self._tools.declared.get(start.name)
            if tool and tool.type == "custom":
                prefix, item = "ctc", {"type": "custom_tool_call", "input": ""}
            else:
                prefix, item = "fc", {"type": "function_call", "arguments": ""}
            item |= {"call_id": start.id, "name": tool.name if tool else start.name}
            if tool and tool.namespace:
                item["namespace"] = tool.namespace
        elif isinstance(start, Reasoning):
            prefix, item = "rs", {"type": "reasoning", "summary": [], "content": []}
        else:
            prefix, item = "msg", {"type": "message", "role": "assistant", "content": []}
        self._item = {"id": f"{prefix}_{os.urandom(16).hex()}", "status": "in_progress", **item}
        self._logprobs = []
        yield self._event("output_item.added", output_index=block.index, item=self._item)
        if item["type"] in _PART_TYPES:
            yield self._about(block, "content_part.added", part=self._part("", []))

    def _extend(self, block: Block, text: str) -> Iterator[Json]:
        kind = self._item["type"]
        if kind == "message":
            yield self._about(block, "output_text.delta", delta=text, logprobs=self._take_logprobs())
        elif kind == "reasoning":
            yield self._about(block, "reasoning_text.delta", delta=text)
        elif kind == "function_call":
            self._unsent.clear()
            yield self._about(block, "function_call_arguments.delta", delta=text)

    def _close(self, block: Block, is_complete: bool) -> Iterator[Json]:
        text, kind = block.text, self._item["type"]
        item = self._item | {"status": "completed" if is_complete else "incomplete"}
        if kind == "function_call":
            item["arguments"] = text
            yield self._about(block, "function_call_arguments.done", arguments=text, name=item["name"])
        elif kind == "custom_tool_call":
            given = arguments_object(text).get("input")
            item["input"] = given if isinstance(given, str) else text
            yield self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._about(block, "custom_tool_call_input.done", input=item["input"])
        else:
            if kind == "message":
                self._take_logprobs()
                yield self._about(block, "output_text.done", text=text, logprobs=self._logprobs)
            else:
                yield self._about(block, "reasoning_text.done", text=text)
                if self._encodes_thoughts:
                    item["encrypted_content"] = encoded_thought(text)
            item["content"] = [self._part(text, self._logprobs)]
            yield self._about(block, "content_part.done", part=item["content"][0])
        self._output.append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _end(self, update: ChatUpdate) -> Iterator[Json]:
        delta, prompt_tokens = update.delta, len(update.delta.prompt_ids)
        self._response |= own_fields(self._prepared.relaxed, delta)
        self._response["output"] = self._output
        self._response["usage"] = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": delta.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": update.reasoning_tokens},
            "total_tokens": prompt_tokens + self._output_tokens,
        }
        if update.finish_reason in ("stop", "tool_calls"):
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        else:
            reason = "max_output_tokens" if update.finish_reason == "length" else "abort"
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        yield self._event(self._response["status"], response=self._response)

    def _whole(self) -> Json:
        self._on_finish(self._response)
        return self._response

    def _take_logprobs(self) -> list[ChatTokenLogprob]:
        tokenizer, top = self._prepared.tokenizer, self._response["top_logprobs"]
        entries, self._unsent = [chat_logprob(entry, tokenizer, top) for entry in self._unsent], []
        self._logprobs += entries
        return entries

    def _part(self, text: str, logprobs: list[ChatTokenLogprob]) -> Json:
        part = {"type": _PART_TYPES[self._item["type"]], "text": text}
        return {**part, "annotations": [], "logprobs": logprobs} if part["type"] == "output_text" else part

    def _about(self, block: Block, kind: str, **fields: Any) -> Json:
        if self._item["type"] in _PART_TYPES:
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item["id"], output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}
