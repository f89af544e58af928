"""Plans and launches each step while the one before it runs, for a runner that queues its work.

A step is committed before its tokens are known, with placeholders that the device replaces. It is safe to
free and reuse pages meanwhile, because the device runs its work in order.
"""

from time import monotonic

from tokenloom._executor.queued_step import QueuedStep, can_queue
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.drafting import drafter_needs
from tokenloom._protocol.worker import Output
from tokenloom._scheduler.sequence import Sequence
from tokenloom._scheduler.step_times import Work
from tokenloom._worker.stepping.stepper import Stepper

# A draft starts from the newest token, so drafting and overlapping take turns.
_STEPS_BETWEEN_DRAFTS = 16
_POOR_DRAFT_STEPS = 4  # steps that may gain little in a row, once drafts have paid
_WORTHWHILE_GAIN = 1.125  # tokens for each sequence; a guess at what the host's share of a step costs


def may_overlap(config: EngineConfig) -> bool:
    return (
        config.device == "cuda" and drafter_needs(config).may_overlap and not config.disable_overlap_schedule
    )


class OverlappingStepper(Stepper):
    """`step` returns the outputs of the step before. While a request needs the host, steps do not overlap."""

    _queued: QueuedStep | None = None
    _sequences: dict[int, Sequence]  # of the queued step, since some leave the scheduler before it finishes
    _work: Work  # likewise
    _began = 0.0  # when the device could begin it
    _queued_count = 0  # steps since the last that could draft
    _drafting_steps_left = 0

    @property
    def has_work(self) -> bool:
        return self._queued is not None or super().has_work

    @property
    def under_way(self) -> bool:
        return self._queued is not None or super().under_way

    def catch_up(self) -> None:
        self._ended += self._advance(None)

    def abort(self, sequence_ids: list[int]) -> None:
        self.catch_up()
        super().abort(sequence_ids)

    def step(self) -> list[Output]:
        executor = self.executor
        drafts_now = executor.speculator is not None and (
            self._drafting_steps_left or self._queued_count >= _STEPS_BETWEEN_DRAFTS
        )
        if super().has_work and not drafts_now and can_queue(executor):
            self._queued_count += 1
            plan = self.scheduler.plan(monotonic())
            self.last_chunks = plan.chunks
            executor.copy_pages(plan.copies)
            # There is no chunk while every sequence waits for pages from outside.
            outputs = self._advance(QueuedStep(executor, plan.chunks) if plan.chunks else None)
            for output in self.scheduler.expire(monotonic()):
                executor.remove(output.id)
                outputs.append(output)
            return outputs
        if self._queued is not None:
            self.last_chunks = []
            return self._advance(None)
        outputs = super().step()
        has_paid = sum(len(output.tokens) for output in outputs) > _WORTHWHILE_GAIN * len(outputs)
        self._queued_count, self._drafting_steps_left = (
            0,
            _POOR_DRAFT_STEPS if has_paid else max(self._drafting_steps_left - 1, 0),
        )
        return outputs

    def _advance(self, launched: QueuedStep | None) -> list[Output]:
        """Finish the queued step, and put in its place the one that has just been planned, if any."""
        scheduler = self.scheduler
        outputs = [] if self._queued is None else self._queued.finish(self.executor)
        now = monotonic()
        if self._queued is not None:
            scheduler.record_time(self._work, now - self._began, outputs)
        self._work, self._began = scheduler.work, now
        # Before the commit, which may put these tokens in the prefix cache.
        for output in outputs:
            _replace_placeholder(self._sequences[output.id], output, now)
        ended = {output.id: output.finish for output in outputs if output.finish is not None}

        self._queued = launched
        self._sequences = {}
        if launched is not None:
            launched.drop(ended)
            self._sequences = {output.id: scheduler.sequences[output.id] for output in launched.outputs}
            scheduler.commit(launched.outputs, now)
        for sequence_id, finish in ended.items():
            if sequence_id in scheduler.sequences:
                scheduler.abort(sequence_id, finish, now)
        self.throughput.add(outputs, now)
        return outputs


def _replace_placeholder(sequence: Sequence, output: Output, now: float) -> None:
    sequence.tokens[-1] = output.tokens[0] if output.tokens else 0  # as the device does after a failed pick
    if output.cached_tokens is not None:
        sequence.first_output_at = now  # the commit came before the token
    if output.finish is not None:
        output.timings, output.retractions = sequence.timings(now), sequence.retractions
