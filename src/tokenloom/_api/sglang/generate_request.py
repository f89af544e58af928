"""The body of /generate, and how it becomes one request for each prompt."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from tokenloom._api.bodies import Paired, convert, supported_fields
from tokenloom._api.openai.options import NO_LIMIT
from tokenloom._api.service import check_batch_size, joined_salt
from tokenloom._protocol import peer_spellings
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest, SamplingParams, SessionParams, batch_rids
from tokenloom._protocol.images import image_inputs
from tokenloom._protocol.prediction import Prediction
from tokenloom._protocol.response_format import ResponseFormat
from tokenloom._protocol.worker import LogprobOptions

_Value = TypeVar("_Value")

_UNSUPPORTED_SAMPLING: dict[str, tuple[object, ...]] = {
    **peer_spellings.UNSUPPORTED,
    "stop_regex": ([],),
    "stream_interval": (1,),
}
_OPENAI_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}


class GenerateRequest(Paired, kw_only=True):
    """With a batch of prompts, a field that is a list gives each prompt its own value."""

    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    input_embeds: list[list[float | list[float]]] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] = msgspec.field(default_factory=dict)
    image_data: str | dict[str, Any] | list[Any] | None = None
    stream: bool = False
    rid: str | list[str] | None = None
    return_logprob: bool | list[bool] = False
    logprob_start_len: int | list[int] = -1
    top_logprobs_num: int | list[int] = 0
    token_ids_logprob: list[int | list[int] | None] = msgspec.field(default_factory=list)
    return_text_in_logprobs: bool = False
    return_hidden_states: bool | str | list[bool | str] = False
    return_prompt_token_ids: bool = False
    custom_logit_processor: str | list[str | None] | None = None
    session_params: SessionParams | list[SessionParams | None] | None = None
    priority: int | list[int] = 0
    cache_salt: str | list[str | None] | None = None
    extra_key: str | list[str | None] | None = None
    lora_path: str | list[str | None] | None = None
    return_receipt: bool = False  # these two are also among the `sampling_params`
    prediction: Prediction | None = None

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "audio_data": ([],),
        "modalities": ([],),
        "require_reasoning": (False,),
        "return_bytes": (False,),
        "return_entropy": (False,),
        "return_routed_experts": (False,),
        "video_data": ([],),
    }

    def split_batch(self, operator_sets_length: bool = False) -> tuple[list[GenerationRequest], bool]:
        """The requests, and whether the prompts came as a batch."""
        field, prompts, is_batch = self._prompts()
        count = len(prompts)
        check_batch_size(count, field)

        def each(name: str, value: _Value | list[_Value]) -> list[_Value]:
            if not isinstance(value, list):
                return [value] * count
            if len(value) != count:
                raise RequestError(f"{name} has {len(value)} entries for {count} prompts.", param=name)
            return value

        def column(name: str) -> list[Any]:
            return each(name, getattr(self, name))

        params, read = self.sampling_params, partial(self._sampling, operator_sets_length)
        sampling = each("sampling_params", [*map(read, params)] if isinstance(params, list) else read(params))
        if all(isinstance(token, int) for token in self.token_ids_logprob):
            watched: list[Any] = [self.token_ids_logprob] * count
        else:
            watched = convert(column("token_ids_logprob"), list[list[int] | None], "token_ids_logprob")
        rids = [None] * count if self.rid is None else batch_rids(self.rid, count)
        wanted, starts, tops = map(column, ("return_logprob", "logprob_start_len", "top_logprobs_num"))
        states, processors = map(column, ("return_hidden_states", "custom_logit_processor"))
        sessions, priorities = map(column, ("session_params", "priority"))
        salts, keys, adapters = map(column, ("cache_salt", "extra_key", "lora_path"))
        images = column("image_data") if is_batch and self.image_data else [self.image_data] * count
        pairings = self.pairings(count, sampling[0].n if sampling else 1)
        requests = [
            GenerationRequest(
                **{field: prompts[i]},
                images=image_inputs(images[i]),
                sampling=sampling[i],
                logprobs=_logprobs(wanted[i], starts[i], tops[i], watched[i] or [], sampling[i]),
                hidden_states=_hidden_states(states[i]),
                logit_processor=processors[i],
                rid=rids[i],
                priority=priorities[i],
                cache_salt=joined_salt(salts[i], keys[i]),
                lora_path=adapters[i],
                session=sessions[i],
                pairing=pairings[i],
                routed_dp_rank=self.replica,
            )
            for i in range(count)
        ]
        return requests, is_batch

    def loose_schemas(self, count: int) -> list[bool]:
        """For each of the `count` prompts, whether its schema is a `response_format` that is not strict."""

        def is_loose(fields: dict[str, Any]) -> bool:
            given = peer_spellings.respelled(fields, _OPENAI_NAMES).get("response_format")
            return given is not None and not convert(given, ResponseFormat, "response_format").is_strict

        params = self.sampling_params
        return [*map(is_loose, params)] if isinstance(params, list) else [is_loose(params)] * count

    def _prompts(self) -> tuple[str, list[Any], bool]:
        match self.text, self.input_ids, self.input_embeds:
            case str(text), None, None:
                return "text", [text], False
            case list(texts), None, None:
                return "text", texts, True
            case None, [list(), *_], None:
                return "input_ids", convert(self.input_ids, list[list[int]], "input_ids"), True
            case None, list(), None:
                return "input_ids", [convert(self.input_ids, list[int], "input_ids")], False
            case None, None, [[list(), *_], *_]:
                return (
                    "input_embeds",
                    convert(self.input_embeds, list[list[list[float]]], "input_embeds"),
                    True,
                )
            case None, None, list():
                return "input_embeds", [convert(self.input_embeds, list[list[float]], "input_embeds")], False
        raise RequestError("Give exactly one of text, input_ids and input_embeds.", param="text")

    def _sampling(self, operator_sets_length: bool, fields: dict[str, Any]) -> SamplingParams:
        fields = peer_spellings.respelled(fields, _OPENAI_NAMES)
        given = supported_fields(fields, _UNSUPPORTED_SAMPLING, peer_spellings.IGNORED)
        if "max_new_tokens" in fields:  # the one field whose null is not its default: it lifts the cap
            given["max_new_tokens"] = None if fields["max_new_tokens"] == -1 else fields["max_new_tokens"]
        if operator_sets_length and given.get("max_new_tokens") is None:
            given["max_new_tokens"] = NO_LIMIT if "max_new_tokens" in fields else None
        response_format = given.pop("response_format", None)
        params = convert(given, SamplingParams, "sampling_params")
        if response_format is not None:
            if params.json_schema is not None:
                raise RequestError("Give one schema, not two.", param="json_schema")
            params.json_schema = convert(response_format, ResponseFormat, "response_format").schema_text()
        params.return_receipt |= self.return_receipt
        params.prediction = params.prediction or self.prediction
        return params


def _logprobs(
    wanted: bool, start: int, top: int, token_ids: list[int], sampling: SamplingParams
) -> LogprobOptions | None:
    if wanted:
        kept = bool((sampling.custom_params or {}).get("return_top_p_token_ids"))  # as slime asks for them
        return LogprobOptions(None if start == -1 else start, top, token_ids, kept_tokens=kept)
    if top or token_ids:
        name = "top_logprobs_num" if top else "token_ids_logprob"
        raise RequestError(f"{name} needs return_logprob to be true.", param=name)
    return None


def _hidden_states(wanted: bool | str) -> Literal["all", "last"] | None:
    if isinstance(wanted, bool):
        return "all" if wanted else None
    if wanted != "last":
        raise RequestError(
            'return_hidden_states must be true, false or "last".', param="return_hidden_states"
        )
    return "last"
