"""Checks the options that do not depend on the prompt, once for all the prompts that have them."""

import msgspec

from tokenloom._frontend.replies.stop_strings import StopAutomaton
from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.checks import check_count, check_token_ids, check_unicode, require
from tokenloom._frontend.requests.defaults import Defaults
from tokenloom._frontend.requests.schemas import with_real_dates
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.generation import GenerationRequest, SamplingParams
from tokenloom._protocol.sampling import LARGEST_MAGNITUDE, checked_options
from tokenloom._protocol.worker import Grammar, Ready, Sampling

_INLINE_ENTRIES = 4096
_VALUE_BYTES = 100  # of custom_params, in a worker


class CheckedOptions(msgspec.Struct, kw_only=True):
    """Shared by replies, so nothing in it may be changed."""

    sampling: Sampling  # but for the seed and the least length
    stop_token_ids: list[int]
    stop_strings: list[str]
    stop_automaton: StopAutomaton | None
    prediction: list[int] | None = None
    custom_params_values: int = 0
    custom_params_bytes: int = 0


def identity(request: GenerationRequest) -> tuple[int, ...]:
    """Equal for requests that have the very same objects for options, for as long as both are alive."""
    fields = (*msgspec.structs.astuple(request.sampling), request.grammar, request.thinking)
    return tuple(map(id, (*fields, request.logit_processor)))


def are_large(params: SamplingParams) -> bool:
    entries = len(params.logit_bias or ()) + len(params.stop_token_ids or ()) + len(params.json_schema or "")
    return entries > _INLINE_ENTRIES or bool(params.custom_params)


def check_options(request: GenerationRequest, info: Ready, defaults: Defaults) -> CheckedOptions:
    """It may run on any thread."""
    params = request.sampling
    require(1 <= params.n <= limits.MAX_SAMPLES, "n", f"from 1 to {limits.MAX_SAMPLES}", params.n)
    stop_token_ids = set(params.stop_token_ids or ())
    check_token_ids(stop_token_ids, "stop_token_ids", info)
    if not params.ignore_eos:
        stop_token_ids.update(id for id in defaults.end_tokens if id < info.vocab_size)
    stop_strings = _stop_strings(params)

    sampling = _sampling(params, defaults, info)
    sampling.grammar = _grammar(request)
    sampling.thinking = request.thinking
    sampling.logit_processor = _logit_processor(request.logit_processor, info)
    values, characters = _measure(params.custom_params, limits.MAX_CUSTOM_PARAMS_DEPTH)
    if sampling.logit_processor is None or params.custom_params is None:  # nothing else reads them
        sampling.custom_params, values, characters = None, 0, 0
    return CheckedOptions(
        sampling=sampling,
        stop_token_ids=sorted(stop_token_ids),
        stop_strings=stop_strings,
        stop_automaton=StopAutomaton(stop_strings) if stop_strings else None,
        custom_params_values=values,
        custom_params_bytes=_VALUE_BYTES * values + 4 * characters,
    )


def _sampling(params: SamplingParams, defaults: Defaults, info: Ready) -> Sampling:
    """The declarations hold each option's range. What depends on the model is checked here."""
    sampling = Sampling(seed=0, **checked_options(params, defaults.sampling))
    if sampling.top_k >= info.vocab_size:
        sampling.top_k = -1
    logit_bias = sampling.logit_bias or {}
    check_token_ids(logit_bias, "logit_bias", info)
    for bias in logit_bias.values():
        require(abs(bias) <= LARGEST_MAGNITUDE, "logit_bias", "from -1e30 to 1e30", bias)
    return sampling


def _stop_strings(params: SamplingParams) -> list[str]:
    stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
    check_count(stops, limits.MAX_STOP_STRINGS, "stop")
    for stop in stops:
        rule = f"at most {limits.MAX_STOP_CHARACTERS} characters long"
        require(len(stop) <= limits.MAX_STOP_CHARACTERS, "stop", rule, len(stop))
    return [stop for stop in stops if stop]  # clients send "" to mean none


def _grammar(request: GenerationRequest) -> Grammar | None:
    params = request.sampling
    grammars = [] if request.grammar is None else [request.grammar]
    if params.json_schema is not None:
        grammars.append(Grammar("json_schema", params.json_schema))
    if params.regex is not None:
        grammars.append(Grammar("regex", params.regex))
    if params.ebnf is not None:
        grammars.append(Grammar("ebnf", params.ebnf))
    if not grammars:
        return None
    if len(grammars) > 1:
        raise RequestError("A request takes only one of json_schema, regex, ebnf and a forced tool call.")
    (grammar,) = grammars
    rule = f"at most {limits.MAX_GRAMMAR_CHARACTERS} characters long"
    require(len(grammar.text) <= limits.MAX_GRAMMAR_CHARACTERS, grammar.kind, rule, len(grammar.text))
    check_unicode(grammar.text, grammar.kind)
    return Grammar(grammar.kind, with_real_dates(grammar.text)) if grammar.kind == "json_schema" else grammar


def _logit_processor(name: str | None, info: Ready) -> str | None:
    if name is not None and name not in info.logit_processors:
        known = ", ".join(info.logit_processors) or "none"
        raise RequestError(
            f"No logit processor is registered as {name[:80]!r} (registered: {known}).",
            param="custom_logit_processor",
        )
    return name


def _measure(value: object, depth: int) -> tuple[int, int]:
    """How many values and characters `custom_params` holds."""
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return _measure([*value, *value.values()], depth)
    if isinstance(value, list | tuple) and depth > 0:
        values, characters = 1, 0
        for item in value:
            counts = _measure(item, depth - 1)
            values, characters = values + counts[0], characters + counts[1]
        return values, characters
    if type(value) is str:
        check_unicode(value, "custom_params")
        return 1, len(value)
    if value is None or type(value) in (bool, float) or (type(value) is int and -(2**63) <= value < 2**64):
        return 1, 0
    raise RequestError(
        "custom_params must be JSON data with 64-bit numbers, "
        f"nested at most {limits.MAX_CUSTOM_PARAMS_DEPTH} deep.",
        param="custom_params",
    )
