"""Divides one memory budget between models. A model's pool never depends on what else is loaded just then."""

import os
import subprocess
import sys
from bisect import bisect_right
from collections.abc import Sequence

import msgspec

from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.errors import StartupError
from tokenloom._protocol.footprint import KV_SHARE_OF_FREE_MEMORY, Footprint, SurveyAnswer, SurveyQuery

_LEAST_TOKENS = 2048  # a smaller pool is given only to a model that would not fit otherwise
_SURVEY_SECONDS = 600

Sized = tuple[EngineConfig, Footprint]


def survey(queries: list[SurveyQuery]) -> tuple[int, list[SurveyAnswer]]:
    """The free memory, and an answer to each query. It blocks while another process reads the headers."""
    modules = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    try:
        ended = subprocess.run(
            [sys.executable, "-P", "-m", "tokenloom._worker.survey"],
            input=msgspec.json.encode(queries),
            capture_output=True,
            env=os.environ | modules,
            timeout=_SURVEY_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartupError(f"Cannot read the models' headers: {error}.") from None
    lines = ended.stdout.split(b"\n")[:-1]
    problem = f"The process that reads the models' headers ended with status {ended.returncode}."
    if not lines:
        raise StartupError(f"{problem} {ended.stderr.decode(errors='replace')[-500:]}".rstrip())
    answers = [msgspec.json.decode(line, type=SurveyAnswer) for line in lines[1:]]
    return int(lines[0]), answers + [
        SurveyAnswer(each.config, problem=problem) for each in queries[len(answers) :]
    ]


def pools_together(models: Sequence[Sized], budget: int) -> list[int] | None:
    """Each model's `max_total_tokens`, if all can be loaded at once.

    Whole contexts come first. Part of what is left then goes to more sequences and the prefix cache.
    """
    tokens = [config.max_total_tokens or min(size.context_length, _LEAST_TOKENS) for config, size in models]
    if _total(models, tokens) > budget:
        return None
    tokens = _grown(models, tokens, [size.context_length for _, size in models], budget)
    used = _total(models, tokens)
    return _grown(models, tokens, list(map(_most, models)), used + (budget - used) * KV_SHARE_OF_FREE_MEMORY)


def pool_alone(model: Sized, budget: int) -> int:
    """The same for a model that takes turns with others, and so leaves them room. 0 if it cannot fit."""
    config, size = model
    if config.max_total_tokens:
        return config.max_total_tokens if size.bytes_for(config.max_total_tokens) <= budget else 0
    if not size.block_bytes:
        return size.tokens_in(budget, _most(model))
    empty = size.bytes_for(0)
    share = size.tokens_in(empty + (budget - empty) * KV_SHARE_OF_FREE_MEMORY, size.context_length)
    return max(share, size.tokens_in(budget, min(size.context_length, _LEAST_TOKENS)))


def _most(model: Sized) -> int:
    config, size = model
    return size.context_length * max(config.max_running_requests, 16)


def _total(models: Sequence[Sized], tokens: list[int]) -> int:
    return sum(size.bytes_for(count) for (_, size), count in zip(models, tokens, strict=True))


def _grown(models: Sequence[Sized], tokens: list[int], limits: list[int], budget: float) -> list[int]:
    """Gives every pool the same number of further bytes, up to its limit and within the budget."""

    def with_further(size_each: int) -> list[int]:
        return [
            config.max_total_tokens or max(size.tokens_in(size.bytes_for(count) + size_each, limit), count)
            for (config, size), count, limit in zip(models, tokens, limits, strict=True)
        ]

    return with_further(
        bisect_right(range(1, int(budget)), budget, key=lambda each: _total(models, with_further(each)))
    )
