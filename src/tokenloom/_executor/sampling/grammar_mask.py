"""Holds one reply to its grammar, and decides when it may stop."""

from collections.abc import Callable
from copy import copy
from functools import lru_cache
from time import thread_time
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.runner import Floats
from tokenloom._executor.sampling.remote_matcher import RemoteMatcher
from tokenloom._executor.sampling.sharing import token_set
from tokenloom._grammars.definition import check_matcher, consume
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Finish, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# An ordinary grammar takes well under a millisecond a token, and tens of them for a few first masks.
_SECONDS_PER_TOKEN = 0.004
SLOW_SECONDS = 0.15  # of work beyond that allowance, after which a grammar's replies leave the step
_MOST_SECONDS = 0.8  # after which those that could not leave yet are refused
_MOST_CACHED_STOPS = 64


class GrammarCost:
    """The CPU time that one grammar has taken inside steps, over all of its replies."""

    def __init__(self, on_slow: "Callable[[GrammarMask], None]") -> None:
        self.on_slow = on_slow
        self.is_slow = False
        self.excess = 0.0

    def charge(self, since: float, tokens: int = 0) -> None:
        self.excess = max(self.excess + thread_time() - since - tokens * _SECONDS_PER_TOKEN, 0.0)
        if self.excess > SLOW_SECONDS:
            self.is_slow = True


class GrammarMask:
    """A reply stops only where its text is complete, whatever its stop tokens are.

    It has a matcher of its own until `move` gives it a remote one. The tokens are the same with either.
    """

    def __init__(
        self,
        matcher: "LLMatcher | RemoteMatcher",
        tokenizer: "LLTokenizer",
        request: Submit,
        cost: GrammarCost | None = None,
    ) -> None:
        self.id = request.id
        self.grammar = request.sampling.grammar
        self.tokens: list[int] = []
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._cost = cost
        self._stop_tokens = token_set(request.stop_token_ids)
        self._end_tokens = tuple(tokenizer.eos_tokens)
        self._least_tokens = request.sampling.min_new_tokens
        self._most_tokens = request.max_new_tokens
        self._may_stop = False

    @property
    def is_remote(self) -> bool:
        """Such a reply takes no drafts, and its end shows only in `ending`."""
        return isinstance(self._matcher, RemoteMatcher)

    @property
    def is_ready(self) -> bool:
        """Whether the next token can be picked without a wait."""
        return not isinstance(self._matcher, RemoteMatcher) or self._matcher.is_ready

    def copy(self) -> "GrammarMask":
        """One that never becomes remote. This one must not be."""
        assert not isinstance(self._matcher, RemoteMatcher)
        other = copy(self)
        other._matcher, other._cost, other.tokens = self._matcher.deep_copy(), None, list(self.tokens)
        return other

    def move(self, matcher: RemoteMatcher) -> None:
        self._matcher = matcher
        self._ask(matcher)

    def replay(self, reply: list[int]) -> None:
        """Take the tokens of a reply that has begun elsewhere. If that proves slow, `move` must follow."""
        for token in reply:
            if self.is_remote or (self._cost is not None and self._cost.is_slow):
                break
            self.advance(token)
        self.tokens = list(reply)

    def ending(self) -> Finish | None:
        """How a remote matcher has ended the reply, if it has. Waits for it."""
        if not isinstance(self._matcher, RemoteMatcher):
            return None
        state = self._matcher.state()
        if state.refusal is not None:
            return Finish("abort", message=state.refusal, status=state.status)
        if state.is_stopped:
            return Finish("stop")
        return Finish("length") if 0 < self._most_tokens <= len(self.tokens) else None

    def admits(self, token: int) -> bool:
        """True only if `apply` would leave `token` in. Endings are left for `apply` to judge."""
        if token < 0 or token in self._stop_tokens or token in self._end_tokens:
            return False
        self._may_stop = False
        matcher = self._matcher
        if isinstance(matcher, RemoteMatcher):
            return bool(matcher.state().bitmask[token >> 3] >> (token & 7) & 1)
        if self._is_over_limit():
            return False
        started = thread_time()
        # Where text is forced, the mask holds only the tokenizer's own spelling of it.
        forced = matcher.compute_ff_tokens()
        is_admitted = token == forced[0] if forced else matcher.validate_tokens([token]) == 1
        self._charge(started)
        return is_admitted

    def probe(self) -> "GrammarProbe":
        assert not isinstance(self._matcher, RemoteMatcher)
        return GrammarProbe(self._matcher.deep_copy(), self._tokenizer, self._cost)

    def apply(self, logits: Floats) -> None:
        matcher = self._matcher
        if isinstance(matcher, RemoteMatcher):
            state = matcher.state()
            bitmask, self._may_stop = state.bitmask, state.is_accepting
        else:
            self._check_limit()
            started = thread_time()
            bitmask = matcher.compute_bitmask()
            self._may_stop = matcher.is_accepting()
            self._charge(started)
            check_matcher(matcher)
        stops_pass = self._may_stop and len(self.tokens) >= self._least_tokens
        minority = _cached_minority if len(self._stop_tokens) <= _MOST_CACHED_STOPS else _minority
        are_allowed, tokens = minority(bitmask, len(logits), self._end_tokens, self._stop_tokens, stops_pass)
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
        self.tokens.append(token)
        if isinstance(self._matcher, RemoteMatcher):
            self._ask(self._matcher)
            return None
        started = thread_time()
        is_complete = consume(self._matcher, token)
        if (cost := self._cost) is not None:
            cost.charge(started, 1)
            if cost.is_slow:
                cost.on_slow(self)
        return Finish("stop") if is_complete else None  # so no step is spent on an end token

    def _ask(self, matcher: RemoteMatcher) -> None:
        matcher.ask(self.tokens, wants_mask=len(self.tokens) < self._most_tokens)

    def _charge(self, since: float) -> None:
        if self._cost is not None:
            self._cost.charge(since)

    def _is_over_limit(self) -> bool:
        return self._cost is not None and self._cost.excess > _MOST_SECONDS

    def _check_limit(self) -> None:
        if self._is_over_limit():
            raise RequestError(
                f"The grammar took more than {_MOST_SECONDS:g} seconds of one step, over all of its replies. "
                "Make it less ambiguous, or ask for fewer replies at once."
            )


