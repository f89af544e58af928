"""Drives a scheduler with no model, and checks each step against a record of what every page holds."""

import random
from collections.abc import Callable
from typing import Any

from msgspec.structs import astuple

from tokenloom._protocol.cache_groups import NO_PAGE, CacheGroups, GroupPages
from tokenloom._protocol.config import PAGE_TOKENS, EngineConfig
from tokenloom._protocol.steps import Chunk
from tokenloom._protocol.worker import Finish, Output, Sampling, Submit
from tokenloom._scheduler.scheduler import Scheduler
from tokenloom._scheduler.settings import Settings

_REJECTED = -1


def text(name: int, length: int) -> list[int]:
    """Tokens that share nothing with a text of another name."""
    return list(range(name * 10_000, name * 10_000 + length))


class Simulator:
    def __init__(
        self,
        page_count: int = 1024,
        drafts: random.Random | None = None,
        groups: CacheGroups | None = None,
        seconds: Callable[[list[Chunk]], float] = lambda chunks: 1,
        **config: Any,
    ) -> None:
        """With `drafts`, decoding sequences verify drafts of random length and fortune."""
        self._drafts = drafts
        self.groups = groups or CacheGroups()
        settings = Settings.from_config(EngineConfig(model_path="", **config))
        self.scheduler = Scheduler(settings, page_count, groups)
        self.now = 0.0
        self._seconds = seconds  # that a step takes
        self.tokens: dict[int, list[int]] = {}
        self.cached: dict[int, int] = {}
        self.ended: dict[int, Output] = {}  # in the order of ending
        self.computed_count = 0
        self._requests: dict[int, Submit] = {}
        self._digests: dict[int, list[int]] = {}  # for each position, of the salt and all tokens up to it
        self.outside: Any = None  # whatever brings and takes pages between steps
        self._memory = [[0] * PAGE_TOKENS for _ in range(page_count)]

    def add(self, prompt: list[int], max_new_tokens: int = 1, sample: int = 0, **fields: Any) -> int:
        id = len(self._requests)
        request = Submit(
            id=id,
            prompt=prompt,
            max_new_tokens=max_new_tokens,
            sampling=Sampling(seed=0, sample_index=sample),
            **fields,
        )
        self.scheduler.add(request, self.now)
        self._requests[id], self.tokens[id], self._digests[id] = request, [], []
        for token in prompt:
            self._append(id, token)
        return id

    def contents(self, page: int) -> list[int]:
        return list(self._memory[page])

    def write(self, page: int, contents: list[int]) -> None:
        self._memory[page] = list(contents)

    def right_contents(self, id: int, index: int) -> list[int]:
        return self._digests[id][index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]

    def right_block(self, id: int, index: int) -> list[list[int]]:
        """Each page of a block, or of a state, holds other values than the full group and than the rest."""
        digests = self.right_contents(id, index)
        return [[value + 1 + layer for value in digests] for layer in range(self.groups.window_pages)]

    def right_state(self, id: int, position: int) -> list[list[int]]:
        digest = self._digests[id][position - 1]
        return [[digest - 1 - layer] * PAGE_TOKENS for layer in range(self.groups.state_pages)]

    def write_all(self, pages: list[int], contents: list[list[int]]) -> None:
        for page, values in zip(pages, contents, strict=True):
            self.write(page, values)

    def abort(self, id: int) -> None:
        self._record([self.scheduler.abort(id, Finish("abort"), self.now)])

    def step(self) -> dict[int, tuple[int, list[int], int, list[int]]]:
        """The fields of each sequence's `Chunk`, as they were before the commit."""
        if self.outside:
            self.outside.settle()
            self.scheduler.audit()
            if not self.scheduler.has_work:
                exchange = self.scheduler.exchange
                assert exchange.receiving or exchange.kept, "the scheduler waits for nothing"
                return {}
        assert self.scheduler.has_work
        plan = self.scheduler.plan(self.now)
        chunks = [astuple(chunk) for chunk in plan.chunks]
        # A prompt that finds no block for its chunk is retracted, and may have been the step's only one.
        assert chunks or self.outside or self.groups.window_pages, "the scheduler has work and planned none"
        assert len({chunk.id for chunk in plan.chunks if chunk.tokens}) == len(chunks)
        for source, target in plan.copies:
            self._memory[target] = list(self._memory[source])
        for id, _, start, pages, groups in chunks:
            assert self._read(pages, start) == self._digests[id][:start]
            self._check_groups(id, start, groups)
        outputs = [output for chunk in chunks if (output := self._run(*chunk))]
        for id, tokens, start, pages, _ in chunks:
            assert self._read(pages, start + len(tokens)) == self._digests[id][: start + len(tokens)]
        planned = {id: (id, tokens, start, list(pages)) for id, tokens, start, pages, _ in chunks}
        seconds = self._seconds(plan.chunks)
        self.now += seconds
        self.scheduler.record_time(self.scheduler.work, seconds, outputs)
        self.scheduler.commit(outputs, self.now)
        self._record(outputs + self.scheduler.expire(self.now))
        for id in planned.keys() & self.scheduler.sequences.keys():
            sequence = self.scheduler.sequences[id]
            self._check_groups(id, sequence.computed, sequence.groups)
        return planned

    def drain(self) -> None:
        for _ in range(100_000):
            if not self.scheduler.sequences:
                return
            self.step()
        raise AssertionError("the scheduler does not finish")

    def run(self, prompt: list[int], max_new_tokens: int = 1, **fields: Any) -> int:
        id = self.add(prompt, max_new_tokens, **fields)
        self.drain()
        return id

    def _check_groups(self, id: int, start: int, groups: GroupPages | None) -> None:
        """All that a span from `start` on reads."""
        if groups is None:
            assert self.groups == CacheGroups()
            return
        width, first = self.groups.window_pages, max(start - self.groups.window + 1, 0)
        for index in range(first // PAGE_TOKENS, -(-start // PAGE_TOKENS)):
            seen = slice(max(first - index * PAGE_TOKENS, 0), start - index * PAGE_TOKENS)
            block = groups.window[index * width : (index + 1) * width]
            for page, right in zip(block, self.right_block(id, index), strict=True):
                assert page != NO_PAGE and self._memory[page][seen] == right[seen]
        assert not start or [self._memory[page] for page in groups.state] == self.right_state(id, start)

    def _store(self, position: int, value: int, pages: list[int], groups: GroupPages | None) -> None:
        (index, slot), width = divmod(position, PAGE_TOKENS), self.groups.window_pages
        self._memory[pages[index]][slot] = value
        for layer in range(width):
            self._memory[groups.window[index * width + layer]][slot] = value + 1 + layer

    def _run(
        self, id: int, tokens: list[int], start: int, pages: list[int], groups: GroupPages | None
    ) -> Output | None:
        end = start + len(tokens)
        assert tokens == self.tokens[id][start:end]
        self.computed_count += len(tokens)
        for position in range(start, end):
            self._store(position, self._digests[id][position], pages, groups)
        if groups is not None:
            positions = [position for position, _ in groups.snapshots]
            assert positions == sorted(set(positions) & set(range(start, end + 1)))
            for position, state in (*groups.snapshots, (end, groups.state)):
                self.write_all(state, self.right_state(id, position))
        if end < len(self.tokens[id]):
            return None
        max_length = len(self._requests[id].prompt) + self._requests[id].max_new_tokens
        if end < max_length:
            self._append(id, self._digests[id][-1] % 3)
            if self._drafts and start >= len(self._requests[id].prompt) and len(tokens) == 1:
                depth = min(self._drafts.randrange(40), max_length - end - 1)
                self._verify(self._drafts, id, pages, groups, depth)
        finish = Finish("length") if len(self.tokens[id]) == max_length else None
        return Output(id, self.tokens[id][end:], finish=finish)

    def _verify(
        self, rng: random.Random, id: int, pages: list[int], groups: GroupPages | None, depth: int
    ) -> None:
        end = len(self.tokens[id]) - 1
        if end + depth > len(pages) * PAGE_TOKENS and not self.scheduler.extend(id, end + depth):
            depth = len(pages) * PAGE_TOKENS - end
        for page in self.scheduler.borrow(rng.randrange(3)):
            self._memory[page] = [_REJECTED] * PAGE_TOKENS
        accepted = rng.choice([0, rng.randint(0, depth), depth])
        for position in range(end, end + depth):
            is_accepted = position < end + accepted
            value = self._digests[id][position] if is_accepted else _REJECTED
            self._store(position, value, pages, groups)
            if is_accepted:
                self._append(id, value % 3)
        if groups is not None:
            self.write_all(groups.state, self.right_state(id, end + accepted))

    def _append(self, id: int, token: int) -> None:
        before = self._digests[id][-1] if self.tokens[id] else int(self._requests[id].cache_salt or -5)
        self.tokens[id].append(token)
        self._digests[id].append(hash((before, token)))

    def _read(self, pages: list[int], length: int) -> list[int]:
        values = []
        for page in pages:
            values += self._memory[page]
        return values[:length]

    def _record(self, outputs: list[Output]) -> None:
        for output in outputs:
            assert output.id not in self.ended
            if output.cached_tokens is not None:
                assert output.id not in self.cached
                self.cached[output.id] = output.cached_tokens
            if output.finish:
                self.ended[output.id] = output
        self.scheduler.audit()
