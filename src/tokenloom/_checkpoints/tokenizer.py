"""A checkpoint's tokenizer, and the bytes that each of its tokens stands for."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tokenloom._checkpoints.tokenizer_config import TokenizerConfig, add_tokens
from tokenloom._files import read_text
from tokenloom._protocol.errors import RequestError, StartupError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_ID_LIMIT = 2**32


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible byte as itself, and the others as U+0100 onwards."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(hidden)}


_BYTE_OF_CHARACTER = _byte_level_alphabet()


def _decoder_types(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_decoder_types, decoder.get("decoders", [])))


def _load(folder: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.is_file():
        if (words := folder / "vocab.txt").is_file():
            return _from_word_list(words, config)
        raise StartupError(f"{folder} has no tokenizer.json; name a tokenizer with --tokenizer-path.")
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"{path} is not a valid tokenizer: {error}.") from None


class Tokenizer:
    """`config` is tokenizer_config.json, with each special token (`eos_token`, ...) as a plain string."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        config = TokenizerConfig(folder)
        self.config = config.values
        self._tokenizer = _load(folder, self.config)
        add_tokens(self._tokenizer, config.tokens_to_add(self._tokenizer.get_added_tokens_decoder()))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        decoder = self._tokenizer.decoder
        self._decoders = _decoder_types(json.loads(decoder.__getstate__())) if decoder else set()
        added = self.added_tokens = self._tokenizer.get_added_tokens_decoder()
        self.special_ids: frozenset[int] = frozenset(id for id, token in added.items() if token.special)
        self._bytes_by_id: dict[int, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = self.encode_batch([text], add_special_tokens)[0].ids
        return ids

    def encode_batch(
        self, texts: Sequence[str | tuple[str, str]], add_special_tokens: bool = True
    ) -> list[tokenizers.Encoding]:
        """Texts or pairs of texts. This form releases the GIL and tracks no offsets."""
        try:
            encodings: list[tokenizers.Encoding] = self._tokenizer.encode_batch_fast(
                texts, add_special_tokens=add_special_tokens
            )
        except (TypeError, UnicodeError):
            raise RequestError("The text is not valid Unicode: it holds half of a surrogate pair.") from None
        return encodings

    def ignore_case(self) -> None:
        """From now on, lower-case each text first."""
        earlier = self._tokenizer.normalizer
        steps = [tokenizers.normalizers.Lowercase(), *([] if earlier is None else [earlier])]
        self._tokenizer.normalizer = tokenizers.normalizers.Sequence(steps)

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        """Ids that the tokenizer lacks, such as the padding of a model's vocabulary, give no text."""
        try:  # unlike `decode`, this form releases the GIL
            text: str = self._tokenizer.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0]
        except OverflowError:
            wrong = next(id for id in ids if not 0 <= id < _ID_LIMIT)
            raise RequestError(f"Token id {wrong} is outside the vocabulary.") from None
        return text

    def named_tokens(self) -> dict[str, str]:
        """`bos_token` and its like, which chat templates use as variables."""
        extra = self.config.get("extra_special_tokens")
        entries = {**self.config, **(extra if isinstance(extra, dict) else {})}
        return {
            name: text for name, text in entries.items() if name.endswith("_token") and isinstance(text, str)
        }

    def token_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it."""
        id: int | None = self._tokenizer.token_to_id(token)
        return id

    def token_text(self, id: int) -> str:
        """For display: a part of a character becomes U+FFFD."""
        return self.token_bytes(id).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        """What the token adds in the middle of a text, so with its leading space."""
        try:
            return self._bytes_by_id[id]
        except KeyError:
            found = self._bytes_by_id[id] = self._spell(id)
            return found

    def _spell(self, id: int) -> bytes:
        token: str | None = self._tokenizer.id_to_token(id)
        if token is None:
            return b""
        if "ByteLevel" in self._decoders:
            try:
                return bytes(_BYTE_OF_CHARACTER[character] for character in token)
            except KeyError:  # an added token, which is stored as plain text
                return token.encode()
        if "ByteFallback" in self._decoders and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders strip the space at the start of a text, so decode the token behind another.
        anchor_ids, anchor_text = self._anchor
        return self.decode([*anchor_ids, id], False).removeprefix(anchor_text).encode()

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        ids = self.encode("a", add_special_tokens=False)
        return ids, self.decode(ids, False)


_BERT_CLASSES = ("BertTokenizer", "DistilBertTokenizer")


def _from_word_list(path: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    """BERT's tokenizer, for a checkpoint that has a vocab.txt and no tokenizer.json."""
    kind = str(config.get("tokenizer_class") or _BERT_CLASSES[0])
    if kind.removesuffix("Fast") not in _BERT_CLASSES:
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
    return tokenizer
