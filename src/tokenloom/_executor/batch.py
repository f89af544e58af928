"""Lays a step out as rows: the spans that a runner computes, and the rows whose results are wanted."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenloom._backends.runner import Span
from tokenloom._executor.drafting.verification import DraftCheck
from tokenloom._executor.prompt_extras import SpanInputs
from tokenloom._executor.sequence import SequenceState
from tokenloom._protocol.steps import Chunk


class Batch:
    """The arguments of `Runner.forward`. The step's outputs are the wanted rows, in order."""

    __slots__ = ("row_count", "spans", "wanted_rows")

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.wanted_rows: list[int] = []
        self.row_count = 0

    def add(
        self,
        chunk: Chunk,
        wanted: range,
        adapter: int = 0,
        inputs: SpanInputs | None = None,
        second_segment: int | None = None,
    ) -> None:
        """`wanted` are positions in the chunk's sequence. The other arguments are those of a `Span`."""
        offset = self.row_count - chunk.start
        self.wanted_rows += range(wanted.start + offset, wanted.stop + offset)
        # A runner takes a plain tuple in `Span`'s order, which is several times cheaper to make.
        span: Any
        rest = adapter, second_segment, chunk.groups
        if inputs is None:
            span = (chunk.tokens, chunk.start, chunk.pages, None, None, *rest)
        else:
            tokens, embeds, supplied, *of_images = inputs
            span = (tokens, chunk.start, chunk.pages, embeds, supplied, *rest, *of_images)
        self.spans.append(span)
        self.row_count += len(chunk.tokens)


class ReadoutChunk(NamedTuple):
    """A chunk of a prompt that is reported on or has no reply."""

    sequence: SequenceState
    output_offset: int  # position p is the step's output `p + output_offset`
    end: int  # the position after the chunk


class GenerationBatch(Batch):
    """A step of a model that generates.

    Its outputs are those of `picking`, which has one for each sequence or for each node of its draft, and
    then those of `readouts`. So the rows that are sampled share one pass over the output weights.
    """

    __slots__ = ("first_rows", "picking", "readouts")

    def __init__(
        self, chunks: list[Chunk], sequences: Mapping[int, SequenceState], checks: Mapping[int, DraftCheck]
    ) -> None:
        self.spans, self.wanted_rows, self.row_count = [], [], 0
        self.first_rows: dict[int, int] = {}  # by sequence
        self.picking: list[SequenceState] = []
        self.readouts: list[ReadoutChunk] = []
        spans: list[Any] = self.spans
        last = []
        for chunk in chunks:
            id, tokens, start = chunk.id, chunk.tokens, chunk.start
            sequence, count = sequences[id], len(tokens)
            end = start + count
            if sequence.readout is not None or end == sequence.max_length:
                last.append(chunk)
                continue
            self.first_rows[id] = row = self.row_count
            if id in checks:
                for path, wanted in checks[id].paths:
                    self._add_with_embeddings(sequence, path, wanted)
            elif sequence.embeddings is not None or end < sequence.length:
                self._add_with_embeddings(sequence, chunk, range(sequence.length - 1, end))
                if end < sequence.length:
                    continue
            else:  # `add`, written out for what nearly every sequence does in nearly every step
                if chunk.groups is None:
                    spans.append((tokens, start, chunk.pages, None, None, sequence.adapter))
                else:
                    spans.append(
                        (tokens, start, chunk.pages, None, None, sequence.adapter, None, chunk.groups)
                    )
                self.row_count = row = row + count
                self.wanted_rows.append(row - 1)
            self.picking.append(sequence)
        for chunk in last:
            sequence, end = sequences[chunk.id], chunk.start + len(chunk.tokens)
            first = end - 1 if sequence.readout is None else min(sequence.readout.next_position, end)
            self.first_rows[chunk.id] = self.row_count
            self.readouts.append(ReadoutChunk(sequence, len(self.wanted_rows) - first, end))
            self._add_with_embeddings(sequence, chunk, range(first, end))

    def _add_with_embeddings(self, sequence: SequenceState, chunk: Chunk, wanted: range) -> None:
        embeddings = sequence.embeddings
        inputs = None if embeddings is None else embeddings.inputs(chunk.tokens, chunk.start)
        self.add(chunk, wanted, sequence.adapter, inputs)
