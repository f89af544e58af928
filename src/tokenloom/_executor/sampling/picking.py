"""Picks the next token of each sequence from a block of logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenloom._backends.runner import MAX_LOGIT_ROWS, Floats, Runner
from tokenloom._executor.sampling.logprobs import token_logprob
from tokenloom._executor.sequence import SequenceState
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Finish, Output

LENGTH = Finish("length")


def failure(sequence_id: int, error: RequestError) -> Output:
    return Output(sequence_id, finish=Finish("abort", message=str(error), status=error.status))


def pick_tokens(runner: Runner, sequences: list[SequenceState], first: int) -> list[Output]:
    """One output for each sequence, whose rows are the step's outputs from `first` on."""
    count = len(sequences)
    if count > MAX_LOGIT_ROWS:
        outputs = []
        for index in range(0, count, MAX_LOGIT_ROWS):
            outputs += pick_tokens(runner, sequences[index : index + MAX_LOGIT_ROWS], first + index)
        return outputs
    return pick_rows(runner, runner.logits(first, count), first, sequences, [*range(count)]) if count else []


def pick_rows(
    runner: Runner, logits: Floats, first: int, sequences: list[SequenceState], rows: Sequence[int]
) -> list[Output]:
    """One output for each sequence, from its row of `logits`: the step's outputs from `first` on."""
    draws: list[Any] = []  # tuples in `Draw`'s order, which are several times cheaper to make
    featured = {}
    for index, sequence in enumerate(sequences):  # cheaper to begin than a strict `zip`
        draws.append((rows[index], *sequence.draw, sequence.length))
        if not sequence.is_plain:
            featured[rows[index]] = sequence
    picks = _prepare(runner, featured, logits) if featured else None
    tokens = runner.sample(logits, draws)
    if picks is not None:
        # One call for all the rows whose pick a grammar has just refused.
        again = [
            index for index, row in enumerate(rows) if row in picks and picks[row].needs_redraw(tokens[index])
        ]
        if again:
            for index, token in zip(again, runner.sample(logits, [draws[i] for i in again]), strict=True):
                tokens[index] = token

    outputs = []
    for index, sequence in enumerate(sequences):
        token = tokens[index]
        sequence.length += 1
        if picks is not None and not sequence.is_plain:
            output = picks[rows[index]].conclude(token)
            if sequence.wants_states and output.tokens:
                output.hidden_states = runner.hidden_states(first + rows[index], 1).tobytes()
        elif token < 0:
            output = failure(sequence.id, no_token(sequence))
        elif token in sequence.stop_tokens:
            output = Output(sequence.id, [token], finish=Finish("stop", matched=token))
        else:
            output = Output(sequence.id, [token])
        if sequence.length == sequence.max_length and output.finish is None:
            output.finish = LENGTH
        outputs.append(output)
    return outputs


class _FeaturedPick:
    """The work around the sampling of one row, for a sequence that edits its logits or reports on them."""

    def __init__(self, sequence: SequenceState, logits: Floats, normalizer: float) -> None:
        self._sequence = sequence
        self._normalizer = normalizer
        is_edited = bool(sequence.edits) or sequence.grammar is not None
        self._raw_logits = logits.copy() if is_edited and sequence.logprobs is not None else logits
        self._error: RequestError | None = None
        self._logits = logits
        try:
            for edit in sequence.edits:
                edit.apply(logits)
            if sequence.grammar is not None and sequence.is_truncated:
                sequence.grammar.apply(logits)
        except RequestError as error:
            self._error = error

    def needs_redraw(self, token: int) -> bool:
        """Masks the row if the grammar refuses `token`, which was drawn with no mask.

        A mask costs far more than a check. The sampler takes the best of noisy scores, so a legal pick is
        also the best of the legal tokens, unless top-k, top-p or min-p make it depend on the others.
        """
        grammar = self._sequence.grammar
        if grammar is None or self._sequence.is_truncated or self._error is not None or grammar.admits(token):
            return False
        try:
            grammar.apply(self._logits)
        except RequestError as error:
            self._error = error
        return True

    def conclude(self, token: int) -> Output:
        sequence = self._sequence
        if self._error is not None or token < 0:
            return failure(sequence.id, self._error or no_token(sequence))
        output = Output(sequence.id, [token])
        try:
            if sequence.logprobs is not None:
                output.logprobs = [
                    token_logprob(self._raw_logits, self._normalizer, token, sequence.logprobs)
                ]
            for edit in sequence.edits:
                edit.accept(token)
            if sequence.grammar is not None:
                output.finish = sequence.grammar.advance(token)
            elif token in sequence.stop_tokens:
                output.finish = Finish("stop", matched=token)
        except RequestError as error:
            return failure(sequence.id, error)
        return output


def _prepare(runner: Runner, sequences: dict[int, SequenceState], logits: Floats) -> dict[int, _FeaturedPick]:
    scored = [row for row in sequences if sequences[row].logprobs is not None]
    normalizers = dict(zip(scored, runner.log_normalizers(logits, scored), strict=True)) if scored else {}
    with np.errstate(all="ignore"):  # the sampler reports a row that has overflowed
        return {
            row: _FeaturedPick(sequences[row], logits[row], normalizers.get(row, 0.0)) for row in sequences
        }


def no_token(sequence: SequenceState) -> RequestError:
    if sequence.edits or sequence.grammar is not None:
        return RequestError(
            "No token can be picked: the request's penalties, bias, processor and constraints "
            "rule out every token or make a logit infinite."
        )
    return RequestError("The model's logits for this request are not finite.", 500)
