"""Checks a request and turns it into what a worker runs. A worker trusts whatever passes here."""

import math
import os
import sys
from array import array
from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.defaults import Defaults
from tokenloom._frontend.requests.schemas import with_real_dates
from tokenloom._protocol.errors import PromptTooLong, RequestError
from tokenloom._protocol.generation import GenerationRequest, SamplingParams
from tokenloom._protocol.sampling import LARGEST_MAGNITUDE, checked_options
from tokenloom._protocol.worker import Grammar, LogprobOptions, Ready, Sampling, Submit


class Plan(msgspec.Struct, kw_only=True):
    """A valid request. `submit` lacks only the id and sample index of each of its `n` replies."""

    request: GenerationRequest
    submit: Submit
    seed: int  # as the caller gave it, or as it is reported
    stop_strings: list[str]


def plan_request(request: GenerationRequest, prompt: list[int], info: Ready, defaults: Defaults) -> Plan:
    """`prompt` is the whole prompt: the session's history, then the request's own tokens."""
    params = request.sampling
    _require(1 <= params.n <= limits.MAX_SAMPLES, "n", f"from 1 to {limits.MAX_SAMPLES}", params.n)
    _require(abs(request.priority) < 2**63, "priority", "a 64-bit integer", request.priority)
    check_name(request.rid, "rid")
    if request.cache_salt:
        check_name(request.cache_salt, "cache_salt")
    max_new_tokens = _reply_budget(params, len(prompt), info)
    _check_token_ids(prompt, "input_ids", info)

    stop_token_ids = set(params.stop_token_ids or ())
    _check_token_ids(stop_token_ids, "stop_token_ids", info)
    if not params.ignore_eos:
        stop_token_ids.update(id for id in defaults.end_tokens if id < info.vocab_size)
    stop_strings = _stop_strings(params)

    # 48 bits survive every JSON reader.
    seed = int.from_bytes(os.urandom(6)) if params.sampling_seed is None else params.sampling_seed
    _require(-(2**63) <= seed < 2**64, "seed", "a 64-bit integer", seed)
    sampling = _sampling(params, defaults, info, seed % 2**64)
    sampling.min_new_tokens = min(params.min_new_tokens, max_new_tokens)
    sampling.grammar = _grammar(request)
    sampling.thinking = request.thinking
    sampling.logit_processor = _logit_processor(request.logit_processor, info)
    sampling.custom_params = _custom_params(params.custom_params)

    submit = Submit(
        id=0,
        prompt=prompt,
        max_new_tokens=max_new_tokens,
        sampling=sampling,
        stop_token_ids=sorted(stop_token_ids),
        logprobs=_logprob_options(request, len(prompt), info),
        hidden_states=request.hidden_states,
        pooling=request.pooling,
        input_embeds=None if request.input_embeds is None else _pack_embeds(request.input_embeds, info),
        tiles=request.tiles,
        cache_salt=request.cache_salt or None,
        priority=request.priority,
        pairing=request.pairing,
    )
    return Plan(request=request, submit=submit, seed=seed, stop_strings=stop_strings)


def check_prompt_results_size(plans: Iterable[Plan], info: Ready) -> None:
    logprobs = numbers = 0
    for plan in plans:
        submit, samples = plan.submit, plan.request.sampling.n
        if (options := submit.logprobs) and options.prompt_start is not None:
            positions = len(submit.prompt) - options.prompt_start
            logprobs += samples * positions * (options.top + len(options.token_ids))
        if submit.hidden_states == "all":
            numbers += samples * len(submit.prompt) * info.hidden_size
    for count, limit, name in (
        (logprobs, limits.MAX_PROMPT_LOGPROBS, "prompt logprobs"),
        (numbers, limits.MAX_PROMPT_STATE_NUMBERS, "numbers of prompt hidden states"),
    ):
        if count > limit:
            raise RequestError(f"The call asks for {count} {name}, and the limit is {limit}.")


def count_repeated_bytes(plan: Plan, earlier: int) -> int:
    """Each reply gets its own copy of the options, so a small call could be a huge one for the worker."""
    submit, samples = plan.submit, plan.request.sampling.n
    options = msgspec.msgpack.encode((submit.sampling, plan.request.sampling.stop_token_ids))
    count = earlier + samples * len(options) + (samples - 1) * len(submit.input_embeds or b"")
    if count > limits.MAX_REPEATED_BYTES:
        raise RequestError(
            "The call's grammars, biases, stop ids, custom_params and input_embeds take more than "
            f"{limits.MAX_REPEATED_BYTES >> 20} MiB, counted once for each reply."
        )
    return count


def check_name(name: str | None, param: str) -> None:
    if name is not None:
        rule = f"1 to {limits.MAX_NAME_CHARACTERS} characters long"
        _require(0 < len(name) <= limits.MAX_NAME_CHARACTERS, param, rule, len(name))
        _check_unicode(name, param)


def prompt_too_long(count: str, info: Ready) -> RequestError:
    holder = "context" if info.max_sequence_tokens == info.context_length else "KV pool (--max-total-tokens)"
    return PromptTooLong(
        f"The prompt has {count} tokens, but the {holder} holds {info.max_sequence_tokens} "
        "for the prompt and its reply together.",
        count,
        info.max_sequence_tokens,
    )


def _require(holds: bool, param: str, rule: str, value: float) -> None:
    if not holds:
        raise RequestError(f"{param} must be {rule}, not {value}.", param=param)


def _check_count(items: Collection[object], most: int, param: str) -> None:
    if len(items) > most:
        raise RequestError(f"{param} has {len(items)} entries, and the limit is {most}.", param=param)


