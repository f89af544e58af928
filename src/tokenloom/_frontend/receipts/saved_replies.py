"""Finds the receipts in what a user has saved, each with what its reply says."""

from typing import Any

import msgspec

from tokenloom._protocol.errors import RequestError

_Json = dict[str, Any]


class SavedReply(msgspec.Struct, kw_only=True):
    """None stands for what this kind of reply does not say."""

    receipt: _Json | None
    text: str | None = None
    may_echo: bool = False  # the text may begin with the prompt
    reasoning: str | None = None
    calls: list[tuple[str, Any]] | None = None  # names, and arguments as JSON or as its text
    fingerprint: str | None = None
    seed: int | None = None
    prompt_ids: list[int] | None = None
    token_ids: list[int] | None = None
    logprobs: list[float | None] | None = None
    finish_reason: str | None = None


def replies_in(saved: Any) -> list[SavedReply]:
    """`saved` is an API's answer, a line of a batch's output, a `Completion`'s fields or a bare receipt.

    Errors and embeddings hold no reply. Raises `RequestError` for anything else.
    """
    try:
        return [msgspec.convert(fields, SavedReply) for fields in _fields_of_replies(saved)]
    except (AttributeError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise RequestError(
            f"It does not have the shape of a reply ({type(error).__name__}: {error})."
        ) from None


def _fields_of_replies(saved: Any) -> list[_Json]:
    if isinstance(saved, list | tuple):
        return [fields for each in saved for fields in _fields_of_replies(each)]
    if "logprobs_sha256" in saved:
        return [{"receipt": saved}]
    if isinstance(saved.get("response"), dict):  # a batch's line, or the last event of a streamed response
        return _fields_of_replies(saved["response"].get("body", saved["response"]))
    if saved.get("object") == "chat.completion.chunk":
        raise RequestError("It is a chunk of a stream: save the joined reply, or its receipt alone.")
    if "choices" in saved:
        return [_choice(choice, saved) for choice in saved["choices"]]
    if "meta_info" in saved:
        return [_native(saved, saved["meta_info"])]
    if "receipt" not in saved and (saved.get("error") or saved.get("object") == "list"):
        return []
    return [{"receipt": saved.get("receipt"), "fingerprint": saved.get("system_fingerprint")} | _said(saved)]


def _said(reply: _Json) -> _Json:
    if "output" in reply:
        return _response_items(reply["output"])
    if "content" in reply:
        return _content_blocks(reply["content"])
    if "message" in reply:
        return _message(reply["message"])
    if "response" in reply:  # Ollama's /api/generate
        return {"text": reply["response"], "reasoning": reply.get("thinking")}
    if "text" in reply:
        return _completion(reply)
    if reply.keys() - {"receipt"} and "receipt" in reply:
        raise RequestError("It has a receipt but no text: save the whole reply, or its receipt alone.")
    return {}


def _choice(choice: _Json, reply: _Json) -> _Json:
    logprobs = choice.get("logprobs") or {}
    said = _message(choice["message"]) if "message" in choice else {"text": choice["text"], "may_echo": True}
    entries = logprobs.get("content")
    return said | {
        "receipt": choice.get("receipt"),
        "fingerprint": reply.get("system_fingerprint"),
        "seed": choice.get("seed"),
        "prompt_ids": choice.get("prompt_token_ids") or reply.get("prompt_token_ids"),
        "token_ids": choice.get("token_ids"),
        "logprobs": [entry["logprob"] for entry in entries] if entries else logprobs.get("token_logprobs"),
        "finish_reason": choice.get("finish_reason"),
    }


def _message(message: _Json) -> _Json:
    """OpenAI's or Ollama's."""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return {
        "text": message.get("content") or "",
        "reasoning": message.get("reasoning_content") or message.get("reasoning") or message.get("thinking"),
        "calls": [(function["name"], function["arguments"]) for function in functions],
    }


def _native(result: _Json, meta: _Json) -> _Json:
    triples = meta.get("output_token_logprobs")
    return {
        "receipt": meta.get("receipt"),
        "text": result.get("text"),
        "fingerprint": meta.get("system_fingerprint"),
        "seed": meta.get("seed"),
        "prompt_ids": result.get("prompt_token_ids"),
        "token_ids": result.get("output_ids"),
        "logprobs": triples and [triple[0] for triple in triples],
        "finish_reason": (meta.get("finish_reason") or {}).get("type"),
    }


def _completion(fields: _Json) -> _Json:
    """`Engine`'s, in which logprobs are arrays."""
    names = ("text", "reasoning", "seed", "prompt_ids", "token_ids", "finish_reason")
    entries, calls = fields.get("logprobs"), fields.get("tool_calls")
    return {name: fields.get(name) for name in names} | {
        "calls": calls and [(call["name"], call["arguments"]) for call in calls],
        "logprobs": entries and [entry[1] for entry in entries],
    }


def _response_items(items: list[_Json]) -> _Json:
    def text_of(kind: str) -> str:
        parts = [item.get("content") or item.get("summary") or () for item in items if item["type"] == kind]
        return "".join(part["text"] for each in parts for part in each)

    calls = [
        (item["name"], item["arguments"] if item["type"] == "function_call" else {"input": item["input"]})
        for item in items
        if item["type"] in ("function_call", "custom_tool_call")
    ]
    return {"text": text_of("message"), "reasoning": text_of("reasoning") or None, "calls": calls}


def _content_blocks(blocks: list[_Json]) -> _Json:
    def text_of(kind: str) -> str:
        return "".join(block[kind] for block in blocks if block["type"] == kind)

    calls = [(block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"]
    return {"text": text_of("text"), "reasoning": text_of("thinking") or None, "calls": calls}
