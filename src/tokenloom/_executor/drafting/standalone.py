"""Drafts with a smaller model, which draws on the target's randomness and so tends to agree with it."""

from collections import OrderedDict
from collections.abc import Sequence

from msgspec.structs import replace

from tokenloom._backends.runner import MAX_LOGIT_ROWS, Draw, Runner, Span
from tokenloom._executor.batch import Batch
from tokenloom._executor.drafting.confidence import Confidence, probability
from tokenloom._executor.drafting.interface import BorrowPages, Draft, DraftRequest, Run
from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.steps import Chunk
from tokenloom._protocol.worker import Submit

_CATCH_UP_ROWS = 512  # in one step of the draft model, which bounds its working memory


class _PageMap:
    """Which page of a smaller pool mirrors each of the target's. The least recently used gives way."""

    def __init__(self, page_count: int) -> None:
        self.mirrors: OrderedDict[int, int] = OrderedDict()
        self.page_count = page_count

    def place(self, page: int, filled: list[int]) -> int:
        mirrors = self.mirrors
        if page in mirrors:
            mirrors.move_to_end(page)
        elif len(mirrors) < self.page_count:
            mirrors[page] = len(mirrors)
        else:
            forgotten, mirrors[page] = mirrors.popitem(last=False)
            filled[forgotten] = 0
        return mirrors[page]


class StandaloneDrafter:
    """Its pool mirrors the target's pages of the full group, and is filled only when a draft is wanted."""

    weighs_own_drafts = False
    gives_chances = True

    def __init__(self, runner: Runner, page_count: int, max_depth: int, own_pages: int | None = None) -> None:
        """`own_pages` are fewer than the target's `page_count` if that has several groups."""
        self.max_depth = max_depth
        self._runner = runner
        self._map = _PageMap(own_pages) if own_pages and own_pages < page_count else None
        self._filled = [0] * page_count  # how many of a page's first tokens are those in the target's page
        self._run_until: dict[int, int] = {}  # for each sequence drafted in this step
        self._confidence = Confidence()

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
        filled = self._filled
        filled[target] = filled[source]
        if filled[source]:
            if self._map is not None:
                source, target = self._map.place(source, filled), self._map.place(target, filled)
            if source != target:
                self._runner.copy_page(source, target)

    def forget_pages(self, pages: list[int]) -> None:
        for page in pages:
            self._filled[page] = 0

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
        self._confidence.observe(runs)

    def propose(self, requests: Sequence[DraftRequest], borrow: BorrowPages) -> list[Draft]:
        drafts = {request.id: Draft([]) for request in requests}
        wanted = list(zip(requests, self._mirrored(requests), strict=False))
        for first in range(0, len(wanted), MAX_LOGIT_ROWS):
            self._draft(wanted[first : first + MAX_LOGIT_ROWS], drafts)
        return list(drafts.values())

    def _mirrored(self, requests: Sequence[DraftRequest]) -> Sequence[DraftRequest]:
        """With the draft model's own pages, for as many of the first requests as its pool holds at once."""
        if self._map is None:
            return requests
        mirrored: list[DraftRequest] = []
        used: set[int] = set()
        for request in requests:
            used.update(request.pages)
            if len(used) > self._map.page_count:
                break
            for page in self._map.mirrors.keys() & request.pages:  # or a new page might take its place
                self._map.place(page, self._filled)
            pages = [self._map.place(page, self._filled) for page in request.pages]
            mirrored.append(replace(request, pages=pages))
        return mirrored

    def _draft(self, wanted: list[tuple[DraftRequest, DraftRequest]], drafts: dict[int, Draft]) -> None:
        runner = self._runner
        active: list[tuple[DraftRequest, list[int], list[float]]]  # with the tokens to run next
        active = [(own, self._catch_up(request, own.pages), []) for request, own in wanted]
        while active:
            batch, draws = Batch(), []
            for row, (request, tokens, probabilities) in enumerate(active):
                end = self._run_until[request.id] = len(request.tokens) + len(probabilities)
                batch.add(Chunk(request.id, tokens, end - len(tokens), request.pages), range(end - 1, end))
                draws.append(Draw(row, *request.draw, end))
            runner.forward(batch.spans, batch.wanted_rows)
            logits = runner.logits(0, len(draws))
            normalizers = runner.log_normalizers(logits, list(range(len(draws))))
            going_on = []
            for row, token in enumerate(runner.sample(logits, draws)):
                if token >= 0:
                    request, _, probabilities = active[row]
                    probabilities.append(probability(logits[row], normalizers[row], token))
                    draft = self._confidence.weigh(
                        request, [*drafts[request.id].tokens, token], probabilities
                    )
                    drafts[request.id] = draft
                    if self._confidence.goes_on(request, draft):
                        going_on.append((request, [token], probabilities))
            active = going_on

    def _catch_up(self, request: DraftRequest, own_pages: list[int]) -> list[int]:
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
            span = Span(tokens[first : min(first + _CATCH_UP_ROWS, tail)], first, own_pages)
            self._runner.forward([span], [])
        for page in pages[index : tail // PAGE_TOKENS]:
            filled[page] = PAGE_TOKENS
        return tokens[tail:]
