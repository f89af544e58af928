"""Changes to a row of logits before it is sampled.

They use only float32 addition, subtraction, multiplication and division, which every CPU rounds alike.
"""

from collections import Counter, deque
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.runner import Floats
from tokenloom._executor.sampling.sharing import shared, token_array
from tokenloom._protocol.worker import Submit


class LogitEdit(Protocol):
    def apply(self, logits: Floats) -> None:
        """Edit the row in place. Raises `RequestError` to end the request."""

    def accept(self, token: int) -> None:
        """Note the token that was picked."""


class RepetitionPenalty:
    """Shrinks the logit of every token in the prompt or the reply, as transformers does."""

    def __init__(self, penalty: float, prompt: list[int]) -> None:
        self._penalty = np.float32(penalty)
        self._in_prompt, self._tokens = _distinct(prompt)
        self._in_reply: set[int] = set()

    def apply(self, logits: Floats) -> None:
        values = logits[self._tokens]
        logits[self._tokens] = np.where(values < 0, values * self._penalty, values / self._penalty)

    def accept(self, token: int) -> None:
        if token not in self._in_prompt and token not in self._in_reply:
            self._in_reply.add(token)
            self._tokens = np.append(self._tokens, token)


class RecentRepetitionPenalty(RepetitionPenalty):
    """The same over only the latest tokens, as llama.cpp does."""

    def __init__(self, penalty: float, prompt: list[int], count: int) -> None:
        self._recent = deque(prompt[-count:], count)
        super().__init__(penalty, prompt[-count:])

    def accept(self, token: int) -> None:
        self._recent.append(token)
        self._tokens = np.fromiter(self._recent, np.intp)  # a repeated index is written with the same value


class OccurrencePenalty:
    """OpenAI's frequency and presence penalties, over the reply alone."""

    def __init__(self, frequency: float, presence: float) -> None:
        self._frequency = np.float32(frequency)
        self._presence = np.float32(presence)
        self._counts: Counter[int] = Counter()

    def apply(self, logits: Floats) -> None:
        tokens = np.fromiter(self._counts, np.intp)
        counts = np.fromiter(self._counts.values(), np.float32)
        logits[tokens] -= counts * self._frequency + self._presence

    def accept(self, token: int) -> None:
        self._counts[token] += 1


class Bias:
    def __init__(self, biases: dict[int, float]) -> None:
        self._tokens, self._biases = _bias_arrays(biases)

    def apply(self, logits: Floats) -> None:
        logits[self._tokens] += self._biases

    def accept(self, token: int) -> None:
        pass


class MinimumLength:
    def __init__(self, min_new_tokens: int, stop_tokens: list[int]) -> None:
        self._missing = min_new_tokens
        self._stop_tokens = token_array(stop_tokens)

    def apply(self, logits: Floats) -> None:
        if self._missing > 0:
            logits[self._stop_tokens] = -np.inf

    def accept(self, token: int) -> None:
        self._missing -= 1


def preference_edits(request: Submit) -> list[LogitEdit]:
    """The request's penalties and bias, in the order in which they apply."""
    sampling = request.sampling
    edits: list[LogitEdit] = []
    if (penalty := sampling.repetition_penalty) != 1:
        prompt = request.prompt if request.input_embeds is None else []
        if sampling.repeat_last_n < 0:
            edits.append(RepetitionPenalty(penalty, prompt))
        elif sampling.repeat_last_n:
            edits.append(RecentRepetitionPenalty(penalty, prompt, sampling.repeat_last_n))
    if sampling.frequency_penalty or sampling.presence_penalty:
        edits.append(OccurrencePenalty(sampling.frequency_penalty, sampling.presence_penalty))
    if sampling.logit_bias:
        edits.append(Bias(sampling.logit_bias))
    return edits


@shared
def _distinct(tokens: list[int]) -> tuple[frozenset[int], NDArray[np.intp]]:
    distinct = frozenset(tokens)
    return distinct, np.fromiter(distinct, np.intp)


@shared
def _bias_arrays(biases: dict[int, float]) -> tuple[NDArray[np.intp], Floats]:
    with np.errstate(over="ignore"):  # a bias below float32's range is -inf, and bans its token
        return np.fromiter(biases, np.intp), np.array(list(biases.values())).astype(np.float32)
