"""Holds one reply to its grammar, and decides when it may stop."""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.runner import Floats
from tokenloom._executor.sampling.grammar_compiler import check_forced_text, one_line
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Finish, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_NO_TOKENS: frozenset[int] = frozenset()


class GrammarMask:
    """A reply stops only where its text is complete, whatever its stop tokens are."""

    def __init__(self, matcher: "LLMatcher", tokenizer: "LLTokenizer", request: Submit) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._stop_tokens = frozenset(request.stop_token_ids)
        self._ending_tokens = self._stop_tokens.union(tokenizer.eos_tokens)
        self._tokens_until_stop = request.sampling.min_new_tokens
        self._may_stop = False

    def admits(self, token: int) -> bool:
        """True only if `apply` would leave `token` in. Endings are left for `apply` to judge."""
        if token < 0 or token in self._ending_tokens:
            return False
        self._may_stop = False
        # Where text is forced, the mask holds only the tokenizer's own spelling of it.
        if forced := self._matcher.compute_ff_tokens():
            return token == forced[0]
        return self._matcher.validate_tokens([token]) == 1

    def probe(self) -> "GrammarProbe":
        return GrammarProbe(self._matcher.deep_copy(), self._tokenizer)

    def apply(self, logits: Floats) -> None:
        bitmask = self._matcher.compute_bitmask()
        self._check()
        self._may_stop = self._matcher.is_accepting()
        stops = self._stop_tokens if self._may_stop and self._tokens_until_stop <= 0 else _NO_TOKENS
        are_allowed, tokens = _minority(bitmask, len(logits), self._ending_tokens, stops)
        if are_allowed:
            kept = logits[tokens]
            logits.fill(-np.inf)
            logits[tokens] = kept
        else:
            logits[tokens] = -np.inf

    def advance(self, token: int) -> Finish | None:
        """Take the picked token, and say whether it ends the reply."""
        if self._may_stop and token in self._stop_tokens:
            return Finish("stop", matched=token)
        self._tokens_until_stop -= 1
        self._matcher.consume_token(token)
        if not self._matcher.is_stopped():
            check_forced_text(self._matcher)
            return None
        self._check()
        return Finish("stop")  # nothing can follow, so no step is spent on an end token

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"The grammar cannot be enforced: {one_line(self._matcher.get_error())}.")


class GrammarProbe:
    """Looks ahead from where a reply stands, on a copy of its matcher."""

    def __init__(self, matcher: "LLMatcher", tokenizer: "LLTokenizer") -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer

    def forced(self) -> tuple[list[int], int]:
        """Tokens for the text that must come next, and how many of the first have no alternative."""
        text = self._matcher.compute_ff_bytes()
        if not text:
            return [], 0
        if certain := self._matcher.compute_ff_tokens():
            return certain, len(certain)
        tokens = self._tokenizer.tokenize_bytes(text)
        return tokens[: self._matcher.validate_tokens(tokens)], 0

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def advance(self, tokens: list[int]) -> bool:
        """Whether the reply can go on after these tokens."""
        return self._matcher.consume_tokens(tokens) and not self._matcher.is_stopped()


@lru_cache(256)
def _minority(
    bitmask: bytes, vocab_size: int, endings: frozenset[int], stops: frozenset[int]
) -> tuple[bool, NDArray[np.intp]]:
    """The allowed tokens (True) or the banned ones (False), whichever are fewer. Of `endings`, `stops` pass.

    A grammar comes back to the same few masks, and nearly all allow almost nothing or almost everything.
    """
    in_grammar = np.unpackbits(np.frombuffer(bitmask, np.uint8), count=vocab_size, bitorder="little").view(
        bool
    )
    allowed = in_grammar.copy()
    allowed[list(endings)] = False
    allowed[list(stops)] = True
    if not allowed.any():
        allowed = in_grammar  # the grammar leaves no other way on
    if np.count_nonzero(allowed) < vocab_size // 2:
        return True, np.flatnonzero(allowed)
    return False, np.flatnonzero(~allowed)
