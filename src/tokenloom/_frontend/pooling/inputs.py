"""Turns texts, pairs of texts and token ids into the tokens that an encoder reads."""

import tokenizers

from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.requests import limits
from tokenloom._protocol.errors import PromptTooLong, RequestError
from tokenloom._protocol.pooling import PoolerInfo, Pooling

Input = str | tuple[str, str] | list[int]

_CHARACTERS_PER_TOKEN = 32  # so generous that only a text far past the limit is sampled first
_CUT_TOKENS = 64  # that the edge of a sample may have changed


def input_too_long(index: int, count: int | str, limit: int) -> PromptTooLong:
    message = (
        f"Input {index} has {count} tokens, but the limit is {limit}; set truncate to cut it, "
        "or start the server with --truncate-inputs."
    )
    return PromptTooLong(message, count, limit, "input")


class InputReader:
    """For one call. It changes nothing that it is given, so it may run on any thread."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        info: PoolerInfo,
        limit: int,
        prompt: str,
        truncate: bool,
        dimensions: int | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._info = info
        self._limit = limit
        self._prompt = prompt
        self._truncate = truncate
        self._dimensions = dimensions
        self._keeps_end = tokenizer.config.get("truncation_side") == "left"
        self._samples: dict[str, str] = {}  # a query comes once for each document
        self._unpooled = 0
        if prompt and not info.pools_prompt:
            ids = tokenizer.encode(prompt)
            self._unpooled = len(ids) - bool(ids and ids[-1] in tokenizer.special_ids)

    def read(self, inputs: list[Input], first_index: int) -> list[tuple[list[int], Pooling]]:
        """`first_index` is the first input's place in the call, for errors."""
        texts = [
            self._text(one, index)
            for index, one in enumerate(inputs, first_index)
            if not isinstance(one, list)
        ]
        encodings = iter(self._tokenizer.encode_batch(texts))
        results = []
        for index, one in enumerate(inputs, first_index):
            if isinstance(one, list):
                ids, second, start = self._fit_ids(one, index), None, 0
            else:
                (ids, second), start = (
                    self._fit(next(encodings), isinstance(one, tuple), index),
                    self._unpooled,
                )
            if not ids:
                raise RequestError(f"Input {index} is empty.", param="input")
            results.append((ids, Pooling(*self._positions(ids, start), second, self._dimensions)))
        return results

    def _text(self, given: str | tuple[str, str], index: int) -> str | tuple[str, str]:
        if isinstance(given, str):
            return self._prompt + self._sample(given, index)
        return self._prompt + self._sample(given[0], index), self._sample(given[1], index)

    def _sample(self, text: str, index: int) -> str:
        """The text, or enough of a huge one to fill the limit: its cost does not grow with the rest."""
        length = _CHARACTERS_PER_TOKEN * (self._limit + _CUT_TOKENS)
        if len(text) <= length:
            return text
        if len(text) > limits.MAX_TEXT_CHARACTERS:
            message = f"Input {index} has {len(text)} characters; the limit is {limits.MAX_TEXT_CHARACTERS}."
            raise RequestError(message, param="input")
        while length < len(text) and text not in self._samples:
            part = text[-length:] if self._keeps_end else text[:length]
            if (count := len(self._tokenizer.encode(part, False)) - _CUT_TOKENS) > self._limit:
                self._require_truncation(f"more than {count}", index)
                self._samples[text] = part
            length *= 4
        return self._samples.setdefault(text, text)

    def _fit(self, encoding: tokenizers.Encoding, is_pair: bool, index: int) -> tuple[list[int], int | None]:
        """The tokens, and where the second segment starts."""
        ids: list[int] = encoding.ids
        segments: list[int] = encoding.type_ids if is_pair else []
        if len(ids) > self._limit:
            self._require_truncation(str(len(ids)), index)
            owners = encoding.sequence_ids  # None for the tokens that the tokenizer adds
            counts = [owners.count(0), owners.count(1)]
            available = self._limit - owners.count(None)
            if available < 1:
                raise RequestError(
                    f"The limit of {self._limit} tokens leaves no room for text.", param="input"
                )
            for owner, kept in reversed(list(enumerate(_shares(counts, available)))):
                if excess := counts[owner] - kept:
                    first = owners.index(owner) + (0 if self._keeps_end else kept)
                    del ids[first : first + excess], segments[first : first + excess]
        return ids, segments.index(1) if 1 in segments else None

    def _fit_ids(self, ids: list[int], index: int) -> list[int]:
        if len(ids) <= self._limit:
            return ids
        self._require_truncation(str(len(ids)), index)
        # A token such as [SEP] or [CLS] at the edge that is cut stays there.
        ordered = ids[::-1] if self._keeps_end else ids
        edge = ordered[-1:] if ordered[-1] in self._tokenizer.special_ids else []
        kept = ordered[: self._limit - len(edge)] + edge
        return kept[::-1] if self._keeps_end else kept

    def _require_truncation(self, count: str, index: int) -> None:
        if not self._truncate:
            raise input_too_long(index, count, self._limit)

    def _positions(self, ids: list[int], start: int) -> tuple[int, int]:
        stop = len(ids)
        while stop > 1 and ids[stop - 1] == self._info.skipped_last_token:
            stop -= 1
        start = stop - 1 if self._info.reads == "last" else min(start, stop - 1)
        return start, start + 1 if self._info.reads == "first" else stop


def _shares(counts: list[int], available: int) -> list[int]:
    """Tokens kept of each text of a pair, as transformers does it: the longer is cut first."""
    short = min(*counts, available // 2)
    return [short, available - short] if counts[0] <= counts[1] else [available - short, short]
