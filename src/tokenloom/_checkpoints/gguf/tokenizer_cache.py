"""Keeps the tokenizer.json of a SentencePiece vocabulary on disk, since finding its merges takes seconds."""

import msgspec

from tokenloom._checkpoints.gguf.model import GgufModel
from tokenloom._checkpoints.gguf.tokenizer import Vocabulary
from tokenloom._remembered import remembered

_VERSION = 1  # of the entries' form, and of what `Vocabulary.definition` gives
_MAX_ENTRIES = 8


def tokenizer_json(model: GgufModel) -> bytes:
    vocabulary = Vocabulary(model)

    def derive() -> bytes:
        return msgspec.json.encode(vocabulary.definition())

    if not (vocabulary.derives_merges and model.stamp):
        return derive()
    return remembered("tokenizer", f"{_VERSION} {model.stamp}", derive, _MAX_ENTRIES)