def _check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        message = f"{param} is not valid Unicode: it holds half of a surrogate pair."
        raise RequestError(message, param=param) from None


def _check_token_ids(ids: Collection[int], param: str, info: Ready) -> None:
    if ids and (min(ids) < 0 or max(ids) >= info.vocab_size):
        wrong = next(id for id in ids if not 0 <= id < info.vocab_size)
        raise RequestError(
            f"Token id {wrong} in {param} is outside the vocabulary of {info.vocab_size} tokens.", param=param
        )


def _reply_budget(params: SamplingParams, prompt_tokens: int, info: Ready) -> int:
    least, most = params.min_new_tokens, params.max_new_tokens
    _require(least >= 0, "min_new_tokens", "at least 0", least)
    if most is not None:
        _require(most >= 0, "max_new_tokens", "at least 0", most)
        _require(least <= most, "min_new_tokens", f"at most max_new_tokens ({most})", least)
    if prompt_tokens == 0:
        raise RequestError("The prompt is empty.", param="prompt")
    available = info.max_sequence_tokens - prompt_tokens
    if available < (0 if most == 0 else 1):
        raise prompt_too_long(str(prompt_tokens), info)
    return available if most is None else min(most, available)


def _sampling(params: SamplingParams, defaults: Defaults, info: Ready, seed: int) -> Sampling:
    """The declarations hold each option's range. What depends on the model is checked here."""
    sampling = Sampling(seed=seed, **checked_options(params, defaults.sampling))
    if sampling.top_k >= info.vocab_size:
        sampling.top_k = -1
    logit_bias = sampling.logit_bias or {}
    _check_token_ids(logit_bias, "logit_bias", info)
    for bias in logit_bias.values():
        _require(abs(bias) <= LARGEST_MAGNITUDE, "logit_bias", "from -1e30 to 1e30", bias)
    return sampling


def _stop_strings(params: SamplingParams) -> list[str]:
    stops = [params.stop] if isinstance(params.stop, str) else params.stop or []
    _check_count(stops, limits.MAX_STOP_STRINGS, "stop")
    for stop in stops:
        rule = f"at most {limits.MAX_STOP_CHARACTERS} characters long"
        _require(len(stop) <= limits.MAX_STOP_CHARACTERS, "stop", rule, len(stop))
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
    _require(len(grammar.text) <= limits.MAX_GRAMMAR_CHARACTERS, grammar.kind, rule, len(grammar.text))
    _check_unicode(grammar.text, grammar.kind)
    return Grammar(grammar.kind, with_real_dates(grammar.text)) if grammar.kind == "json_schema" else grammar


def _logit_processor(name: str | None, info: Ready) -> str | None:
    if name is not None and name not in info.logit_processors:
        known = ", ".join(info.logit_processors) or "none"
        raise RequestError(
            f"No logit processor is registered as {name[:80]!r} (registered: {known}).",
            param="custom_logit_processor",
        )
    return name


def _custom_params(params: dict[str, Any] | None) -> dict[str, Any] | None:
    if params is not None and not _is_plain_data(params, limits.MAX_CUSTOM_PARAMS_DEPTH):
        raise RequestError(
            "custom_params must be JSON data with 64-bit numbers, "
            f"nested at most {limits.MAX_CUSTOM_PARAMS_DEPTH} deep.",
            param="custom_params",
        )
    return params


def _is_plain_data(value: object, depth: int) -> bool:
    if isinstance(value, dict):
        return all(type(key) is str for key in value) and _is_plain_data([*value, *value.values()], depth)
    if isinstance(value, list | tuple):
        return depth > 0 and all(_is_plain_data(item, depth - 1) for item in value)
    if type(value) is str:
        _check_unicode(value, "custom_params")
        return True
    if type(value) is int:
        return -(2**63) <= value < 2**64
    return value is None or type(value) in (bool, float)


def _logprob_options(request: GenerationRequest, prompt_tokens: int, info: Ready) -> LogprobOptions | None:
    options = request.logprobs
    if options is None:
        return None
    most = min(limits.MAX_TOP_LOGPROBS, info.vocab_size)
    _require(0 <= options.top <= most, "top_logprobs", f"from 0 to {most}", options.top)
    _check_count(options.token_ids, limits.MAX_LOGPROB_TOKEN_IDS, "token_ids_logprob")
    _check_token_ids(options.token_ids, "token_ids_logprob", info)
    start = options.prompt_start
    if start is None or start in (-1, prompt_tokens):
        return msgspec.structs.replace(options, prompt_start=None)
    rule = f"from -1 to the prompt's length ({prompt_tokens})"
    _require(0 <= start < prompt_tokens, "logprob_start_len", rule, start)
    if request.input_embeds is not None:
        message = "Prompt logprobs need a prompt of tokens, not input_embeds."
        raise RequestError(message, param="logprob_start_len")
    return options


def _pack_embeds(rows: list[list[float]], info: Ready) -> bytes:
    if not info.takes_embeds:
        message = "input_embeds does not work with this model, whose layers read the ids of the tokens too."
        raise RequestError(message, param="input_embeds")
    values = array("f")
    for row in rows:
        _require(len(row) == info.hidden_size, "input_embeds", f"{info.hidden_size} numbers wide", len(row))
        values.fromlist(row)
    if not math.isfinite(sum(values)):
        raise RequestError("input_embeds must hold finite float32 numbers.", param="input_embeds")
    if sys.byteorder == "big":
        values.byteswap()
    return values.tobytes()
