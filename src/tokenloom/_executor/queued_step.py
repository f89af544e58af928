"""A step that has been queued on the device, and whose tokens the host has not yet seen."""

from collections.abc import Collection
from typing import Any, cast

from tokenloom._backends.runner import QueueingRunner
from tokenloom._executor.batch import GenerationBatch
from tokenloom._executor.executor import Executor
from tokenloom._executor.sampling.picking import LENGTH, failure, no_token
from tokenloom._protocol.steps import Chunk
from tokenloom._protocol.worker import Finish, Output


def can_queue(executor: Executor) -> bool:
    """Whether every open sequence needs nothing from a step but a token drawn from the raw logits."""
    return all(
        sequence.is_plain and sequence.readout is None and sequence.request.max_new_tokens > 0
        for sequence in executor.sequences.values()
    )


class QueuedStep:
    """Until `finish`, an output's token is a placeholder that only the very next step can read.

    A reply that reaches its length is known to at once, so its output already has that finish.
    """

    def __init__(self, executor: Executor, chunks: list[Chunk]) -> None:
        runner = cast(QueueingRunner, executor.runner)
        self.outputs: list[Output] = []
        batch = GenerationBatch(chunks, executor.sequences, {})
        draws: list[Any] = []  # plain tuples, as in `pick_rows`
        for row, sequence in enumerate(batch.picking):
            draws.append((row, *sequence.draw, sequence.length))
            sequence.length += 1
            finish = LENGTH if sequence.length == sequence.max_length else None
            self.outputs.append(Output(sequence.id, [~row], finish=finish))
        self._picks = runner.launch(batch.spans, batch.wanted_rows, draws)

    def drop(self, sequence_ids: Collection[int]) -> None:
        """These turn out to have ended in the step before, so their rows ran for nothing."""
        self.outputs = [output for output in self.outputs if output.id not in sequence_ids]

    def finish(self, executor: Executor) -> list[Output]:
        """Wait for the step, and complete its outputs as `Executor.run` would have made them."""
        picks, speculator = self._picks(), executor.speculator
        for output in self.outputs:
            sequence, token = executor.sequences[output.id], picks[~output.tokens[0]]
            if token < 0:
                output.tokens, output.finish = [], failure(sequence.id, no_token(sequence)).finish
            else:
                output.tokens = [token]
                if speculator is not None:
                    speculator.follow(sequence.id, token)
                if token in sequence.stop_tokens:
                    output.finish = Finish("stop", matched=token)
            if output.finish is not None:
                output.drafts = executor.remove(sequence.id)
        return self.outputs
