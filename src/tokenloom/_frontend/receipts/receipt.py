"""The stored form of a receipt. docs/receipts.md describes it, and version 1 must always be readable."""

import hashlib
import struct
from collections.abc import Sequence
from typing import Any

import msgspec

VERSION = 1


class ImageDigest(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    sha256: str
    low_detail: bool = False


class Settings(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Those in force, with every default of the checkpoint and the server filled in."""

    sampling: dict[str, Any]  # the worker's `Sampling`, without the seed and the sample index
    max_new_tokens: int
    stop_token_ids: list[int]
    stop: list[str] = []
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    logprobs: dict[str, Any] = {}  # those of the `LogprobOptions` that change a token's own logprob
    reading: dict[str, Any] | None = None  # how a chat's text is divided into its parts


class Receipt(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    version: int
    fingerprint: str
    earlier_fingerprints: list[str] = []  # if the weights were replaced in the middle of the reply
    adapter: str | None = None  # the digest of its files
    prompt_ids: list[int]
    images: list[ImageDigest] = []
    settings: Settings
    seed: int
    sample_index: int
    token_ids: list[int]
    finish_reason: str
    logprobs_sha256: str


def logprobs_digest(logprobs: Sequence[float | None]) -> str:
    return hashlib.sha256(struct.pack(f"<{len(logprobs)}f", *logprobs)).hexdigest()


def image_digest(source: Any) -> str:
    """Of a file's bytes, or of the size and pixels of a Pillow image, which has no file."""
    if not isinstance(source, bytes):
        source = b"%d %d\n%b" % (*source.size, source.convert("RGBA").tobytes())
    return hashlib.sha256(source).hexdigest()
