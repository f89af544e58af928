"""Stands between the executor and a drafter: decides what is worth drafting, and keeps the counts."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Protocol

from tokenloom._backends.runner import Runner
from tokenloom._executor.drafting.costs import Acceptance, DepthChooser, StepCosts
from tokenloom._executor.drafting.interface import Drafter, DraftRequest, Run
from tokenloom._executor.drafting.verification import DraftCheck
from tokenloom._executor.sequence import SequenceState
from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.steps import Chunk
from tokenloom._protocol.worker import DraftCounts, Output, Submit


class PageLender(Protocol):
    """The scheduler, between `plan` and `commit`."""

    def extend(self, sequence_id: int, token_count: int) -> bool: ...

    def borrow(self, count: int) -> list[int]: ...


class _DraftState:
    __slots__ = (
        "acceptance",
        "chunk",
        "depth",
        "drafted",
        "histogram",
        "prompt_length",
        "sequence",
        "tokens",
    )

    def __init__(self, sequence: SequenceState, prompt: list[int]) -> None:
        self.sequence = sequence
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.acceptance = Acceptance()
        self.chunk: Chunk  # of this step, once the sequence decodes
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
        self._states: dict[int, _DraftState] = {}
        self._decoding: dict[int, _DraftState] = {}  # in this step
        self._levels = 0
        self._started = self._drafted_at = 0.0

    def add(self, request: Submit, sequence: SequenceState) -> None:
        self._states[sequence.id] = _DraftState(sequence, request.prompt)
        self._drafter.add(request)

    def resume(self, sequence_id: int, reply: list[int], counts: DraftCounts | None) -> None:
        """Follows `add`, for a sequence whose reply has begun."""
        state = self._states[sequence_id]
        state.tokens += reply
        if counts is not None:
            state.drafted, state.histogram = counts.drafted, counts.histogram

    def follow(self, sequence_id: int, token: int) -> None:
        """Take a token from a step with no `propose` or `observe`, for a drafter that `may_overlap`."""
        state = self._states[sequence_id]
        if len(state.tokens) > state.prompt_length:
            self._count(state, None, 0)
        state.tokens.append(token)

    def release_kv(self) -> None:
        self._drafter.release_kv()

    def remove(self, sequence_id: int) -> DraftCounts | None:
        state = self._states.pop(sequence_id)
        self._drafter.remove(sequence_id, state.tokens)
        return DraftCounts(state.drafted, state.histogram) if state.histogram else None

    def propose(self, chunks: list[Chunk], runner: Runner, lender: PageLender) -> dict[int, DraftCheck]:
        self._started = self._clock()
        self._decoding = decoding = {}
        for chunk in chunks:
            state = self._states[chunk.id]
            if chunk.start >= state.prompt_length and chunk.start + 1 == len(state.tokens):
                decoding[chunk.id] = state
                state.chunk = chunk
        requests = self._requests(lender) if decoding else []
        drafts = self._drafter.propose(requests, lender.borrow) if requests else []
        self._drafted_at = self._clock()
        checks = {}
        for index, draft in enumerate(drafts):
            if draft.tokens:
                chunk = decoding[requests[index].id].chunk
                checks[chunk.id] = DraftCheck(draft, chunk, runner, lender.borrow)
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
        for chunk in chunks:
            sequence_id, start = chunk.id, chunk.start
            state = self._states[sequence_id]
            end = start + len(chunk.tokens)
            if picked := gained.get(sequence_id):
                state.tokens += picked
                token_count += len(picked)
                end += len(picked) - 1
                if sequence_id in self._decoding:
                    self._count(state, checks.get(sequence_id), len(picked) - 1)
            known = state.tokens
            following = known[end] if end < len(known) else None
            runs.append(
                Run(sequence_id, known[start:end], start, chunk.pages, first_rows[sequence_id], following)
            )
        if self._decoding:
            self._record_costs(checks, token_count, only_decoded=len(self._decoding) == len(chunks))
        self._decoding.clear()  # or an idle worker would keep its last requests' images
        self._drafter.observe(runs)

    def _requests(self, lender: PageLender) -> list[DraftRequest]:
        states = self._decoding.values()
        count = len(states)
        costs = self._costs[_load(count)]
        least_chance = costs.row_price(count)
        if self._depths is None:
            depths = [self._drafter.max_depth] * count
        else:
            depths = self._depths.choose([state.acceptance for state in states], costs.level_price(count))
        requests = []
        self._levels = 0
        for state, depth in zip(states, depths, strict=True):
            sequence, pages, groups = state.sequence, state.chunk.pages, state.chunk.groups
            length = sequence.length
            if groups is not None and groups.snapshots:  # its reply is read again, and a draft writes none
                depth = 0
            if length + depth >= sequence.max_length:
                depth = sequence.max_length - length - 1
            if length + depth > len(pages) * PAGE_TOKENS and not lender.extend(sequence.id, length + depth):
                depth = len(pages) * PAGE_TOKENS - length
            state.depth = depth
            if depth:
                self._levels += depth
                requests.append(
                    DraftRequest(
                        sequence.id, state.tokens, pages, depth, sequence.draw, least_chance, sequence.grammar
                    )
                )
        return requests

    def _count(self, state: _DraftState, check: DraftCheck | None, accepted: int) -> None:
        if check is not None:
            state.drafted += len(check.children)
        histogram = state.histogram
        if accepted >= len(histogram):
            histogram += [0] * (accepted + 1 - len(histogram))
        histogram[accepted] += 1
        if self._depths is not None:
            self._depths.record(state.acceptance, state.depth, accepted)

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
