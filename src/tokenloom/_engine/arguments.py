"""Turns `Engine`'s arguments into the frontend's requests, checking names and types as HTTP does."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, TypedDict, TypeVar

import msgspec

from tokenloom._frontend.chat import Conversation
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest, SamplingParams, SessionParams, batch_rids
from tokenloom._protocol.images import image_inputs
from tokenloom._protocol.peer_spellings import respelled
from tokenloom._protocol.response_format import ResponseFormat
from tokenloom._protocol.spelling import suggestion
from tokenloom._protocol.worker import LogprobOptions

_T = TypeVar("_T")

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a mapping of `text`, `input_ids` or `input_embeds` and its own options."""
Prompts = Prompt | Sequence[Prompt]
Messages = Sequence[Mapping[str, Any]]
Conversations = Messages | Sequence[Messages]


class Options(TypedDict, total=False):
    """For callers' type checkers, which cannot follow `_Arguments`. A test keeps the two in step."""

    max_new_tokens: int | None
    min_new_tokens: int
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float | None
    repeat_last_n: int
    logit_bias: dict[int, float] | None
    seed: int | None
    n: int
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool
    no_stop_trim: bool
    skip_special_tokens: bool
    json_schema: str | dict[str, Any] | None
    response_format: Mapping[str, Any] | None
    regex: str | None
    ebnf: str | None
    prediction: str | Sequence[int] | Mapping[str, Any] | None
    return_receipt: bool
    custom_logit_processor: str | None
    custom_params: dict[str, Any] | None
    return_logprob: bool
    logprob_start_len: int | None
    top_logprobs_num: int
    token_ids_logprob: Sequence[int] | None
    return_hidden_states: bool | Literal["last"]
    rid: str | None
    priority: int
    cache_salt: str | None
    lora_path: str | None
    session_params: Mapping[str, Any] | None
    routed_dp_rank: int | None
    data_parallel_rank: int | None
    image_data: object


class ChatOptions(Options, total=False):
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any]
    add_generation_prompt: bool | None
    continue_final_message: bool
    separate_reasoning: bool
    reasoning_effort: str | None
    thinking_budget: int | None
    think_first: bool


class _Arguments(SamplingParams, kw_only=True, rename={"sampling_seed": "seed"}):
    """One prompt and its options, flat, so that a type error names the argument as the caller wrote it."""

    sampling_seed: int | None = None
    response_format: ResponseFormat | None = None
    text: str | None = None
    input_ids: list[int] | None = None
    input_embeds: list[list[float]] | None = None
    custom_logit_processor: str | None = None
    return_logprob: bool = False
    logprob_start_len: int | None = None
    top_logprobs_num: int = 0
    token_ids_logprob: list[int] | None = None
    return_hidden_states: bool | Literal["last"] = False
    rid: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    lora_path: str | None = None
    session_params: SessionParams | None = None
    routed_dp_rank: int | None = None
    data_parallel_rank: int | None = None  # its older name


class Asked(NamedTuple):
    request: GenerationRequest
    may_relax: bool  # its schema came as a `response_format` that is not strict


_PROMPT_KEYS = ("text", "input_ids", "input_embeds")
OPTION_NAMES = [
    name for name in (*_Arguments.__struct_encode_fields__, "image_data") if name not in _PROMPT_KEYS
]
_CHAT_KEYS = ChatOptions.__annotations__.keys() - Options.__annotations__.keys()


