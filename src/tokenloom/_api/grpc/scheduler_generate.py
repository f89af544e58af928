"""The scheduler service's Generate, from tokens to tokens, and the ids by which it names adapters."""

import base64
import re
from collections import defaultdict
from collections.abc import AsyncGenerator
from typing import Any

from msgspec.structs import replace

from tokenloom._api.grpc.call import Call, Reply
from tokenloom._api.grpc.fields import Fields, refuse, rename, set_fields, with_placement
from tokenloom._frontend.replies.detokenizer import ReasoningTokenCounter
from tokenloom._frontend.replies.reply_stream import join_deltas, raise_if_failed
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import Delta
from tokenloom._protocol.sampling import CHECKPOINT_OPTIONS
from tokenloom._protocol.worker import TokenLogprob


class AdapterIds:
    """An adapter that was loaded without an id, or in another way, has its name as its id."""

    def __init__(self) -> None:
        self._requests: dict[str, Any] = {}  # the message that loaded each name

    def name_of(self, id: str) -> str:
        return next((name for name, request in self._requests.items() if request.lora_id == id), id)

    async def load(self, call: Call, message: Any) -> Reply:
        call.route("/load_lora_adapter")  # the key comes before any other refusal
        if (id := message.lora_id or message.lora_name) in self._ids(call):
            reply = {"success": False, "message": f"An adapter with the id {id[:80]!r} is already loaded."}
        else:
            reply = await call.outcome("/load_lora_adapter", **set_fields(message, "lora_id"))
        if reply["success"]:
            message.lora_id = id
            self._requests[message.lora_name] = message
        return reply | {"loaded_lora_ids": self._ids(call)}

    async def unload(self, call: Call, message: Any) -> Reply:
        call.route("/unload_lora_adapter")
        name = self.name_of(message.lora_id) or message.lora_name
        if message.lora_name in ("", name):
            reply = await call.outcome("/unload_lora_adapter", lora_name=name)
        else:
            reply = {"success": False, "message": "lora_id and lora_name do not name the same adapter."}
        return reply | {"loaded_lora_ids": self._ids(call)}

    async def describe(self, call: Call, message: Any) -> Reply:
        return {"loaded_adapters": self._loaded(call)}

    def _ids(self, call: Call) -> list[str]:
        return [adapter["lora_id"] for adapter in self._loaded(call)]

    def _loaded(self, call: Call) -> list[Reply]:
        loaded = call.service.frontend.adapters.loaded
        self._requests = {name: request for name, request in self._requests.items() if name in loaded}
        return [
            {"lora_id": name, "lora_name": name, "lora_path": adapter.path}
            | (set_fields(self._requests[name]) if name in self._requests else {})
            for name, adapter in loaded.items()
        ]


_SAMPLING_WHEN_ZERO = {name: declared.default for name, declared in CHECKPOINT_OPTIONS.items()} | {
    "max_new_tokens": None,
    "temperature": 0.0,
}
"""What a field means when the wire leaves it out. The router applies the checkpoint's defaults."""

_CONSTRAINTS = ("regex", "json_schema", "ebnf")
# The schema has no seed, and the id is the only free field that the router passes on.
_SEED_IN_ID = re.compile(r"(?<![A-Za-z0-9])seed=(-?[0-9]{1,20})(?![0-9])")


async def generate(adapters: AdapterIds, call: Call, message: Any) -> AsyncGenerator[Reply, None]:
    frontend = (await call.use("/generate")).frontend
    fields = _body_fields(message, frontend.info.hidden_size)
    if message.lora_id:
        fields["lora_path"] = adapters.name_of(message.lora_id)
    requests, _ = call.body("/generate", fields).split_batch()
    requests[0].lora_path = frontend.adapters.choose(call.model, requests[0].lora_path)
    # Scoring asks for no token, but for the logprobs that the first would be drawn from.
    only_scores = requests[0].sampling.max_new_tokens == 0 and bool(message.token_ids_logprob)
    if only_scores:
        requests[0].sampling.max_new_tokens = 1
    closer = call.service.chat.reasoning_closer if message.require_reasoning else None
    counters: dict[int, ReasoningTokenCounter] = defaultdict(
        lambda: ReasoningTokenCounter(frontend.tokenizer, closer)
    )
    if only_scores or not message.stream:
        for result in await call.service.results(requests):
            reasoning = {"reasoning_tokens": counters[result.index].add(result.tokens)}
            complete = _scores(result) if only_scores else _complete(result) | reasoning
            yield {"request_id": result.rid, "complete": complete}
        return

    deltas: dict[int, list[Delta]] = defaultdict(list)
    token_counts: dict[int, int] = defaultdict(int)
    reply_stream = await frontend.generate(requests)
    try:
        async for delta in reply_stream:
            raise_if_failed(delta)
            deltas[delta.index].append(delta)
            token_counts[delta.index] += len(delta.tokens)
            reasoning = {"reasoning_tokens": counters[delta.index].add(delta.tokens)}
            if delta.tokens or delta.prompt_logprobs or delta.hidden_states:
                yield {"request_id": delta.rid, "chunk": _chunk(delta, token_counts[delta.index]) | reasoning}
            if delta.finish is not None:
                complete = _complete(join_deltas(deltas.pop(delta.index))) | reasoning
                yield {"request_id": delta.rid, "complete": complete}
    finally:
        reply_stream.close()


