"""Keeps the tokenizer.json of a SentencePiece vocabulary on disk, since finding its merges takes seconds.

An entry is a digest and then the text. Whatever goes wrong with one only slows a start.
"""

import contextlib
import os
from pathlib import Path

import msgspec
import xxhash

from tokenloom._checkpoints.gguf.model import GgufModel
from tokenloom._checkpoints.gguf.tokenizer import Vocabulary

_VERSION = 1  # of the entries' form, and of what `Vocabulary.definition` gives
_MAX_ENTRIES = 8
_DIGEST_BYTES = 16


def tokenizer_json(model: GgufModel) -> bytes:
    vocabulary, folder = Vocabulary(model), _folder()
    if not (vocabulary.derives_merges and folder and model.stamp):
        return msgspec.json.encode(vocabulary.definition())
    key = f"{_VERSION} {model.stamp}".encode(errors="surrogateescape")
    path = folder / f"{xxhash.xxh3_128_hexdigest(key)}.tokenizer"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == xxhash.xxh3_128_digest(text := entry[_DIGEST_BYTES:]):
            return text
    text = msgspec.json.encode(vocabulary.definition())
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.tokenizer")
        partial.write_bytes(xxhash.xxh3_128_digest(text) + text)
        partial.replace(path)
        for old in sorted(folder.glob("*.tokenizer"), key=os.path.getmtime)[:-_MAX_ENTRIES]:
            old.unlink()
    return text


def _folder() -> Path | None:
    """Beside the weight cache, and turned off with it."""
    with contextlib.suppress(ValueError):
        if not float(os.environ.get("TOKENLOOM_CACHE_GIB") or 1):
            return None
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("TOKENLOOM_CACHE_DIR") or Path(caches, "tokenloom"), "tokenizers")
