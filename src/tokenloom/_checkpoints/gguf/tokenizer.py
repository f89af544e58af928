"""Writes a GGUF file's vocabulary as the tokenizer.json and tokenizer_config.json that it came from."""

import base64
import struct
from functools import cached_property
from typing import Annotated, Any

import msgspec

from tokenloom._checkpoints.gguf.model import GgufModel
from tokenloom._checkpoints.gguf.splitting import RULES
from tokenloom._protocol.errors import StartupError

Json = dict[str, Any]

# Byte-level BPE, SentencePiece's BPE by scores and by listed merges, WordPiece and Unigram.
_KINDS = ("gpt2", "llama", "gemma4", "bert", "t5")
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_SPACE = "\u2581"
_MAX_TOKENS = 1 << 20
_MAX_CHARACTERS = 1 << 23  # of all tokens together
_MAX_MERGED = 64  # characters; SentencePiece's own limit is 16

_ROLES = {"bos": "bos", "eos": "eos", "eot": "eot", "eom": "eom", "unk": "unknown"} | {
    "sep": "seperator",  # so spelled
    "cls": "cls",
    "pad": "padding",
    "mask": "mask",
}
_MASKS = {"bert": "<mask>", "modern-bert": "[MASK]"}  # by architecture
_USUAL_IDS = {"llama": {"unk": 0, "bos": 1, "eos": 2}, "bert": {"unk": 100, "bos": 101, "sep": 102}}
# A file names one end token where generation_config.json had several, so llama.cpp knows these by sight.
_END_TOKENS = frozenset(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<eos>"}
    | {"<end_of_turn>", "<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>"}
    | {"<turn|>", "<|tool_response>"}
)
_HARMONY_END_TOKENS = frozenset({"<|return|>", "<|call|>"})  # there, <|end|> only ends one of a reply's parts

_Byte = Annotated[int, msgspec.Meta(ge=-128, le=255)]
_Score = Annotated[float, msgspec.Meta(ge=-1e38, le=1e38)]


