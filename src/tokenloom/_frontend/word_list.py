"""Builds BERT's tokenizer for a checkpoint that has a vocab.txt and no tokenizer.json."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tokenloom._files import read_optional_json, read_text
from tokenloom._protocol.errors import StartupError

_CLASSES = ("BertTokenizer", "DistilBertTokenizer")


def from_word_list(path: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    """`config` is tokenizer_config.json."""
    kind = str(config.get("tokenizer_class") or _CLASSES[0])
    if kind.removesuffix("Fast") not in _CLASSES:
        raise StartupError(
            f"The tokenizer_class {kind!r} needs a tokenizer.json, and {path.parent} has none."
        )
    if config.get("never_split") or config.get("do_basic_tokenize") is False:
        raise StartupError(
            "never_split, or turning off do_basic_tokenize, is not supported with a vocab.txt."
        )
    words = {word: id for id, word in enumerate(read_text(path).removesuffix("\n").split("\n"))}
    special = [
        config.get(f"{name}_token") or f"[{name.upper()}]" for name in ("unk", "cls", "sep", "pad", "mask")
    ]
    unknown, first, separator = special[:3]
    if missing := [word for word in (unknown, first, separator) if word not in words]:
        raise StartupError(f"{path} is not a BERT vocabulary: it has no {missing[0]}.")

    tokenizer = tokenizers.Tokenizer(models.WordPiece(words, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=bool(config.get("tokenize_chinese_chars", True)),
        strip_accents=None if config.get("strip_accents") is None else bool(config["strip_accents"]),
        lowercase=bool(config.get("do_lower_case", True)),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing((separator, words[separator]), (first, words[first]))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens([word for word in special if word in words])
    added = read_optional_json(path.with_name("added_tokens.json"))
    for word in sorted(added, key=added.__getitem__):
        is_special = word in (*special, *(config.get("additional_special_tokens") or ()))
        (tokenizer.add_special_tokens if is_special else tokenizer.add_tokens)([word])
    return tokenizer
