"""Chooses where in a prompt the state is worth keeping. A later prompt can resume only at such a place."""

from collections.abc import Iterable
from contextlib import suppress

from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._scheduler.sequence import Sequence

LEAST_GAIN = 8
"""Tokens that a snapshot must save over the one before it: a state is as large as hundreds of tokens' KV."""

# A template's opening of the reply, which the next turn may spell otherwise, is shorter than this.
_OPENING_TOKENS = 16
# From there back, each guess is so many times further from the prompt's end than the last. A prompt that
# forks between two then repeats work in proportion to the part that it does not share.
_FIRST_DISTANCE, _DISTANCE_RATIO = 128, 4


def guesses(sequence: Sequence, whole_pages: bool) -> list[int]:
    """Where prompts that are yet to come may leave this one, ascending, from `sequence.computed` on.

    With `whole_pages` they lie between pages, as those must that go to a cache tier.
    """
    limit = sequence.prompt_reuse_limit
    if sequence.is_pooled or limit <= sequence.computed:
        return []
    found = {max(limit - _OPENING_TOKENS, 0) // PAGE_TOKENS * PAGE_TOKENS}
    if ends := _message_ends(sequence, limit):
        if not whole_pages and ends[-1] >= limit - _OPENING_TOKENS:
            found.clear()
        found |= {ends[0], ends[-1]}  # of the system prompt, and of the last turn
    distance = _FIRST_DISTANCE
    while distance < limit:
        found.add((limit - distance) // PAGE_TOKENS * PAGE_TOKENS)
        distance *= _DISTANCE_RATIO
    if whole_pages:
        found = {position // PAGE_TOKENS * PAGE_TOKENS for position in (*found, limit)}
    # The limit itself serves the same prompt again, and a turn that keeps all of it.
    return [*sorted(each for each in found if sequence.computed + LEAST_GAIN <= each < limit), limit]


def forks(sequence: Sequence, end: int, waiting: Iterable[Sequence]) -> set[int]:
    """Where waiting prompts leave this one, in its chunk up to `end`."""
    start, tokens, found = sequence.computed, sequence.tokens, set()
    for other in waiting:
        stop = min(other.reuse_limit, len(tokens), end + 1)
        if stop <= start or other.salt != sequence.salt or other.tokens[start] != tokens[start]:
            continue
        fork = next((at for at in range(start, stop) if other.tokens[at] != tokens[at]), stop)
        if fork <= end and other.tokens[:start] == tokens[:start]:
            found.add(fork)
    return found


def _message_ends(sequence: Sequence, limit: int) -> list[int]:
    """Chat templates end each message with a token that also ends a reply."""
    ends = []
    for token in sequence.stop_tokens[:PAGE_TOKENS]:  # a request may list any number, and each is a scan
        position = 0
        with suppress(ValueError):
            while True:
                position = sequence.tokens.index(token, position, limit) + 1
                ends.append(position)
    return sorted(ends)
