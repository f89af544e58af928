"""Drafts with a smaller model, which draws on the target's randomness and so tends to agree with it."""

from collections.abc import Sequence

from tokenloom._backends.runner import MAX_LOGIT_ROWS, Draw, Runner, Span
from tokenloom._executor.batch import Batch
from tokenloom._executor.drafting.interface import BorrowPages, Draft, DraftRequest, Run
from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.steps import Chunk
from tokenloom._protocol.worker import Submit

_CATCH_UP_ROWS = 512  # in one step of the draft model, which bounds its working memory


class StandaloneDrafter:
    """Its pool mirrors the target's pages, and is filled only when a draft is wanted."""

    weighs_own_drafts = False

    def __init__(self, runner: Runner, page_count: int, max_depth: int) -> None:
        self.max_depth = max_depth
        self._runner = runner
        self._filled = [0] * page_count  # how many of a page's first tokens are those in the target's page
        self._run_until: dict[int, int] = {}  # for each sequence drafted in this step

    def add(self, request: Submit) -> None:
        """All state belongs to pages."""

    def remove(self, sequence_id: int, tokens: list[int]) -> None:
        """All state belongs to pages."""

    def flush(self) -> None:
        """A page is forgotten when the target next writes it."""

    def release_kv(self) -> None:
        self._runner.release_kv()
        self._filled = [0] * len(self._filled)

    def copy_page(self, source: int, target: int) -> None:
        self._filled[target] = self._filled[source]
        if self._filled[source]:
            self._runner.copy_page(source, target)

    def observe(self, runs: Sequence[Run]) -> None:
        filled = self._filled
        for run in runs:
            end = run.start + len(run.tokens)
            # The rows that the target kept are the draft's own, as far as the draft model ran.
            agreed = min(self._run_until.get(run.id, run.start), end)
            for index in range(run.start // PAGE_TOKENS, (end - 1) // PAGE_TOKENS + 1):
                page = run.pages[index]
                count = min(max(agreed - index * PAGE_TOKENS, 0), PAGE_TOKENS)
                filled[page] = count if agreed > run.start else min(count, filled[page])
        self._run_until.clear()

    def propose(self, requests: Sequence[DraftRequest], borrow: BorrowPages) -> list[Draft]:
        drafts = []
        for first in range(0, len(requests), MAX_LOGIT_ROWS):
            drafts += self._draft(requests[first : first + MAX_LOGIT_ROWS])
        return drafts

    def _draft(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        drafts = [Draft([]) for _ in requests]
        active = [
            (request, draft.tokens, self._catch_up(request))
            for request, draft in zip(requests, drafts, strict=True)
        ]
        while active:
            batch, draws = Batch(), []
            for row, (request, drafted, tokens) in enumerate(active):
                end = self._run_until[request.id] = len(request.tokens) + len(drafted)
                batch.add(Chunk(request.id, tokens, end - len(tokens), request.pages), range(end - 1, end))
                draws.append(Draw(row, *request.draw, end))
            self._runner.forward(batch.spans, batch.wanted_rows)
            picks = self._runner.sample(self._runner.logits(0, len(draws)), draws)
            going_on = []
            for (request, drafted, _), token in zip(active, picks, strict=True):
                if token >= 0:
                    drafted.append(token)
                    if len(drafted) < request.depth:
                        going_on.append((request, drafted, [token]))
            active = going_on
        return drafts

    def _catch_up(self, request: DraftRequest) -> list[int]:
        """Run what the pool lacks of the sequence, but for a short tail, which is returned."""
        tokens, pages, filled = request.tokens, request.pages, self._filled
        last = len(tokens) - 1
        index = 0
        while index < last // PAGE_TOKENS and filled[pages[index]] == PAGE_TOKENS:
            index += 1
        start = min(index * PAGE_TOKENS + filled[pages[index]], last)
        # Whole pages may be shared, so they are written now, before the next sequence looks at them.
        tail = max(last - last % PAGE_TOKENS, start)
        for first in range(start, tail, _CATCH_UP_ROWS):
            span = Span(tokens[first : min(first + _CATCH_UP_ROWS, tail)], first, pages)
            self._runner.forward([span], [])
        for page in pages[index : tail // PAGE_TOKENS]:
            filled[page] = PAGE_TOKENS
        return tokens[tail:]
