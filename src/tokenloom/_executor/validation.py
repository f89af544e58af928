"""Refuses a request that could hurt the worker or its other requests."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import LogprobOptions, Sampling, Submit

_FLOAT32_MAX = 3.4e38


class ModelLimits(NamedTuple):
    vocab_size: int
    hidden_size: int
    max_sequence_tokens: int


def check_request(request: Submit, limits: ModelLimits) -> None:
    length = len(request.prompt)
    if not length:
        raise RequestError("The prompt is empty.")
    if request.max_new_tokens < 0:
        raise RequestError(f"max_new_tokens must be at least 0, not {request.max_new_tokens}.")
    if length + request.max_new_tokens > limits.max_sequence_tokens:
        raise RequestError(
            f"A prompt of {length} tokens and {request.max_new_tokens} new ones do not fit "
            f"the limit of {limits.max_sequence_tokens} tokens."
        )
    _check_token_ids("The prompt", request.prompt, limits)
    _check_token_ids("stop_token_ids", request.stop_token_ids, limits)
    _check_sampling(request.sampling, limits)
    if request.logprobs is not None:
        _check_logprobs(request.logprobs, length, limits)
    if request.input_embeds is not None:
        if len(request.input_embeds) != 4 * length * limits.hidden_size:
            raise RequestError(f"Each vector of input_embeds must have {limits.hidden_size} numbers.")
        if not np.isfinite(np.frombuffer(request.input_embeds, "<f4")).all():
            raise RequestError("input_embeds has a value that is not a finite float32.")


def _check_token_ids(name: str, ids: Collection[int], limits: ModelLimits) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < limits.vocab_size:
            raise RequestError(f"{name} has token id {token}, outside 0 to {limits.vocab_size - 1}.")


def _check_sampling(sampling: Sampling, limits: ModelLimits) -> None:
    for name, value, low, high in (
        ("seed", sampling.seed, 0, 2**64 - 1),
        ("sample_index", sampling.sample_index, 0, 2**31 - 1),
        ("temperature", sampling.temperature, 0, _FLOAT32_MAX),
        ("top_p", sampling.top_p, 0, 1),
        ("min_p", sampling.min_p, 0, 1),
        ("frequency_penalty", sampling.frequency_penalty, -_FLOAT32_MAX, _FLOAT32_MAX),
        ("presence_penalty", sampling.presence_penalty, -_FLOAT32_MAX, _FLOAT32_MAX),
        ("repetition_penalty", sampling.repetition_penalty, 1 / _FLOAT32_MAX, _FLOAT32_MAX),
    ):
        if not low <= value <= high:
            raise RequestError(f"{name} must be between {low:g} and {high:g}, not {value}.")
    _check_token_ids("logit_bias", sampling.logit_bias, limits)
    if not all(bias <= _FLOAT32_MAX for bias in sampling.logit_bias.values()):
        raise RequestError("logit_bias has a value that is too large or not a number.")


def _check_logprobs(options: LogprobOptions, prompt_length: int, limits: ModelLimits) -> None:
    for name, count in (("top logprobs", options.top), ("token_ids_logprob", len(options.token_ids))):
        if not 0 <= count <= limits.vocab_size:
            raise RequestError(f"The number of {name} must be 0 to {limits.vocab_size}, not {count}.")
    _check_token_ids("token_ids_logprob", options.token_ids, limits)
    start = options.prompt_start
    if start is None:
        return
    if not 0 <= start <= prompt_length:
        raise RequestError(f"logprob_start_len is {start}, outside the prompt's {prompt_length} tokens.")