class Vocabulary:
    def __init__(self, model: GgufModel) -> None:
        self._model = model
        self._kind: str = self._get("model", str, "none")

    def check(self) -> None:
        """Refuses a tokenizer that cannot be rebuilt, without reading its tokens."""
        remedy = "name the original's tokenizer with --tokenizer-path"
        if self._kind not in _KINDS:
            raise StartupError(
                f"The tokenizer {self._kind[:80]!r} of {self._model.path} is not supported; {remedy}."
            )
        if self._kind == "gpt2" and self._pre not in RULES:
            raise StartupError(
                f"The pre-tokenizer {self._pre[:80]!r} of {self._model.path} is not supported; {remedy}."
            )

    def end_tokens(self) -> list[int]:
        named = [self._ids[role] for role in ("eos", "eot", "eom") if role in self._ids]
        ends = _END_TOKENS
        if self.added_ids().keys() >= _HARMONY_END_TOKENS:
            ends = ends - {"<|end|>"} | _HARMONY_END_TOKENS
        return list(dict.fromkeys([*named, *(id for id in self._added if self._tokens[id] in ends)]))

    def added_ids(self) -> dict[str, int]:
        return {self._tokens[id]: id for id in self._added}

    def config(self) -> Json:
        """tokenizer_config.json."""
        model, key = self._model, "tokenizer.chat_template"
        names = model.get(f"{key}s", list[str], [])
        templates = {name: model.get(f"{key}.{name}", str) for name in names if f"{key}.{name}" in model}
        if key in model:
            templates["default"] = model.get(key, str)
        named = [{"name": name, "template": text} for name, text in templates.items()]
        return {f"{role}_token": self._tokens[id] for role, id in self._ids.items()} | {
            "chat_template": templates["default"] if list(templates) == ["default"] else named or None
        }

    def definition(self) -> Json:
        """tokenizer.json."""
        self.check()
        build = {"gpt2": self._byte_level, "bert": self._word_piece, "t5": self._unigram}
        parts = build.get(self._kind, self._sentencepiece)()
        return {"version": "1.0", "added_tokens": self._added_tokens(), **parts}

    @property
    def derives_merges(self) -> bool:
        return self._kind == "llama"

    def _byte_level(self) -> Json:
        rule = RULES[self._pre]
        vocabulary = self._numbered(self._tokens)
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in rule.patterns
        ]
        spelling = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        is_roberta = self._pre == "roberta-bpe"
        return {
            "normalizer": {"type": "NFC"} if rule.composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, spelling]},
            "post_processor": self._frame(rule.adds_bos or is_roberta, is_roberta, is_roberta),
            "decoder": spelling,
            "model": {
                "type": "BPE",
                "ignore_merges": rule.whole_words,
                "vocab": vocabulary,
                "merges": self._listed_merges(vocabulary),
            },
        }

    def _listed_merges(self, vocabulary: dict[str, int]) -> list[str]:
        merges: list[str] = self._get("merges", list[str], [])
        for merge in merges:
            if merge.replace(" ", "", 1) not in vocabulary:
                self._model.damaged(f"the merge {merge[:80]!r} gives no token")
        return merges

    def _scored_merges(self) -> list[tuple[str, str]]:
        """Neighbours merge if they spell a token, and the best score goes first."""
        tokens, scores, types = self._tokens, self._scores(), self._types
        plain = {token: id for id, token in enumerate(tokens) if types[id] == _NORMAL}
        return [
            (token[:cut], token[cut:])
            for token in sorted(plain, key=lambda token: -scores[plain[token]])
            if len(token) <= _MAX_MERGED
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in plain and token[cut:] in plain
        ]

    def _sentencepiece(self) -> Json:
        tokens, is_scored = self._tokens, self.derives_merges
        vocabulary = self._numbered(tokens)
        merges = self._scored_merges() if is_scored else self._listed_merges(vocabulary)
        normalizers: list[Json] = [_replace(" ", _SPACE)]
        decoders: list[Json] = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._get("add_space_prefix", bool, is_scored):
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        unknown = tokens[self._ids["unk"]] if "unk" in self._ids else None
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "post_processor": self._frame(True, False, False),
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"type": "BPE", "byte_fallback": True, "fuse_unk": True, "unk_token": unknown}
            | {"vocab": vocabulary, "merges": merges},
        }

    def _word_piece(self) -> Json:
        """The converter marks the start of a word, where WordPiece marks its later pieces."""
        words = [
            token if id in self._added or (token[:1], token[-1:]) == ("[", "]")
            else token[1:] if token.startswith(_SPACE)
            else f"##{token}"
            for id, token in enumerate(self._tokens)
        ]  # fmt: skip
        first, last = ((words[id], id) for id in (self._id("cls", "bos"), self._id("sep")))
        return {
            "normalizer": {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
            | {"lowercase": self._get("normalizer.lowercase", bool, True)}
            | {"strip_accents": self._get("normalizer.strip_accents", bool, None)},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {"type": "BertProcessing", "cls": first, "sep": last},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
            "model": {"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
            | {"unk_token": words[self._id("unk")], "vocab": self._numbered(words)},
        }

    def _unigram(self) -> Json:
        normalizer = None
        if table := bytes(byte & 255 for byte in self._get("precompiled_charsmap", list[_Byte], [])):
            if not _is_character_map(table):
                self._model.damaged("its tokenizer.ggml.precompiled_charsmap is not a character map")
            normalizer = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}
        scheme = "always" if self._get("add_space_prefix", bool, False) else "never"
        spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": True}
        trims = [{"type": "WhitespaceSplit"}] if self._get("remove_extra_whitespaces", bool, False) else []
        vocabulary = list(zip(self._numbered(self._tokens), self._scores(), strict=False))
        return {
            "normalizer": normalizer,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*trims, spaces]},
            "post_processor": self._frame(False, True, True),
            "decoder": spaces,
            "model": {"type": "Unigram", "unk_id": self._id("unk"), "vocab": vocabulary},
        }

    def _frame(self, adds_bos: bool, adds_eos: bool, adds_separator: bool) -> Json:
        """The special tokens around a text and a pair. The arguments are for a file that is silent."""
        first, last, between = (
            [self._ids[role]] if self._get(f"add_{role}_token", bool, usual) and role in self._ids else []
            for role, usual in (("bos", adds_bos), ("eos", adds_eos), ("sep", adds_separator))
        )
        if self._pre == "modern-bert":  # the file asks for a second separator, which the original lacks
            between = []

        def pieces(*items: int | str) -> list[Json]:
            return [
                {"Sequence" if isinstance(item, str) else "SpecialToken": {"id": str(item), "type_id": 0}}
                for item in items
            ]

        return {
            "type": "TemplateProcessing",
            "single": pieces(*first, "A", *last),
            "pair": pieces(*first, "A", *last, *(between if last else first), "B", *last),
            "special_tokens": {
                str(id): {"id": str(id), "ids": [id], "tokens": [self._tokens[id]]}
                for id in (*first, *last, *between)
            },
        }

    def _added_tokens(self) -> list[Json]:
        # Phi-3's markers swallow the whitespace after them, and some masks that before them, unrecorded.
        architecture = self._model.get("general.architecture", str, "")
        is_phi3 = self._kind == "llama" and architecture == "phi3"
        return [
            {"id": id, "content": self._tokens[id], "special": special, "normalized": False}
            | {"single_word": False, "lstrip": self._tokens[id] == _MASKS.get(architecture)}
            | {"rstrip": is_phi3 and self._tokens[id] not in ("<unk>", "<s>", "<|endoftext|>")}
            for id, special in self._added.items()
        ]

    @cached_property
    def _added(self) -> dict[int, bool]:
        """The tokens that are matched whole in a text, and whether each is special."""
        kinds = {_UNKNOWN: True, _CONTROL: True, _USER_DEFINED: False}
        found = {id: kinds[kind] for id, kind in enumerate(self._types) if kind in kinds}
        # Some files call an end marker a normal token, and llama.cpp overrides that too.
        found |= {id: True for id, token in enumerate(self._tokens) if token in _END_TOKENS}
        return {id: special for id, special in sorted(found.items()) if self._tokens[id]}

    @cached_property
    def _ids(self) -> dict[str, int]:
        """By role. As in llama.cpp, one that is outside the vocabulary counts for none."""
        usual = _USUAL_IDS.get(self._kind, {})
        if _UNKNOWN in self._types:
            usual = usual | {"unk": self._types.index(_UNKNOWN)}
        ids = {role: self._get(f"{key}_token_id", int, usual.get(role, -1)) for role, key in _ROLES.items()}
        return {role: id for role, id in ids.items() if 0 <= id < len(self._tokens)}

    def _id(self, *roles: str) -> int:
        for role in roles:
            if role in self._ids:
                return self._ids[role]
        self._model.damaged(f"its vocabulary has no {roles[0]} token")

    def _numbered(self, tokens: list[str]) -> dict[str, int]:
        """Without the padding at the end, which the original tokenizer lacks too."""
        count = len(tokens)
        while count > max(self._ids.values(), default=0) + 1 and self._types[count - 1] == _UNUSED:
            count -= 1
        tokens = tokens[:count]
        if tokens.count("") > 1:  # they are named as llama.cpp names them
            tokens = [token or f"[EMPTY_{id}]" for id, token in enumerate(tokens)]
        numbered = {token: id for id, token in enumerate(tokens)}
        if len(numbered) < count:
            repeated = next(token for id, token in enumerate(tokens) if numbered[token] != id)
            self._model.damaged(f"its vocabulary has {repeated[:80]!r} twice")
        return numbered

    @cached_property
    def _tokens(self) -> list[str]:
        tokens: list[str] = self._get("tokens", list[str], [])
        if len(tokens) > _MAX_TOKENS or sum(map(len, tokens)) > _MAX_CHARACTERS:
            self._model.damaged(
                f"its vocabulary is over {_MAX_TOKENS:,} tokens or {_MAX_CHARACTERS:,} characters"
            )
        return tokens

    @cached_property
    def _types(self) -> list[int]:
        return self._for_each_token("token_type", int, _NORMAL)

    def _scores(self) -> list[float]:
        return self._for_each_token("scores", _Score, 0.0)

    def _for_each_token(self, key: str, kind: Any, usual: Any) -> list[Any]:
        count = len(self._tokens)
        values: list[Any] = self._get(key, list[kind], None) or [usual] * count
        if len(values) < count:
            self._model.damaged(f"it has {count:,} tokens, and {len(values):,} in tokenizer.ggml.{key}")
        return values[:count]

    @property
    def _pre(self) -> str:
        name: str = self._get("pre", str, "default")
        return name

    def _get(self, key: str, kind: Any, *default: Any) -> Any:
        return self._model.get(f"tokenizer.ggml.{key}", kind, *default)


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _is_character_map(table: bytes) -> bool:
    """A size, a double-array trie, and the text that it points into. tokenizers panics at anything else."""
    size = int.from_bytes(table[:4], "little")
    text = table[4 + size :]
    if not size or size % 1024 or not text or text.decode(errors="replace").encode() != text:
        return False
    units = struct.unpack_from(f"<{size // 4}I", table, 4)
    for index, unit in enumerate(units):
        if index and unit >> 31:  # a leaf
            continue
        children = index ^ (unit >> 10) << ((unit & 512) >> 6)
        if children >= len(units):
            return False
        start = units[children] & 0x7FFFFFFF
        if unit & 256 and (start >= len(text) or text[start] >> 6 == 2):  # or inside a character
            return False
    return True
