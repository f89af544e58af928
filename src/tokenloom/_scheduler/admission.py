"""Decides which waiting sequences get pages, and how many prompt tokens each reads in a step."""

from collections import Counter

from tokenloom._protocol.config import PAGE_TOKENS
from tokenloom._protocol.steps import PageCopy
from tokenloom._scheduler.budgets import Budgets
from tokenloom._scheduler.cache.kv_manager import KVManager
from tokenloom._scheduler.cache.prefix_cache import Hit
from tokenloom._scheduler.open_sequences import OpenSequences, memory_priority
from tokenloom._scheduler.sequence import Sequence
from tokenloom._scheduler.settings import Settings
from tokenloom._scheduler.shares import Share
from tokenloom._scheduler.waiting_queue import is_overdue

_MOST_PASSED = 128  # of one key's or call's waiting sequences, which bounds a step's work


class Admission:
    def __init__(self, settings: Settings, kv: KVManager, open_sequences: OpenSequences) -> None:
        self.settings = settings
        self.prompt_tokens = self.cached_tokens = 0  # of all that have started
        self._kv = kv
        self._open = open_sequences

    def plan(self, copies: list[PageCopy], now: float) -> list[tuple[Sequence, int]]:
        """Each sequence that reads in this step, with its token count. Adds the copies that they need."""
        budgets = Budgets(self.settings, self._open.reading)
        exchange = self._open.exchange
        for sequence in sorted(exchange.received, key=memory_priority, reverse=True):
            sequence.is_long = sequence.pending > self.settings.long_threshold
            budget = budgets.of(sequence)
            if budget.free_tokens and budget.allows(sequence.pending, sequence.is_long):
                exchange.received.remove(sequence)
                self._open.reading.append(sequence)
                budget.add(sequence)
        if self._open.queue.sequences:
            self._admit(budgets, copies, now)
        return budgets.close()

    def _admit(self, budgets: Budgets, copies: list[PageCopy], now: float) -> None:
        exchange, supplier = self._open.exchange, self._open.exchange.supplier
        passed_over: set[Share] = set()  # keys and calls that start no more in this step
        passes: Counter[Share] = Counter()

        def pass_one_of(share: Share) -> None:
            passes[share] += 1
            if passes[share] >= _MOST_PASSED:
                passed_over.add(share)

        for sequence in self._open.queue.ranked(self.settings.siblings, passed_over):
            member = sequence.member
            budget = budgets.of(sequence)
            if not budget.free_tokens:
                passed_over.add(member.call)
                pass_one_of(member.caller)
                continue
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
                pass_one_of(member.share)
                continue
            if sequence.adapter and not self._may_use_adapter(sequence.adapter):
                return  # nor may anybody pass this one, or the adapters in use might never give way
            if (room := self._make_room(sequence, hit, budgets)) is None:
                if self._open.running_count() < self.settings.max_running:
                    return  # nobody passes a sequence that waits for memory, or a large one might starve
                passed_over.add(member.caller)  # another key may still take a place from its own calls
                continue
            hit = room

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
            else:
                self._open.reading.append(sequence)
                budget.add(sequence)

    def _make_room(self, sequence: Sequence, hit: Hit, budgets: Budgets) -> Hit | None:
        """The sequence's hit once it fits, or None if it must wait."""
        while not self._fits(sequence, hit):
            is_full = self._open.running_count() >= self.settings.max_running
            if is_full or not self._open.exchange.release_unclaimed():
                if (victim := self._preemption_victim(sequence, hit)) is None:
                    return None
                budgets.of(victim).discard(victim)
                self._open.retract(victim)
            hit = self._kv.match(sequence)
        return hit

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
        victims = self._may_preempt(sequence)
        staying = (self._open.running_count() - len(victims)) * self._kv.block_pages
        most_available = self._kv.available + sum(map(self._kv.held_count, victims))
        if not victims or self._kv.cost(sequence, hit) + staying > most_available:
            return None
        return victims[0]

    def _may_preempt(self, sequence: Sequence) -> list[Sequence]:
        """In order. A key or a call gives up only what leaves it with at least as many as the newcomer's."""
        if self.settings.whole_prompts:  # every place is free after this step
            return []
        own, by_priority = sequence.member, self.settings.policy == "priority"
        given_up: Counter[Share] = Counter()
        victims = []
        others = [other for other in self._open.running() if by_priority or other.member.call is not own.call]
        for other in sorted(others, key=_claim_to_place):
            caller, call = other.member.caller, other.member.call
            if caller is not own.caller:
                gives_way = caller.running - given_up[caller] > own.caller.running + 1
            elif is_overdue(other) or other.priority > sequence.priority:
                gives_way = False
            else:
                lead = 1 if call.is_crowd and not own.call.is_crowd else self.settings.siblings
                gives_way = call.running - given_up[call] > own.call.running + lead
                gives_way |= by_priority and other.priority < sequence.priority
            if gives_way:
                given_up[caller] += 1
                given_up[call] += 1
                victims.append(other)
        return victims


def _claim_to_place(sequence: Sequence) -> tuple[int, bool, int, int, int]:
    is_protected, priority, age = memory_priority(sequence)
    return -sequence.member.caller.running, is_protected, priority, -sequence.member.call.running, age


def _shares_next_token(sequence: Sequence, other: Sequence) -> bool:
    """Whether `sequence` could reuse the next token that `other` computes."""
    end = other.computed + 1
    return end <= sequence.reuse_limit and other.tokens[:end] == sequence.tokens[:end]
