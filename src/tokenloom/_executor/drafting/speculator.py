"""Stands between the executor and a drafter: decides what is worth drafting, and keeps the counts."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Protocol

from tokenloom._executor.drafting.costs import StepCosts
from tokenloom._executor.drafting.depth import Acceptance, DepthChooser
from tokenloom._executor.drafting.interface import Drafter, DraftRequest, Run
from tokenloom._executor.job import Job
from tokenloom._executor.verification import DraftCheck
from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.steps import Chunk
from tokenloom._protocol.worker import DraftCounts, Output, Submit


class PageLender(Protocol):
    """The scheduler, between `plan` and `commit`."""

    def stretch(self, sequence_id: int, token_count: int) -> bool: ...

    def borrow(self, count: int) -> list[int]: ...


class _Stream:
    __slots__ = ("acceptance", "depth", "drafted", "histogram", "job", "prompt_length", "tokens")

    def __init__(self, job: Job, prompt: list[int]) -> None:
        self.job = job
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.acceptance = Acceptance()
        self.depth = 0  # asked for in this step
        self.drafted = 0
        self.histogram: list[int] = []


class Speculator:
    """Each step calls `propose` before the target runs, and `observe` after."""

    def __init__(self, drafter: Drafter, clock: Callable[[], float] = perf_counter) -> None:
        self.copy_page = drafter.copy_page
        self.flush = drafter.flush
        self._drafter = drafter
        self._clock = clock
        self._depths = None if drafter.weighs_own_drafts else DepthChooser(drafter.max_depth)
        self._costs: defaultdict[int, StepCosts] = defaultdict(StepCosts)  # by `_load`
        self._streams: dict[int, _Stream] = {}
        self._decoding: dict[int, _Stream] = {}  # in this step
        self._levels = 0
        self._started = self._drafted_at = 0.0

    def add(self, request: Submit, job: Job) -> None:
        self._streams[job.id] = _Stream(job, request.prompt)
        self._drafter.add(request)

    def resume(self, request_id: int, reply: list[int], counts: DraftCounts | None) -> None:
        """Follows `add`, for a request whose reply has begun."""
        stream = self._streams[request_id]
        stream.tokens += reply
        if counts is not None:
            stream.drafted, stream.histogram = counts.drafted, counts.histogram

    def follow(self, request_id: int, token: int) -> None:
        """Take a token from a step with no `propose` or `observe`, which only an n-gram drafter can miss."""
        stream = self._streams[request_id]
        if len(stream.tokens) > stream.prompt_length:
            self._count(stream, None, 0)
        stream.tokens.append(token)

    def release_kv(self) -> None:
        self._drafter.release_kv()

    def remove(self, request_id: int) -> DraftCounts | None:
        stream = self._streams.pop(request_id)
        self._drafter.remove(request_id, stream.tokens)
        return DraftCounts(stream.drafted, stream.histogram) if stream.histogram else None

    def propose(self, chunks: list[Chunk], lender: PageLender) -> dict[int, DraftCheck]:
        self._started = self._clock()
        self._decoding = decoding = {}
        page_lists = []
        for job_id, _, start, pages in chunks:
            stream = self._streams[job_id]
            if start >= stream.prompt_length and start + 1 == len(stream.tokens):
                decoding[job_id] = stream
                page_lists.append(pages)
        requests = self._requests(page_lists, lender) if decoding else []
        checks = {}
        if requests:
            for request, draft in zip(requests, self._drafter.propose(requests, lender.borrow), strict=True):
                if draft.tokens:
                    checks[request.id] = DraftCheck(draft)
        self._drafted_at = self._clock()
        return checks

    def observe(
        self,
        chunks: list[Chunk],
        first_rows: Mapping[int, int],
        checks: Mapping[int, DraftCheck],
        outputs: list[Output],
    ) -> None:
        """`first_rows` has the first row that each sequence keeps."""
        gained = {output.id: output.tokens for output in outputs}
        runs = []
        token_count = 0
        for job_id, tokens, start, pages in chunks:
            stream = self._streams[job_id]
            end = start + len(tokens)
            if picked := gained.get(job_id):
                stream.tokens += picked
                token_count += len(picked)
                end += len(picked) - 1
                if job_id in self._decoding:
                    self._count(stream, checks.get(job_id), len(picked) - 1)
            known = stream.tokens
            following = known[end] if end < len(known) else None
            runs.append(Run(job_id, known[start:end], start, pages, first_rows[job_id], following))
        if self._decoding:
            self._record_costs(checks, token_count, only_decoded=len(self._decoding) == len(chunks))
        self._decoding.clear()  # or an idle worker would keep its last requests' images
        self._drafter.observe(runs)

    def _requests(self, page_lists: list[list[int]], lender: PageLender) -> list[DraftRequest]:
        streams = self._decoding.values()
        count = len(streams)
        costs = self._costs[_load(count)]
        least_chance = costs.row_price(count)
        if self._depths is None:
            depths = [self._drafter.max_depth] * count
        else:
            depths = self._depths.choose([stream.acceptance for stream in streams], costs.level_price(count))
        requests = []
        self._levels = 0
        for stream, pages, depth in zip(streams, page_lists, depths, strict=True):
            job = stream.job
            length = job.length
            if length + depth >= job.max_length:
                depth = job.max_length - length - 1
            if length + depth > len(pages) * PAGE_TOKENS and not lender.stretch(job.id, length + depth):
                depth = len(pages) * PAGE_TOKENS - length
            stream.depth = depth
            if depth:
                self._levels += depth
                requests.append(
                    DraftRequest(job.id, stream.tokens, pages, depth, job.draw, least_chance, job.grammar)
                )
        return requests

    def _count(self, stream: _Stream, check: DraftCheck | None, accepted: int) -> None:
        if check is not None:
            stream.drafted += len(check.children)
        histogram = stream.histogram
        if accepted >= len(histogram):
            histogram += [0] * (accepted + 1 - len(histogram))
        histogram[accepted] += 1
        if self._depths is not None:
            self._depths.record(stream.acceptance, stream.depth, accepted)

    def _record_costs(self, checks: Mapping[int, DraftCheck], token_count: int, only_decoded: bool) -> None:
        count = len(self._decoding)
        costs = self._costs[_load(count)]
        added_rows = sum([check.row_count - 1 for check in checks.values()])
        drafting = self._drafted_at - self._started
        if only_decoded:
            seconds = self._clock() - self._drafted_at
            costs.record_step(count, count + added_rows, token_count, seconds, drafting)
        if self._depths is not None and self._levels:
            costs.record_drafting(self._levels, added_rows, drafting)


def _load(sequence_count: int) -> int:
    """Groups batch sizes that are within a factor of about 1.4."""
    return (sequence_count * sequence_count).bit_length()
