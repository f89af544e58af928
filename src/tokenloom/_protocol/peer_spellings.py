"""What vLLM and llama.cpp call the options that we have, and their options that we lack."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from tokenloom._protocol.errors import RequestError

_NAMES = {
    "grammar": "ebnf",
    "guided_grammar": "ebnf",
    "guided_regex": "regex",
    "include_stop_str_in_output": "no_stop_trim",
    "n_cmpl": "n",
    "n_predict": "max_new_tokens",
    "repeat_penalty": "repetition_penalty",
}

IGNORED = frozenset(
    {
        # These concern only speed, or what else is reported.
        "cache_prompt",
        "guided_decoding_backend",
        "id_slot",
        "n_cache_reuse",
        "return_progress",
        "spaces_between_special_tokens",  # tokenizer.json tokenizers never add any
        "sse_ping_interval",
        "t_max_prompt_ms",
        "timings_per_token",
        # These tune something that is refused unless it is off, or that never happens here.
        "dry_allowed_length",
        "dry_base",
        "dry_penalty_last_n",
        "dry_sequence_breakers",
        "dynatemp_exponent",
        "early_stopping",
        "length_penalty",
        "mirostat_eta",
        "mirostat_tau",
        "n_discard",
        "n_keep",
        "xtc_threshold",
    }
)

UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "structural_tag": (),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "xtc_probability": (0,),
}
"""Each with the values that ask for nothing."""

_REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")


def respelled(fields: Mapping[str, Any], names: Mapping[str, str] = {}) -> dict[str, Any]:
    """The fields under the names of `SamplingParams`, or else of `names`, which maps those and any others.

    A peer's schema becomes a `response_format`. Nulls are kept, but never replace a value.
    """
    result: dict[str, Any] = {}
    given_as: dict[str, str] = {}
    for spelling, value in _flattened(fields):
        name = _NAMES.get(spelling, spelling)
        if value is None:
            if name == spelling and name not in _READERS:
                result.setdefault(names.get(name, name), None)
            continue
        if name in _READERS:
            name, value = _READERS[name](value)
        if name == "ebnf" and spelling != name and value == "":  # llama.cpp's way to give none
            continue
        name = names.get(name, name)
        if result.get(name) not in (None, value):
            raise RequestError(f"Give {given_as[name]} or {spelling}, not both.", param=spelling)
        result[name], given_as[name] = value, spelling
    return result


def choice_regex(choices: list[str]) -> str:
    return "|".join(_REGEX_SYNTAX.sub(r"\\\g<0>", choice) for choice in choices)


def _flattened(fields: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """vLLM's `structured_outputs` holds what its older `guided_` fields did."""
    inner = fields.get("structured_outputs")
    if inner is not None and not isinstance(inner, dict):
        raise RequestError("structured_outputs must be an object.", param="structured_outputs")
    pairs = [(name, value) for name, value in fields.items() if name != "structured_outputs"]
    for name, value in (inner or {}).items():
        if name in ("json", "regex", "choice", "grammar"):
            pairs.append((f"guided_{name}", value))
        elif name == "json_object" and value:
            pairs.append(("response_format", {"type": "json_object"}))
        elif value and name != "disable_fallback":
            raise RequestError(f"structured_outputs.{name} is not supported.", param="structured_outputs")
    return pairs


def _schema(value: object) -> tuple[str, object]:
    try:
        schema = msgspec.json.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise RequestError(f"guided_json is not valid JSON: {error}.", param="guided_json") from None
    if not isinstance(schema, dict | bool):
        raise RequestError("guided_json must be a JSON schema.", param="guided_json")
    return "response_format", {"type": "json_schema", "json_schema": {"schema": schema}}


def _choice(value: object) -> tuple[str, object]:
    if not (isinstance(value, list) and value and all(isinstance(one, str) for one in value)):
        raise RequestError("guided_choice must be a list of one or more texts.", param="guided_choice")
    return "regex", choice_regex(value)


def _native_schema(value: object) -> tuple[str, object]:
    """llama.cpp takes the schema itself, where SGLang takes its text."""
    return "json_schema", msgspec.json.encode(value).decode() if isinstance(value, dict) else value


def _bias(value: object) -> tuple[str, object]:
    """llama.cpp also takes pairs, in which false bans a token."""
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = {str(token): -1e30 if bias is False else bias for token, bias in value}
    return "logit_bias", value


_READERS: dict[str, Callable[[object], tuple[str, object]]] = {
    "guided_choice": _choice,
    "guided_json": _schema,
    "json_schema": _native_schema,
    "logit_bias": _bias,
}