class GrammarProbe:
    """Looks ahead from where a reply stands, on a copy of its matcher. It gives up on a slow grammar."""

    def __init__(self, matcher: "LLMatcher", tokenizer: "LLTokenizer", cost: GrammarCost | None) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._cost = cost
        self._charged_until = thread_time()

    def forced(self) -> tuple[list[int], int]:
        """Tokens for the text that must come next, and how many of the first have no alternative."""
        if self._is_slow() or not (text := self._matcher.compute_ff_bytes()):
            return [], 0
        if certain := self._matcher.compute_ff_tokens():
            return certain, len(certain)
        tokens = self._tokenizer.tokenize_bytes(text)
        return tokens[: self._matcher.validate_tokens(tokens)], 0

    def allows(self, token: int) -> bool:
        return not self._is_slow() and self._matcher.validate_tokens([token]) == 1

    def advance(self, tokens: list[int]) -> bool:
        """Whether the reply can go on after these tokens."""
        goes_on = self._matcher.consume_tokens(tokens) and not self._matcher.is_stopped()
        if self._cost is not None:
            self._cost.charge(self._charged_until)
            self._charged_until = thread_time()
        return goes_on

    def _is_slow(self) -> bool:
        return self._cost is not None and self._cost.is_slow


def _minority(
    bitmask: bytes, vocab_size: int, ends: tuple[int, ...], stops: frozenset[int], stops_pass: bool
) -> tuple[bool, NDArray[np.intp]]:
    """The allowed tokens (True) or the banned ones (False), whichever are fewer."""
    in_grammar = np.unpackbits(np.frombuffer(bitmask, np.uint8), count=vocab_size, bitorder="little").view(
        bool
    )
    allowed = in_grammar.copy()
    allowed[list(ends)] = False
    allowed[np.fromiter(stops, np.intp)] = stops_pass
    if not allowed.any():
        allowed = in_grammar  # the grammar leaves no other way on
    if np.count_nonzero(allowed) < vocab_size // 2:
        return True, np.flatnonzero(allowed)
    return False, np.flatnonzero(~allowed)


# A grammar comes back to the same few masks, and nearly all allow almost nothing or almost everything.
_cached_minority = lru_cache(256)(_minority)
