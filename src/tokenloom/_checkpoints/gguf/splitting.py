"""How each byte-level tokenizer splits text before merging. A GGUF file holds only the rule's name."""

from typing import NamedTuple


class Rule(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a piece that is a token is taken whole, whatever the merges would give
    adds_bos: bool = False  # where the file does not say
    composes: bool = False  # to NFC, as the original does and llama.cpp does not


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _gpt4(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _gpt4o(number: str, suffix: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_NAMES = {
    "gpt-2 phi-2 roberta-bpe jina-v1-en jina-v2-code granite-docling trillion": Rule((_GPT2,)),
    "mpt olmo modern-bert": Rule((_GPT2,), composes=True),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Rule((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral midm-2.0 lfm2": Rule((_gpt4(_DIGITS),), True, True),
    "smaug-bpe glm4": Rule((_gpt4(_DIGITS),), whole_words=True),
    "dbrx chatglm-bpe": Rule((_gpt4(_DIGITS),)),
    "qwen2 deepseek-r1-qwen": Rule((_gpt4(_DIGIT),), composes=True),
    "qwen35": Rule((_gpt4(_DIGIT, r"\p{L}\p{M}"),), composes=True),
    "stablelm2 megrez": Rule((_gpt4(_DIGIT),)),
    "minicpm5": Rule((_DIGITS, _gpt4(r"\p{N}+")), whole_words=True),
    "gpt-4o llama4": Rule((_gpt4o(_DIGITS, f"{_SUFFIX}?"),)),
    "tekken": Rule((_gpt4o(_DIGIT, ""),), True, True),
    "deepseek-coder": Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "falcon": Rule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]")),
}

RULES = {name: rule for names, rule in _NAMES.items() for name in names.split()}
"""By `tokenizer.ggml.pre`."""
