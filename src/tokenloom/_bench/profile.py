"""`tokenloom profile`: where a step's time goes, held against what this machine can do."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom._backends.cpu import _core
from tokenloom._backends.cpu.runner import CpuRunner
from tokenloom._backends.runner import MAX_LOGIT_ROWS, Draw, Span
from tokenloom._models.loader import load_model
from tokenloom._protocol.cache_groups import CacheGroups, GroupPages
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.errors import StartupError

_SECONDS_PER_CASE = 2
_ROUNDS = 7
_COMPUTED_TOKENS = 512
_MOST_CORES = 1024


@dataclass(frozen=True)
class _Work:
    bytes: float
    operations: float
    format: _core.Format


def read_rate(device: _core.Device, memory: NDArray[np.uint8]) -> float:
    """Bytes a second, at the best of several distances of prefetching."""
    return max(device.read_rate(memory, ahead) for ahead in (0, 2048, 16384))


class _Limits:
    """Medians of rates taken between a case's steps, since a shared machine's limits drift by the second."""

    def __init__(self, device: _core.Device, memory: NDArray[np.uint8], formats: set[_core.Format]) -> None:
        self._device, self._memory = device, memory
        self._reads: list[float] = []
        self._products: dict[_core.Format, list[float]] = {format: [] for format in formats}

    def measure(self) -> None:
        self._reads.append(read_rate(self._device, self._memory))
        for format, rates in self._products.items():
            rates.append(self._device.multiply_rate(format))

    @property
    def bytes_per_second(self) -> float:
        return statistics.median(self._reads)

    def operations_per_second(self, format: _core.Format) -> float:
        return statistics.median(self._products[format])


def run(
    config: EngineConfig,
    streams: int = 16,
    context: int = 512,
    prompt_tokens: int = 512,
    cores: int | None = None,
) -> None:
    if cores is not None and not 1 <= cores <= _MOST_CORES:
        raise StartupError(f"--cores must be from 1 to {_MOST_CORES}.")
    pages_each = -(-max(context + 1, prompt_tokens) // PAGE_TOKENS)
    config = msgspec.structs.replace(config, max_total_tokens=streams * pages_each * PAGE_TOKENS)
    model = load_model(config, lambda done, total: None, states=streams)
    if model.pooler:
        raise StartupError(
            "profile measures generation, which an embedding model or a classifier does not do."
        )
    if max(context + 1, prompt_tokens) > model.context_length:
        raise StartupError(
            f"--context and --prompt-tokens must fit the model's {model.context_length} positions."
        )
    runner = model.runner
    assert isinstance(runner, CpuRunner)

    tokens = np.random.default_rng(0).integers(model.vocab_size, size=max(context, prompt_tokens)).tolist()
    size = pages_each * (1 + model.groups.window_pages) + model.groups.state_pages
    span = partial(_span, model.groups, pages_each, size)
    _fill_context(runner, span(0, tokens[: min(context, _COMPUTED_TOKENS)], 0), model.groups)
    for page in range(size, streams * size):
        runner.copy_page(page % size, page)

    decodes = [span(index, [tokens[index % len(tokens)]], context) for index in range(streams)]
    cases = {
        f"1 stream at {context} tokens": decodes[:1],
        f"{streams} streams at {context} tokens": decodes,
        f"a prompt of {prompt_tokens} tokens": [span(0, tokens[:prompt_tokens], 0)],
    }
    print(f"{config.precision}, {model.threads} threads, {model.isa}")
    memory = np.ones((1024, 1 << 20), np.uint8)  # far larger than any last-level cache in use
    if cores is not None:
        return _estimate(runner, cases, cores, memory)
    for title, spans in cases.items():
        work = _work(runner, spans)
        limits = _Limits(runner.device, memory, {op.format for op in work.values()})
        steps = []
        for _ in range(_ROUNDS):
            limits.measure()
            deadline = time.perf_counter() + _SECONDS_PER_CASE / _ROUNDS
            while time.perf_counter() < deadline:
                steps.append(_time_step(runner, spans))
        seconds = {name: statistics.median(step[name] for step in steps) for name in steps[0]}
        _report(title, sum(len(span.tokens) for span in spans), seconds, work, limits)


def _fill_context(runner: CpuRunner, first: Span, groups: CacheGroups) -> None:
    """Later pages are copies of the first ones, since what a page holds does not change a step's time."""
    runner.forward([first], [])
    blocks = _COMPUTED_TOKENS // PAGE_TOKENS
    window = first.groups.window if first.groups else []
    for pages, computed in ((first.pages, blocks), (window, blocks * groups.window_pages)):
        for index in range(computed, len(pages)):
            runner.copy_page(pages[index % computed], pages[index])


