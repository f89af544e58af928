"""Picks the next token of each job from a block of logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenloom._backends.runner import Floats, Runner
from tokenloom._executor.job import Job
from tokenloom._executor.sampling.logprobs import token_logprob
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.worker import Finish, Output

LENGTH = Finish("length")


def failure(job_id: int, error: RequestError) -> Output:
    return Output(job_id, finish=Finish("abort", message=str(error), status=error.status))


def pick_tokens(runner: Runner, jobs: list[Job], first: int) -> list[Output]:
    """One output for each job, whose rows are the step's outputs from `first` on."""
    return pick_rows(runner, runner.logits(first, len(jobs)), first, jobs, range(len(jobs)))


def pick_rows(
    runner: Runner, logits: Floats, first: int, jobs: list[Job], rows: Sequence[int]
) -> list[Output]:
    """One output for each job, from its row of `logits`, which are the step's outputs from `first` on."""
    draws: list[Any] = []  # tuples in `Draw`'s order, which are several times cheaper to make
    featured = {}
    for row, job in zip(rows, jobs, strict=True):
        draws.append((row, *job.draw, job.length))
        if not job.is_plain:
            featured[row] = job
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
    for row, job, token in zip(rows, jobs, tokens, strict=True):
        job.length += 1
        if picks is not None and not job.is_plain:
            output = picks[row].conclude(token)
            if job.wants_states and output.tokens:
                output.hidden_states = runner.hidden_states(first + row, 1).tobytes()
        elif token < 0:
            output = failure(job.id, no_token(job))
        elif token in job.stop_tokens:
            output = Output(job.id, [token], finish=Finish("stop", matched=token))
        else:
            output = Output(job.id, [token])
        if job.length == job.max_length and output.finish is None:
            output.finish = LENGTH
        outputs.append(output)
    return outputs


class _FeaturedPick:
    """The work around the sampling of one row, for a job that edits its logits or reports on them."""

    def __init__(self, job: Job, logits: Floats, normalizer: float) -> None:
        self._job = job
        self._normalizer = normalizer
        is_edited = bool(job.edits) or job.grammar is not None
        self._raw_logits = logits.copy() if is_edited and job.logprobs is not None else logits
        self._error: RequestError | None = None
        self._logits = logits
        try:
            for edit in job.edits:
                edit.apply(logits)
            if job.grammar is not None and job.is_truncated:
                job.grammar.apply(logits)
        except RequestError as error:
            self._error = error

    def needs_redraw(self, token: int) -> bool:
        """Masks the row if the grammar refuses `token`, which was drawn with no mask.

        A mask costs far more than a check. The sampler is a race, and a legal winner also wins among the
        legal, unless top-k, top-p or min-p cut the field by what else is in it.
        """
        grammar = self._job.grammar
        if grammar is None or self._job.is_truncated or self._error is not None or grammar.admits(token):
            return False
        try:
            grammar.apply(self._logits)
        except RequestError as error:
            self._error = error
        return True

    def conclude(self, token: int) -> Output:
        job = self._job
        if self._error is not None or token < 0:
            return failure(job.id, self._error or no_token(job))
        output = Output(job.id, [token])
        try:
            if job.logprobs is not None:
                output.logprobs = [token_logprob(self._raw_logits, self._normalizer, token, job.logprobs)]
            for edit in job.edits:
                edit.accept(token)
            if job.grammar is not None:
                output.finish = job.grammar.advance(token)
            elif token in job.stop_tokens:
                output.finish = Finish("stop", matched=token)
        except RequestError as error:
            return failure(job.id, error)
        return output


def _prepare(runner: Runner, jobs: dict[int, Job], logits: Floats) -> dict[int, _FeaturedPick]:
    scored = [row for row in jobs if jobs[row].logprobs is not None]
    normalizers = dict(zip(scored, runner.log_normalizers(logits, scored), strict=True)) if scored else {}
    with np.errstate(all="ignore"):  # the sampler reports a row that has overflowed
        return {row: _FeaturedPick(jobs[row], logits[row], normalizers.get(row, 0.0)) for row in jobs}


def no_token(job: Job) -> RequestError:
    if job.edits or job.grammar is not None:
        return RequestError(
            "No token can be picked: the request's penalties, bias, processor and constraints "
            "rule out every token or make a logit infinite."
        )
    return RequestError("The model's logits for this request are not finite.", 500)
