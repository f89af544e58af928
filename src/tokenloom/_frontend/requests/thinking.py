"""Tells a worker, which has no text, how to see a thought open and close."""

from weakref import WeakKeyDictionary

from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.sampling import ThinkingBudget

_BLANKS = (" ", "\n", "\n\n")

_known: WeakKeyDictionary[Tokenizer, dict[tuple[str, str], dict[int, bytes]]] = WeakKeyDictionary()


def thinking_budget(
    tokenizer: Tokenizer, vocab_size: int, tokens: int, opener: str, closer: str, *, is_open: bool
) -> ThinkingBudget:
    """The first call for markers that have no token of their own reads the whole vocabulary."""
    if tokens < 0:
        raise RequestError(f"thinking_budget must be at least 0, not {tokens}.", param="thinking_budget")
    markers, known = (opener.strip(), closer.strip()), _known.setdefault(tokenizer, {})
    if markers not in known:
        known[markers] = _spellings(tokenizer, vocab_size, markers)
    # A tokenizer may put a space before the start of a text.
    anchor, closing = tokenizer.encode("\n", False), tokenizer.encode("\n" + closer, False)
    is_apart = closing[: len(anchor)] == anchor
    return ThinkingBudget(
        tokens=min(tokens, 2**31),
        is_open=is_open,
        opener=markers[0].encode(),
        closer=markers[1].encode(),
        closing=closing[len(anchor) :] if is_apart else tokenizer.encode(closer, False),
        spellings=known[markers],
    )


def _spellings(tokenizer: Tokenizer, vocab_size: int, markers: tuple[str, str]) -> dict[int, bytes]:
    own = {
        id: token.content.encode() for id, token in tokenizer.added_tokens.items() if token.content in markers
    }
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
