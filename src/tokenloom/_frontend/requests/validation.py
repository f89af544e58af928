"""Checks a request and turns it into what a worker runs. A worker trusts whatever passes here."""

import math
import os
import sys
from array import array
from collections.abc import Iterable

import msgspec

from tokenloom._frontend.requests import limits
from tokenloom._frontend.requests.checks import check_count, check_name, check_token_ids, require
from tokenloom._frontend.requests.options import CheckedOptions
from tokenloom._protocol.errors import PromptTooLong, RequestError
from tokenloom._protocol.generation import GenerationRequest, SamplingParams
from tokenloom._protocol.worker import LogprobOptions, Ready, Submit


class Plan(msgspec.Struct, kw_only=True):
    """A valid request. `submit` lacks only the id and sample index of each of its `n` replies."""

    request: GenerationRequest
    submit: Submit
    seed: int  # as the caller gave it, or as it is reported
    options: CheckedOptions

    @property
    def stop_strings(self) -> list[str]:
        return self.options.stop_strings


def plan_request(request: GenerationRequest, prompt: list[int], options: CheckedOptions, info: Ready) -> Plan:
    """`prompt` is the whole prompt: the session's history, then the request's own tokens."""
    params = request.sampling
    require(abs(request.priority) < 2**63, "priority", "a 64-bit integer", request.priority)
    check_name(request.rid, "rid")
    if request.cache_salt:
        check_name(request.cache_salt, "cache_salt")
    max_new_tokens = _reply_budget(params, len(prompt), info)
    check_token_ids(prompt, "input_ids", info)

    # 48 bits survive every JSON reader.
    seed = int.from_bytes(os.urandom(6)) if params.sampling_seed is None else params.sampling_seed
    require(-(2**63) <= seed < 2**64, "seed", "a 64-bit integer", seed)
    least = min(params.min_new_tokens, max_new_tokens)
    sampling = msgspec.structs.replace(options.sampling, seed=seed % 2**64, min_new_tokens=least)

    submit = Submit(
        id=0,
        prompt=prompt,
        max_new_tokens=max_new_tokens,
        sampling=sampling,
        stop_token_ids=options.stop_token_ids,
        prediction=options.prediction,
        logprobs=_logprob_options(request, len(prompt), info),
        hidden_states=request.hidden_states,
        pooling=request.pooling,
        input_embeds=None if request.input_embeds is None else _pack_embeds(request.input_embeds, info),
        tiles=request.tiles,
        cache_salt=request.cache_salt or None,
        priority=request.priority,
        pairing=request.pairing,
    )
    return Plan(request=request, submit=submit, seed=seed, options=options)


def check_totals(plans: Iterable[Plan], info: Ready) -> None:
    logprobs = numbers = values = 0
    for plan in plans:
        submit, samples = plan.submit, plan.request.sampling.n
        if (options := submit.logprobs) and options.prompt_start is not None:
            positions = len(submit.prompt) - options.prompt_start
            logprobs += samples * positions * (options.top + len(options.token_ids))
        values += samples * plan.options.custom_params_values
        if submit.hidden_states == "all":
            numbers += samples * len(submit.prompt) * info.hidden_size
    for count, limit, name in (
        (logprobs, limits.MAX_PROMPT_LOGPROBS, "prompt logprobs"),
        (numbers, limits.MAX_PROMPT_STATE_NUMBERS, "numbers of prompt hidden states"),
        (values, limits.MAX_CUSTOM_PARAMS_VALUES, "values of custom_params over its replies"),
    ):
        if count > limit:
            raise RequestError(f"The call asks for {count} {name}, and the limit is {limit}.")


def prompt_too_long(count: str, info: Ready) -> RequestError:
    holder = "context" if info.max_sequence_tokens == info.context_length else "KV pool (--max-total-tokens)"
    return PromptTooLong(
        f"The prompt has {count} tokens, but the {holder} holds {info.max_sequence_tokens} "
        "for the prompt and its reply together.",
        count,
        info.max_sequence_tokens,
    )


def _reply_budget(params: SamplingParams, prompt_tokens: int, info: Ready) -> int:
    least, most = params.min_new_tokens, params.max_new_tokens
    require(least >= 0, "min_new_tokens", "at least 0", least)
    if most is not None:
        require(most >= 0, "max_new_tokens", "at least 0", most)
        require(least <= most, "min_new_tokens", f"at most max_new_tokens ({most})", least)
    if prompt_tokens == 0:
        raise RequestError("The prompt is empty.", param="prompt")
    available = info.max_sequence_tokens - prompt_tokens
    if available < (0 if most == 0 else 1):
        raise prompt_too_long(str(prompt_tokens), info)
    return available if most is None else min(most, available)


def _logprob_options(request: GenerationRequest, prompt_tokens: int, info: Ready) -> LogprobOptions | None:
    options = request.logprobs
    if options is None:
        return None
    most = min(limits.MAX_TOP_LOGPROBS, info.vocab_size)
    require(0 <= options.top <= most, "top_logprobs", f"from 0 to {most}", options.top)
    check_count(options.token_ids, limits.MAX_LOGPROB_TOKEN_IDS, "token_ids_logprob")
    check_token_ids(options.token_ids, "token_ids_logprob", info)
    start = options.prompt_start
    if start is None:
        return options
    if start in (-1, prompt_tokens):
        return msgspec.structs.replace(options, prompt_start=None)
    rule = f"from -1 to the prompt's length ({prompt_tokens})"
    require(0 <= start < prompt_tokens, "logprob_start_len", rule, start)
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
        require(len(row) == info.hidden_size, "input_embeds", f"{info.hidden_size} numbers wide", len(row))
        values.fromlist(row)
        if not math.isfinite(sum(values[-len(row) :])):  # row by row, so that other threads get their turns
            raise RequestError("input_embeds must hold finite float32 numbers.", param="input_embeds")
    if sys.byteorder == "big":
        values.byteswap()
    return values.tobytes()
