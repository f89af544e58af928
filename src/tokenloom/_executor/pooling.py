"""Runs the steps of an embedding model or a classifier. Every sum here is taken in order, term by term."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from tokenloom._backends.runner import Floats, Runner, Span
from tokenloom._executor.batch import Batch
from tokenloom._executor.sampling.picking import LENGTH, failure
from tokenloom._executor.sequence import SequenceState
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.pooling import Pooling
from tokenloom._protocol.steps import Chunk
from tokenloom._protocol.worker import Output, Submit

if TYPE_CHECKING:
    from tokenloom._models.pooled import LoadedPooler
    from tokenloom._models.sentence_modules import Mode

_SMALLEST_NORM = 1e-12
_NOT_FINITE = RequestError("The model gave a value that is not a finite number for this input.", 500)


class _Totals:
    """One sequence's states so far, reduced. Neither chunks nor a retraction change the result."""

    __slots__ = ("_parts", "next_position", "pooling")

    def __init__(self, pooling: Pooling) -> None:
        self.pooling = pooling
        self.next_position = pooling.start
        self._parts: dict[int, Floats] = {}

    def add(self, states: Floats, modes: "list[Mode]") -> None:
        first = self.next_position
        self.next_position += len(states)
        for index, mode in enumerate(modes):
            rows, earlier = states, self._parts.get(index)
            if mode == "weightedmean":
                rows = states * np.arange(first + 1, self.next_position + 1, dtype=np.float32)[:, None]
            if earlier is not None:
                rows = np.vstack([earlier, rows])
            if mode in ("cls", "lasttoken"):
                self._parts[index] = rows[0 if mode == "cls" else -1].copy()
            else:
                # numpy sums pairwise only along the contiguous axis; across rows it goes in order.
                self._parts[index] = (np.maximum if mode == "max" else np.add).reduce(rows, axis=0)

    def pooled(self, modes: "list[Mode]") -> Floats:
        start, stop = self.pooling.start, self.pooling.stop
        count = stop - start
        divisors = {
            "mean": count,
            "mean_sqrt_len_tokens": math.sqrt(count),
            "weightedmean": count * (start + 1 + stop) / 2,
        }
        parts = [self._parts[index] / np.float32(divisors.get(mode, 1)) for index, mode in enumerate(modes)]
        return np.concatenate(parts, dtype=np.float32)


class Pooler:
    def __init__(self, model: "LoadedPooler") -> None:
        self.model = model
        self._totals: dict[int, _Totals] = {}

    def check(self, request: Submit) -> None:
        pooling, length = request.pooling, len(request.prompt)
        if pooling is None or request.max_new_tokens or request.input_embeds is not None:
            raise RequestError("This model turns tokens into one vector, and does not generate text.")
        if not 0 <= pooling.start < pooling.stop <= length or not 0 <= (pooling.second_segment or 0) < length:
            raise RequestError(f"The positions to pool are outside the input's {length} tokens.")

    def add(self, request: Submit) -> None:
        assert request.pooling is not None
        self._totals[request.id] = _Totals(request.pooling)

    def remove(self, sequence_id: int) -> None:
        del self._totals[sequence_id]

    def run(
        self, runner: Runner, chunks: list[Chunk], sequences: Mapping[int, SequenceState]
    ) -> list[Output]:
        """An output for each sequence whose chunk reached its last token."""
        modes = self.model.modes
        batch = Batch()
        reads: list[tuple[_Totals, int, int]] = []  # with the first of the step's outputs, and their count
        ended: list[int] = []
        for chunk in chunks:
            sequence, totals = sequences[chunk.id], self._totals[chunk.id]
            end = chunk.start + len(chunk.tokens)
            segment = totals.pooling.second_segment if self.model.has_segments else None
            if wanted := range(totals.next_position, min(end, totals.pooling.stop)):
                reads.append((totals, len(batch.wanted_rows), len(wanted)))
            chunk = chunk if self.model.is_causal else Chunk(chunk.id, chunk.tokens, chunk.start, [])
            batch.add(chunk, wanted, sequence.adapter, second_segment=segment)
            if end == sequence.length:
                ended.append(chunk.id)

        runner.forward(batch.spans, batch.wanted_rows)
        with np.errstate(all="ignore"):  # each result is checked instead
            if reads:
                states = runner.hidden_states(0, len(batch.wanted_rows))
                for totals, first, count in reads:
                    totals.add(states[first : first + count], modes)
            if not ended:
                return []
            vectors = self._last_layers(
                np.stack([self._totals[sequence_id].pooled(modes) for sequence_id in ended])
            )
            return [
                self._output(sequence_id, vector) for sequence_id, vector in zip(ended, vectors, strict=True)
            ]

    def _last_layers(self, pooled: Floats) -> Floats:
        layers, count = self.model.layers, len(pooled)
        if layers is None:
            return pooled
        layers.forward([Span([0] * count, 0, [], supplied=pooled)], list(range(count)))
        return layers.hidden_states(0, count)

    def _output(self, sequence_id: int, vector: Floats) -> Output:
        kept = vector[: self._totals[sequence_id].pooling.dimensions].astype(np.float64)
        norm = math.sqrt(np.cumsum(kept * kept)[-1])
        if not math.isfinite(norm):
            return failure(sequence_id, _NOT_FINITE)
        if self.model.normalizes:
            kept /= max(norm, _SMALLEST_NORM)
        return Output(sequence_id, embedding=kept.astype("<f4").tobytes(), finish=LENGTH)
