"""A guess at what a replica has cached, from the prompts that were sent to it."""

from collections import OrderedDict
from itertools import takewhile

from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.worker import Submit


def page_keys(submit: Submit) -> list[int]:
    """A hash for each whole page of the prompt, which also covers all before it."""
    first_tile = None if submit.tiles is None else submit.tiles.digests[0]  # all images have the same ids
    key, prompt = hash((submit.adapter, submit.cache_salt, first_tile, submit.input_embeds)), submit.prompt
    keys = []
    for end in range(PAGE_TOKENS, len(prompt) + 1, PAGE_TOKENS):
        key = hash((key, *prompt[end - PAGE_TOKENS : end]))
        keys.append(key)
    return keys


class SentPrefixes:
    """Forgets as a worker does: the longest unused first, and a prompt from its end."""

    def __init__(self, pool_tokens: int) -> None:
        self._capacity = pool_tokens // PAGE_TOKENS
        self._pages: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._pages)

    def cached_tokens(self, keys: list[int]) -> int:
        return PAGE_TOKENS * len(list(takewhile(self._pages.__contains__, keys)))

    def add(self, keys: list[int]) -> None:
        pages = self._pages
        for key in reversed(keys):
            pages[key] = None
            pages.move_to_end(key)
        while len(pages) > self._capacity:
            pages.popitem(last=False)

    def clear(self) -> None:
        self._pages.clear()
