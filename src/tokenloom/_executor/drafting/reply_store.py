"""Earlier replies, for drafting. Tokens are held as characters, so that searching them is native."""

from collections import deque

KEY_TOKENS = 3  # fewer match too often by chance in so much text
_MAX_TOKENS = 1 << 16  # about 10 MB with the index
_MAX_REPLY_TOKENS = 1 << 12  # indexing more would hold up a step by over a millisecond

Place = tuple[str, int]
"""A text, and the position after a match in it."""


class ReplyStore:
    """Holds the latest replies of all cache salts, and shows each salt only its own."""

    def __init__(self, max_tokens: int = _MAX_TOKENS) -> None:
        self._room = max_tokens
        self._replies: deque[tuple[str | None, str]] = deque()
        self._indexes: dict[str | None, dict[str, Place]] = {}

    def add(self, salt: str | None, reply: str) -> None:
        reply = reply[:_MAX_REPLY_TOKENS]
        if len(reply) <= KEY_TOKENS:
            return
        index = self._indexes.setdefault(salt, {})
        for end in range(KEY_TOKENS, len(reply)):
            index[reply[end - KEY_TOKENS : end]] = reply, end
        self._replies.append((salt, reply))
        self._room -= len(reply)
        while self._room < 0:
            self._drop_oldest()

    def find(self, salt: str | None, text: str) -> Place | None:
        """The latest reply that goes on from the last `KEY_TOKENS` of `text`."""
        index = self._indexes.get(salt)
        return index.get(text[-KEY_TOKENS:]) if index else None

    def _drop_oldest(self) -> None:
        salt, reply = self._replies.popleft()
        self._room += len(reply)
        index = self._indexes.get(salt, {})
        for end in range(KEY_TOKENS, len(reply)):
            key = reply[end - KEY_TOKENS : end]
            if key in index and index[key][0] is reply:
                del index[key]
        if not index:
            self._indexes.pop(salt, None)
