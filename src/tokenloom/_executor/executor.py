"""Runs one planned step on a `Runner`."""

from collections.abc import Mapping

from tokenloom._backends.runner import Runner
from tokenloom._executor.audit import Audit, original_request
from tokenloom._executor.batch import GenerationBatch
from tokenloom._executor.drafting.speculator import PageLender, Speculator
from tokenloom._executor.drafting.verification import keep_accepted, pick_accepted
from tokenloom._executor.image_features import ImageReader
from tokenloom._executor.pooling import Pooler
from tokenloom._executor.sampling.grammar_mask import GrammarMask
from tokenloom._executor.sampling.logit_processors import LogitProcessor
from tokenloom._executor.sampling.picking import LENGTH, failure, pick_tokens
from tokenloom._executor.sequence import SequenceState, Suspended
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.steps import PageCopy, Plan
from tokenloom._protocol.worker import DraftCounts, Output, Submit


class Executor:
    def __init__(
        self,
        runner: Runner,
        vocab_size: int,
        processors: Mapping[str, LogitProcessor],
        speculator: Speculator | None = None,
        images: ImageReader | None = None,
        adapters: Mapping[str, int] | None = None,
        pooler: Pooler | None = None,
    ) -> None:
        self._speculator = speculator  # None while nothing is drafted
        self._for_predictions = speculator or Speculator(None)
        self._adapters = {} if adapters is None else adapters  # the runner's number for each digest
        self._runner = runner
        self._vocab_size = vocab_size
        self._pooler = pooler
        self._images = images or ImageReader(None)
        self._processors = processors
        self._sequences: dict[int, SequenceState] = {}

    @property
    def runner(self) -> Runner:
        return self._runner

    @property
    def sequences(self) -> Mapping[int, SequenceState]:
        return self._sequences

    @property
    def speculator(self) -> Speculator | None:
        return self._speculator

    def check(self, request: Submit) -> None:
        """Raise `RequestError` for what only a worker can know. The frontend has checked the rest."""
        if self._pooler is not None:
            self._pooler.check(request)
        self._images.receive(request)
        if request.adapter is not None and request.adapter not in self._adapters:
            raise RequestError("The request's adapter is not loaded.")

    def check_tower(self, request: Submit) -> None:
        """The part of `check` that is repeated after the weights have changed."""
        self._images.check_tower(request)

    def add(self, request: Submit, grammar: GrammarMask | None) -> None:
        sequence = self._sequences[request.id] = SequenceState(
            request, self._vocab_size, self._processors, grammar
        )
        if request.adapter is not None:
            sequence.adapter = self._adapters[request.adapter]
        if request.tiles is not None:
            sequence.embeddings = self._images.features(request)
        if self._pooler is not None:
            self._pooler.add(request)
        if request.audit_start is not None:
            own_grammar = grammar and grammar.copy()  # an audit that is suspended starts again
            original = SequenceState(
                original_request(request), self._vocab_size, self._processors, own_grammar
            )
            sequence.readout = Audit(original, request.prompt)
        if request.prediction:
            self._speculator = self._for_predictions
        if self._speculator is not None:
            self._speculator.add(request, sequence)

    def remove(self, sequence_id: int) -> DraftCounts | None:
        """Forget a sequence that has ended. `run` does so for those that end in it."""
        del self._sequences[sequence_id]
        if self._pooler is not None:
            self._pooler.remove(sequence_id)
        if self._speculator is None:
            return None
        counts = self._speculator.remove(sequence_id)
        if self._speculator.is_idle:
            self._speculator = None
        return counts

    def suspend(self, sequence_id: int) -> Suspended:
        """Remove a sequence that another executor will `resume`."""
        sequence = self._sequences[sequence_id]
        return Suspended(sequence.request, sequence.grammar, sequence.edits, self.remove(sequence_id))

    def resume(self, suspended: Suspended, reply: list[int]) -> None:
        """Add a sequence whose reply has begun, in another executor or on another worker.

        A prompt's readout starts again, unless it has gone out with the reply's first token.
        """
        self.add(suspended.request, suspended.grammar)
        if not reply:
            return
        sequence = self._sequences[suspended.request.id]
        if suspended.edits is not None:
            sequence.edits = suspended.edits
        else:
            for edit in sequence.edits:
                for token in reply:
                    edit.accept(token)
        sequence.length, sequence.readout = sequence.length + len(reply), None
        if self._speculator is not None:
            self._speculator.resume(sequence.id, reply, suspended.drafts)

    def release_kv(self) -> None:
        """No page may be in use or cached."""
        self._runner.release_kv()
        if self._speculator is not None:
            self._speculator.release_kv()

    def flush(self) -> None:
        """Forget the earlier replies that drafts are drawn from."""
        if self._speculator is not None:
            self._speculator.flush()

    def run(self, plan: Plan, lender: PageLender) -> list[Output]:
        """Returns an output for each sequence that failed or whose chunk reached its last known token."""
        runner, speculator, chunks = self._runner, self._speculator, plan.chunks
        if plan.copies:
            self.copy_pages(plan.copies)
        if not chunks:
            return []
        if self._pooler is not None:
            pooled = self._pooler.run(runner, chunks, self._sequences)
            for output in pooled:
                self.remove(output.id)
            return pooled

        checks = {} if speculator is None else speculator.propose(chunks, runner, lender)
        batch = GenerationBatch(chunks, self._sequences, checks)
        runner.forward(batch.spans, batch.wanted_rows)
        if checks:
            outputs = pick_accepted(runner, batch.picking, checks)
        else:
            outputs = pick_tokens(runner, batch.picking, 0)
        for sequence, output_offset, end in batch.readouts:
            if read_out := self._read_out(sequence, output_offset, end):
                outputs.append(read_out)
        if checks:
            keep_accepted(runner, outputs, checks, batch.first_rows)
        if speculator is not None:
            speculator.observe(chunks, batch.first_rows, checks, outputs)
        for output in outputs:
            if output.finish is not None:
                output.drafts = self.remove(output.id)
        return outputs

    def copy_pages(self, copies: list[PageCopy]) -> None:
        for source, target in copies:
            self._runner.copy_page(source, target)
            if self._speculator is not None:
                self._speculator.copy_page(source, target)

    def forget_pages(self, pages: list[int]) -> None:
        """These pages of the full group have been filled from outside."""
        if self._speculator is not None:
            self._speculator.forget_pages(pages)

    def _read_out(self, sequence: SequenceState, output_offset: int, end: int) -> Output | None:
        """Finish a `ReadoutChunk`."""
        readout = sequence.readout
        if readout is not None:
            try:
                readout.read(self._runner, output_offset, end)
            except RequestError as error:
                return failure(sequence.id, error)
        if end < sequence.length:
            return None
        last_row = end - 1 + output_offset
        if end < sequence.max_length:
            [output] = pick_tokens(self._runner, [sequence], last_row)
        else:
            output = Output(sequence.id, finish=LENGTH)
            if sequence.wants_states:
                output.hidden_states = self._runner.hidden_states(last_row, 1).tobytes()
        if readout is not None:
            readout.fill(output)
            sequence.readout = None
        return output
