"""Compiles grammars with llguidance. Slow, so the worker calls it from threads of its own."""

import json
from collections import OrderedDict
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

import msgspec

from tokenloom._checkpoints.folder import keep_file
from tokenloom._checkpoints.tokenizer_config import TokenizerConfig, add_tokens
from tokenloom._executor.sampling.remote_matcher import Vocabulary
from tokenloom._grammars.checks import tried_definition
from tokenloom._grammars.definition import compile_definition
from tokenloom._grammars.process import one_line
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

TRIAL_SECONDS = 0.5  # of CPU time; ordinary grammars take a few milliseconds

_CACHED_GRAMMARS = 128


class GrammarCompiler:
    """Imports llguidance and parses the tokenizer on first use, so that neither delays start-up."""

    def __init__(self, tokenizer_folder: str, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._tokenizer_json = keep_file(tokenizer_folder, "tokenizer.json")  # trainers delete old folders
        self._tokenizer_config = TokenizerConfig(Path(tokenizer_folder))  # empty for GGUF, which needs none
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._compiled: OrderedDict[Grammar, LLMatcher] = OrderedDict()  # least recently used first
        self._lock = Lock()
        self._loading = Lock()
        self._loaded: LLTokenizer | None = None
        self.vocabulary: Vocabulary  # once the tokenizer is loaded

    def matcher(self, grammar: Grammar) -> "tuple[LLMatcher, LLTokenizer]":
        """A matcher of the caller's own, and its tokenizer. Raises `RequestError`.

        A thread cannot be stopped, so a child process tries the grammar first: a slow one raises `Stopped`.
        """
        if cached := self.cached_matcher(grammar):
            return cached
        compiled = compile_definition(grammar.kind, tried_definition(grammar, TRIAL_SECONDS), self._tokenizer)
        own = compiled.deep_copy()
        with self._lock:
            self._compiled[grammar] = compiled
            if len(self._compiled) > _CACHED_GRAMMARS:
                self._compiled.popitem(last=False)
        return own, self._tokenizer

    def load(self) -> "LLTokenizer":
        """Parses the tokenizer unless that is done. It takes seconds for a large vocabulary."""
        return self._tokenizer

    def cached_matcher(self, grammar: Grammar) -> "tuple[LLMatcher, LLTokenizer] | None":
        """As `matcher`, for a grammar that is compiled already. Quick, and safe beside a compilation."""
        with self._lock:
            if grammar not in self._compiled:
                return None
            self._compiled.move_to_end(grammar)
            return self._compiled[grammar].deep_copy(), self._tokenizer

    @property
    def _tokenizer(self) -> "LLTokenizer":
        with self._loading:
            if self._loaded is None:
                self._loaded, self._tokenizer_json = self._load_tokenizer(), bytes
            return self._loaded

    def _load_tokenizer(self) -> "LLTokenizer":
        if not (content := self._tokenizer_json()):
            raise RequestError("Structured output needs a model with a tokenizer.json.")
        try:
            definition = self._tokenizer_definition(content)
            # Gemma 3's text models lack their tokenizer's last token, which stands for an image.
            added = definition.get("added_tokens", ())
            definition["added_tokens"] = [token for token in added if token["id"] < self._vocab_size]
            _hide_special_spellings(definition)
            self.vocabulary = Vocabulary(
                msgspec.json.encode(definition), self._vocab_size, self._eos_token_ids
            )
            return self.vocabulary.tokenizer()
        except ValueError as error:
            raise RequestError(
                f"Structured output cannot use this model's tokenizer: {one_line(str(error))}."
            ) from error

    def _tokenizer_definition(self, content: bytes) -> dict[str, Any]:
        """tokenizer.json, with the same added tokens as the frontend's tokenizer."""
        definition: dict[str, Any] = json.loads(content)  # which knows byte-order marks and UTF-16
        present = {token["id"]: token for token in definition.get("added_tokens", ())}
        if missing := self._tokenizer_config.tokens_to_add(present):
            from tokenizers import Tokenizer

            tokenizer = Tokenizer.from_buffer(msgspec.json.encode(definition))
            add_tokens(tokenizer, missing)
            definition = json.loads(tokenizer.to_str())
        return definition


def _hide_special_spellings(definition: dict[str, Any]) -> None:
    """Otherwise forced text that happens to spell a special token becomes that token, which no text matches.

    Grammars can still name a special token by its id.
    """
    vocabulary = definition["model"].get("vocab")
    for token in definition.get("added_tokens", ()):
        if token.get("special"):
            spelling, token["content"] = token["content"], "\ue000" + token["content"]
            if isinstance(vocabulary, dict) and spelling in vocabulary:
                vocabulary[token["content"]] = vocabulary.pop(spelling)