def convert(value: object, kind: type[_T]) -> _T:
    """Also copies, so the caller may change its lists while the request runs."""
    try:
        return msgspec.convert(_plain(value), kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise RequestError(f"An argument is not valid: {error}.") from None


@contextmanager
def naming(kind: str, index: int, count: int) -> Iterator[None]:
    """Has a refusal say which of a call's several prompts it is about."""
    try:
        yield
    except RequestError as error:
        if count > 1:
            error.args = (f"{kind} {index}: {error}",)
        raise


def to_requests(prompts: Prompts, options: Mapping[str, Any]) -> list[Asked]:
    options = _own_spelling(options, OPTION_NAMES)
    given = _plain(prompts)
    is_batch = isinstance(given, list | tuple) and not (given and isinstance(_plain(given[0]), int))
    batch = given if is_batch else [given]
    requests = []
    for index, (prompt, rid) in enumerate(zip(batch, _rids(options, len(batch)), strict=True)):
        if not isinstance(prompt, Mapping):
            prompt = {"text" if isinstance(prompt, str) else "input_ids": prompt}
        with naming("Prompt", index, len(batch)):
            own = _own_spelling(prompt, [*_PROMPT_KEYS, *OPTION_NAMES])
            requests.append(_to_request({**options, "rid": rid, **own}))
    return requests


def to_chats(messages: Conversations, options: Mapping[str, Any]) -> tuple[list[Conversation], list[Asked]]:
    """The conversations, and for each a request that lacks only its prompt."""
    options = _own_spelling(options, [*OPTION_NAMES, *_CHAT_KEYS])
    if options.get("image_data") is not None:
        raise RequestError("A chat takes images as image_url parts, not as image_data.", param="image_data")
    about_chat = {name: value for name, value in options.items() if name in _CHAT_KEYS}
    others = {name: value for name, value in options.items() if name not in _CHAT_KEYS}
    is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    batch = messages if is_batch else [messages]
    conversations = []
    for index, one in enumerate(batch):
        with naming("Conversation", index, len(batch)):
            conversations.append(convert({"messages": one, **about_chat}, Conversation))
    return conversations, [_to_request({**others, "rid": rid}) for rid in _rids(options, len(batch))]


def _rids(options: Mapping[str, Any], count: int) -> Sequence[object]:
    rid = options.get("rid")
    return batch_rids(rid, count) if isinstance(rid, str) else [rid] * count


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value


def _own_spelling(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """vLLM's and llama.cpp's names become ours, and any other name is refused."""
    fields = {name: value for name, value in given.items() if name in known}
    for name, value in respelled({name: _plain(given[name]) for name in given if name not in known}).items():
        if name not in known:
            hint = suggestion(str(name), known, likeness=0.45) or "."
            raise RequestError(f"There is no option {name!r}{hint}", param=name)
        if fields.get(name) is not None:
            raise RequestError(f"{name} is also given under another server's name for it.", param=name)
        fields[name] = None if (name, value) == ("max_new_tokens", -1) else value
    return fields


def _to_request(fields: dict[str, Any]) -> Asked:
    images = image_inputs(fields.get("image_data"))
    fields = {name: _plain(value) for name, value in fields.items() if name != "image_data"}
    if isinstance(fields.get("json_schema"), dict):
        try:
            fields["json_schema"] = json.dumps(fields["json_schema"])
        except (TypeError, ValueError) as error:
            raise RequestError(f"json_schema is not JSON: {error}.", param="json_schema") from None
    given = convert(fields, _Arguments)
    logprobs = LogprobOptions(given.logprob_start_len, given.top_logprobs_num, given.token_ids_logprob or [])
    states = given.return_hidden_states
    sampling = SamplingParams(**{name: getattr(given, name) for name in SamplingParams.__struct_fields__})
    if given.response_format is not None:
        if given.json_schema is not None:
            raise RequestError("Give response_format or json_schema, not both.", param="response_format")
        sampling.json_schema = given.response_format.schema_text()
    request = GenerationRequest(
        text=given.text,
        input_ids=given.input_ids,
        input_embeds=given.input_embeds,
        images=images,
        sampling=sampling,
        logprobs=logprobs if given.return_logprob or logprobs != LogprobOptions() else None,
        hidden_states="last" if states == "last" else "all" if states else None,
        logit_processor=given.custom_logit_processor,
        rid=given.rid,
        priority=given.priority,
        cache_salt=given.cache_salt,
        lora_path=given.lora_path,
        session=given.session_params,
        routed_dp_rank=given.data_parallel_rank if given.routed_dp_rank is None else given.routed_dp_rank,
    )
    return Asked(request, given.response_format is not None and not given.response_format.is_strict)
