"""Decides which waiting sequences get pages, and how many prompt tokens each reads in a step."""

from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.steps import PageCopy
from tokenloom._scheduler.budgets import PromptBudget, WholeBudget
from tokenloom._scheduler.cache.kv_manager import KVManager
from tokenloom._scheduler.cache.prefix_cache import Hit
from tokenloom._scheduler.open_sequences import OpenSequences, memory_priority
from tokenloom._scheduler.sequence import Sequence
from tokenloom._scheduler.settings import Settings
from tokenloom._scheduler.waiting_queue import is_overdue


class Admission:
    def __init__(self, settings: Settings, kv: KVManager, open_sequences: OpenSequences) -> None:
        self.settings = settings
        self.prompt_tokens = self.cached_tokens = 0  # of all that have started
        self._kv = kv
        self._open = open_sequences

    def plan(self, copies: list[PageCopy], now: float) -> list[tuple[Sequence, int]]:
        """Each sequence that reads in this step, with its token count. Adds the copies that they need."""
        settings, reading = self.settings, self._open.reading
        budget = WholeBudget(settings) if settings.whole_prompts else PromptBudget(settings, reading)
        self._admit(budget, copies, now)
        return budget.close()

    def _admit(self, budget: PromptBudget | WholeBudget, copies: list[PageCopy], now: float) -> None:
        exchange, supplier = self._open.exchange, self._open.exchange.supplier
        for sequence in sorted(exchange.received, key=memory_priority, reverse=True):
            sequence.is_long = sequence.pending > self.settings.long_threshold
            if budget.free_tokens and budget.allows(sequence.pending, sequence.is_long):
                exchange.received.remove(sequence)
                self._open.reading.append(sequence)
                budget.add(sequence)
        if not budget.free_tokens:
            return
        for sequence in self._open.queue.ranked():
            hit = self._kv.match(sequence)
            pending = len(sequence.tokens) - hit.token_count
            sequence.is_long = pending > self.settings.long_threshold
            is_supplied = (
                supplier is not None
                and sequence.may_be_supplied
                and supplier.may_supply(sequence, len(hit.shared))
            )
            may_start = is_supplied or budget.allows(pending, sequence.is_long)
            if not may_start or self._is_worth_waiting(sequence, hit):
                if not budget.free_tokens:
                    return
                continue
            if sequence.adapter and not self._may_use_adapter(sequence.adapter):
                return  # nor may anybody pass this one, or the adapters in use might never give way
            while not self._fits(sequence, hit):
                if (
                    self._open.running_count() >= self.settings.max_running
                    or not exchange.release_unclaimed()
                ):
                    victim = self._preemption_victim(sequence, hit)
                    if victim is None:
                        return  # nobody passes a sequence that waits for memory, or a large one might starve
                    budget.discard(victim)
                    self._open.retract(victim)
                hit = self._kv.match(sequence)

            self._open.queue.admit(sequence)
            if supplier is not None and is_supplied:
                supplier.start(sequence, len(hit.shared))  # before evictions can push out what it has
            copies += self._kv.attach(sequence, hit)
            if sequence.started_at is None:
                sequence.started_at = now
                sequence.cached_tokens = hit.token_count
                self.prompt_tokens += len(sequence.tokens)
                self.cached_tokens += hit.token_count
            if is_supplied:
                exchange.receiving[sequence.id] = sequence
                continue
            self._open.reading.append(sequence)
            budget.add(sequence)
            if not budget.free_tokens:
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
        ahead = self._open.reading + self._open.exchange.worth_waiting_for(sequence)
        if self._kv.has_groups:  # what the other has passed may have left no state or block to resume from
            ahead = [other for other in ahead if _shares_next_token(sequence, other)]
        return any(
            other.tokens[start:goal] == next_tokens
            and other.salt == sequence.salt
            and other.tokens[:start] == sequence.tokens[:start]
            for other in ahead
        )

    def _may_use_adapter(self, adapter: str) -> bool:
        limit = self.settings.max_adapters
        return (
            limit is None or len({other.adapter for other in self._open.running()} - {None, adapter}) < limit
        )

    def _fits(self, sequence: Sequence, hit: Hit) -> bool:
        # Pages are kept back for the running sequences, so that a newcomer is not retracted at once.
        return (
            self._open.running_count() < self.settings.max_running
            and self._kv.cost(sequence, hit) + self._open.kept_back() <= self._kv.available
        )

    def _preemption_victim(self, sequence: Sequence, hit: Hit) -> Sequence | None:
        if self.settings.policy != "priority":
            return None
        lower = [
            other
            for other in self._open.running()
            if other.priority < sequence.priority and not is_overdue(other)
        ]
        staying = (self._open.running_count() - len(lower)) * self._kv.block_pages
        most_available = self._kv.available + sum(map(self._kv.held_count, lower))
        if not lower or self._kv.cost(sequence, hit) + staying > most_available:
            return None
        return min(lower, key=memory_priority)


def _shares_next_token(sequence: Sequence, other: Sequence) -> bool:
    """Whether `sequence` could reuse the next token that `other` computes."""
    end = other.computed + 1
    return end <= sequence.reuse_limit and other.tokens[:end] == sequence.tokens[:end]
