"""Drafts with no model: what followed the longest earlier match, and what a grammar forces.

A token is held as one character, so `str.rfind` does the matching and a prompt needs no index.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

from tokenloom._executor.drafting.interface import BorrowPages, Draft, DraftRequest, Run
from tokenloom._executor.sampling.grammar_mask import GrammarProbe
from tokenloom._protocol.worker import Submit

KEY_TOKENS = 3  # fewer match too often by chance in so much text
_MAX_TOKENS = 1 << 16  # about 10 MB with the index
_MAX_REPLY_TOKENS = 1 << 12  # indexing more would hold up a step by over a millisecond

Place = tuple[str, int]
"""A text, and the position after a match in it."""

# A guess is graded by the length of its match. A request starts from the chances that its caller's have
# shown for each grade, and then follows its own record.
_GRADE_OF_MATCH = (0, 0, 1, 2, 3, 3, 4, 4, 4, 4, *[5] * 10, 6)
_GRADE_OF_STORED_MATCH = (*[7] * 6, *[8] * 4, *_GRADE_OF_MATCH[10:])  # other replies share mere phrases
_LONGEST_MATCH = len(_GRADE_OF_MATCH) - 1
_FORCED, _SPELLED = 9, 10  # a grammar's only token; the usual tokens for text that a grammar forces
# Between what SmolLM2-360M shows in open chat and in editing, and nearer to chat, where a miss is not repaid.
_FIRST_CHANCES = (0.12, 0.3, 0.48, 0.55, 0.75, 0.88, 0.95, 0.22, 0.45, 0.99, 0.8)
_LEARNING_RATES = (0.08, 0.12, 0.15, 0.15, 0.08, 0.05, 0.03, 0.12, 0.12, 0.02, 0.15)
_SHARED_LEARNING_RATE = 0.1  # of a finished request's chances

_NO_DRAFT = Draft([])


class ReplyStore:
    """Holds a caller's latest replies, and shows each cache salt only its own."""

    def __init__(self, max_tokens: int = _MAX_TOKENS) -> None:
        self._free_tokens = max_tokens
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
        self._free_tokens -= len(reply)
        while self._free_tokens < 0:
            self._drop_oldest()

    def find(self, salt: str | None, text: str) -> Place | None:
        """The latest reply that goes on from the last `KEY_TOKENS` of `text`."""
        index = self._indexes.get(salt)
        return index.get(text[-KEY_TOKENS:]) if index else None

    def _drop_oldest(self) -> None:
        salt, reply = self._replies.popleft()
        self._free_tokens += len(reply)
        index = self._indexes.get(salt, {})
        for end in range(KEY_TOKENS, len(reply)):
            key = reply[end - KEY_TOKENS : end]
            if key in index and index[key][0] is reply:
                del index[key]
        if not index:
            self._indexes.pop(salt, None)


class _Memory:
    """What one caller's requests have left. No other caller can read it, crowd it out or feel its effect."""

    def __init__(self) -> None:
        self.store = ReplyStore()
        self.chances = list(_FIRST_CHANCES)


class _History:
    __slots__ = ("caller", "chances", "cursor", "grades", "guess", "prompt_length", "salt", "text")

    def __init__(self, request: Submit, chances: list[float]) -> None:
        self.caller = request.caller
        self.salt = request.cache_salt
        self.prompt_length = len(request.prompt)
        self.text = ""
        self.chances = list(chances)
        self.guess: list[int] = []  # what was expected after `text`, drafted or not
        self.grades: list[int] = []
        self.cursor = 0  # how far `text` has been copied from

    def catch_up(self, tokens: list[int]) -> None:
        """Take the new tokens, and learn from them how good the last guess was."""
        new = tokens[len(self.text) :]
        self.text += as_text(new)
        if self.guess:
            chances = self.chances
            for token, guessed, grade in zip(new, self.guess, self.grades, strict=False):
                chances[grade] += _LEARNING_RATES[grade] * ((token == guessed) - chances[grade])
                if token != guessed:
                    break
            self.guess, self.grades = [], []


class _Guess:
    """Grows a sequence's guess while its tokens are worth their rows."""

    def __init__(self, history: _History, request: DraftRequest) -> None:
        self.chances: list[float] = []  # of the tokens that are drafted
        self._history = history
        self._request = request
        self._chance = 1.0

    def add(self, token: int, grade: int) -> bool:
        """Whether more may follow. The first token not worth drafting is still noted, to learn from."""
        self._history.guess.append(token)
        self._history.grades.append(grade)
        self._chance *= self._history.chances[grade]
        if self._chance <= self._request.least_chance:
            return False
        self.chances.append(self._chance)
        return len(self.chances) < self._request.depth


