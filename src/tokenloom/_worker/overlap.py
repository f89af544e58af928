"""Plans and launches each step while the one before it runs, for a runner that queues its work.

A step is committed before its tokens are known, with stand-ins that the device replaces. It is safe to free
and reuse pages meanwhile, because the device runs its work in order.
"""

from time import monotonic

from tokenloom._executor.queued_step import Flight, can_fly
from tokenloom._protocol.config import EngineConfig
from tokenloom._protocol.worker import Output
from tokenloom._scheduler.sequence import Sequence
from tokenloom._worker.stepper import Stepper

# A draft starts from the newest token, so drafting and overlapping take turns.
_STEPS_BETWEEN_DRAFTS = 16
_DRAFTING_PATIENCE = 4  # steps that may gain little in a row, once drafts have paid
_WORTHWHILE_GAIN = 1.125  # tokens for each stream; a guess at what the host's share of a step costs


def may_overlap(config: EngineConfig) -> bool:
    """A draft model must see every step's results before the next."""
    drafts_allow = config.speculative_algorithm in ("NONE", "NGRAM")
    return config.device == "cuda" and drafts_allow and not config.disable_overlap_schedule


class OverlappingStepper(Stepper):
    """`step` returns the outputs of the step before. While a request needs the host, steps do not overlap."""

    _flight: Flight | None = None
    _sequences: dict[int, Sequence]  # of the flight's outputs, since some leave the scheduler before it lands
    _flown = 0  # steps since the last that could draft
    _patience = 0

    @property
    def has_work(self) -> bool:
        return self._flight is not None or super().has_work

    @property
    def under_way(self) -> bool:
        return self._flight is not None or super().under_way

    def catch_up(self) -> None:
        self._ended += self._advance(None)

    def abort(self, request_ids: list[int]) -> None:
        self.catch_up()
        super().abort(request_ids)

    def step(self) -> list[Output]:
        executor = self.executor
        drafts_now = executor.speculator is not None and (
            self._patience or self._flown >= _STEPS_BETWEEN_DRAFTS
        )
        if super().has_work and not drafts_now and can_fly(executor):
            self._flown += 1
            copies, self.last_chunks = self.scheduler.plan(monotonic())
            for source, target in copies:
                executor.runner.copy_page(source, target)
            # There is no chunk while every sequence waits for pages from outside.
            outputs = self._advance(Flight(executor, self.last_chunks) if self.last_chunks else None)
            for output in self.scheduler.expire(monotonic()):
                executor.remove(output.id)
                outputs.append(output)
            return outputs
        if self._flight is not None:
            self.last_chunks = []
            return self._advance(None)
        outputs = super().step()
        has_paid = sum(len(output.tokens) for output in outputs) > _WORTHWHILE_GAIN * len(outputs)
        self._flown, self._patience = 0, _DRAFTING_PATIENCE if has_paid else max(self._patience - 1, 0)
        return outputs

    def _advance(self, launched: Flight | None) -> list[Output]:
        """Land the step in flight, and put in its place the one that has just been planned, if any."""
        scheduler = self.scheduler
        outputs = [] if self._flight is None else self._flight.land(self.executor)
        now = monotonic()
        # Before the commit, which may put these tokens in the prefix cache.
        for output in outputs:
            _replace_stand_in(self._sequences[output.id], output, now)
        ended = {output.id: output.finish for output in outputs if output.finish is not None}

        self._flight = launched
        self._sequences = {}
        if launched is not None:
            launched.drop(ended)
            self._sequences = {output.id: scheduler.sequences[output.id] for output in launched.outputs}
            scheduler.commit(launched.outputs, now)
        for sequence_id, finish in ended.items():
            if sequence_id in scheduler.sequences:
                scheduler.abort(sequence_id, finish, now)
        self.meter.add(outputs, now)
        return outputs


def _replace_stand_in(sequence: Sequence, output: Output, now: float) -> None:
    sequence.tokens[-1] = output.tokens[0] if output.tokens else 0  # as the device does after a failed pick
    if output.cached_tokens is not None:
        sequence.first_output_at = now  # the commit came before the token
    if output.finish is not None:
        output.timings, output.retractions = sequence.timings(now), sequence.retractions
