"""The request fields that completions and chat completions share."""

import os
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from tokenloom._api.bodies import Paired
from tokenloom._api.service import joined_salt
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest, SamplingParams, SessionParams
from tokenloom._protocol.sampling import OPTIONS, FrontendOptions, SamplerOptions, with_options
from tokenloom._protocol.worker import LogprobOptions

IGNORED = Paired.ignored | {
    "metadata",
    "prediction",  # a hint for speed
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
}
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "return_cached_tokens_details": (False,),
    "return_prompt_token_ids": (False,),
    "return_routed_experts": (False,),
    "return_token_ids": (False,),
    "stop_regex": ([],),
    "store": (False,),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchemaFormat(msgspec.Struct):
    schema: dict[str, Any] | bool
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is enforced either way


class ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    def schema_text(self) -> str | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError(
                "response_format takes json_schema if, and only if, its type is 'json_schema'.",
                param="response_format",
            )
        if self.json_schema is not None:
            return msgspec.json.encode(self.json_schema.schema).decode()
        return '{"type": "object"}' if self.type == "json_object" else None


if TYPE_CHECKING:

    class _Options(Paired, SamplerOptions, FrontendOptions): ...

else:
    _Options = with_options(Paired)


class Options(_Options, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    seed: int | None = None
    response_format: ResponseFormat | None = None

    # SGLang's additions
    min_tokens: int = 0
    custom_logit_processor: str | None = None
    return_hidden_states: bool = False
    session_params: SessionParams | None = None
    priority: int = 0
    cache_salt: str | None = None
    extra_key: str | None = None
    lora_path: str | None = None
    rid: str | list[str] | None = None

    def reply_id(self, prefix: str) -> str:
        """The reply's id is also its rid, so `/abort_request` takes it."""
        return self.rid if isinstance(self.rid, str) and self.rid else prefix + os.urandom(16).hex()

    def settings(self, max_tokens: int | None, logprobs: LogprobOptions | None) -> GenerationRequest:
        """The request without its prompt and rid."""
        # The frontend checks these too, but under their native names.
        if max_tokens is not None and max_tokens < 0:
            raise RequestError(f"max_tokens must be at least 0, not {max_tokens}.", param="max_tokens")
        if self.min_tokens < 0 or (max_tokens is not None and self.min_tokens > max_tokens):
            message = f"min_tokens must be from 0 to max_tokens, not {self.min_tokens}."
            raise RequestError(message, param="min_tokens")
        schema = self.response_format.schema_text() if self.response_format else None
        if schema is not None and self.json_schema is not None:
            raise RequestError("Give response_format or json_schema, not both.", param="response_format")
        sampling = SamplingParams(
            max_new_tokens=max_tokens,
            min_new_tokens=self.min_tokens,
            **{name: getattr(self, name) for name in OPTIONS},
        )
        sampling.json_schema = schema or self.json_schema
        if self.seed is not None:
            sampling.sampling_seed = self.seed
        return GenerationRequest(
            sampling=sampling,
            logprobs=logprobs,
            hidden_states="last" if self.return_hidden_states else None,
            logit_processor=self.custom_logit_processor,
            priority=self.priority,
            cache_salt=joined_salt(self.cache_salt, self.extra_key),
            lora_path=self.lora_path,
            session=self.session_params,
            routed_dp_rank=self.replica,
        )
