"""What a request may add to the reading of its prompt: embeddings in, logprobs and states out."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.runner import Floats, Runner
from tokenloom._executor.sampling.logprobs import PromptScorer
from tokenloom._protocol.worker import Output, Submit


class SpanInputs(NamedTuple):
    """The fields of a chunk's `Span` that embeddings or images decide."""

    tokens: list[int]
    embeds: Floats | None = None
    supplied: Floats | None = None
    rope_positions: NDArray[np.int32] | None = None
    rope_shift: int = 0
    mutual_rows: int = 0


class SuppliedEmbeddings:
    """Kept for the request's whole life, since a retraction reads the prompt again."""

    def __init__(self, data: bytes, prompt_length: int) -> None:
        self._rows: Floats = np.frombuffer(data, "<f4").reshape(prompt_length, -1).astype(np.float32)

    def inputs(self, tokens: list[int], start: int) -> SpanInputs:
        rows = self._rows[start : start + len(tokens)]
        if not len(rows):
            return SpanInputs(tokens)
        # The scheduler's tokens for these positions are cache keys, not ids.
        return SpanInputs([0] * len(rows) + tokens[len(rows) :], rows)


class Readout(Protocol):
    """Gathers results from the prompt's positions before its last, for the request's first output."""

    @property
    def next_position(self) -> int:
        """The first position whose result is still wanted; at most the prompt's last."""

    def read(self, runner: Runner, output_offset: int, end: int) -> None:
        """Take the positions before `end`. Position p is the step's output `p + output_offset`."""

    def fill(self, output: Output) -> None: ...


class PromptReadout:
    """The `Readout` of logprobs and hidden states."""

    def __init__(self, scorer: PromptScorer | None, wants_states: bool, prompt_length: int) -> None:
        self._scorer = scorer
        self._states: list[bytes] | None = [] if wants_states else None
        self._state_count = 0
        self._last = prompt_length - 1

    @classmethod
    def of(cls, request: Submit) -> Readout | None:
        options, scorer = request.logprobs, None
        if options is not None and options.prompt_start is not None:
            scorer = PromptScorer(request.prompt, options.prompt_start, options)
        wants_states = request.hidden_states == "all"
        return cls(scorer, wants_states, len(request.prompt)) if scorer or wants_states else None

    @property
    def next_position(self) -> int:
        if self._states is not None:
            return self._state_count
        assert self._scorer is not None
        return min(self._scorer.next_position, self._last)

    def read(self, runner: Runner, output_offset: int, end: int) -> None:
        count = min(end, self._last) - self._state_count
        if self._states is not None and count > 0:
            self._states.append(runner.hidden_states(self._state_count + output_offset, count).tobytes())
            self._state_count += count
        if self._scorer is not None:
            self._scorer.read(runner, output_offset, end)

    def fill(self, output: Output) -> None:
        if self._scorer is not None:
            output.prompt_logprobs = self._scorer.entries
        if self._states is not None:
            output.hidden_states = b"".join([*self._states, output.hidden_states or b""])
