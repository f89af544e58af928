"""Moves the replies of slow grammars to child processes, and out of steps until their masks are ready."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from tokenloom._executor.sampling.grammar_compiler import GrammarCompiler
from tokenloom._executor.sampling.grammar_mask import GrammarCost, GrammarMask
from tokenloom._executor.sampling.remote_matcher import MatcherHost, RemoteMatcher
from tokenloom._protocol.worker import Finish, Grammar, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MOST_HOSTS = 4  # each holds the vocabulary; further slow grammars share them


class SlowMasks:
    """It refers to masks only weakly, so nobody need tell it that a reply has ended."""

    def __init__(self, compiler: GrammarCompiler, wake: Callable[[], None]) -> None:
        self.waiting: set[int] = set()  # the sequences whose next mask is not ready
        self._compiler = compiler
        self._wake = wake
        self._hosts: list[MatcherHost] = []
        self._costs: weakref.WeakValueDictionary[Grammar, GrammarCost] = weakref.WeakValueDictionary()
        self._masks: weakref.WeakValueDictionary[int, GrammarMask] = weakref.WeakValueDictionary()
        self._news: deque[int] = deque()  # the sequences that have proved slow, or have an answer

    @property
    def has_news(self) -> bool:
        return bool(self._news)

    def new_mask(self, request: Submit, grammar: Grammar, matcher: "LLMatcher | None") -> GrammarMask:
        """It has taken the request's reply so far. With no matcher, a child process compiles the grammar."""
        tokenizer = self._compiler.load()
        if matcher is not None and request.audit_start is not None:  # which picks many tokens in one step
            return GrammarMask(matcher, tokenizer, request)
        if (cost := self._costs.get(grammar)) is None:
            cost = self._costs[grammar] = GrammarCost(lambda mask: self._news.append(mask.id))
        own = matcher or self._remote_matcher(request.id, grammar)
        mask = self._masks[request.id] = GrammarMask(own, tokenizer, request, cost)
        mask.replay(request.reply or [])
        if isinstance(own, RemoteMatcher):
            mask.move(own)
        elif cost.is_slow:
            mask.move(self._remote_matcher(request.id, grammar))
        return mask

    def take_news(self) -> Iterator[tuple[int, Finish]]:
        """Call between steps. Gives the sequences that their grammars have ended."""
        while self._news:
            sequence_id = self._news.popleft()
            mask = self._masks.get(sequence_id)
            if mask is None or mask.grammar is None:
                self.waiting.discard(sequence_id)
            elif not mask.is_remote:
                mask.move(self._remote_matcher(sequence_id, mask.grammar))
            elif mask.is_ready:
                self.waiting.discard(sequence_id)
                if finish := mask.ending():
                    yield sequence_id, finish

    def _remote_matcher(self, sequence_id: int, grammar: Grammar) -> RemoteMatcher:
        asked, answered = partial(self.waiting.add, sequence_id), partial(self._on_answer, sequence_id)
        return RemoteMatcher(self._host_for(grammar), grammar, asked, answered)

    def _host_for(self, grammar: Grammar) -> MatcherHost:
        for host in self._hosts:
            if grammar in host.open.copy().values():
                return host
        if len(self._hosts) < _MOST_HOSTS and all(host.open for host in self._hosts):
            self._hosts.append(MatcherHost(self._compiler.vocabulary))
        return min(self._hosts, key=lambda host: len(host.open))

    def _on_answer(self, sequence_id: int) -> None:
        self._news.append(sequence_id)
        self._wake()
