"""OpenAI's two layouts of logprobs, and vLLM's for those of a prompt."""

import msgspec

from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.replies.long_lists import lazily
from tokenloom._protocol.worker import TokenLogprob

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class TopLogprob(msgspec.Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChatTokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(msgspec.Struct):
    content: list[ChatTokenLogprob]
    refusal: None = None


def chat_logprob(
    entry: TokenLogprob, tokenizer: Tokenizer, top: int, as_ids: bool = False
) -> ChatTokenLogprob:
    def describe(logprob: float, token: int) -> tuple[str, float, list[int]]:
        return _label(token, tokenizer, as_ids), logprob, list(tokenizer.token_bytes(token))

    alternatives = [TopLogprob(*describe(*alternative)) for alternative in entry.top[:top]]
    return ChatTokenLogprob(*describe(entry.logprob or 0.0, entry.token), alternatives)


def chat_logprobs(
    entries: list[TokenLogprob], tokenizer: Tokenizer, top: int, as_ids: bool = False
) -> ChatLogprobs:
    return ChatLogprobs(lazily(entries, lambda one: chat_logprob(one, tokenizer, top, as_ids), 8 * (1 + top)))


class RankedLogprob(msgspec.Struct):
    logprob: float
    rank: int  # past the top ones only a bound, since TRL's client sorts by it and cannot take null
    decoded_token: str


PromptLogprobs = list[dict[int, RankedLogprob] | None]


def prompt_logprobs(
    entries: list[TokenLogprob] | None, tokenizer: Tokenizer, top: int | None
) -> PromptLogprobs | None:
    """The prompt's own token comes first in each entry."""

    def ranked(entry: TokenLogprob) -> dict[int, RankedLogprob] | None:
        if entry.logprob is None:
            return None
        best = entry.top[:top]
        found = {entry.token: RankedLogprob(entry.logprob, len(best) + 1, tokenizer.token_text(entry.token))}
        for rank, (value, token) in enumerate(best, 1):
            found[token] = RankedLogprob(value, rank, tokenizer.token_text(token))
        return found

    return None if entries is None or top is None else lazily(entries, ranked, 8 * (1 + top))


class CompletionLogprobs(msgspec.Struct):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []
    text_offset: list[int] = []


class CompletionLogprobWriter:
    """Lays out one choice's logprobs, keeping count of where each token starts in the choice's text."""

    def __init__(self, tokenizer: Tokenizer, skips_special_tokens: bool, top: int, as_ids: bool) -> None:
        self._top = top
        self._as_ids = as_ids
        self._tokenizer = tokenizer
        self._unprinted = tokenizer.special_ids if skips_special_tokens else frozenset()
        self._offset = 0

    def write(self, prompt: list[TokenLogprob], echo: str, reply: list[TokenLogprob]) -> CompletionLogprobs:
        logprobs = CompletionLogprobs()
        if prompt:
            self._write_prompt(logprobs, prompt, echo)
        self._write_reply(logprobs, reply)
        logprobs.top_logprobs = lazily(prompt + reply, self._alternatives, 4 * (1 + self._top))
        return logprobs

    def _write_prompt(self, into: CompletionLogprobs, entries: list[TokenLogprob], text: str) -> None:
        """Follows the echoed text, which lacks what the tokenizer added: a BOS or a leading space."""
        encoded, position = text.encode(), 0
        for entry in entries:
            spelling = self._write(into, entry)
            for printed in (spelling, spelling.removeprefix(b" ")):
                if encoded.startswith(printed, position):
                    position += len(printed)
                    self._offset += _characters_begun(printed)
                    break
        self._offset = len(text)

    def _write_reply(self, into: CompletionLogprobs, entries: list[TokenLogprob]) -> None:
        for entry in entries:
            spelling = self._write(into, entry)
            if entry.token not in self._unprinted:
                self._offset += _characters_begun(spelling)

    def _write(self, into: CompletionLogprobs, entry: TokenLogprob) -> bytes:
        into.tokens.append(_label(entry.token, self._tokenizer, self._as_ids))
        into.text_offset.append(self._offset)
        into.token_logprobs.append(entry.logprob)
        return self._tokenizer.token_bytes(entry.token)

    def _alternatives(self, entry: TokenLogprob) -> dict[str, float] | None:
        if entry.logprob is None:
            return None
        top: dict[str, float] = {}
        # OpenAI lists the token itself among its alternatives. Of two that read alike, the likelier stays.
        for logprob, token in (*entry.top[: self._top], (entry.logprob, entry.token)):
            top.setdefault(_label(token, self._tokenizer, self._as_ids), logprob)
        return top


def _label(token: int, tokenizer: Tokenizer, as_id: bool) -> str:
    """Parts of characters are spelled out, or they would all be the same key."""
    if as_id:
        return f"token_id:{token}"
    spelling = tokenizer.token_bytes(token)
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _characters_begun(spelling: bytes) -> int:
    return len(spelling.translate(None, _CONTINUATION_BYTES))
