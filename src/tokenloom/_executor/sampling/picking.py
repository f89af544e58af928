"""Picks the next token of each sequence from a block of logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenloom._backends.runner import MAX_LOGIT_ROWS, Floats, Runner
from tokenloom._executor.sampling.logprobs import kept_logprob, score_rows, tempered_logprob, token_logprob
from tokenloom._executor.sequence import SequenceState
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Finish, LogprobOptions, Output, TokenLogprob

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
        _score_unedited(runner, logits, picks, rows, tokens)

    outputs = []
    for index, sequence in enumerate(sequences):
        token = tokens[index]
        sequence.length += 1
        if picks is not None and not sequence.is_plain:
            output = picks[rows[index]].conclude(runner, token)
            if sequence.wants_states and output.tokens:
                output.hidden_states = runner.hidden_states(first + rows[index], 1).tobytes()
        elif token < 0:
            output = failure(sequence.id, no_token(sequence))
        elif token in sequence.stop_tokens:
            output = Output(sequence.id, [token], finish=Finish("stop", matched=token))
        else:
            output = Output(sequence.id, [token])
        if sequence.length == sequence.max_length and output.finish is None:
            is_undecided = sequence.grammar is not None and sequence.grammar.is_remote  # it may be complete
            output.finish = None if is_undecided else LENGTH
        outputs.append(output)
    return outputs


class _FeaturedPick:
    """The work around the sampling of one row, for a sequence that edits its logits or reports on them."""

    def __init__(self, sequence: SequenceState, logits: Floats, row: int, normalizer: float | None) -> None:
        """`normalizer` is given if raw logprobs are wanted of a row that is edited."""
        self.sequence = sequence
        self.logprob: TokenLogprob | None = None
        self.reads_row = _is_edited(sequence) or _reports_kept(sequence)  # else it may stay on its device
        self._finish: Finish | None = None  # of a reply that ends with no token
        self._is_masked = False
        if not self.reads_row:
            return
        self._logits = logits[row]
        self._raw = None if normalizer is None else (self._logits.copy(), normalizer)
        grammar = sequence.grammar
        if grammar is not None and (ending := grammar.ending()):
            self._finish = ending
            return
        try:
            for edit in sequence.edits:
                edit.apply(self._logits)
            if grammar is not None and (sequence.is_truncated or _is_tempered(sequence)):
                self._is_masked = True
                grammar.apply(self._logits)
        except RequestError as error:
            self._finish = failure(sequence.id, error).finish

    def needs_redraw(self, token: int) -> bool:
        """Masks the row if the grammar refuses `token`, which was drawn with no mask.

        A mask costs far more than a check. The sampler takes the best of noisy scores, so a legal pick is
        also the best of the legal tokens, unless top-k, top-p or min-p make it depend on the others.
        """
        grammar = self.sequence.grammar
        if grammar is None or self._is_masked or self._finish is not None or grammar.admits(token):
            return False
        try:
            grammar.apply(self._logits)
        except RequestError as error:
            self._finish = failure(self.sequence.id, error).finish
        return True

    def conclude(self, runner: Runner, token: int) -> Output:
        sequence = self.sequence
        if self._finish is not None:
            return Output(sequence.id, finish=self._finish)
        if token < 0:
            return failure(sequence.id, no_token(sequence))
        output = Output(sequence.id, [token])
        try:
            if sequence.logprobs is not None:
                output.logprobs = [self.logprob or self._score(runner, token, sequence.logprobs)]
            for edit in sequence.edits:
                edit.accept(token)
            if sequence.grammar is not None:
                output.finish = sequence.grammar.advance(token)
            elif token in sequence.stop_tokens:
                output.finish = Finish("stop", matched=token)
        except RequestError as error:
            return failure(sequence.id, error)
        return output

    def _score(self, runner: Runner, token: int, options: LogprobOptions) -> TokenLogprob:
        if self._raw is not None:
            return token_logprob(*self._raw, token, options)
        if _reports_kept(self.sequence):
            return kept_logprob(runner, self._logits, self.sequence.draw[:4], token, options)
        return tempered_logprob(runner, self._logits, _divisor(self.sequence), token, options)


def _is_edited(sequence: SequenceState) -> bool:
    return bool(sequence.edits) or sequence.grammar is not None


def _is_tempered(sequence: SequenceState) -> bool:
    """Whether its logprobs are of what the sampler sees, rather than of the raw logits."""
    options = sequence.logprobs
    return options is not None and (options.tempered or options.kept_tokens)


def _reports_kept(sequence: SequenceState) -> bool:
    options = sequence.logprobs
    return options is not None and options.kept_tokens and (sequence.is_truncated or sequence.draw[0] == 0)


def _divisor(sequence: SequenceState) -> float:
    return (_is_tempered(sequence) and sequence.draw[0]) or 1.0


def _prepare(runner: Runner, sequences: dict[int, SequenceState], logits: Floats) -> dict[int, _FeaturedPick]:
    raw = [
        row
        for row, sequence in sequences.items()
        if sequence.logprobs is not None and _is_edited(sequence) and not _is_tempered(sequence)
    ]
    normalizers = dict(zip(raw, runner.log_normalizers(logits, raw), strict=True)) if raw else {}
    with np.errstate(all="ignore"):  # the sampler reports a row that has overflowed
        return {row: _FeaturedPick(sequences[row], logits, row, normalizers.get(row)) for row in sequences}


def _score_unedited(
    runner: Runner, logits: Floats, picks: dict[int, _FeaturedPick], rows: Sequence[int], tokens: list[int]
) -> None:
    """All in one call. A row from which a token was picked is finite, so this cannot fail."""
    wanted = [
        (row, token, options, _divisor(pick.sequence))
        for row, token in zip(rows, tokens, strict=True)
        if token >= 0
        and (pick := picks.get(row))
        and not pick.reads_row
        and (options := pick.sequence.logprobs)
    ]
    if wanted:
        scored, *columns = zip(*wanted, strict=True)
        for row, entry in zip(scored, score_rows(runner, logits, list(scored), *columns), strict=True):
            picks[row].logprob = entry


def no_token(sequence: SequenceState) -> RequestError:
    if sequence.edits or sequence.grammar is not None:
        return RequestError(
            "No token can be picked: the request's penalties, bias, processor and constraints "
            "rule out every token or make a logit infinite."
        )
    return RequestError("The model's logits for this request are not finite.", 500)
