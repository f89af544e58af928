"""The request fields that the routes which generate text share, in every dialect but SGLang's."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
from msgspec.structs import replace

from tokenloom._api.bodies import Paired
from tokenloom._api.service import joined_salt
from tokenloom._frontend.frontend import Frontend
from tokenloom._frontend.requests.schemas import relaxed_text
from tokenloom._protocol import peer_spellings
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest, SamplingParams, SessionParams
from tokenloom._protocol.response_format import ResponseFormat
from tokenloom._protocol.sampling import OPTIONS, FrontendOptions, SamplerOptions, with_options
from tokenloom._protocol.worker import LogprobOptions

NO_LIMIT = 2**31  # more than any context holds; None would ask for the operator's default

ONE_PLAIN_REPLY: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "prompt_logprobs": (),
    "return_hidden_states": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "truncate_prompt_tokens": (),
}
"""What only the two kinds of completion have a place for."""


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


if TYPE_CHECKING:

    class _Options(Paired, SamplerOptions, FrontendOptions): ...

else:
    _Options = with_options(Paired)


class Options(_Options, kw_only=True):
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

    # vLLM's additions
    prompt_logprobs: Annotated[int, msgspec.Meta(ge=0)] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None

    ignored: ClassVar[frozenset[str]] = (
        Paired.ignored
        | peer_spellings.IGNORED
        | {
            "cache_control",
            "metadata",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "safety_identifier",
            "service_tier",
            "store",
            "user",
        }
    )
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **peer_spellings.UNSUPPORTED,
        "return_cached_tokens_details": (False,),
        "return_prompt_token_ids": (False,),
        "return_routed_experts": (False,),
        "stop_regex": ([],),
    }
    names: ClassVar[Mapping[str, str]] = {
        "max_new_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "request_id": "rid",
    }
    """This body's names for fields that other APIs have."""

    @classmethod
    def respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return peer_spellings.respelled(fields, cls.names)

    def reply_id(self, prefix: str) -> str:
        """The reply's id is also its rid, so `/abort_request` takes it."""
        return self.rid if isinstance(self.rid, str) and self.rid else prefix + os.urandom(16).hex()

    def logprob_options(self, top: int | None, of_prompt: bool = False) -> LogprobOptions | None:
        """`top` is None if the reply's own logprobs are not wanted."""
        if top is not None and top < 0:
            raise RequestError(f"top_logprobs must be at least 0, not {top}.", param="top_logprobs")
        if self.prompt_logprobs is not None:
            return LogprobOptions(prompt_start=0, top=max(self.prompt_logprobs, top or 0))
        return None if top is None else LogprobOptions(prompt_start=0 if of_prompt else None, top=top)

    def settings(
        self, max_tokens: int | None, logprobs: LogprobOptions | None
    ) -> tuple[GenerationRequest, list[str]]:
        """The request without its prompt and rid, and the keywords of its schema that are not enforced.

        It blocks if there is a `response_format`.
        """
        # The frontend checks these too, but under their native names.
        if max_tokens == -1:
            max_tokens = NO_LIMIT
        if max_tokens is not None and max_tokens < 0:
            message = f"max_tokens must be at least 0, or -1 for no limit, not {max_tokens}."
            raise RequestError(message, param="max_tokens")
        if self.min_tokens < 0 or (max_tokens is not None and self.min_tokens > max_tokens):
            message = f"min_tokens must be from 0 to max_tokens, not {self.min_tokens}."
            raise RequestError(message, param="min_tokens")
        schema, relaxed = self._schema()
        sampling = SamplingParams(
            max_new_tokens=max_tokens,
            min_new_tokens=self.min_tokens,
            **{name: getattr(self, name) for name in OPTIONS},
        )
        sampling.json_schema = schema
        if self.seed is not None:
            sampling.sampling_seed = self.seed
        request = GenerationRequest(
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
        return request, relaxed

    async def truncated(self, frontend: Frontend, request: GenerationRequest) -> GenerationRequest:
        """With only the end of its prompt, if `truncate_prompt_tokens` asks. -1 keeps what fits."""
        count = self.truncate_prompt_tokens
        if count is None:
            return request
        if count == 0 or request.images:
            message = "truncate_prompt_tokens must be -1 or at least 1, and cannot cut a prompt with images."
            raise RequestError(message, param="truncate_prompt_tokens")
        if count == -1:
            most, reply = frontend.info.max_sequence_tokens, request.sampling.max_new_tokens
            count = most - (reply if reply is not None and reply < most else 1)
        ids = request.input_ids
        if ids is None:
            ids = await frontend.encode(request.text or "", request.add_special_tokens)
        return request if len(ids) <= count else replace(request, text=None, input_ids=ids[-count:])

    def _schema(self) -> tuple[str | None, list[str]]:
        wanted = self.response_format
        if wanted is None or (text := wanted.schema_text()) is None:
            return self.json_schema, []
        if self.json_schema is not None:
            raise RequestError("Give response_format or json_schema, not both.", param="response_format")
        return relaxed_text(text, strict=wanted.is_strict)
