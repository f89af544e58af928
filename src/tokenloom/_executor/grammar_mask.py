"""Holds one reply to its grammar, and decides when it may stop."""

from typing import TYPE_CHECKING

import numpy as np

from tokenloom._backends.runner import Floats
from tokenloom._executor.grammar_compiler import one_line
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Finish, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher

# For each byte of a bitmask, the ceilings of its eight logits. A lookup and a minimum have no branch
# to mispredict, unlike a masked store.
_CEILINGS = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"),
    np.float32(np.inf),
    np.float32(-np.inf),
)


class GrammarMask:
    """A reply stops only where its text is complete, whatever its stop tokens are."""

    def __init__(self, matcher: "LLMatcher", end_tokens: list[int], request: Submit) -> None:
        self._matcher = matcher
        self._stop_tokens = frozenset(request.stop_token_ids)
        self._ending_tokens = self._stop_tokens.union(end_tokens)
        self._tokens_until_stop = request.sampling.min_new_tokens
        self._may_stop = False

    def apply(self, logits: Floats) -> None:
        allowed = self._matcher.compute_bitmask()
        self._check()
        self._may_stop = self._matcher.is_accepting()
        mask = bytearray(allowed)
        for token in self._ending_tokens:
            mask[token >> 3] &= ~(1 << (token & 7))
        if self._may_stop and self._tokens_until_stop <= 0:
            for token in self._stop_tokens:
                mask[token >> 3] |= 1 << (token & 7)
        if mask == bytes(len(mask)):
            mask[:] = allowed  # the grammar leaves no other way on
        ceilings = _CEILINGS.take(np.frombuffer(mask, np.uint8), axis=0, mode="wrap")
        np.minimum(logits, ceilings.ravel()[: len(logits)], out=logits)

    def advance(self, token: int) -> Finish | None:
        """Take the picked token, and say whether it ends the reply."""
        if self._may_stop and token in self._stop_tokens:
            return Finish("stop", matched=token)
        self._tokens_until_stop -= 1
        self._matcher.consume_token(token)
        if not self._matcher.is_stopped():
            return None
        self._check()
        return Finish("stop")  # nothing can follow, so no step is spent on an end token

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"The grammar cannot be enforced: {one_line(self._matcher.get_error())}.")