class NgramDrafter:
    weighs_own_drafts = True
    gives_chances = True

    def __init__(self, max_depth: int) -> None:
        self.max_depth = max_depth
        self._histories: dict[int, _History] = {}
        self._memories: defaultdict[str, _Memory] = defaultdict(_Memory)  # by caller

    def add(self, request: Submit) -> None:
        self._histories[request.id] = _History(request, self._memories[request.caller].chances)

    def remove(self, sequence_id: int, tokens: list[int]) -> None:
        history = self._histories.pop(sequence_id)
        memory = self._memories[history.caller]
        memory.store.add(history.salt, as_text(tokens[history.prompt_length :]))
        # The pull towards the first values revives a grade that has sunk too low to be looked for.
        memory.chances = [
            shared + _SHARED_LEARNING_RATE * (0.8 * own + 0.2 * first - shared)
            for shared, own, first in zip(memory.chances, history.chances, _FIRST_CHANCES, strict=True)
        ]

    def flush(self) -> None:
        self._memories.clear()

    def release_kv(self) -> None:
        """There is none."""

    def copy_page(self, source: int, target: int) -> None:
        """There is no KV to mirror."""

    def forget_pages(self, pages: list[int]) -> None:
        """There is no KV to mirror."""

    def observe(self, runs: Sequence[Run]) -> None:
        """A request for a draft brings all the tokens that are needed."""

    def propose(self, requests: Sequence[DraftRequest], borrow: BorrowPages) -> list[Draft]:
        drafts = []
        for request in requests:
            history = self._histories[request.id]
            history.catch_up(request.tokens)
            if request.grammar is None:
                chances = self._guess_freely(history, request)
            else:
                chances = self._guess_within(request.grammar.probe(), history, request)
            drafts.append(Draft(history.guess[: len(chances)], None, chances) if chances else _NO_DRAFT)
        return drafts

    def _guess_freely(self, history: _History, request: DraftRequest) -> list[float]:
        place, length = self._match(history, history.text, request.least_chance)
        if place is None:
            return []
        source, position = place
        following = source[position : position + request.depth]
        grades: tuple[int, ...] = _GRADE_OF_STORED_MATCH
        if source is history.text:
            grades = _GRADE_OF_MATCH
            following *= request.depth // len(following) + 1  # a match that runs into the end is a loop
        guess = _Guess(history, request)
        for character in following:
            if not guess.add(ord(character), grades[length]):
                break
            length += length < _LONGEST_MATCH
        return guess.chances

    def _guess_within(self, grammar: GrammarProbe, history: _History, request: DraftRequest) -> list[float]:
        """Forced text and matches take turns, as the keys and the punctuation of JSON do."""
        guess = _Guess(history, request)
        text = history.text
        while True:
            tokens, certain = grammar.forced()
            grades = [_FORCED] * certain + [_SPELLED] * (len(tokens) - certain)
            if not tokens:
                place, length = self._match(history, text, request.least_chance)
                if place is None or not grammar.allows(token := ord(place[0][place[1]])):
                    return guess.chances
                table = _GRADE_OF_MATCH if place[0] is text else _GRADE_OF_STORED_MATCH
                tokens, grades = [token], [table[length]]
            if not all(map(guess.add, tokens, grades)) or not grammar.advance(tokens):
                return guess.chances
            text += as_text(tokens)

    def _match(self, history: _History, text: str, least_chance: float) -> tuple[Place | None, int]:
        """The longest match of the end of `text` that has a token after it, and its length."""
        # Under load only long matches pay, and one failed search is then all that most steps cost.
        length = 0 if least_chance < 0.4 else 1 if least_chance < 0.6 else 3
        place = None
        last = len(text) - 1
        while length < _LONGEST_MATCH and length < last:
            suffix = text[-length - 1 :]
            # After an edit, copying most likely resumes a little further on.
            start = (
                text.find(suffix, history.cursor, min(history.cursor + 64, last)) if history.cursor else -1
            )
            if start < 0 and (start := text.rfind(suffix, 0, last)) < 0:
                break
            place = text, start + len(suffix)
            length = _common_ending(text, place, len(suffix))
        if place is None:
            length = 0
        elif length >= 6:
            history.cursor = place[1]
        store = self._memories[history.caller].store
        if length < _LONGEST_MATCH and (stored := store.find(history.salt, text)):
            stored_length = _common_ending(text, stored, 1)
            if stored_length > length:
                return stored, stored_length
        return place, length


def _common_ending(text: str, place: Place, known: int) -> int:
    source, end = place
    limit = min(_LONGEST_MATCH, end, len(text))
    while known < limit and source[end - known - 1] == text[-known - 1]:
        known += 1
    return known


def as_text(tokens: list[int]) -> str:
    return "".join(map(chr, tokens))
