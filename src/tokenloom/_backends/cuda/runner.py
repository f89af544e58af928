"""A loaded model on the device. Only the methods that return results wait for it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
from torch import Tensor

from tokenloom._backends.cuda.adapters import Adapter, adapted_rows, load_adapter
from tokenloom._backends.cuda.device import Device
from tokenloom._backends.cuda.graphs import StepGraphs
from tokenloom._backends.cuda.kernels import sampling
from tokenloom._backends.cuda.kernels.product import product
from tokenloom._backends.cuda.kernels.recurrent import replay
from tokenloom._backends.cuda.kernels.rows import copy_rows, feed
from tokenloom._backends.cuda.logits import DeviceLogits, gather_logprobs
from tokenloom._backends.cuda.pool import Pool, check_range
from tokenloom._backends.cuda.program import Program, Step
from tokenloom._backends.cuda.states import Drafts, Pass, States, lay_out, passes_of
from tokenloom._backends.cuda.step import StepLayout, StepTable
from tokenloom._backends.logprobs import LogprobQuery, Logprobs
from tokenloom._backends.runner import MAX_LOGIT_ROWS, Draw, LowRank, Span
from tokenloom._graph.ops import Supplied
from tokenloom._graph.weights import Floats
from tokenloom._protocol.cache_groups import GroupPages

_COMPILED_ROWS = (1, 64, 128, 256, 512, 1024, 4096)  # these reach every tile that a large model uses
_LEAST_KEPT_ROWS = 16


class CudaRunner:
    def __init__(self, device: Device, program: Program, page_count: int, graph_rows: int) -> None:
        self.device = device
        self._program, self._page_count = program, page_count
        self._graph_rows = graph_rows if program.keeps_kv else 0
        self._adapters: dict[int, Adapter] = {}
        self._timings: defaultdict[str, float] | None = None
        self._watches: list[tuple[str, Callable[[], float]]] = []
        self.release_kv()

    def compile(self) -> None:
        """Compile what plain steps launch, so that no request waits for the compiler."""
        device, program = self.device, self._program
        pool = Pool(device, program, 1, program.layer_count)
        self._keep_rows(_LEAST_KEPT_ROWS)
        with device.compiling():
            self._replay([Pass(0, 1, 0, GroupPages([], [0]))], pool)
            for rows in _COMPILED_ROWS:
                layout = StepLayout([Span([0], 0, [0])], rows, program.heads)
                table = StepTable(device.upload(layout.array), layout, is_recorded=True)
                self._final = program.run(self._step(table, pool))
                self._outputs = device.integers(rows)
                if program.output is not None and rows <= MAX_LOGIT_ROWS:
                    logits = self._logits(0, rows)
                    sampling.sample(device, logits, [Draw(0, 0, -1, 1, 0, 0, 0, 0)], self._outputs)
                    sampling.log_normalizers(device, logits, [0])
                    feed(device, table.tokens, self._outputs)
        self.release_kv()

    def forward(self, spans: Sequence[Span], outputs: list[int]) -> None:
        device, program = self.device, self._program
        spans = [Span(*span) for span in spans]
        if any(span.rope_positions is not None or span.rope_shift or span.mutual_rows for span in spans):
            raise ValueError("--device cuda cannot run a span with rope_positions, rope_shift or mutual_rows")
        rows = sum(len(span.tokens) for span in spans)
        wanted = np.array(outputs, np.int32)
        check_range(wanted, rows, "wanted row")
        self._outputs, self._drafts = device.upload(wanted), Drafts()
        if not rows:
            return
        is_plain = all(span.embeds is None and span.supplied is None and not span.adapter for span in spans)
        bucket = self._graphs.bucket(rows) if is_plain and self._timings is None else None
        passes = passes_of(spans, program.state_pages, self._page_count) if program.recurrent else []
        layout = StepLayout(spans, bucket or rows, program.heads, passes)
        if program.keeps_kv:
            check_range(layout.pages, self._page_count, "page")
        if program.token_count is not None:
            check_range(layout.tokens, program.token_count, "token", start=-len(self._picks))
        self._drafts = layout.drafts
        if (drafted := max(len(self._drafts.rows), _LEAST_KEPT_ROWS)) > self._kept_rows:
            self._keep_rows(1 << (drafted - 1).bit_length())

        if bucket:
            table = self._graphs.stage(layout)
        else:
            table = StepTable(device.upload(layout.array), layout, is_recorded=False)
        if program.token_count is not None and layout.tokens.min() < 0:
            feed(device, table.tokens, self._picks)
        if bucket:
            self._final = self._graphs.run(bucket, lambda: program.run(self._step(table, self._pool)))
            return
        # Without a cache, one layer's worth of pages serves each layer in turn.
        step = self._step(
            table, self._pool if program.keeps_kv else Pool(device, program, len(layout.pages), 1)
        )
        if not is_plain:
            self._add_extras(step, spans)
        self._final = program.run(step, None if self._timings is None else self._watch)

    def launch(
        self, spans: Sequence[Span], outputs: list[int], draws: Sequence[Draw]
    ) -> Callable[[], list[int]]:
        result = self.launch_scored(spans, outputs, draws, ())
        return lambda: result()[0]

    def launch_scored(
        self,
        spans: Sequence[Span],
        outputs: list[int],
        draws: Sequence[Draw],
        queries: Sequence[LogprobQuery],
    ) -> Callable[[], tuple[list[int], list[Logprobs]]]:
        self.forward(spans, outputs)
        scores = []
        self._picks = picks = self.device.integers(len(draws))
        for first in range(0, len(draws), MAX_LOGIT_ROWS):
            block = [Draw(draw[0] - first, *draw[1:]) for draw in draws[first : first + MAX_LOGIT_ROWS]]
            logits = self._logits(first, len(block))
            sampling.sample(self.device, logits, block, picks[first:])
            if own := [
                each._replace(row=each.row - first) for each in queries if 0 <= each.row - first < len(block)
            ]:
                rows = self.device.upload(np.array([first + each.row for each in own], np.int64))
                scores.append(gather_logprobs(self.device, logits, own, picks[rows]))
        result = self.device.download(picks)
        return lambda: (result().tolist(), [each for part in scores for each in part()])

    def accept(self, rows: Sequence[tuple[int, int]]) -> None:
        if passes := self._drafts.accept(rows):
            self._replay(passes, self._pool)

    def logits(self, first: int, count: int) -> Floats:
        return cast(Floats, DeviceLogits(self.device, self._logits(first, count)))

    def hidden_states(self, first: int, count: int) -> Floats:
        return self._states(first, count, normalized=True)

    def raw_states(self, first: int, count: int) -> Floats:
        return self._states(first, count, normalized=False)

    def sample(self, logits: Floats, draws: Sequence[Draw]) -> list[int]:
        if not draws:
            return []
        picks = self.device.integers(len(draws))
        sampling.sample(self.device, self._on_device(logits, [draw[0] for draw in draws]), draws, picks)
        return cast(list[int], self.device.download(picks)().tolist())

    def log_normalizers(self, logits: Floats, rows: list[int]) -> list[float]:
        if not rows:
            return []
        normalizers = sampling.log_normalizers(self.device, self._on_device(logits, rows), rows)
        return cast(list[float], self.device.download(normalizers)().tolist())

    def take_kv(self) -> None:
        _ = self._pool.kv, self._pool.retained

    def release_kv(self) -> None:
        device, program = self.device, self._program
        self._pool = pool = Pool(
            device, program, self._page_count, program.layer_count if program.keeps_kv else 0
        )
        self.copy_page, self.retained = pool.copy_page, pool.read_retained
        self.read_pages, self.write_pages = pool.read_pages, pool.write_pages
        self._graphs = StepGraphs(device, self._graph_rows)
        self._drafts = Drafts()
        self._keep_rows(0)
        self._final = device.floats(0, program.final.width)
        self._outputs = self._picks = device.integers(0)
        device.trim()

    def adapter_targets(self) -> Mapping[str, tuple[int, int]]:
        return {
            name: (size, matrix.inputs)
            for matrix in self._program.adaptable
            for name, size in zip(matrix.names, matrix.sizes, strict=True)
            if name
        }

    def add_adapter(self, number: int, deltas: Mapping[str, LowRank]) -> None:
        self._adapters[number] = load_adapter(self.device, self._program.adaptable, deltas)

    def remove_adapter(self, number: int) -> None:
        del self._adapters[number]

    def take_timings(self) -> dict[str, float]:
        self._read_watches()
        timings, self._timings = self._timings, defaultdict(float)
        return dict(timings or {})

    def stop_timings(self) -> None:
        self._timings, self._watches = None, []

    def _step(self, table: StepTable, pool: Pool) -> Step:
        layers = list(pool.kv)
        kv = layers if self._program.keeps_kv else layers[:1] * self._program.layer_count
        states = States(pool.states, table.passes, table.most_passes)
        return Step(self.device, table, kv, pool.retained, states, self._kept)

    def _keep_rows(self, count: int) -> None:
        """Make room for so many drafted rows. All graphs share it, so they are recorded anew."""
        self._graphs.clear()
        self._kept_rows = count
        self._kept = {layer: self.device.floats(count, layer.kept_width) for layer in self._program.recurrent}

    def _replay(self, passes: Sequence[Pass], pool: Pool) -> None:
        states = States(
            pool.states, self.device.upload(np.array([1, *lay_out(passes)], np.int32)), len(passes)
        )
        for layer, kept in self._kept.items():
            replay(self.device, states, layer, kept)

    def _add_extras(self, step: Step, spans: Sequence[Span]) -> None:
        device, lengths = self.device, [len(span.tokens) for span in spans]
        firsts = np.cumsum([0, *lengths[:-1]])
        given = [
            (first, span.embeds) for first, span in zip(firsts, spans, strict=True) if span.embeds is not None
        ]
        if given:
            targets = np.concatenate([first + np.arange(len(rows)) for first, rows in given], dtype=np.int32)
            step.embeds = device.upload(np.concatenate([rows for _, rows in given])), device.upload(targets)
        if op := self._program.supplied:
            step.supplied = device.upload(np.concatenate([_supplied_rows(op, span) for span in spans]))
        numbers = np.repeat([span.adapter for span in spans], lengths)
        step.adapted = [
            adapted_rows(device, self._adapters[number], np.flatnonzero(numbers == number))
            for number in {span.adapter for span in spans} - {0}
        ]

    def _wanted(self, first: int, count: int) -> Tensor:
        if not 0 <= first <= first + count <= len(self._outputs):
            raise IndexError("the last step has no such outputs")
        return self._outputs[first : first + count]

    def _logits(self, first: int, count: int) -> Tensor:
        device, program = self.device, self._program
        if program.output is None:
            raise ValueError("the model has no output weights")
        output, sources = program.output, self._wanted(first, count)
        x, logits = device.bfloats(count, program.final.width), device.floats(count, output.width)

        def launches() -> None:
            copy_rows(device, self._final, x, program.final_norm, sources=sources)
            product(device, x, output, logits)

        self._watch("head", launches)
        return program.output_split.gather(logits) if program.output_split else logits

    def _states(self, first: int, count: int, normalized: bool) -> Floats:
        states = self.device.floats(count, self._program.final.width)
        norm = self._program.final_norm if normalized else None
        copy_rows(self.device, self._final, states, norm, sources=self._wanted(first, count))
        return self.device.download(states)().copy()

    def _on_device(self, logits: Floats | DeviceLogits, rows: list[int]) -> Tensor:
        check_range(np.array(rows), len(logits), "row of logits")
        return logits.edited(rows) if isinstance(logits, DeviceLogits) else self.device.upload(logits)

    def _watch(self, name: str, launches: Callable[[], None]) -> None:
        if self._timings is None:
            launches()
            return
        if len(self._watches) > 1000:
            self._read_watches()
        self._watches.append((name, self.device.stopwatch(launches)))

    def _read_watches(self) -> None:
        if self._timings is not None:
            for name, seconds in self._watches:
                self._timings[name] += seconds()
        self._watches = []


def _supplied_rows(op: Supplied, span: Span) -> Floats:
    given = (
        np.zeros((0, op.width), np.float32) if span.supplied is None else span.supplied.reshape(-1, op.width)
    )
    missing = len(span.tokens) - len(given)
    if missing < 0 or (missing and not op.optional):
        raise ValueError("the supplied rows do not fit their span")
    return np.pad(given, ((0, missing), (0, 0))) if missing else given