def prompt_fields(message: Any, *ignored: str) -> Fields:
    """The set fields of a Generate or Embed request, with its prompt and id under their HTTP names."""
    fields = with_placement(rename(set_fields(message, "tokenized", *ignored), request_id="rid"))
    if message.tokenized.input_ids or "input_embeds" not in fields:
        fields["input_ids"] = list(message.tokenized.input_ids)
    media = fields.pop("mm_inputs", {})
    images = media.pop("image_urls", []) + [
        base64.b64encode(image).decode() for image in media.pop("image_data", [])
    ]
    if media.get("modalities") == ["image"]:
        del media["modalities"]
    refuse(media, *media)  # the rest is video, audio, or the work of another image processor than ours
    if images:
        fields["image_data"] = images
    return fields


def _body_fields(message: Any, hidden_size: int) -> Fields:
    fields = prompt_fields(message, "timestamp", "require_reasoning", "lora_id")
    sampling = rename(fields.get("sampling_params", {}), ebnf_grammar="ebnf")
    # Alone, the flag only asks for a count. With a constraint, it asks that reasoning be exempt from it.
    if message.require_reasoning and any(name in sampling for name in _CONSTRAINTS):
        raise RequestError("require_reasoning is not supported together with a constraint.")
    if seed := _SEED_IN_ID.search(message.request_id):
        sampling["sampling_seed"] = int(seed[1])
    fields["sampling_params"] = _SAMPLING_WHEN_ZERO | sampling
    fields["logprob_start_len"] = message.logprob_start_len
    if numbers := fields.get("input_embeds"):
        starts = range(0, len(numbers), hidden_size)
        fields["input_embeds"] = [numbers[start : start + hidden_size] for start in starts]
    return fields


def _shared(delta: Delta, completion_tokens: int) -> Reply:
    reply: Reply = {
        "index": delta.index,
        "prompt_tokens": len(delta.prompt_ids),
        "completion_tokens": completion_tokens,
        "cached_tokens": delta.cached_tokens,
    }
    if entries := delta.logprobs:
        reply["output_logprobs"] = {
            "token_logprobs": [entry.logprob for entry in entries],
            "token_ids": [entry.token for entry in entries],
            "top_logprobs": _top_rows(entries),
            "token_ids_logprobs": [_row(entry.chosen) for entry in entries if entry.chosen],
        }
    if entries := delta.prompt_logprobs:
        reply["input_logprobs"] = {
            "token_logprobs": [{"value": entry.logprob} for entry in entries],
            "token_ids": [entry.token for entry in entries],
            "top_logprobs": _top_rows(entries),
        }
    return reply


def _chunk(delta: Delta, completion_tokens: int) -> Reply:
    reply = _shared(delta, completion_tokens)
    reply["token_ids"] = delta.tokens
    if delta.hidden_states:
        reply["hidden_states"] = [number for row in delta.hidden_states for number in row]
    return reply


def _complete(result: Delta) -> Reply:
    assert result.finish is not None
    reply = _shared(result, len(result.tokens))
    reply |= {"output_ids": result.tokens, "finish_reason": result.finish.type}
    if (matched := result.finish.matched) is not None:
        reply["matched_stop_str" if isinstance(matched, str) else "matched_token_id"] = matched
    if rows := result.hidden_states:
        reply["all_hidden_states"] = [{"values": list(row), "position": i} for i, row in enumerate(rows)]
    if drafts := result.drafts:
        reply |= {"spec_accepted_tokens": drafts.accepted, "spec_draft_tokens": drafts.drafted}
    return reply


def _scores(result: Delta) -> Reply:
    reply = _complete(replace(result, tokens=[], logprobs=None))
    if result.logprobs:  # else it was aborted
        reply.pop("matched_token_id", None)
        reply["finish_reason"] = "length"
        reply["output_logprobs"] = {"token_ids_logprobs": [_row(result.logprobs[0].chosen)]}
    return reply


def _top_rows(entries: list[TokenLogprob]) -> list[Reply]:
    """The first position of a prompt has no logprobs, and gets an empty row."""
    return [_row(entry.top) for entry in entries] if entries[-1].top else []


def _row(alternatives: list[tuple[float, int]]) -> Reply:
    return {
        "values": [logprob for logprob, _ in alternatives],
        "token_ids": [token for _, token in alternatives],
    }