def _estimate(runner: CpuRunner, cases: dict[str, list[Span]], cores: int, memory: NDArray[np.uint8]) -> None:
    device = runner.device
    threads = device.threads
    measured = device.job_seconds() if threads > 1 else _core.Device(2).job_seconds()
    job_seconds = measured / math.log2(max(threads, 2))  # for each doubling of the threads
    limits = _Limits(device, memory, set())
    limits.measure()
    print(
        f"This is an estimate for {cores} cores, not a measurement. Each task is cut for them and timed on "
        f"one core here.\nIt assumes that the cores do not slow each other, and that starting and ending a "
        f"job costs {job_seconds * math.log2(cores) * 1e6:.1f} microseconds."
    )
    for title, spans in cases.items():
        alone, shared = (
            _simulate(runner, spans, count, job_seconds * math.log2(count)) for count in (1, cores)
        )
        # Each task counted with its least time, which no real step achieves for all of them.
        usual = _usual_on_one_core(runner, spans)
        shared = {name: seconds * usual[name] / (alone[name] or 1) for name, seconds in shared.items()}
        alone = usual
        total, rows = sum(shared.values()), sum(len(span.tokens) for span in spans)
        bandwidth = sum(op.bytes for op in _work(runner, spans).values()) / total
        print(
            f"\n{title}: an estimated {rows / total:,.1f} tokens/s, which takes {bandwidth / 1e9:.0f} GB/s "
            f"(this machine has {limits.bytes_per_second / 1e9:.0f})"
        )
        print(f"  {'op':<12}{'ms on 1':>10}{f'ms on {cores}':>12}{'of step':>9}{'efficiency':>12}")
        names = sorted(shared, key=lambda name: -shared[name])
        alone["step"], shared["step"] = sum(alone.values()), total
        for name in [*names, "step"]:
            one, many = alone[name], shared[name]
            times = f"{one * 1e3:>10.2f}{many * 1e3:>12.2f}"
            print(f"  {name:<12}{times}{many / total:>9.1%}{one / many / cores:>12.0%}")


def _simulate(runner: CpuRunner, spans: list[Span], cores: int, job_seconds: float) -> dict[str, float]:
    runner.device.simulate(cores, job_seconds)
    steps: list[dict[str, float]] = []
    deadline = time.perf_counter() + _SECONDS_PER_CASE
    while len(steps) < 3 or time.perf_counter() < deadline:
        runner.device.repeat_simulation()
        steps.append(_time_step(runner, spans))
    runner.device.simulate(0, 0)
    return {name: min(step[name] for step in steps) for name in steps[0]}


def _usual_on_one_core(runner: CpuRunner, spans: list[Span]) -> dict[str, float]:
    steps = []
    for _ in range(3):
        runner.device.simulate(1, 0)
        steps.append(_time_step(runner, spans))
    runner.device.simulate(0, 0)
    return {name: statistics.median(step[name] for step in steps) for name in steps[0]}


def _span(groups: CacheGroups, blocks: int, size: int, stream: int, tokens: list[int], start: int) -> Span:
    """Each stream has `size` pages in a row: those of the full group, the window's, and a state."""
    pages, state = list(range(stream * size, (stream + 1) * size)), size - groups.state_pages
    others = GroupPages(pages[blocks:state], pages[state:]) if size > blocks else None
    return Span(tokens, start, pages[:blocks], groups=others)


