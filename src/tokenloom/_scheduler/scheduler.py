"""Plans each step and takes in its results."""

from itertools import count

from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.errors import RequestError
from tokenloom._protocol.pairing import Fetched
from tokenloom._protocol.worker import Finish, Output, Submit
from tokenloom._scheduler.exchange import Exchange
from tokenloom._scheduler.kv_manager import KVManager, pages_for
from tokenloom._scheduler.prefix_cache import Hit, Watcher
from tokenloom._scheduler.prompt_budget import PromptBudget
from tokenloom._scheduler.sequence import Sequence
from tokenloom._scheduler.settings import Settings
from tokenloom._scheduler.usage import Usage
from tokenloom._scheduler.waiting_queue import PREFIX_RANKED, WaitingQueue, is_overdue
from tokenloom._scheduler.whole_budget import WholeBudget

PageCopy = tuple[int, int]
"""Source and target."""

Chunk = tuple[int, list[int], int, list[int]]
"""A sequence's id, its tokens in this step, the position of the first, and its pages."""


class Scheduler:
    """Call `plan`, run what it returns, then `commit`. Between the two, only `stretch` and `borrow`."""

    def __init__(self, settings: Settings, page_count: int) -> None:
        self.sequences: dict[int, Sequence] = {}
        self._settings = settings
        self._kv = KVManager(page_count, settings.cache_prefixes)
        self.exchange = Exchange(self._kv)
        self._queue = WaitingQueue(settings.policy, lambda sequence: self._kv.match(sequence).token_count)
        self._reading: list[Sequence] = []  # have pages, and tokens to catch up on
        self._decoding: list[Sequence] = []  # have pages, and one token pending
        self._read_in_step: list[tuple[Sequence, int]] = []
        self._stretched: list[tuple[Sequence, int]] = []  # for this step, with the page count before
        self._borrowed: list[int] = []
        self._arrivals = count()
        self._prompt_tokens = self._cached_tokens = 0  # of all that have started
        self._has_backlog = False  # the last plan left sequences waiting
        self._is_stalled = False  # none of them can start until a sequence comes or goes

    @property
    def has_work(self) -> bool:
        """False while every sequence waits for pages from outside, or for room that such pages take."""
        return bool(self._decoding or (self.sequences and not self._is_stalled))

    @property
    def queue_timeout(self) -> float | None:
        return self._settings.queue_timeout

    def watch(self, watcher: Watcher) -> None:
        self._kv.watch(watcher)

    def configure(self, settings: Settings) -> None:
        """Sequences that run go on, even past a lower limit."""
        self._settings = settings.for_encoder() if self._settings.whole_prompts else settings
        self._queue.policy = settings.policy
        self._is_stalled = False

    def check_room(self, held_elsewhere: int = 0) -> None:
        """Raise `RequestError` if the queue is full."""
        # A burst that the next step has places for is not a queue.
        places = 0 if self._has_backlog else max(self._settings.max_running - self._running_count(), 0)
        if len(self._queue.sequences) + held_elsewhere - places >= self._settings.max_queued:
            raise RequestError(f"The queue is full: max_queued_requests is {self._settings.max_queued}.", 429)

    def add(self, request: Submit, submitted_at: float) -> None:
        """Queue a valid request that fits the pool, or raise `RequestError` if the queue is full."""
        if request.reply is None:  # otherwise another worker has already accepted it
            self.check_room()
        sequence = Sequence(request, next(self._arrivals), request.priority, submitted_at)
        self.sequences[request.id] = sequence
        self._queue.add(sequence)
        self._is_stalled = False

    def abort(self, sequence_id: int, finish: Finish, now: float) -> Output:
        sequence = self.sequences[sequence_id]
        output = Output(sequence_id, finish=finish)
        if sequence.first_output_at is None:
            output.cached_tokens, output.fetched = sequence.cached_tokens, sequence.fetched
        self._end(sequence, output, now)
        return output

    def expire(self, now: float) -> list[Output]:
        """End the sequences that have waited too long for their first step."""
        timeout = self._settings.queue_timeout
        if timeout is None:
            return []
        return [
            self.abort(sequence.id, _timed_out(timeout), now)
            for sequence in self._queue.unstarted_since(now - timeout)
        ]

    def fill(self, sequence_id: int, page_count: int, is_cached: bool) -> None:
        """That many of `exchange.vacant_pages` have been written, from the second tier or else by a peer."""
        gained = self.exchange.fill(sequence_id, page_count)
        self._is_stalled = False
        sequence = self.sequences[sequence_id]
        if sequence.retractions:
            return  # a request reports what it found when it first started
        sequence.fetched = fetched = sequence.fetched or Fetched()
        if is_cached:
            fetched.host += gained
            sequence.cached_tokens += gained
            self._cached_tokens += gained
        else:
            fetched.transferred += gained

    def stop_receiving(self, sequence_id: int) -> None:
        """No more pages will come, so the rest is computed."""
        self.exchange.received.append(self.exchange.receiving.pop(sequence_id))
        self._is_stalled = False

    def let_go(self, sequence_id: int) -> None:
        """Nobody needs an offered sequence's pages any longer, whether or not it has ended."""
        if sequence := self.sequences.get(sequence_id):
            sequence.is_offered = False
        self.exchange.let_go(sequence_id)
        self._is_stalled = False

    def retract_all(self) -> int:
        """Send the running sequences back to the queue, and return how many there were."""
        running = self._running()
        for sequence in running:
            self._retract(sequence)
        self.exchange.let_all_go()
        self._is_stalled = False
        self._kv.audit_idle()
        return len(running)

    def usage(self) -> Usage:
        waiting = self._queue.sequences
        tokens = sum(len(sequence.tokens) for sequence in waiting)
        cached = sum(self._kv.match(sequence).token_count for sequence in waiting[:PREFIX_RANKED])
        return Usage(
            self._running_count(),
            self._settings.max_running,
            len(waiting),
            sum(sequence.retractions > 0 for sequence in waiting),
            tokens,
            tokens - cached,
            *self._kv.page_counts(),
            self._cached_tokens / max(self._prompt_tokens, 1),
        )

    def flush(self, despite_waiting: bool = False) -> bool:
        """Empty the prefix cache, unless a sequence is waiting or running."""
        if self._running_count() or (self.sequences and not despite_waiting):
            return False
        self.exchange.let_all_go()
        self._is_stalled = False
        self._kv.flush()
        return True

    def plan(self, now: float) -> tuple[list[PageCopy], list[Chunk]]:
        """The copies to make, in order, and then the chunks to run. There is a chunk unless idle.

        Only where pages come from outside or are kept for it may `has_work` lead to copies and no chunk.
        """
        for sequence in self._decoding:
            if sequence.computed == len(sequence.pages) * PAGE_TOKENS:
                self._grow_decoding()
                break
        copies: list[PageCopy] = []
        if self._reading or (len(self.sequences) > len(self._decoding) and not self._is_stalled):
            settings = self._settings
            budget = (
                WholeBudget(settings) if settings.whole_prompts else PromptBudget(settings, self._reading)
            )
            self._admit(budget, copies, now)
            self._read_in_step = budget.close()
            self._has_backlog = bool(self._queue.sequences)
            self._is_stalled = not self._reading and (self._has_backlog or bool(self.exchange.receiving))

        chunks = []
        for sequence in self._decoding:
            start = sequence.computed
            sequence.computed = start + 1
            chunks.append((sequence.id, sequence.tokens[start:], start, sequence.pages))
        for sequence, token_count in self._read_in_step:
            start = sequence.computed
            sequence.computed = start + token_count
            chunks.append((sequence.id, sequence.tokens[start : sequence.computed], start, sequence.pages))
        return copies, chunks

    def stretch(self, sequence_id: int, token_count: int) -> bool:
        """Lengthen a planned chunk's pages to hold a draft. `commit` takes back what is not accepted."""
        sequence = self.sequences[sequence_id]
        held = len(sequence.pages)
        if not self._can_spare(count := pages_for(token_count) - held):
            return False
        self._stretched.append((sequence, held))
        sequence.pages += self._kv.take(count)
        return True

    def borrow(self, count: int) -> list[int]:
        """Scratch pages until `commit`: all that are asked for, or none."""
        pages = self._kv.take(count) if self._can_spare(count) else []
        self._borrowed += pages
        return pages

    def commit(self, outputs: list[Output], now: float) -> None:
        """Take the step's outputs, and fill in their cache counts, timings and retractions.

        A sequence whose last pending token was run must have an output with a token or a finish.
        With several tokens, all but the last were drafts, whose KV is in the sequence's pages.
        """
        if self._read_in_step:
            self._commit_reading()
        if self._borrowed:
            self._kv.give_back(self._borrowed)
            self._borrowed = []
        sequences = self.sequences
        for output in outputs:
            sequence = sequences[output.id]
            sequence.tokens += output.tokens
            if len(output.tokens) > 1:
                sequence.computed = len(sequence.tokens) - 1
            if sequence.first_output_at is None:
                sequence.first_output_at = now
                output.cached_tokens, output.fetched = sequence.cached_tokens, sequence.fetched
            if output.finish is not None:
                self._end(sequence, output, now)
        while self._stretched:
            sequence, held = self._stretched.pop()
            kept = max(held, pages_for(sequence.computed))
            self._kv.give_back(sequence.pages[kept:])
            del sequence.pages[kept:]

    def audit(self) -> None:
        """Check who owns every page. Slow; a constant-time check runs whenever the scheduler falls idle."""
        self._kv.audit([*self._running(), *self.exchange.kept.values()])

    def _can_spare(self, page_count: int) -> bool:
        """Drafts never take the page that is kept back for each running sequence."""
        return page_count + self._running_count() <= self._kv.available

    def _commit_reading(self) -> None:
        for sequence, _ in self._read_in_step:
            self._kv.publish(sequence)
            if not sequence.pending:
                self._reading.remove(sequence)
                self._decoding.append(sequence)
        self._read_in_step = []

    def _grow_decoding(self) -> None:
        """Find a page for each stream that has filled its last, retracting sequences if there is none."""
        for sequence in list(self._decoding):
            if sequence.computed == len(sequence.pages) * PAGE_TOKENS:
                while sequence.pages and not self._kv.available:
                    if not self.exchange.make_room():
                        self._retract(min(self._running(), key=_claim_to_memory))
                if sequence.pages:
                    self._kv.grow(sequence)

    def _admit(self, budget: PromptBudget | WholeBudget, copies: list[PageCopy], now: float) -> None:
        exchange, supplier = self.exchange, self.exchange.supplier
        for sequence in sorted(exchange.received, key=_claim_to_memory, reverse=True):
            sequence.is_long = sequence.pending > self._settings.long_threshold
            if budget.room and budget.allows(sequence.pending, sequence.is_long):
                exchange.received.remove(sequence)
                self._reading.append(sequence)
                budget.add(sequence)
        if not budget.room:
            return
        for sequence in self._queue.ranked():
            hit = self._kv.match(sequence)
            pending = len(sequence.tokens) - hit.token_count
            sequence.is_long = pending > self._settings.long_threshold
            is_supplied = supplier is not None and supplier.may_supply(sequence, len(hit.shared))
            may_start = is_supplied or budget.allows(pending, sequence.is_long)
            if not may_start or self._is_worth_waiting(sequence, hit):
                if not budget.room:
                    return
                continue
            if sequence.adapter and not self._has_room_for(sequence.adapter):
                return  # nor may anybody pass this one, or the adapters in use might never give way
            while not self._fits(sequence, hit):
                if self._running_count() >= self._settings.max_running or not exchange.make_room():
                    victim = self._preemption_victim(sequence, hit)
                    if victim is None:
                        return  # nobody passes a sequence that waits for memory, or a large one might starve
                    budget.discard(victim)
                    self._retract(victim)
                hit = self._kv.match(sequence)

            self._queue.admit(sequence)
            if supplier is not None and is_supplied:
                supplier.start(sequence, len(hit.shared))  # before evictions can push out what it has
            if copy := self._kv.attach(sequence, hit):
                copies.append(copy)
            if sequence.started_at is None:
                sequence.started_at = now
                sequence.cached_tokens = hit.token_count
                self._prompt_tokens += len(sequence.tokens)
                self._cached_tokens += hit.token_count
            if is_supplied:
                exchange.receiving[sequence.id] = sequence
                continue
            self._reading.append(sequence)
            budget.add(sequence)
            if not budget.room:
                return

    def _is_worth_waiting(self, sequence: Sequence, hit: Hit) -> bool:
        """Whether a prompt that is being read will add a page's worth to the hit, or all that it lacks."""
        start = hit.token_count
        goal = min(start + PAGE_TOKENS, sequence.reuse_limit)
        if goal == start or not self._kv.caches_prefixes:
            return False
        if goal < start + PAGE_TOKENS:
            goal = len(sequence.tokens)  # a few tokens are worth a step only for samples of one prompt
        next_tokens = sequence.tokens[start:goal]
        ahead = self._reading + self.exchange.worth_waiting_for(sequence)
        return any(
            other.tokens[start:goal] == next_tokens
            and other.salt == sequence.salt
            and other.tokens[:start] == sequence.tokens[:start]
            for other in ahead
        )

    def _has_room_for(self, adapter: str) -> bool:
        limit = self._settings.max_adapters
        return limit is None or len({other.adapter for other in self._running()} - {None, adapter}) < limit

    def _fits(self, sequence: Sequence, hit: Hit) -> bool:
        # A page is kept back for each running sequence, so that a newcomer is not retracted at once.
        running = self._running_count()
        return (
            running < self._settings.max_running
            and self._kv.cost(sequence, hit) + running <= self._kv.available
        )

    def _preemption_victim(self, sequence: Sequence, hit: Hit) -> Sequence | None:
        if self._settings.policy != "priority":
            return None
        lower = [
            other for other in self._running() if other.priority < sequence.priority and not is_overdue(other)
        ]
        staying = self._running_count() - len(lower)
        most_available = self._kv.available + sum(len(other.pages) for other in lower)
        if not lower or self._kv.cost(sequence, hit) + staying > most_available:
            return None
        return min(lower, key=_claim_to_memory)

    def _retract(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        sequence.retractions += 1
        self._queue.add(sequence)

    def _end(self, sequence: Sequence, output: Output, now: float) -> None:
        output.timings = sequence.timings(now)
        output.retractions = sequence.retractions
        del self.sequences[sequence.id]
        finish = output.finish or Finish("abort")
        if sequence.pages:
            self._stop_running(sequence, keeps_pages=sequence.is_offered and finish.type != "abort")
        else:
            self._queue.remove(sequence)
            self._is_stalled = False
            self._has_backlog = self._has_backlog and bool(self._queue.sequences)
        if self.exchange.supplier is not None:
            self.exchange.supplier.ended(sequence.id, finish)
        if not self.sequences and not self.exchange.kept:
            self._kv.audit_idle()

    def _stop_running(self, sequence: Sequence, keeps_pages: bool = False) -> None:
        if not self.exchange.remove(sequence):
            (self._reading if sequence in self._reading else self._decoding).remove(sequence)
        if keeps_pages:
            self.exchange.kept[sequence.id] = sequence
        else:
            self._kv.release(sequence)
        self._is_stalled = False

    def _running(self) -> list[Sequence]:
        return self._decoding + self._reading + self.exchange.running()

    def _running_count(self) -> int:
        return len(self.sequences) - len(self._queue.sequences)


def _claim_to_memory(sequence: Sequence) -> tuple[bool, int, int]:
    """The weakest claim is retracted first, so the strongest always runs to its end."""
    if is_overdue(sequence):
        return True, 0, -sequence.arrival
    return False, sequence.priority, -sequence.arrival


def _timed_out(timeout: float) -> Finish:
    message = f"The request waited in the queue for longer than queue_timeout, {timeout:g} seconds."
    return Finish("abort", message=message, status=503)
