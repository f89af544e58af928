"""Tells a worker, which has no text, how to see a thought open and close."""

from functools import lru_cache

from tokenloom._frontend.tokenizer import Tokenizer
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.sampling import ThinkingBudget

_BLANKS = (" ", "\n", "\n\n")


def thinking_budget(
    tokenizer: Tokenizer, vocab_size: int, tokens: int, opener: str, closer: str, *, is_open: bool
) -> ThinkingBudget:
    """The first call for markers that have no token of their own reads the whole vocabulary."""
    if not 0 <= tokens < 2**63:
        raise RequestError(f"thinking_budget must be at least 0, not {tokens}.", param="thinking_budget")
    # A tokenizer may put a space before the start of a text.
    anchor, closing = tokenizer.encode("\n", False), tokenizer.encode("\n" + closer, False)
    is_apart = closing[: len(anchor)] == anchor
    return ThinkingBudget(
        tokens=tokens,
        is_open=is_open,
        opener=opener.strip().encode(),
        closer=closer.strip().encode(),
        closing=closing[len(anchor) :] if is_apart else tokenizer.encode(closer, False),
        spellings=_spellings(tokenizer, vocab_size, opener.strip(), closer.strip()),
    )


@lru_cache(8)
def _spellings(tokenizer: Tokenizer, vocab_size: int, *markers: str) -> dict[int, bytes]:
    own = {id: token.content.encode() for id, token in tokenizer.added_tokens.items() if token.content in markers}
    if len(own) == len(markers):
        blanks = {id for blank in _BLANKS for id in tokenizer.encode(blank, False)}
        return own | {id: tokenizer.token_bytes(id) for id in blanks}
    wholes = [marker.encode() for marker in markers]
    starts = tuple(whole[:cut] for whole in wholes for cut in range(1, len(whole) + 1))
    ends = tuple(whole[cut:] for whole in wholes for cut in range(len(whole)))
    return {
        id: text
        for id, text in enumerate(map(tokenizer.token_bytes, range(vocab_size)))
        if text.isspace()
        or text.endswith(starts)
        or text.startswith(ends)
        or (text and any(text in whole or whole in text for whole in wholes))
    }