def _time_step(runner: CpuRunner, spans: Sequence[Span]) -> dict[str, float]:
    last_rows = (np.cumsum([len(span.tokens) for span in spans]) - 1).tolist()
    draws = [Draw(row, 0.0, -1, 1.0, 0.0, 0, 0, 0) for row in range(len(spans))]
    runner.take_timings()
    runner.forward(spans, last_rows)
    sampling = 0.0
    for first in range(0, len(spans), MAX_LOGIT_ROWS):
        logits = runner.logits(first, min(MAX_LOGIT_ROWS, len(spans) - first))
        start = runner.device.now()
        runner.sample(logits, draws[: len(logits)])
        sampling += runner.device.now() - start
    return runner.take_timings() | {"sample": sampling}


def _work(runner: CpuRunner, spans: Sequence[Span]) -> dict[str, _Work]:
    """The least that each op must read from memory and compute; a multiply-add is two operations."""
    all_rows = sum(len(span.tokens) for span in spans)
    work: dict[str, _Work] = {}

    def add(name: str, size: float, operations: float, format: _core.Format) -> None:
        before = work.get(name, _Work(0, 0, format))
        work[name] = _Work(before.bytes + size, before.operations + operations, before.format)

    for product in runner.products:
        rows, matrices = all_rows if product.on_all_rows else len(spans), product.matrices
        used = 1 - (1 - product.share) ** rows  # of a mixture's experts, if rows choose them evenly
        size = used * sum(matrix.stored_bytes for matrix in matrices)
        weights = product.share * sum(matrix.outputs * matrix.width for matrix in matrices)
        add(product.name, size, 2 * rows * weights, matrices[0].format)
    for heads in runner.layers:
        token_bytes = heads.keys * _core.head_page_bytes(heads.dim, runner.kv_format) / PAGE_TOKENS
        for span in spans:
            ends = np.arange(len(span.tokens)) + span.start + 1
            seen = np.minimum(ends, heads.window or ends[-1])
            keys, pairs = int(seen[0]) + len(seen) - 1, int(seen.sum())
            add("attention", keys * token_bytes, 4 * pairs * heads.queries * heads.dim, _core.Format.bf16)
    return work


def _report(
    title: str, rows: int, seconds: dict[str, float], work: dict[str, _Work], limits: _Limits
) -> None:
    total = sum(seconds.values())
    peaks = {format: limits.operations_per_second(format) for format in (op.format for op in work.values())}
    rates = ", ".join(f"{format.name} {rate / 1e9:.0f} Gop/s" for format, rate in peaks.items())
    print(
        f"\n{title}: {rows / total:,.1f} tokens/s (limits: {limits.bytes_per_second / 1e9:.1f} GB/s, {rates})"
    )
    print(f"  {'op':<10}{'ms':>9}{'of step':>9}{'GB/s':>8}{'of limit':>10}{'Gop/s':>8}{'of peak':>9}")

    def line(name: str, time: float, ops: list[_Work]) -> None:
        text = f"  {name:<10}{time * 1e3:>9.2f}{time / total:>9.1%}"
        if ops:
            bandwidth, speed = sum(op.bytes for op in ops) / time, sum(op.operations for op in ops) / time
            at_peak = sum(op.operations / peaks[op.format] for op in ops)
            text += f"{bandwidth / 1e9:>8.1f}{bandwidth / limits.bytes_per_second:>10.0%}"
            text += f"{speed / 1e9:>8.0f}{at_peak / time:>9.0%}"
        print(text)

    for name in sorted(seconds, key=lambda name: -seconds[name]):
        line(name, seconds[name], [work[name]] if name in work else [])
    products = [name for name in work if name != "attention"]
    line("products", sum(seconds[name] for name in products), [work[name] for name in products])
    line("step", total, list(work.values()))
