"""Turns one sequence's outputs into the deltas that its caller sees."""

import sys
from array import array
from collections.abc import Callable, Sequence

from tokenloom._checkpoints.tokenizer import Tokenizer
from tokenloom._frontend.replies.detokenizer import Detokenizer
from tokenloom._frontend.replies.stop_strings import StopStrings
from tokenloom._frontend.requests.validation import Plan
from tokenloom._protocol.generation import Delta, VersionSpan
from tokenloom._protocol.pairing import Fetched
from tokenloom._protocol.prediction import PredictionCounts
from tokenloom._protocol.worker import Finish, Output


class ReplyBuilder:
    """A worker knows no text, so it runs on past a stop string until it is aborted.

    Everything after the token that completed the match is cut here, so a result never depends on timing.
    """

    def __init__(self, plan: Plan, index: int, rid: str, tokenizer: Tokenizer, hidden_size: int) -> None:
        params = plan.request.sampling
        self.rid = rid
        self.tokens: list[int] = []
        self.stopped: Finish | None = None  # set at a stop string
        self.on_success: Callable[[list[int]], None] | None = None  # is given the reply's tokens
        self._index = index
        self._seed = plan.seed
        self._prompt = plan.submit.prompt
        self._cached_tokens = 0
        self._fetched: Fetched | None = None
        self._version: str | None = None
        self._spans: list[VersionSpan] = []
        self._min_new_tokens = params.min_new_tokens
        self._show_stop_token = params.no_stop_trim
        self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens)
        automaton = plan.options.stop_automaton
        self._stops = StopStrings(automaton, params.no_stop_trim) if automaton else None
        self._prediction = plan.submit.prediction
        self._predicted = 0
        wanted = plan.request.hidden_states
        self._states = _HiddenStates(hidden_size, last_only=wanted == "last") if wanted else None

    def advance(self, output: Output, weight_version: str, dp_rank: int | None = None) -> Delta:
        if weight_version != self._version and output.tokens and self.stopped is None:
            self._end_span()
            self._version = weight_version
        if output.cached_tokens is not None:
            self._cached_tokens, self._fetched = output.cached_tokens, output.fetched
        delta = Delta(
            index=self._index,
            rid=self.rid,
            seed=self._seed,
            prompt_ids=self._prompt,
            cached_tokens=self._cached_tokens,
            fetched=self._fetched,
            weight_version=self._version or weight_version,
            dp_rank=dp_rank,
            tokens=output.tokens if self.stopped is None else [],
        )
        if self.stopped is None:
            self._take_tokens(output, delta)
        if output.finish is not None:
            self._finish(output, delta)
        return delta

    def _take_tokens(self, output: Output, delta: Delta) -> None:
        visible = tokens = output.tokens
        if output.finish and tokens and output.finish.matched == tokens[-1] and not self._show_stop_token:
            visible = tokens[:-1]
        if self._stops is None:
            for token in visible:
                delta.text += self._detokenizer.add(token)
        else:
            for count, token in enumerate(visible, 1):
                may_stop = len(self.tokens) + count >= self._min_new_tokens
                delta.text += self._stops.add(self._detokenizer.add(token), may_stop)
                if self._stops.matched is not None:
                    self.stopped = Finish("stop", matched=self._stops.matched)
                    delta.tokens = tokens[:count]
                    break
        self.tokens += delta.tokens
        if output.predicted:
            self._predicted += sum(index < len(delta.tokens) for index in output.predicted)
        if output.logprobs is not None:
            delta.logprobs = output.logprobs[: len(delta.tokens)]
        delta.prompt_logprobs = output.prompt_logprobs
        if self._states and output.hidden_states:
            delta.hidden_states = self._states.add(output.hidden_states, len(tokens) - len(delta.tokens))

    def _end_span(self) -> None:
        if self._version is not None:
            start = self._spans[-1].end if self._spans else 0
            self._spans.append(VersionSpan(self._version, start, len(self.tokens)))

    def _finish(self, output: Output, delta: Delta) -> None:
        self._end_span()
        delta.weight_versions = self._spans
        delta.finish = finish = self.stopped or output.finish
        delta.embedding = output.embedding
        delta.timings = output.timings
        delta.retractions = output.retractions
        delta.drafts = output.drafts
        if self._prediction is not None:
            delta.prediction = PredictionCounts(self._predicted, len(self._prediction) - self._predicted)
        if self._stops:
            delta.text += self._stops.flush()
        if self._states and self._states.last_row:
            delta.hidden_states = [self._states.last_row]
        if self.on_success and finish and finish.type != "abort":
            self.on_success(self.tokens)


class _HiddenStates:
    def __init__(self, width: int, last_only: bool) -> None:
        self._width = width
        self._last_only = last_only
        self.last_row: list[float] | None = None  # kept back until the reply ends

    def add(self, data: bytes, rows_to_cut: int) -> list[Sequence[float]] | None:
        values = array("f", data)
        if sys.byteorder == "big":
            values.byteswap()
        starts = range(0, len(values) - rows_to_cut * self._width, self._width)
        if not self._last_only:
            return [values[start : start + self._width] for start in starts]  # an eighth of a list's memory
        if starts:
            self.last_row = values[starts[-1] : starts[-1] + self._width].tolist()
        return None
