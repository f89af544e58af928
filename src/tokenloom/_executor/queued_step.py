"""A step that has been queued on the device, and whose tokens the host has not yet seen."""

from collections.abc import Collection
from typing import Any, cast

from tokenloom._backends.logprobs import LogprobQuery, ScoringRunner
from tokenloom._executor.batch import GenerationBatch
from tokenloom._executor.executor import Executor
from tokenloom._executor.sampling.logprobs import gathered_logprob
from tokenloom._executor.sampling.picking import LENGTH, failure, no_token
from tokenloom._executor.sequence import SequenceState
from tokenloom._protocol.steps import Chunk
from tokenloom._protocol.worker import Finish, Output


def can_queue(executor: Executor) -> bool:
    """Whether every open sequence needs nothing from a step but a token of the raw logits, and logprobs."""
    return all(
        (sequence.is_plain or _only_scores(sequence))
        and sequence.readout is None
        and sequence.request.max_new_tokens > 0
        and not sequence.request.prediction
        for sequence in executor.sequences.values()
    )


def _only_scores(sequence: SequenceState) -> bool:
    needs_row = sequence.edits or sequence.grammar is not None or sequence.wants_states
    return not (needs_row or (sequence.logprobs is not None and sequence.logprobs.kept_tokens))


class QueuedStep:
    """Until `finish`, an output's token is a placeholder that only the very next step can read.

    A reply that reaches its length is known to at once, so its output already has that finish.
    """

    def __init__(self, executor: Executor, chunks: list[Chunk]) -> None:
        runner = cast(ScoringRunner, executor.runner)
        self.outputs: list[Output] = []
        batch = GenerationBatch(chunks, executor.sequences, {})
        draws: list[Any] = []  # plain tuples, as in `pick_rows`
        queries = []
        for row, sequence in enumerate(batch.picking):
            if (options := sequence.logprobs) is not None:
                temperature = (options.tempered and sequence.draw[0]) or 1.0
                queries.append(LogprobQuery(row, temperature, options.top, options.token_ids))
            draws.append((row, *sequence.draw, sequence.length))
            sequence.length += 1
            finish = LENGTH if sequence.length == sequence.max_length else None
            self.outputs.append(Output(sequence.id, [~row], finish=finish))
        self._scored_rows = [query.row for query in queries]
        self._result = runner.launch_scored(batch.spans, batch.wanted_rows, draws, queries)

    def drop(self, sequence_ids: Collection[int]) -> None:
        """These turn out to have ended in the step before, so their rows ran for nothing."""
        self.outputs = [output for output in self.outputs if output.id not in sequence_ids]

    def finish(self, executor: Executor) -> list[Output]:
        """Wait for the step, and complete its outputs as `Executor.run` would have made them."""
        (picks, found), speculator = self._result(), executor.speculator
        logprobs = dict(zip(self._scored_rows, found, strict=True))
        for output in self.outputs:
            sequence, row = executor.sequences[output.id], ~output.tokens[0]
            token = picks[row]
            if token < 0:
                output.tokens, output.finish = [], failure(sequence.id, no_token(sequence)).finish
            else:
                output.tokens = [token]
                if sequence.logprobs is not None:
                    output.logprobs = [gathered_logprob(logprobs[row], sequence.logprobs)]
                if speculator is not None:
                    speculator.follow(sequence.id, token)
                if token in sequence.stop_tokens:
                    output.finish = Finish("stop", matched=token)
            if output.finish is not None:
                output.drafts = executor.remove(sequence.id)
        return self.outputs
