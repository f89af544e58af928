"""Stands between the executor and the drafters: decides what is worth drafting, and keeps the counts."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Protocol

from tokenloom._backends.runner import Runner
from tokenloom._executor.drafting import prediction
from tokenloom._executor.drafting.costs import Acceptance, DepthChooser, StepCosts
from tokenloom._executor.drafting.interface import Draft, Drafter, DraftRequest, Run
from tokenloom._executor.drafting.ngram import NgramDrafter
from tokenloom._executor.drafting.verification import DraftCheck
from tokenloom._executor.sequence import SequenceState
from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.steps import Chunk
from tokenloom._protocol.worker import DraftCounts, Output, Submit

_SURE_CHANCE = 0.7  # a free draft that begins this well saves asking a model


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
        "follower",
        "guess",
        "histogram",
        "prompt_length",
        "sequence",
        "tokens",
    )

    def __init__(self, sequence: SequenceState, request: Submit) -> None:
        self.sequence = sequence
        self.tokens = list(request.prompt)
        self.prompt_length = len(request.prompt)
        self.follower = prediction.PredictionFollower(request.prediction) if request.prediction else None
        self.acceptance = Acceptance()  # of a model's drafts
        self.chunk: Chunk  # of this step, once the sequence decodes
        self.depth = 0  # of the model's draft in this step
        self.guess: list[int] | None = None  # that draft before it was cut, if it has chances
        self.drafted = 0
        self.histogram: list[int] = []


class Speculator:
    """Each step calls `propose` before the target runs, and `observe` after.

    A sequence's draft comes from its prediction, from a drafter that costs nothing, or from a model.
    With no drafter, only the requests that have a prediction are followed.
    """

    def __init__(self, drafter: Drafter | None, clock: Callable[[], float] = perf_counter) -> None:
        self._free, self._model = drafter, None
        if drafter is not None and not drafter.weighs_own_drafts:
            self._free = NgramDrafter(drafter.max_depth) if drafter.gives_chances else None
            self._model = drafter
        self._drafters = [each for each in (self._free, self._model) if each is not None]
        self._clock = clock
        self._depths = DepthChooser()
        self._costs_by_load: dict[int, StepCosts] = {}
        self._states: dict[int, _DraftState] = {}
        # Of this step:
        self._decoding: dict[int, _DraftState] = {}
        self._count = 0  # of the sequences that decode, followed or not
        self._levels = 0
        self._drafted_at = self._model_seconds = 0.0

    @property
    def is_idle(self) -> bool:
        """Whether a step needs nothing of it."""
        return not (self._drafters or self._states)

    def add(self, request: Submit, sequence: SequenceState) -> None:
        if self._drafters or request.prediction:
            self._states[sequence.id] = _DraftState(sequence, request)
        for drafter in self._drafters:
            drafter.add(request)

    def resume(self, sequence_id: int, reply: list[int], counts: DraftCounts | None) -> None:
        """Follows `add`, for a sequence whose reply has begun."""
        if state := self._states.get(sequence_id):
            state.tokens += reply
            if state.follower is not None:
                state.follower.take(reply)
            if counts is not None:
                state.drafted, state.histogram = counts.drafted, counts.histogram

    def follow(self, sequence_id: int, token: int) -> None:
        """Take a token from a step with no `propose` or `observe`, for a drafter that `may_overlap`."""
        if state := self._states.get(sequence_id):
            if len(state.tokens) > state.prompt_length:
                self._count_step(state, None, [token])
            state.tokens.append(token)

    def copy_page(self, source: int, target: int) -> None:
        for drafter in self._drafters:
            drafter.copy_page(source, target)

    def forget_pages(self, pages: list[int]) -> None:
        for drafter in self._drafters:
            drafter.forget_pages(pages)

    def flush(self) -> None:
        for drafter in self._drafters:
            drafter.flush()

    def release_kv(self) -> None:
        for drafter in self._drafters:
            drafter.release_kv()

    def remove(self, sequence_id: int) -> DraftCounts | None:
        if (state := self._states.pop(sequence_id, None)) is None:
            return None
        for drafter in self._drafters:
            drafter.remove(sequence_id, state.tokens)
        if not state.histogram:
            return None
        if self._count:
            self._costs().record_departure(self._count)
        return DraftCounts(state.drafted, state.histogram)

    def propose(self, chunks: list[Chunk], runner: Runner, lender: PageLender) -> dict[int, DraftCheck]:
        self._decoding = decoding = {}
        others = 0
        for chunk in chunks:
            state = self._states.get(chunk.id)
            if state is None:
                others += len(chunk.tokens) == 1
            elif chunk.start >= state.prompt_length and chunk.start + 1 == len(state.tokens):
                decoding[chunk.id] = state
                state.chunk = chunk
        if not decoding:
            return {}
        self._count = len(decoding) + others
        self._levels = 0
        is_plain = (
            self._costs().needs_plain_step
            and self._count == len(chunks)  # or it would not be measured
            and not any(state.follower for state in decoding.values())  # which would lose too much
        )
        drafts = {} if is_plain else self._draft(lender)
        self._drafted_at = self._clock()
        return {
            id: DraftCheck(draft, decoding[id].chunk, runner, lender.borrow) for id, draft in drafts.items()
        }

    def observe(
        self,
        chunks: list[Chunk],
        first_rows: Mapping[int, int],
        checks: Mapping[int, DraftCheck],
        outputs: list[Output],
    ) -> None:
        """`first_rows` has the first row that each sequence keeps. Fills in `Output.predicted`."""
        gained = {output.id: output for output in outputs}
        runs = []
        accepted = 0
        for chunk in chunks:
            sequence_id, start = chunk.id, chunk.start
            if (state := self._states.get(sequence_id)) is None:
                continue
            end = start + len(chunk.tokens)
            if (output := gained.get(sequence_id)) and (picked := output.tokens):
                state.tokens += picked
                accepted += len(picked) - 1
                end += len(picked) - 1
                if state.follower is not None:
                    output.predicted = state.follower.take(picked) or None
                if sequence_id in self._decoding:
                    self._count_step(state, checks.get(sequence_id), picked)
            known = state.tokens
            following = known[end] if end < len(known) else None
            runs.append(
                Run(sequence_id, known[start:end], start, chunk.pages, first_rows[sequence_id], following)
            )
        if self._decoding:
            self._record_costs(checks, accepted, only_decoded=self._count == len(chunks))
        self._decoding.clear()  # or an idle worker would keep its last requests' images
        for drafter in self._drafters:
            drafter.observe(runs)

    def _costs(self) -> StepCosts:
        load = (self._count * self._count).bit_length()  # groups counts within a factor of about 1.4
        if load not in self._costs_by_load:
            self._costs_by_load[load] = StepCosts(self._count)
        return self._costs_by_load[load]

    def _draft(self, lender: PageLender) -> dict[int, Draft]:
        """The drafts that are worth checking, by sequence. None is empty."""
        costs = self._costs()
        least_chance = costs.row_price(self._count)
        max_depth = self._drafters[0].max_depth if self._drafters else 0
        requests, predicted = [], []
        for state in self._decoding.values():
            sequence = state.sequence
            if state.follower is not None:
                # Not cut at `least_chance`, which is the price of the first rows: a mixture's dearest.
                draft = state.follower.draft(prediction.MAX_DEPTH)
                length = costs.steady_length(self._count, draft.chances or [])
                predicted.append((sequence.id, _cut(draft, _make_room(state, length, lender))))
            if depth := _make_room(state, max_depth, lender):
                pages, grammar = state.chunk.pages, sequence.grammar
                requests.append(
                    DraftRequest(
                        sequence.id, state.tokens, pages, depth, sequence.draw, least_chance, grammar
                    )
                )
        drafts: dict[int, Draft] = {}
        if self._free is not None and requests:
            for index, draft in enumerate(self._free.propose(requests, lender.borrow)):
                if draft.tokens:
                    drafts[requests[index].id] = draft
        for id, draft in predicted:
            if _expected_tokens(draft) > _expected_tokens(drafts.get(id)):
                drafts[id] = draft
        if self._model is not None:
            unsure = [request for request in requests if not _is_sure(drafts.get(request.id))]
            drafts |= self._ask_model(self._model, unsure, lender)
        return self._worthwhile(drafts, costs) if drafts else drafts

    def _ask_model(
        self, model: Drafter, requests: list[DraftRequest], lender: PageLender
    ) -> dict[int, Draft]:
        """A model's draft takes the place of any other, since the model's KV follows it."""
        if not requests:
            return {}
        prices = self._costs().level_prices(self._count, model.max_depth)
        depths = self._depths.choose([self._decoding[request.id].acceptance for request in requests], prices)
        asked = []
        for request, depth in zip(requests, depths, strict=True):
            if depth:
                asked.append(request)
                request.level_prices = prices
                if not model.gives_chances:
                    request.depth = min(request.depth, depth)
        started, drafts = self._clock(), {}
        for request, draft in zip(asked, model.propose(asked, lender.borrow) if asked else (), strict=True):
            state = self._decoding[request.id]
            if model.gives_chances:
                state.guess = draft.tokens
            state.depth = max(len(draft.tokens), 1) if model.gives_chances else request.depth
            self._levels += state.depth
            if draft.tokens:
                drafts[request.id] = draft
        self._model_seconds = self._clock() - started
        return drafts

    def _worthwhile(self, drafts: dict[int, Draft], costs: StepCosts) -> dict[int, Draft]:
        """The sequences share the step's rows, so the likeliest tokens of all get them."""
        kept = {id: draft for id, draft in drafts.items() if draft.chances is None}
        ranked = sorted([(-chance, id) for id, draft in drafts.items() for chance in draft.chances or ()])
        other_rows = sum([len(draft.tokens) for draft in kept.values()])
        lengths: dict[int, int] = {}
        for _, id in ranked[: costs.worthwhile(self._count, [-each for each, _ in ranked], other_rows)]:
            lengths[id] = lengths.get(id, 0) + 1
        return kept | {id: _cut(drafts[id], length) for id, length in lengths.items()}

    def _count_step(self, state: _DraftState, check: DraftCheck | None, picked: list[int]) -> None:
        accepted = len(picked) - 1
        if check is not None:
            state.drafted += len(check.children)
        histogram = state.histogram
        if accepted >= len(histogram):
            histogram += [0] * (accepted + 1 - len(histogram))
        histogram[accepted] += 1
        if self._model is not None:
            reached = min(len(picked), state.depth)
            if state.guess is not None:  # the last pick also shows whether a token that was cut was right
                accepted += state.guess[accepted : accepted + 1] == picked[-1:]
            self._depths.record(state.acceptance, min(accepted, reached), reached)

    def _record_costs(self, checks: Mapping[int, DraftCheck], accepted: int, only_decoded: bool) -> None:
        costs, count = self._costs(), self._count
        if only_decoded:
            rows = sum([check.row_count - 1 for check in checks.values()])
            costs.record_step(count, rows, count + accepted, self._clock() - self._drafted_at)
        if self._levels:
            rows = 0
            for id, state in self._decoding.items():
                if state.depth and id in checks:
                    rows += checks[id].row_count - 1
                state.depth, state.guess = 0, None
            costs.record_drafting(count, self._levels, rows, self._model_seconds)


def _make_room(state: _DraftState, depth: int, lender: PageLender) -> int:
    """How much of that depth the sequence has pages and a length limit for."""
    sequence, pages, groups = state.sequence, state.chunk.pages, state.chunk.groups
    if groups is not None and groups.snapshots:  # its reply is read again, and a draft writes none
        return 0
    if sequence.grammar is not None and sequence.grammar.is_remote:  # its masks come one at a time
        return 0
    length, room = sequence.length, len(pages) * PAGE_TOKENS
    if length + depth >= sequence.max_length:
        depth = sequence.max_length - length - 1
    if length + depth > room and not lender.extend(sequence.id, length + depth):
        return room - length
    return depth


def _cut(chain: Draft, length: int) -> Draft:
    return Draft(chain.tokens[:length], None, chain.chances and chain.chances[:length])


def _expected_tokens(draft: Draft | None) -> float:
    return sum(draft.chances or ()) if draft else 0.0


def _is_sure(draft: Draft | None) -> bool:
    return bool(draft and draft.chances and draft.chances[0] >= _SURE_CHANCE)
