"""The sampling options, each declared once.

Every API's request fields, their validation, the checkpoint's defaults, the flags of `tokenloom chat` and the
worker's message follow from the two classes here.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_args

import msgspec

from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.prediction import Prediction

# The sampler works in float32. These keep its quotients and sums finite without changing a result.
_SMALLEST_DIVISOR = 1e-6
LARGEST_MAGNITUDE = 1e30


class Option(NamedTuple):
    help: str
    rule: str = ""  # completes "NAME must be ..."
    allows: Callable[[Any], bool] | None = None  # the rule's test, which NaN must fail
    clamp: Callable[[Any], Any] | None = None  # from an allowed value to the one that the worker gets
    from_checkpoint: bool = False  # generation_config.json fills it in, if a request leaves it out
    from_operator: bool = False  # only the server's own defaults do
    off_in_checkpoint: object = None  # the value by which that file asks for the default here


class SamplerOptions(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What the worker reads, as `Submit.sampling`. Each default leaves the model's distribution alone."""

    temperature: Annotated[
        float,
        Option(
            "divides the logits; 0 picks the likeliest token",
            "finite and at least 0",
            lambda value: 0 <= value < math.inf,
            clamp=lambda value: 0.0 if value < _SMALLEST_DIVISOR else min(value, LARGEST_MAGNITUDE),
            from_checkpoint=True,
        ),
    ] = 1.0
    top_p: Annotated[
        float,
        Option(
            "keeps the likeliest tokens that together have this probability",
            "from 0 to 1",
            lambda value: 0 <= value <= 1,
            from_checkpoint=True,
        ),
    ] = 1.0
    top_k: Annotated[
        int,
        Option(
            "keeps this many of the likeliest tokens",
            "at least 1, or 0 or -1 for no limit",
            lambda value: value >= -1,
            clamp=lambda value: value or -1,
            from_checkpoint=True,
            off_in_checkpoint=0,
        ),
    ] = -1
    min_p: Annotated[
        float,
        Option(
            "drops the tokens below this share of the highest probability",
            "from 0 to 1",
            lambda value: 0 <= value <= 1,
            from_checkpoint=True,
        ),
    ] = 0.0
    repetition_penalty: Annotated[
        float,
        Option(
            "above 1, makes the tokens of the prompt and the reply less likely",
            "above 0 and at most 2",
            lambda value: 0 < value <= 2,
            clamp=lambda value: max(value, _SMALLEST_DIVISOR),
            from_checkpoint=True,
        ),
    ] = 1.0
    repeat_last_n: Annotated[
        int,
        Option(
            "limits repetition_penalty to this many of the latest tokens",
            "at least 0, or -1 for all",
            lambda value: value >= -1,
            clamp=lambda value: min(value, 2**31),
            from_operator=True,
        ),
    ] = -1
    frequency_penalty: Annotated[
        float,
        Option(
            "is taken off a logit for each time that the reply has its token",
            "from -2 to 2",
            lambda value: abs(value) <= 2,
            from_operator=True,
        ),
    ] = 0.0
    presence_penalty: Annotated[
        float,
        Option(
            "is taken off a logit once, if the reply has its token",
            "from -2 to 2",
            lambda value: abs(value) <= 2,
            from_operator=True,
        ),
    ] = 0.0
    logit_bias: Annotated[dict[int, float] | None, Option("numbers to add to logits, by token id")] = None
    custom_params: Annotated[dict[str, Any] | None, Option("JSON data for a logit processor")] = None


class FrontendOptions(msgspec.Struct, kw_only=True):
    """What the frontend acts on, or turns into something else for the worker."""

    sampling_seed: Annotated[int | None, Option("makes the reply repeatable")] = None
    n: Annotated[int, Option("how many replies each prompt gets")] = 1
    stop: Annotated[str | list[str] | None, Option("texts that end the reply")] = None
    stop_token_ids: Annotated[list[int] | None, Option("tokens that end the reply")] = None
    ignore_eos: Annotated[bool, Option("goes on past the model's end tokens")] = False
    no_stop_trim: Annotated[bool, Option("keeps the stop string or token in the text")] = False
    skip_special_tokens: Annotated[bool, Option("leaves special tokens out of the text")] = True
    json_schema: Annotated[str | None, Option("a JSON schema that the reply must fit")] = None
    regex: Annotated[str | None, Option("a regular expression that the reply must match")] = None
    ebnf: Annotated[str | None, Option("a grammar that the reply must follow")] = None
    prediction: Annotated[Prediction | None, Option("text that the reply is likely to repeat, for speed")] = (
        None
    )
    return_receipt: Annotated[bool, Option("adds a receipt, with which the reply can be audited")] = False


class ThinkingBudget(msgspec.Struct, kw_only=True):
    """Closes the thought with which a reply begins, once it has `tokens` tokens."""

    tokens: int
    is_open: bool  # the prompt has opened the thought
    opener: bytes
    closer: bytes
    closing: list[int]  # the tokens that are forced
    spellings: dict[int, bytes]  # of the tokens that are blank or may be part of a marker


class Declaration(NamedTuple):
    type: Any
    option: Option
    default: Any


def _declarations(struct: type[msgspec.Struct]) -> dict[str, Declaration]:
    return {
        name: Declaration._make([*get_args(annotation), default])
        for (name, annotation), default in zip(
            struct.__annotations__.items(), struct.__struct_defaults__, strict=True
        )
    }


SAMPLER_OPTIONS = _declarations(SamplerOptions)
OPTIONS = SAMPLER_OPTIONS | _declarations(FrontendOptions)
CHECKPOINT_OPTIONS = {name: each for name, each in SAMPLER_OPTIONS.items() if each.option.from_checkpoint}


def with_options(base: type[msgspec.Struct]) -> type[msgspec.Struct]:
    """`base` with a field for each option, since a struct cannot have two bases with fields.

    An option that the checkpoint or the operator may fill in is None until a request gives it.
    """
    fields = []
    for name, (kind, option, default) in OPTIONS.items():
        shown = None
        if option.from_checkpoint:
            kind, default = kind | None, None
        elif option.from_operator:  # a factory lets the OpenAPI document show the usual default
            kind, shown, default = (
                kind | None,
                {"default": default},
                msgspec.field(default_factory=type(None)),
            )
        description = f"{option.help} ({option.rule})" if option.rule else option.help
        about = msgspec.Meta(description=description, extra_json_schema=shown)
        fields.append((name, Annotated[kind, about], default))
    return msgspec.defstruct(f"{base.__name__}WithOptions", fields, bases=(base,), kw_only=True)


def checked_options(request: object, checkpoint: SamplerOptions) -> dict[str, Any]:
    """The request's `SamplerOptions`, filled in and clamped. Raises `RequestError` if any breaks its rule."""
    values = {}
    for name, (_, option, _) in OPTIONS.items():
        value = getattr(request, name)
        if value is None and (option.from_checkpoint or option.from_operator):
            value = getattr(checkpoint, name)
        if value is not None and option.allows and not option.allows(value):
            raise RequestError(f"{name} must be {option.rule}, not {value}.", param=name)
        if name in SAMPLER_OPTIONS:
            values[name] = option.clamp(value) if option.clamp and value is not None else value
    return values
